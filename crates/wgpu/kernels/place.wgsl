// Turns a step's spans into each token's place and each pick's draw, since only the device knows how long a row is.
// It also drafts from the row's own tokens, as the runtime crate's `Lookup` defines it. A span has a workgroup.

@group(0) @binding(0) var<storage, read> spans: array<RowSpan>;
@group(0) @binding(1) var<storage, read> tables: array<u32>;
// For each row, its length and then its tokens.
@group(0) @binding(2) var<storage, read_write> history: array<u32>;
// For each cache group, each token's place.
@group(0) @binding(3) var<storage, read_write> places: array<Place>;
@group(0) @binding(4) var<storage, read_write> draws: array<Draw>;
@group(0) @binding(5) var<storage, read_write> guesses: array<u32>;

const THREADS = 256u;
const END_BITS = 25u;

// A match's length above where it ends, so that the largest is the longest, and of equals the latest.
var<workgroup> best_match: atomic<u32>;

fn guess(tokens: u32, known: u32, index: u32) -> u32 {
    let matched = atomicLoad(&best_match) >> END_BITS;
    let end = atomicLoad(&best_match) % (1 << END_BITS);
    if matched < args.shortest || (matched < args.longest && index >= LOOKUP_REACH * matched) {
        return NONE;
    }
    return history[tokens + end + index % (known - end)];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let span = spans[group.x];
    let tokens = span.row * args.history_stride + 1;
    let known = history[tokens - 1];
    if id == 0 {
        atomicStore(&best_match, 0u);
    }
    workgroupBarrier();
    for (var end = 1 + id; end < known && span.guesses > 0; end += THREADS) {
        var len = 0u;
        while len < min(end, args.longest) && history[tokens + end - 1 - len] == history[tokens + known - 1 - len] {
            len++;
        }
        if len > 0 {
            atomicMax(&best_match, len << END_BITS | end);
        }
    }
    workgroupBarrier();

    for (var offset = id; offset < span.len; offset += THREADS) {
        let position = min(span.start, known - 1) + offset;
        var token = history[tokens + min(position, known - 1)];
        if position >= known {
            // The step has its size already, so a position without a draft computes some token, and is never accepted.
            let draft = guess(tokens, known, position - known);
            token = select(draft, token, draft == NONE);
            history[tokens + position] = token;
        }
        for (var cache = 0u; cache < args.groups; cache++) {
            let page = tables[(span.row * args.groups + cache) * args.table_stride + position / PAGE_TOKENS];
            let place = Place(span.row, position - args.size.text_start, page, token);
            places[cache * args.places_stride + span.first_token + offset] = place;
        }
        if offset < span.guesses {
            guesses[span.first_pick + offset] = guess(tokens, known, offset);
        }
        if offset >= span.len - span.picks {
            let is_given = position + 1 < known;
            let given = select(NONE, history[tokens + min(position + 1, known - 1)], is_given);
            let draw = Draw(span.first_token + offset, group.x, span.row, position + 1, given, position + 1 - known);
            draws[span.first_pick + offset - (span.len - span.picks)] = draw;
        }
    }
}
