// If a row's pooled tokens are together likelier than any other token, rules the others out, as the runtime crate's
// sampler defines it. It changes the scores that adjust.wgsl left.
//
// A draw has a workgroup. Thread i sums the mass of every 256th pooled token from the i-th on, and the threads' sums meet
// as reduce.wgsl says.

@group(0) @binding(0) var<storage, read> draws: array<Draw>;
// For each row, its first pooled token or NONE.
@group(0) @binding(1) var<storage, read> pooled_from: array<u32>;
@group(0) @binding(2) var<storage, read_write> logits: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let draw = draws[args.first_pick + group.x];
    let first = pooled_from[draw.row];
    if draw.given != NONE || first >= args.vocab {
        return;
    }
    let scores = args.scores + group.x * args.stride;
    var own_best = LOWEST;
    for (var token = id; token < first; token += THREADS) {
        own_best = max(own_best, logits[scores + token]);
    }
    let best = first_of_all(id, Entry(own_best, id)).score;
    // A spoilt draw must stay so.
    if abs(best) >= HIGHEST {
        return;
    }
    var mass = 0.0;
    for (var token = first + id; token < args.vocab; token += THREADS) {
        // The bound keeps the power finite. A token that reaches it decides the matter by itself.
        let score = logits[scores + token];
        mass += select(0.0, exp(min(score - best, 1.0)), score > LOWEST);
    }
    if sum_of_all(id, vec4(mass)).x > 1 {
        for (var token = id; token < first; token += THREADS) {
            logits[scores + token] = LOWEST;
        }
    }
}
