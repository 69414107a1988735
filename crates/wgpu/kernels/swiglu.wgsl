// out = silu(gate) * up. A thread has four channels of a row.

@group(0) @binding(0) var<storage, read> both: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) dispatched: vec3u) {
    let at = in_launch(dispatched);
    if at.y < args.stride / 4 {
        let gate = both[(at.x * args.both_stride + args.gate) / 4 + at.y];
        let up = both[(at.x * args.both_stride + args.up) / 4 + at.y];
        // The bound keeps the power finite.
        out[at.x * (args.stride / 4) + at.y] = gate / (1 + exp(min(-gate, vec4(80.0)))) * up;
    }
}
