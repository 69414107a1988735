// The matmul of matmul.wgsl for few rows, where the slices must run side by side to keep a GPU busy.
//
// A workgroup's threads are 8 lanes by SLICES slices. A thread keeps TILES * ROWS sums in registers: its lane's
// channel of each tile, over its slice of the inputs.

const THREADS = LANES * SLICES;

var<workgroup> partial: array<f32, ROWS * THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let slot = slot_of_group(group.x);
    if slot == NONE {
        return;
    }
    let first_tile = slot * args.tiles + group.y * TILES;
    var starts: array<u32, ROWS>;
    @unroll for (var r = 0u; r < ROWS; r++) {
        starts[r] = start_of(group.x, r);
    }

    var sums: array<array<f32, TILES>, ROWS>;
    for (var run = id / LANES; run < args.runs; run += SLICES) {
        for (var first_part = 0u; first_part < RUN / 8; first_part += AHEAD) {
            var w: array<array<Eight, TILES>, AHEAD>;
            @unroll for (var p = 0u; p < AHEAD; p++) {
                @unroll for (var t = 0u; t < TILES; t++) {
                    w[p][t] = eight(Channel((first_tile + t) * args.tile_quads, id % LANES), run, first_part + p);
                }
            }
            @unroll for (var p = 0u; p < AHEAD; p++) {
                @unroll for (var r = 0u; r < ROWS; r++) {
                    let at = run * (RUN / 4) + 2 * (first_part + p);
                    let input = Eight(inputs_for(slot, starts[r], at), inputs_for(slot, starts[r], at + 1));
                    @unroll for (var t = 0u; t < TILES; t++) {
                        sums[r][t] = add_products(sums[r][t], w[p][t].low, input.low);
                        sums[r][t] = add_products(sums[r][t], w[p][t].high, input.high);
                    }
                }
            }
        }
    }

    @unroll for (var t = 0u; t < TILES; t++) {
        @unroll for (var r = 0u; r < ROWS; r++) {
            partial[r * THREADS + id] = sums[r][t];
        }
        workgroupBarrier();
        add_slices(group, t * LANES + id % LANES, id);
        workgroupBarrier();
    }
}

fn add_slices(group: vec3u, own_channel: u32, id: u32) {
    for (var r = id / LANES; r < ROWS; r += SLICES) {
        var total = 0.0;
        @unroll for (var slice = 0u; slice < SLICES; slice++) {
            total += partial[r * THREADS + slice * LANES + id % LANES];
        }
        store(group, r, own_channel, total);
    }
}
