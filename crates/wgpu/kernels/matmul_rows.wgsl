// The inputs of a linear op, for matmul.wgsl: each is a row of `x`.

fn input_start(row: u32) -> u32 {
    return row * (args.x_stride / 4) + args.x_column / 4;
}

fn input_quad(start: u32, quad: u32) -> vec4f {
    return x[start + quad];
}

fn gather(start: u32, columns: vec4u) -> vec4f {
    var values: vec4f;
    @unroll for (var i = 0u; i < 4; i++) {
        values[i] = x[start + columns[i] / 4][columns[i] % 4];
    }
    return values;
}
