// How attention's blocks of keys are put together, in attention.wgsl and in merge.wgsl alike.

// Four channels of attention over some keys. A key's share is 2 ^ (score - top), and `top` is a whole number, so
// moving to another top is exact.
struct Attended {
    top: f32,
    shares: f32,
    sums: vec4f,
}

const NOTHING = Attended(LOWEST, 0, vec4f());

// For a whole number that is not positive.
fn power_of_two(exponent: f32) -> f32 {
    return bitcast<f32>(u32(max(exponent + 127, 0)) << 23);
}

fn fold(left: Attended, right: Attended) -> Attended {
    let top = max(left.top, right.top);
    let a = power_of_two(left.top - top);
    let b = power_of_two(right.top - top);
    return Attended(top, fma(left.shares, a, right.shares * b), fma(left.sums, vec4(a), right.sums * b));
}

fn mean(all: Attended) -> vec4f {
    return all.sums * (1 / all.shares);
}

fn first_key(position: u32) -> u32 {
    return position + 1 - min(position + 1, args.window);
}
