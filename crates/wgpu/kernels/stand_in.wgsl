// Overwrites a token's embedding with the vector that stands in for it, if it has one. A token has a workgroup.

@group(0) @binding(0) var<storage, read> has_vector: array<u32>;
@group(0) @binding(1) var<storage, read> vectors: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> out: array<vec4f>;

const THREADS = 256u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let start = group.x * (args.stride / 4);
    for (var i = id; i < args.stride / 4 && has_vector[group.x] > 0; i += THREADS) {
        out[start + i] = vectors[start + i];
    }
}
