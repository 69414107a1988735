// The inputs of a linear op, for matmul.wgsl: each is a row of `x`.

fn input_start(row: u32) -> u32 {
    return row * (args.x_stride / 4) + args.x_column / 4;
}

fn input_quad(start: u32, quad: u32) -> vec4f {
    return x[start + quad];
}
