// out = factor * x * weights^T + bias, for one piece of a matrix or of all experts' matrices. This is what
// matmul_slices.wgsl and matmul_panels.wgsl share. In both, a workgroup computes TILES tiles of 8 channels for a group
// of ROWS rows. matmul_rows.wgsl or matmul_windows.wgsl says what a row's inputs are.
//
// The inputs are cut into runs of 32, and run r belongs to slice r % SLICES. A slice is summed from left to right,
// and then the slices are, from left to right. SLICES depends on the weight's shape alone, so the kernel, TILES and
// ROWS only choose which sums run side by side.

@group(0) @binding(1) var<storage, read> x: array<vec4f>;
@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read> routes: array<Entry>;
@group(0) @binding(4) var<storage, read> order: array<u32>;
@group(0) @binding(5) var<storage, read_write> out: array<f32>;

// A group's row of `out`, or NONE. With experts, a row is a token's choice of one rank.
fn row_of(group: u32, index: u32) -> u32 {
    let row = group * ROWS + index;
    if args.top_k > 0 {
        return select(order[row], row, ROWS == 1);
    }
    let rows = select(args.size.tokens, args.size.picks, args.of_picks > 0) - args.first_row;
    return select(NONE, row, row < min(rows, args.most_rows));
}

// Where that row's inputs start. The group's first row stands in for NONE.
fn start_of(group: u32, index: u32) -> u32 {
    let row = row_of(group, index);
    return input_start(args.first_row + select(row, row_of(group, 0), row == NONE) / args.rows_per_input);
}

fn first_tile_of(group: vec3u) -> u32 {
    if args.top_k > 0 {
        return routes[row_of(group.x, 0)].index * args.tiles + group.y * TILES;
    }
    return group.y * TILES;
}

// `index` and `own_channel` count within the workgroup.
fn store(group: vec3u, index: u32, own_channel: u32, total: f32) {
    let row = row_of(group.x, index);
    let channel = args.first_channel + group.y * TILES * LANES + own_channel;
    if row != NONE {
        out[row * args.out_stride + channel] = fma(total, args.factor, bias[channel]);
    }
}
