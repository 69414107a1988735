// Each token's best experts and their shares. A token has a workgroup, and an expert's rank is the number that precede
// it. The softmax's sum is over the experts that count, as reduce.wgsl says.

@group(0) @binding(0) var<storage, read> logits: array<f32>;
@group(0) @binding(1) var<storage, read_write> routes: array<Entry>;

var<workgroup> scores: array<f32, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let start = group.x * args.stride + args.column;
    for (var expert = id; expert < EXPERTS; expert += THREADS) {
        // Even a token of NaN must have an expert at every rank.
        let logit = logits[start + expert];
        scores[expert] = select(LOWEST, logit, is_finite(vec4(logit)).x);
    }
    workgroupBarrier();
    var sum = 0.0;
    var chosen: array<Entry, EACH>;
    @unroll for (var e = 0u; e < EACH; e++) {
        let expert = e * THREADS + id;
        chosen[e].index = NONE;
        if expert < EXPERTS {
            var rank = 0u;
            var best = LOWEST;
            for (var other = 0u; other < EXPERTS; other++) {
                rank += u32(precedes(Entry(scores[other], other), Entry(scores[expert], expert)));
                best = max(best, scores[other]);
            }
            chosen[e] = Entry(exp(logits[start + expert] - best), rank);
            sum += select(0.0, chosen[e].score, args.normalize == 0 || rank < args.top_k);
        }
    }
    let total = sum_of_all(id, vec4(sum)).x;
    @unroll for (var e = 0u; e < EACH; e++) {
        if chosen[e].index < args.top_k {
            routes[group.x * args.top_k + chosen[e].index] = Entry(chosen[e].score / total, e * THREADS + id);
        }
    }
}
