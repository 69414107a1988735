// Prepares attention for the KV heads of one piece of the pool. Their keys and values go to their pages in bf16, and
// their queries to `queries`, scaled so that scores are powers of two. A thread has four channels. Nothing is summed.
// With a `group` of 0, it leaves the queries alone.

@group(0) @binding(0) var<storage, read> places: array<Place>;
@group(0) @binding(1) var<storage, read> q: array<vec4f>;
@group(0) @binding(2) var<storage, read> k: array<vec4f>;
@group(0) @binding(3) var<storage, read> v: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> queries: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> pool: array<vec2u>;

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) dispatched: vec3u) {
    let at = in_launch(dispatched);
    // A KV head has its queries, its key, and its value.
    let query_quads = args.group * QUADS;
    let head_quads = query_quads + QUADS + VALUE_QUADS;
    let head = at.y / head_quads;
    if head >= args.heads {
        return;
    }
    let kv_head = args.first_head + head;
    let place = places[args.first_place + at.x];
    let start = head_start(place.page, head);
    let slot = place.position % PAGE_TOKENS;

    let i = at.y % head_quads;
    if i < query_quads {
        let quad = kv_head * query_quads + i;
        queries[at.x * args.all_heads * QUADS + quad] = q[(at.x * args.q_stride + args.q) / 4 + quad] * args.scale;
    } else if i < query_quads + QUADS {
        let quad = i - query_quads;
        pool[start + key_offset(slot, quad)] = narrow(k[(at.x * args.k_stride + args.k) / 4 + kv_head * QUADS + quad]);
    } else {
        let quad = i - query_quads - QUADS;
        let value = v[(at.x * args.v_stride + args.v) / 4 + kv_head * VALUE_QUADS + quad];
        pool[start + value_offset(slot, quad)] = narrow(value);
    }
}
