// The noise of the program crate's sampler. A 64-bit number is its low word and its high word.

fn times(a: vec2u, b: vec2u) -> vec2u {
    let parts = vec4(a.x & 0xffff, a.x >> 16, a.x & 0xffff, a.x >> 16) * vec4(vec2(b.x & 0xffff), vec2(b.x >> 16));
    let middle = (parts.x >> 16) + (parts.y & 0xffff) + (parts.z & 0xffff);
    return vec2(a.x * b.x, parts.w + (parts.y >> 16) + (parts.z >> 16) + (middle >> 16) + a.x * b.y + a.y * b.x);
}

// x ^ x >> by
fn stir(x: vec2u, by: u32) -> vec2u {
    return x ^ vec2(x.x >> by | x.y << (32 - by), x.y >> by);
}

fn mix_64(x: vec2u) -> vec2u {
    let once = times(stir(x, 30), vec2(0x1ce4e5b9u, 0xbf58476du));
    return stir(times(stir(once, 27), vec2(0x133111ebu, 0x94d049bbu)), 31);
}

fn noise_key(seed: vec2u, position: u32) -> vec2u {
    let mixed = mix_64(seed);
    let sum = mixed + times(vec2(position + 1, 0), vec2(0x7f4a7c15u, 0x9e3779b9u));
    return mix_64(sum + vec2(0, u32(sum.x < mixed.x)));
}

fn mix_32(x: vec4u) -> vec4u {
    let once = (x ^ (x >> vec4(16u))) * 0x85ebca6bu;
    let twice = (once ^ (once >> vec4(13u))) * 0xc2b2ae35u;
    return twice ^ (twice >> vec4(16u));
}

fn gumbel(key: vec2u, tokens: vec4u) -> vec4f {
    let bits = mix_32(mix_32(tokens ^ vec4(key.x)) + key.y);
    let u = min((vec4f(bits) + 0.5) * 0x1p-32f, vec4(1 - 0x1p-24f));
    // A GPU's logarithm is imprecise near 1, which is where the winners are. There, -ln(1 - u) is 2 * atanh(z).
    let z = u / (2 - u);
    let series = 2 * z * (1 + z * z * (1.0 / 3 + z * z * (0.2 + z * z / 7)));
    return -log(select(-log(1 - u), series, u < vec4(0.25)));
}
