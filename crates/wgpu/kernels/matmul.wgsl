// out = factor * x * weights^T + bias, for one piece of a matrix or of experts' matrices. This is what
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

// The slot of a group's expert. It is NONE if the group has no rows, or another piece has that expert.
fn slot_of_group(group: u32) -> u32 {
    let row = row_of(group, 0);
    if row == NONE {
        return NONE;
    }
    if args.top_k == 0 {
        return 0;
    }
    return slot_of(routes[row].index);
}

// The inputs that go with a row of weights' values from `4 * index` on.
fn inputs_for(slot: u32, start: u32, index: u32) -> vec4f {
    if IS_REORDERED == 1 {
        return gather(start, columns_of(slot, index));
    }
    return input_quad(start, index);
}

// `index` and `own_channel` count within the workgroup.
fn store(group: vec3u, index: u32, own_channel: u32, total: f32) {
    let row = row_of(group.x, index);
    let channel = args.first_channel + group.y * TILES * LANES + own_channel;
    if row != NONE {
        out[row * args.out_stride + channel] = fma(total, args.factor, bias[channel]);
    }
}
