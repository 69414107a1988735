// The inputs of a convolution, for matmul.wgsl: each is the rows of `x` that a window covers, laid end to end. They are
// gathered as they are read, since a copy would be as many times the size of `x` as a window has taps.

// For each place of the window, each tap's row of `x`. Padding is NONE.
@group(0) @binding(6) var<storage, read> covered: array<u32>;

fn input_start(row: u32) -> u32 {
    return row * args.taps;
}

fn input_quad(start: u32, quad: u32) -> vec4f {
    return gather(start, 4 * quad + IOTA);
}

fn gather(start: u32, columns: vec4u) -> vec4f {
    var values = vec4f();
    @unroll for (var i = 0u; i < 4; i++) {
        let tap = columns[i] / args.x_width;
        let row = covered[start + min(tap, args.taps - 1)];
        if tap < args.taps && row != NONE {
            let at = row * args.x_stride + args.x_column + columns[i] % args.x_width;
            values[i] = x[at / 4][at % 4];
        }
    }
    return values;
}
