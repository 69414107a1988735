// Appends each span's drawn tokens to its row, up to the first that the drafter did not guess. A span has a workgroup
// of one thread.

@group(0) @binding(0) var<storage, read> spans: array<RowSpan>;
@group(0) @binding(1) var<storage, read> draws: array<Draw>;
@group(0) @binding(2) var<storage, read> guesses: array<u32>;
@group(0) @binding(3) var<storage, read> picked: array<Picked>;
@group(0) @binding(4) var<storage, read_write> history: array<u32>;

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) dispatched: vec3u) {
    let group = in_launch(dispatched);
    let span = spans[group.x];
    let row = span.row * args.history_stride;
    // Of a span without drafts, only the last pick can be a draw.
    let end = span.first_pick + span.picks;
    for (var pick = select(end - min(span.picks, 1), span.first_pick, span.guesses > 0); pick < end; pick++) {
        let draw = draws[pick];
        if draw.given != NONE {
            break;
        }
        history[row] = draw.position + 1;
        history[row + 1 + draw.position] = picked[pick].token;
        if picked[pick].is_corrupted > 0 || picked[pick].token != guesses[pick] || draw.ahead + 1 == span.masks {
            break;
        }
    }
}
