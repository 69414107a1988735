// What becomes of a tile's sums, in the matmuls whose weights are planes.
//
// Defined per variant: what tiles.cuh needs, TILE_N (channels), EPILOGUE, ACTIVATION, OPERANDS, BIAS.
#pragma once
#include "activations.cuh"
#include "residual.cuh"
#include "tiles.cuh"

// Finishes 16 rows of a tile in one warp. It is made before the sums, so that its loads overlap them.
struct Epilogue {
    static constexpr u32 GROUPS = TILE_N / 16;
    // Groups of the residual stream in flight: more hides more latency, and takes 8 registers each.
    static constexpr u32 AHEAD = GROUPS < 4 ? GROUPS : 4;

    const GemmArgs& a;
    const f32 *scales, *bias;
    u32 row, first_channel, channel;
    bool live[2];
    u64 squares[2];
    f32 row_scale[2];
    float4 addends[AHEAD][2];

    DEVICE Epilogue(const GemmArgs& a, const Tile& tile, u32 warp) : a(a) {
        u32 in_tile = warp * 16 + lane_id() / 4;
        scales = a.weight_scales + (u64)tile.expert * a.channels;
        bias = tile.bias(a);
        row = tile.row + in_tile;
        first_channel = tile.channel;
        // The mask changes nothing, but tells the compiler which bits of later addresses it can work out.
        channel = tile.channel & ~((TILE_N & -TILE_N) - 1u) | lane_id() % 4 * 4;
        UNROLL for (u32 half = 0; half < 2; half++) {
            live[half] = in_tile + 8 * half < tile.rows;
            squares[half] = is_normed() && live[half] ? fresh<u64>(a.squares + row + 8 * half) : 0;
            row_scale[half] = OPERANDS != BF16 && live[half] ? fresh<f32>(a.row_scales + row + 8 * half) : 1;
        }
        if (u32 line = tile.channel + lane_id() * 16; lane_id() < GROUPS && line < a.channels) {
            if (EPILOGUE == ADD_TO_RESIDUAL) prefetch(a.residual.gain + line);
            if (OPERANDS == FP8) prefetch(scales + line);
            if (BIAS) prefetch(bias + line);
        }
        if (EPILOGUE == ADD_TO_RESIDUAL) {
            UNROLL for (u32 group = 0; group < AHEAD; group++) load_residual(group);
        }
    }

    DEVICE bool is_normed() const { return EPILOGUE != ADD_TO_RESIDUAL && a.squares; }

    DEVICE bool has(u32 group, u32 half) const { return live[half] & first_channel + 16 * group < a.channels; }

    DEVICE void load_residual(u32 group) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            const f32* from = residual_at(a.residual, row, channel + 16 * group) + 8 * half * 16;
            addends[group % AHEAD][half] = fresh_if(has(group, half), from);
        }
    }

    DEVICE float4 value(const f32 (&sums)[TILE_N / 2], u32 group, u32 half) const {
        float4 v = four_channels(sums, group, half) * row_scale[half];
        if (OPERANDS == FP8) v = v * constant<float4>(scales + channel + 16 * group);
        return BIAS ? v + constant<float4>(bias + channel + 16 * group) : v;
    }

    DEVICE void finish(const f32 (&sums)[TILE_N / 2]) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            if (is_normed()) row_scale[half] *= inverse_rms(squares[half], a.inverse_width, a.eps);
        }
        UNROLL for (u32 group = 0; group < GROUPS; group += EPILOGUE == GATED ? 2 : 1) {
            UNROLL for (u32 half = 0; half < 2; half++) store(sums, group, half);
            if (EPILOGUE == ADD_TO_RESIDUAL && group + AHEAD < GROUPS) load_residual(group + AHEAD);
        }
        if (EPILOGUE == ADD_TO_RESIDUAL) {
            UNROLL for (u32 half = 0; half < 2; half++) {
                u64 total = across_lanes<4>(squares[half], Sum());
                if (live[half] && lane_id() % 4 == 0) atomicAdd(a.residual.squares + row + 8 * half, total);
            }
        }
    }

    DEVICE void store(const f32 (&sums)[TILE_N / 2], u32 group, u32 half) {
        u32 below = 8 * half, c = channel + 16 * group;
        bool wanted = has(group, half);
        float4 v = value(sums, group, half);
        if constexpr (EPILOGUE == STORE_BF16) {
            store_if(wanted, at(a.out, row, c * 2) + below * LINE, pack_bf16(activate<ACTIVATION>(v)));
        } else if constexpr (EPILOGUE == STORE_F32) {
            store_if(wanted, a.logits + (u64)(row + below) * a.logits_stride + channel + 16 * group, v * a.factor);
        } else if constexpr (EPILOGUE == GATED) {
            // The weight has 16 gate rows, then their 16 up rows.
            float4 product = gated<ACTIVATION>(v, value(sums, group + 1, half), a.clamp);
            store_if(wanted, at(a.out, row, (c / 32 * 16 + c % 16) * 2) + below * LINE, pack_bf16(product));
        } else {
            float4 sum = fma4(v, a.factor, addends[group % AHEAD][half]);
            squares[half] += write_residual(wanted, a.residual, row, below, c, sum);
        }
    }
};
