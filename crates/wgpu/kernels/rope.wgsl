// Normalises and rotates queries and keys. Queries go to `queries`, scaled so that scores are powers of two, and keys
// and values to their pages in bf16. It serves the KV heads of one piece of the pool, and their queries.
//
// A thread has four pairs of channels of one head. Each sums the squares of its whole head, from left to right.
// A head's part of a page is its keys as [channel / 4][token][4], and then its values as [token][channel].

@group(0) @binding(0) var<storage, read> places: array<Place>;
@group(0) @binding(1) var<storage, read> qkv: array<vec4f>;
// Those of a query, then those of a key.
@group(0) @binding(2) var<storage, read> gains: array<vec4f>;
// For each position, the cosines and then the sines.
@group(0) @binding(3) var<storage, read> turns: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> queries: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> pool: array<vec2u>;

const HALF = QUADS / 2;

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    // A KV head has its queries, its key, and its value.
    let member = at.y / HALF % (args.group + 2);
    let head = at.y / HALF / (args.group + 2);
    if head >= args.heads {
        return;
    }
    let place = places[at.x];
    let is_query = member < args.group;
    let query = (args.first_head + head) * args.group + member;
    let kv_column = select(args.v, args.k, member == args.group) + (args.first_head + head) * DIM;
    let start = (at.x * args.stride + select(kv_column, args.q + query * DIM, is_query)) / 4;
    let i = at.y % HALF;
    var a = qkv[start + i];
    var b = qkv[start + HALF + i];

    let page = (place.page * args.heads + head) * 2 * PAGE_TOKENS * QUADS;
    let slot = place.position % PAGE_TOKENS;
    if member > args.group {
        pool[page + (PAGE_TOKENS + slot) * QUADS + i] = narrow(a);
        pool[page + (PAGE_TOKENS + slot) * QUADS + HALF + i] = narrow(b);
        return;
    }
    if args.has_norms > 0 {
        var squares = 0.0;
        @unroll for (var j = 0u; j < QUADS; j++) {
            squares = add_products(squares, qkv[start + j], qkv[start + j]);
        }
        let shrink = inverseSqrt(squares / f32(DIM) + select(args.k_eps, args.q_eps, is_query));
        a *= shrink * gains[select(QUADS, 0, is_query) + i];
        b *= shrink * gains[select(QUADS, 0, is_query) + HALF + i];
    }
    let cosines = turns[place.position * QUADS + i];
    let sines = turns[place.position * QUADS + HALF + i];
    let low = a * cosines - b * sines;
    let high = b * cosines + a * sines;
    if is_query {
        queries[(at.x * args.all_heads + query) * QUADS + i] = low * args.scale;
        queries[(at.x * args.all_heads + query) * QUADS + HALF + i] = high * args.scale;
    } else {
        pool[page + i * PAGE_TOKENS + slot] = narrow(low);
        pool[page + (HALF + i) * PAGE_TOKENS + slot] = narrow(high);
    }
}
