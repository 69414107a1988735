// Unpacks weights into the registers from which the tensor cores take their left operand.
//
// A slab is 16 channels by SLAB_INPUTS inputs, and belongs to one warp. Lane 4g + q has rows g and g + 8, and of each 8
// inputs the pair 2q and 2q + 1. Each format's header defines:
//
// - Slab, a lane's part of one as it is stored;
// - Unpacker, whose `runs` give its weights as bf16, in eight registers for each 32 inputs. The whole warp uses it together;
// - SHRUNK_BITS. Weights come out SHRUNK times too small, and whoever uses them makes up for that.
//
// Defined per variant: the constants of `SlabFormat`.
#pragma once
#include "common.cuh"

constexpr u32 SLAB_RUNS = SLAB_INPUTS / 32, SLAB_PLANES = SLAB_INPUTS * 2 / LINE;
constexpr u32 BOTH = 0x00010001;

constexpr u32 bf16_power(int exponent) { return (127 + exponent) * (BOTH << 7); }

DEVICE u32 of_row(uint2 rows, u32 half) { return half ? rows.y : rows.x; }

#ifdef LOSSLESS
#include "lossless.cuh"
#else
#include "low_bit.cuh"
#endif

constexpr f32 SHRUNK = 1ull << SHRUNK_BITS;

// A matrix is cut into stripes of STRIPE_CHANNELS. A stripe has its slabs for the first inputs, then those for the next.
constexpr u32 STRIPE_SLABS = STRIPE_CHANNELS / 16, STRIPE_BYTES = STRIPE_SLABS * SLAB_BYTES;

DEVICE const u8* slab_at(Planes matrix, u32 planes, u32 expert, u32 channel, u32 plane) {
    u64 stripe = ((u64)expert * matrix.rows + channel) / STRIPE_CHANNELS;
    u64 before = stripe * div_ceil(planes, SLAB_PLANES) + plane / SLAB_PLANES;
    return matrix.data + before * STRIPE_BYTES + channel / 16 % STRIPE_SLABS * SLAB_BYTES;
}
