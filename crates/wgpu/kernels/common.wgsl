// What every kernel starts with. The host puts its constants, its `Args` and the structs of abi.rs before this.

var<immediate> args: Args;

// These stand for the infinities, which a WGSL compiler may assume never occur.
const LOWEST = -3e38f;
const HIGHEST = 3e38f;

const IOTA = vec4u(0, 1, 2, 3);

// A launch with more workgroups in a row than the GPU allows takes several dispatches, and each counts from zero.
fn in_launch(dispatched: vec3u) -> vec3u {
    return vec3(args.size.first_workgroup + dispatched.x, dispatched.yz);
}

fn is_finite(x: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(x) & vec4(0x7fffffffu)) < vec4(0x7f800000u);
}

// Four bf16 values.
fn widen(pairs: vec2u) -> vec4f {
    return bitcast<vec4f>(vec4(pairs.x << 16, pairs.x & 0xffff0000u, pairs.y << 16, pairs.y & 0xffff0000u));
}

// To the nearest bf16, ties to even. What is not finite becomes NaN.
fn narrow(x: vec4f) -> vec2u {
    let bits = bitcast<vec4u>(x);
    let rounded = (bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) >> vec4(16u);
    let halves = select(vec4(0x7fc0u), rounded, is_finite(x));
    return halves.xz | (halves.yw << vec2(16u));
}

// Continues a sum of products, term by term. `dot` would leave the order to the compiler.
fn add_products(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// The higher score, and of equal scores the lower index.
fn precedes(a: Entry, b: Entry) -> bool {
    return a.score > b.score || (a.score == b.score && a.index < b.index);
}
