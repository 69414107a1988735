// What store_kv.wgsl does, after it has normalised each head of the queries and keys, if they have norms, and rotated it.
//
// A thread has two quads of one head: four pairs of the rope, or eight of the channels that a partial rope leaves as they
// are. Each thread sums the squares of its whole head, from left to right.

@group(0) @binding(0) var<storage, read> places: array<Place>;
@group(0) @binding(1) var<storage, read> qkv: array<vec4f>;
// Those of a query, then those of a key.
@group(0) @binding(2) var<storage, read> gains: array<vec4f>;
// For each position, the cosines and then the sines.
@group(0) @binding(3) var<storage, read> cos_sin: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> queries: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> pool: array<vec2u>;

const VALUE_QUADS = QUADS;
const HALF = QUADS / 2;

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) dispatched: vec3u) {
    let at = in_launch(dispatched);
    // A KV head has its queries, its key, and its value.
    let member = at.y / HALF % (args.group + 2);
    let head = at.y / HALF / (args.group + 2);
    if head >= args.heads {
        return;
    }
    let place = places[args.first_place + at.x];
    let is_query = member < args.group;
    let query = (args.first_head + head) * args.group + member;
    let kv_column = select(args.v, args.k, member == args.group) + (args.first_head + head) * DIM;
    let start = (at.x * args.stride + select(kv_column, args.q + query * DIM, is_query)) / 4;
    let i = at.y % HALF;
    let is_rotated = i < PAIR_QUADS;
    let first = select(PAIR_QUADS + i, i, is_rotated);
    let second = select(HALF + i, PAIR_QUADS + i, is_rotated);
    var a = qkv[start + first];
    var b = qkv[start + second];

    let page = head_start(place.page, head);
    let slot = place.position % PAGE_TOKENS;
    if member > args.group {
        pool[page + value_offset(slot, first)] = narrow(a);
        pool[page + value_offset(slot, second)] = narrow(b);
        return;
    }
    if args.has_norms > 0 {
        var squares = 0.0;
        @unroll for (var j = 0u; j < QUADS; j++) {
            squares = add_products(squares, qkv[start + j], qkv[start + j]);
        }
        let shrink = inverseSqrt(squares / f32(DIM) + select(args.k_eps, args.q_eps, is_query));
        a *= shrink * gains[select(QUADS, 0, is_query) + first];
        b *= shrink * gains[select(QUADS, 0, is_query) + second];
    }
    let cosines = cos_sin[2 * place.position * PAIR_QUADS + i % PAIR_QUADS];
    let sines = cos_sin[(2 * place.position + 1) * PAIR_QUADS + i % PAIR_QUADS];
    let low = select(a, a * cosines - b * sines, is_rotated);
    let high = select(b, b * cosines + a * sines, is_rotated);
    if is_query {
        queries[(at.x * args.all_heads + query) * QUADS + first] = low * args.scale;
        queries[(at.x * args.all_heads + query) * QUADS + second] = high * args.scale;
    } else {
        pool[page + key_offset(slot, first)] = narrow(low);
        pool[page + key_offset(slot, second)] = narrow(high);
    }
}
