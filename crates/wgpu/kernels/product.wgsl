// out = factor * x * weights^T + bias, for one piece of a matrix or of all experts' matrices.
//
// A workgroup computes TILES tiles of 8 channels for ROWS rows. Its threads are 8 lanes by SLICES slices. A thread
// keeps TILES * ROWS sums in registers: its lane's channel of each tile, over its slice of the inputs.
//
// The inputs are cut into runs of 32, and run r belongs to slice r % SLICES. A slice is summed from left to right,
// and then the slices are, from left to right. SLICES depends on the weight's shape alone, so TILES and ROWS only
// choose which sums run side by side.

@group(0) @binding(1) var<storage, read> x: array<vec4f>;
@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read> routes: array<Entry>;
@group(0) @binding(4) var<storage, read> order: array<u32>;
@group(0) @binding(5) var<storage, read_write> out: array<f32>;

const THREADS = LANES * SLICES;

var<workgroup> partial: array<f32, ROWS * THREADS>;

// A group's row of `out`, or NONE. With experts, a row is a token's choice of one rank.
fn row_of(group: u32, index: u32) -> u32 {
    let row = group * ROWS + index;
    if args.top_k > 0 {
        return select(order[row], row, ROWS == 1);
    }
    let rows = select(args.size.tokens, args.size.picks, args.of_picks > 0) - args.first_row;
    return select(NONE, row, row < min(rows, args.most_rows));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) id: u32) {
    let first_row = row_of(group.x, 0);
    if first_row == NONE {
        return;
    }
    var first_tile = group.y * TILES;
    if args.top_k > 0 {
        first_tile += routes[first_row].index * args.tiles;
    }
    var starts: array<u32, ROWS>;
    @unroll for (var r = 0u; r < ROWS; r++) {
        let row = row_of(group.x, r);
        starts[r] = (args.first_row + select(row, first_row, row == NONE) / args.rows_per_input) * (args.x_stride / 4);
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
                    let at = starts[r] + run * (RUN / 4) + 2 * (first_part + p);
                    let input = Eight(x[at], x[at + 1]);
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
        add_slices(group.x, args.first_channel + (group.y * TILES + t) * LANES + id % LANES, id);
        workgroupBarrier();
    }
}

fn add_slices(group: u32, channel: u32, id: u32) {
    for (var r = id / LANES; r < ROWS; r += SLICES) {
        var total = 0.0;
        @unroll for (var slice = 0u; slice < SLICES; slice++) {
            total += partial[r * THREADS + slice * LANES + id % LANES];
        }
        let row = row_of(group, r);
        if row != NONE {
            out[row * args.out_stride + channel] = fma(total, args.factor, bias[channel]);
        }
    }
}
