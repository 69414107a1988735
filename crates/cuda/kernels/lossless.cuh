// Unpacks bf16 weights from 12 bits each, exactly. It is part of slab.cuh, and src/memory/lossless.rs writes the slabs.
//
// A code is a bf16 number whose upper four bits of exponent are zero, and its weight is that times a power of two: the
// step, of which each row of a slab has one. So codes reach 15 binades down from the row's largest weight, and zero. A
// weight that no code gives is an escape. Its code is zero, and it is listed apart. A slab with more than LISTED_ESCAPES
// is wide: its steps are 1, and the four missing bits of each weight lie elsewhere in memory.
//
// | Section    | Layout                                                                                                 |
// |------------|--------------------------------------------------------------------------------------------------------|
// | Low bytes  | [half][2][lane][run]. A word has those of two pairs, and their bytes alternate                         |
// | High bytes | [half][lane][run]. A word has those of the first two pairs, and those of the others rotated right by 4 |
// | Steps      | [g][half], as exponents                                                                                |
// | Notes      | A bit for each run with an escape, and WIDE_SLAB. Then the escapes, or a gap and the wide bits' address |
// | An escape  | From the lowest bit: the weight, its place in its pair, its register of the lane's 32, and the lane    |
// | Wide bits  | [run][lane][half]. A word has those of four pairs, each rotated right by 4 more than the one before    |
#pragma once

constexpr u32 SHRUNK_BITS = 0;

struct Slab {
    uint4 words[6], notes;
    u32 steps[2];
    // Those of the first two runs. A slab is read while the tensor cores have the one before, which hides this work too.
    u32 early_codes[16];

    DEVICE Slab(const u8* from) {
        UNROLL for (u32 i = 0; i < 6; i++) words[i] = ((const uint4*)from)[32 * i + lane_id()];
        notes = *(const uint4*)(from + LOSSLESS_NOTES_AT);
        UNROLL for (u32 half = 0; half < 2; half++) steps[half] = from[LOSSLESS_STEPS_AT + lane_id() / 4 * 2 + half] * (BOTH << 7);
        UNROLL for (u32 i = 0; i < 16; i++) early_codes[i] = codes(i);
    }

    DEVICE u32 word(u32 index, u32 run) const {
        const uint4 four = words[index];
        return run == 0 ? four.x : run == 1 ? four.y : run == 2 ? four.z : four.w;
    }

    // Those of one of the lane's 32 registers.
    DEVICE u32 codes(u32 index) const {
        const u32 half = index % 2, pair = index / 2 % 4, run = index / 8;
        const u32 low = word(2 * half + pair / 2, run), high = word(4 + half, run);
        const u32 own = (pair < 2 ? high : __funnelshift_l(high, high, 4)) & 0x87878787;
        return permute(low, own, pair % 2 ? 0x7351 : 0x6240);
    }
};

struct Unpacker {
    Slab slab;

    DEVICE Unpacker(const Slab& stored) : slab(stored) {}

    template <u32 RUNS> DEVICE void runs(u32 first, u32* to) const {
        // A vote tells the compiler that the warp branches as one.
        const bool has_escapes = __any_sync(FULL_WARP, slab.notes.x & ((1 << RUNS) - 1) << first);
        UNROLL for (u32 i = 0; i < 8 * RUNS; i++) {
            const u32 index = 8 * first + i;
            to[i] = mul_bf16(index < 16 ? slab.early_codes[index] : slab.codes(index), slab.steps[i % 2]);
        }
        if (__builtin_expect(!has_escapes, true)) return;
        if (__any_sync(FULL_WARP, slab.notes.x & WIDE_SLAB)) widen<RUNS>(first, to);
        else add_escapes<RUNS>(first, to);
    }

    template <u32 RUNS> DEVICE void add_escapes(u32 first, u32* to) const {
        static_assert(LISTED_ESCAPES == 3);
        u32 escape = slab.notes.y, second = slab.notes.z, third = slab.notes.w;
        ROLLED do {
            const u32 index = (escape >> 17) - (32 * lane_id() + 8 * first), bits = (escape & 0xffff) << (escape >> 12 & 16);
            // Tests of a word's bits take far fewer instructions than comparisons do.
            const u32 chosen = __funnelshift_lc(0, 1, index);
            UNROLL for (u32 i = 0; i < 8 * RUNS; i++) {
                asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p or.b32 %0, %0, %2; }" : "+r"(to[i]) : "r"(chosen & 1 << i), "r"(bits));
            }
            escape = second, second = third, third = 0;
        } while (__any_sync(FULL_WARP, escape));
    }

    template <u32 RUNS> DEVICE void widen(u32 first, u32* to) const {
        const uint2* wide = (const uint2*)((u64)slab.notes.w << 32 | slab.notes.z);
        UNROLL for (u32 i = 0; i < 8 * RUNS; i++) {
            const u32 word = of_row(constant<uint2>(wide + 32 * (first + i / 8) + lane_id()), i % 2);
            to[i] |= __funnelshift_l(word, word, i / 2 % 4 * 4) & 0x78007800;
        }
    }
};
