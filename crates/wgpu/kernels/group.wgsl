// Lists a step's choices of experts in groups of `args.rows` that share an expert, so that a matmul reads each expert
// once for a group. NONE fills the rest. One workgroup does it all. The order within an expert depends on timing,
// and no result depends on it.

@group(0) @binding(0) var<storage, read> routes: array<Entry>;
@group(0) @binding(1) var<storage, read_write> order: array<u32>;

const THREADS = 256u;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> starts: array<u32, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32) {
    let choices = args.size.tokens * args.top_k;
    for (var i = id; i < (choices / args.rows + min(choices, EXPERTS)) * args.rows; i += THREADS) {
        order[i] = NONE;
    }
    for (var expert = id; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var choice = id; choice < choices; choice += THREADS) {
        atomicAdd(&counts[routes[choice].index], 1u);
    }
    workgroupBarrier();
    for (var expert = id; expert < EXPERTS; expert += THREADS) {
        var groups = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            groups += (atomicLoad(&counts[earlier]) + args.rows - 1) / args.rows;
        }
        starts[expert] = groups * args.rows;
    }
    workgroupBarrier();
    storageBarrier();
    for (var choice = id; choice < choices; choice += THREADS) {
        let expert = routes[choice].index;
        order[starts[expert] + atomicSub(&counts[expert], 1u) - 1] = choice;
    }
}
