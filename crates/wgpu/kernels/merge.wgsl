// Folds the blocks that a split attention left, from left to right. A thread has four channels of one head, and
// requests AHEAD blocks together.

@group(0) @binding(0) var<storage, read> places: array<Place>;
@group(0) @binding(1) var<storage, read> blocks: array<Attended>;
@group(0) @binding(2) var<storage, read_write> out: array<vec4f>;

const QUADS = DIM / 4;

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) dispatched: vec3u) {
    let at = in_launch(dispatched);
    if at.y >= args.all_heads * QUADS {
        return;
    }
    let row = at.x * args.all_heads + at.y / QUADS;
    let position = places[at.x].position;
    var all = NOTHING;
    for (var first = first_key(position) / KEYS; first <= position / KEYS; first += AHEAD) {
        var next: array<Attended, AHEAD>;
        @unroll for (var b = 0u; b < AHEAD; b++) {
            next[b] = blocks[(row * args.size.blocks + min(first + b, position / KEYS)) * QUADS + at.y % QUADS];
        }
        @unroll for (var b = 0u; b < AHEAD; b++) {
            if first + b <= position / KEYS {
                all = fold(all, next[b]);
            }
        }
    }
    out[row * QUADS + at.y % QUADS] = mean(all);
}
