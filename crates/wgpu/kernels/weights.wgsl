// Reads weights in the layout that plan/weights.rs and plan/piece.rs define. Every value comes out exactly as the
// checkpoint means it.
//
// BITS, QUADS            Of a float or a code, and the quads of a run.
// IS_F16                 Whether floats or scales of 16 bits are f16, and not bf16.
// BLOCK_RUNS, SIDE_WORDS Of a block. Its factors start at the word FACTORS_AT, and its codes' TOP_BITS at TOPS_AT.
// SCALE_BITS             16 or 32. The block's zero point follows if ZERO_BYTES is 1, and its offset if that is 2.
// ZERO                   The code that stands for 0 in every block, or else 0.
// PARTS, FACTORS         A run has this many parts, each with this many factors. They are E4M3 if IS_FP8, or else i8.
// PER_UNIT, LEVELS_N     Unless the first is 0, a code chooses a signed byte of these words, which is divided by it.
// SLOT_QUADS             Of the piece's slots. It is 0 if the piece has all experts.
// IS_REORDERED           Whether a row's values are in the order that `columns_of` gives.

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

// Which of the piece's experts this one of the layer's is, or NONE.
fn slot_of(expert: u32) -> u32 {
    if SLOT_QUADS == 0 {
        return expert;
    }
    return weights[args.tables_at + expert / 4][expert % 4];
}

// The columns of a row's values from `4 * index` on, if the piece is reordered.
fn columns_of(slot: u32, index: u32) -> vec4u {
    return weights[args.tables_at + SLOT_QUADS + slot * args.runs * (RUN / 4) + index];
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

fn levels(codes: vec4u) -> vec4f {
    if PER_UNIT == 0 {
        return vec4f(codes);
    }
    let is_odd = (codes & vec4(4u)) != vec4(0u);
    let first = select(vec4(LEVELS_0), vec4(LEVELS_1), is_odd);
    let second = select(vec4(LEVELS_2), vec4(LEVELS_3), is_odd);
    let on_top = select(first, second, codes >= vec4(8u)) << (24 - 8 * (codes & vec4(3u)));
    return vec4f(bitcast<vec4i>(on_top) >> vec4(24u)) * (1.0 / f32(max(PER_UNIT, 1u)));
}

// The factor in the low byte.
fn factor(byte: u32) -> f32 {
    if IS_FP8 == 0 {
        return f32(bitcast<i32>(byte << 24) >> 24);
    }
    // Not through f16, whose subnormals a device may flush.
    let magnitude = byte & 0x7f;
    let value = select(bitcast<f32>((magnitude << 20) + (120u << 23)), f32(magnitude) / 512.0, magnitude < 8);
    return select(value, -value, (byte & 0x80) != 0);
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
        let tops = side_word(channel, run, TOPS_AT + bit / 32) >> (bit % 32);
        low |= fields(tops, TOP_BITS) << vec4(4u);
        high |= fields(tops >> (4 * TOP_BITS), TOP_BITS) << vec4(4u);
    }

    let header = side_word(channel, run, 0);
    var scale = select(bitcast<f32>(header << 16), unpack2x16float(header).x, IS_F16 == 1);
    var zero = f32(ZERO);
    var offset = 0.0;
    if SCALE_BITS == 32 {
        scale = bitcast<f32>(header);
    }
    if ZERO_BYTES > 0 {
        let stored = side_word(channel, run, SCALE_BITS / 32) >> (SCALE_BITS % 32);
        zero = select(0.0, f32(stored), ZERO_BYTES == 1);
        offset = select(0.0, unpack2x16float(stored).x, ZERO_BYTES == 2);
    }
    if FACTORS > 0 {
        let byte = (run % BLOCK_RUNS * PARTS + part * PARTS / 4) * FACTORS;
        let own = side_word(channel, run, FACTORS_AT + byte / 4) >> (byte % 4 * 8);
        scale *= factor(own);
        if FACTORS == 2 {
            offset *= factor(own >> 8);
        }
    }
    return Eight(scale * (levels(low) - zero) - offset, scale * (levels(high) - zero) - offset);
}
