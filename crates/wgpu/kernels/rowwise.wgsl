// What the generated kernels for runs of row-wise ops share. lower/row_kernel.rs writes their `main`.
//
// A row of WIDTH channels is cut into segments of SEGMENT, and a workgroup has one. In a kernel with norms, a segment is
// what they sum over. Thread i keeps EACH channels of every value in registers: every 256th from the i-th on. It sums
// them from left to right, and the threads' sums meet as reduce.wgsl says.

// A thread's e-th channel. One that would lie past its segment or its row is the last of that instead.
fn channel(segment: u32, id: u32, e: u32) -> u32 {
    return min(segment * SEGMENT + min(e * THREADS + id, SEGMENT - 1), WIDTH - 1);
}

fn is_own(segment: u32, id: u32, e: u32) -> bool {
    return e * THREADS + id < SEGMENT && segment * SEGMENT + e * THREADS + id < WIDTH;
}

// Whether a thread fills channel WIDTH + id of a result with zero.
fn is_padding(segment: u32, id: u32) -> bool {
    return segment == 0 && WIDTH + id < STRIDE;
}

// The bound keeps the power finite.
fn sigmoid(x: f32) -> f32 {
    return 1 / (1 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x / (1 + exp(min(-x, 80.0)));
}

// The built-in one may overflow to NaN for a large argument.
fn safe_tanh(x: f32) -> f32 {
    let power = exp(-2 * abs(x));
    return sign(x) * (1 - power) / (1 + power);
}

fn gelu_tanh(x: f32) -> f32 {
    return x / 2 * (1 + safe_tanh(0.7978845608 * (x + 0.044715 * x * x * x)));
}

// WGSL has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is off by 1.5e-7 at most.
fn gelu(x: f32) -> f32 {
    let z = abs(x) * 0.7071067812;
    let t = 1 / (1 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = series * exp(-z * z) / 2;
    return x * select(1 - tail, tail, x < 0);
}

// The channel that a rope pairs with c, which is the i-th of its head.
fn partner(c: u32, i: u32, pairs: u32) -> u32 {
    if i >= 2 * pairs {
        return c;
    }
    return select(c - pairs, c + pairs, i < pairs);
}

fn rotate(own: f32, other: f32, cosine: f32, sine: f32, i: u32, pairs: u32) -> f32 {
    if i >= 2 * pairs {
        return own;
    }
    return own * cosine + select(other, -other, i < pairs) * sine;
}
