// Reads weights in the layout that plan/weights.rs defines. Every value comes out exactly as the checkpoint means it.

@group(0) @binding(0) var<storage, read> weights: array<vec4u>;

struct Eight {
    low: vec4f,
    high: vec4f,
}

// One channel of a tile: where the tile starts, and the channel's place in it.
struct Channel {
    tile: u32,
    lane: u32,
}

fn quad(channel: Channel, run: u32, index: u32) -> vec4u {
    return weights[channel.tile + (run * QUADS + index) * LANES + channel.lane];
}

// A word of the block that holds a run.
fn side_word(channel: Channel, run: u32, index: u32) -> u32 {
    let word = (run / BLOCK_RUNS * SIDE_WORDS + index) * LANES + channel.lane;
    return weights[channel.tile + args.runs * QUADS * LANES + word / 4][word % 4];
}

fn fields(word: u32, bits: u32) -> vec4u {
    return (vec4(word) >> (IOTA * bits)) & vec4((1u << bits) - 1);
}

// The values of a run from `8 * part` on.
fn eight(channel: Channel, run: u32, part: u32) -> Eight {
    if BITS == 32 {
        return Eight(bitcast<vec4f>(quad(channel, run, 2 * part)), bitcast<vec4f>(quad(channel, run, 2 * part + 1)));
    }
    if BITS == 16 {
        let pairs = quad(channel, run, part);
        if IS_F16 == 0 {
            return Eight(widen(pairs.xy), widen(pairs.zw));
        }
        let low = vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
        return Eight(low, vec4(unpack2x16float(pairs.z), unpack2x16float(pairs.w)));
    }

    var low: vec4u;
    var high: vec4u;
    if BITS == 8 {
        let bytes = quad(channel, run, part / 2);
        low = fields(bytes[part % 2 * 2], 8);
        high = fields(bytes[part % 2 * 2 + 1], 8);
    } else {
        let nibbles = quad(channel, run, 0)[part];
        low = fields(nibbles, 4);
        high = fields(nibbles >> 16, 4);
    }
    if TOP_BITS > 0 {
        let bit = (run % BLOCK_RUNS * RUN + 8 * part) * TOP_BITS;
        let tops = side_word(channel, run, 1 + BLOCK_RUNS / 2 + bit / 32) >> (bit % 32);
        low |= fields(tops, TOP_BITS) << vec4(4u);
        high |= fields(tops >> (4 * TOP_BITS), TOP_BITS) << vec4(4u);
    }

    let scales = unpack2x16float(side_word(channel, run, 0));
    var scale = scales.x;
    var offset = 0.0;
    if BLOCK_RUNS > 1 {
        let factors = vec4f(unpack4xI8(side_word(channel, run, 1 + run % BLOCK_RUNS / 2) >> (run % 2 * 16)));
        scale *= select(factors.x, factors.y, ZERO > 0 && part >= 2);
        offset = select(0.0, scales.y * factors.y, ZERO == 0);
    }
    return Eight(scale * (vec4f(low) - f32(ZERO)) - offset, scale * (vec4f(high) - f32(ZERO)) - offset);
}
