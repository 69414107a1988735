// One row of an encoder's value, in registers. ROW_LANES threads share it, each with 8 neighbouring channels of every
// 8 * ROW_LANES. A sum over a row runs through each thread's channels in order, and then across the threads.
//
// Defined per variant: WIDTH, ROW_LANES (8, 16, 32, or all 256 of a block).
#pragma once
#include "common.cuh"

constexpr u32 PADDED = (WIDTH + 63) / 64 * 64, EACH = (PADDED / 8 + ROW_LANES - 1) / ROW_LANES * 8;

enum Form { PLANES, PLAIN, WEIGHT };

DEVICE u32 channel_of(u32 i) { return (i / 8 * ROW_LANES + threadIdx.x % ROW_LANES) * 8 + i % 8; }
DEVICE u32 row_in_grid() { return blockIdx.x * (256 / ROW_LANES) + threadIdx.x / ROW_LANES; }

struct Row {
    f32 at[EACH];

    template <class F> DEVICE static Row of(F f) {
        Row row;
        UNROLL for (u32 i = 0; i < EACH; i++) row.at[i] = channel_of(i) < WIDTH ? f(i) : 0;
        return row;
    }

    DEVICE float4 four(u32 i) const { return {at[i], at[i + 1], at[i + 2], at[i + 3]}; }
    DEVICE void set_four(u32 i, float4 v) { at[i] = v.x, at[i + 1] = v.y, at[i + 2] = v.z, at[i + 3] = v.w; }

    DEVICE f32 mean() const {
        f32 sum = 0;
        UNROLL for (u32 i = 0; i < EACH; i++) sum += at[i];
        if constexpr (ROW_LANES > 32) return across_block(sum, Sum()) / WIDTH;
        else return across_lanes<ROW_LANES>(sum, Sum()) / WIDTH;
    }
};

// A row from an expression in i. Its padding is zero.
#define ROW(...) Row::of([&](u32 i) { return __VA_ARGS__; })

template <Form FORM> DEVICE Row load(const Operand& from, u32 index) {
    Row row;
    UNROLL for (u32 i = 0; i < EACH; i += 8) {
        u32 channel = channel_of(i);
        if constexpr (FORM == PLANES) {
            uint4 v = channel < PADDED ? fresh<uint4>(at(from.planes, index, channel * 2)) : uint4{};
            row.set_four(i, unpack_bf16({v.x, v.y})), row.set_four(i + 4, unpack_bf16({v.z, v.w}));
        } else {
            const f32* plain = from.plain + (u64)index * WIDTH;
            UNROLL for (u32 j = 0; j < 8; j += 4) {
                bool is_cached = FORM == WEIGHT && WIDTH % 4 == 0 && channel + j < WIDTH;
                row.set_four(i + j, is_cached ? constant<float4>(plain + channel + j) : fresh_four(plain, channel + j, WIDTH));
            }
        }
    }
    return row;
}

template <Form FORM> DEVICE void store(const Operand& to, u32 index, const Row& row) {
    UNROLL for (u32 i = 0; i < EACH; i += 8) {
        u32 channel = channel_of(i);
        f32* plain = to.plain + (u64)index * WIDTH + channel;
        if constexpr (FORM == PLANES) {
            uint2 low = pack_bf16(row.four(i)), high = pack_bf16(row.four(i + 4));
            if (channel < PADDED) *(uint4*)at(to.planes, index, channel * 2) = {low.x, low.y, high.x, high.y};
        } else if constexpr (WIDTH % 4 == 0) {
            UNROLL for (u32 j = 0; j < 8; j += 4) store_if(channel + j < WIDTH, plain + j, row.four(i + j));
        } else {
            UNROLL for (u32 j = 0; j < 8; j++) if (channel + j < WIDTH) plain[j] = row.at[i + j];
        }
    }
}
