// stream = residual + factor * branch, and out = rms_norm(stream) * gain. The first branch, an embedding, has no
// residual. A branch of experts has a row for each rank, and those are added in rank order, each times its share.
// With `selects`, the inputs have a row for each token, and the results one for each pick.
//
// A row of the results has a workgroup. Thread i sums the squares of every 256th quad from the
// i-th on, and the threads' sums meet as reduce.wgsl says.

@group(0) @binding(0) var<storage, read> branch: array<vec4f>;
@group(0) @binding(1) var<storage, read> gain: array<vec4f>;
@group(0) @binding(2) var<storage, read> routes: array<Entry>;
@group(0) @binding(3) var<storage, read> draws: array<Draw>;
@group(0) @binding(4) var<storage, read> residual: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> stream: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> out: array<vec4f>;

fn branch_at(token: u32, i: u32) -> vec4f {
    if args.top_k == 0 {
        return branch[token * (STRIDE / 4) + i];
    }
    var sum = vec4f();
    for (var row = token * args.top_k; row < (token + 1) * args.top_k; row++) {
        sum = fma(vec4(routes[row].score), branch[row * (STRIDE / 4) + i], sum);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    var token = group.x;
    if args.selects > 0 {
        token = draws[group.x].place;
    }
    var values: array<vec4f, EACH>;
    var gains: array<vec4f, EACH>;
    var squares = 0.0;
    @unroll for (var e = 0u; e < EACH; e++) {
        let i = min(e * THREADS + id, STRIDE / 4 - 1);
        let before = select(residual[token * (STRIDE / 4) + i], vec4f(), args.is_first > 0);
        gains[e] = gain[i];
        values[e] = select(vec4f(), fma(vec4(args.factor), branch_at(token, i), before), e * THREADS + id == i);
        squares = add_products(squares, values[e], values[e]);
    }
    let shrink = inverseSqrt(sum_of_all(id, vec4(squares)).x / args.width + args.eps);
    @unroll for (var e = 0u; e < EACH; e++) {
        let i = e * THREADS + id;
        if i < STRIDE / 4 {
            stream[group.x * (STRIDE / 4) + i] = values[e];
            out[group.x * (STRIDE / 4) + i] = values[e] * shrink * gains[e];
        }
    }
}
