// What becomes of a tile's sums, in the matmuls whose weights are planes.
//
// Defined per variant: what tiles.cuh and adapters.cuh need, TILE_N (channels), EPILOGUE, ACTIVATION, OPERANDS, BIAS.
#pragma once
#include "activations.cuh"
#include "adapters.cuh"
#include "residual.cuh"
#include "tiles.cuh"

// Finishes 16 rows of a tile in one warp. It is made before the sums, so that its loads overlap them.
struct Epilogue {
    static constexpr u32 GROUPS = TILE_N / 16;
    // Groups of the residual stream in flight: more hides more latency, and takes 8 registers each.
    static constexpr u32 AHEAD = GROUPS < 4 ? GROUPS : 4;
    // The same for the groups of an update.
    static constexpr u32 UPDATED_AT_ONCE = 4;
    // The groups of a gated weight take turns between two parts of an update, which are added together.
    static constexpr u32 SIDES = EPILOGUE == GATED ? 2 : 1;
    // An update has neither of FP8's scales, so those are applied before it is added.
    static constexpr bool SCALES_EARLY = ADAPTERS && OPERANDS != BF16;

    const GemmArgs& a;
    const f32 *scales, *bias;
    u32 row, first_channel, channel;
    bool live[2];
    u64 squares[2];
    f32 row_scale[2];
    float4 addends[AHEAD][2];
    // For adapters. Lane i has the part of group i, or NONE.
    u32 expert, part, uses[2];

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
            uses[half] = ADAPTERS && live[half] ? fresh<u32>(a.shrunk.uses + row + 8 * half) : 0;
        }
        expert = tile.expert, part = NONE;
        if (u32 line = tile.channel + lane_id() * 16; lane_id() < GROUPS && line < a.channels) {
            if (EPILOGUE == ADD_TO_RESIDUAL) prefetch(a.residual.gain + line);
            if (OPERANDS == FP8) prefetch(scales + line);
            if (BIAS) prefetch(bias + line);
            if (ADAPTERS) part = EPILOGUE == GATED ? 0 : part_of(a.updates, line);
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

    DEVICE float4 scaled(const f32 (&sums)[TILE_N / 2], u32 group, u32 half) const {
        float4 v = four_channels(sums, group, half) * row_scale[half];
        return OPERANDS == FP8 ? v * constant<float4>(scales + channel + 16 * group) : v;
    }

    DEVICE float4 value(const f32 (&sums)[TILE_N / 2], u32 group, u32 half) const {
        float4 v = SCALES_EARLY ? four_channels(sums, group, half) : scaled(sums, group, half);
        return BIAS ? v + constant<float4>(bias + channel + 16 * group) : v;
    }

    // Adds a chunk of one part of an update to the groups that have their bits in `groups`, in the rows that are `wanted`.
    DEVICE void add_chunk(f32 (&sums)[TILE_N / 2], const Update& update, u32 chunk, u32 part, u32 groups, const bool (&wanted)[2], const f32 (&factors)[2]) const {
        u32 rows[SIDES][4];
        UNROLL for (u32 side = 0; side < SIDES; side++) {
            const u8* shrunk = shrunk_at(a.updates, a.shrunk, chunk, part + side, row - lane_id() / 4) + own_ranks();
            const uint2 upper = fresh_pair_if(wanted[0], shrunk), lower = fresh_pair_if(wanted[1], shrunk + 8 * RANK_BYTES);
            rows[side][0] = upper.x, rows[side][1] = lower.x, rows[side][2] = upper.y, rows[side][3] = lower.y;
        }
        const u8* b = update.b(chunk, first_channel) + own_ranks();
        UNROLL for (u32 first = 0; first < GROUPS; first += UPDATED_AT_ONCE) {
            // This branch also keeps the assembler from starting all the loads at once.
            if ((groups >> first & (1 << UPDATED_AT_ONCE) - 1) == 0) continue;
            UNROLL for (u32 group = first; group < min(first + UPDATED_AT_ONCE, GROUPS); group++) {
                const bool has_part = groups >> group & 1;
                const uint2 left = constant_pair_if(has_part, b + 16 * group * RANK_BYTES);
                const uint2 right = constant_pair_if(has_part, b + (16 * group + 8) * RANK_BYTES);
                f32 products[8] = {};
                mma_16x16(products, rows[group % SIDES], {left.x, left.y, right.x, right.y});
                UNROLL for (u32 i = 0; i < 8; i++) {
                    f32& sum = sums[8 * group + i];
                    sum = has_part & wanted[i / 2 % 2] ? fmaf(products[i], factors[i / 2 % 2], sum) : sum;
                }
            }
        }
    }

    // Visits the updates that the warp's rows have, each with its chunks and with whether this thread's rows have it.
    template <class Visit> DEVICE void each_update(Visit visit) const {
        u32 left[2] = {uses[0], uses[1]};
        while (const u32 use = __reduce_max_sync(FULL_WARP, max(left[0], left[1]))) {
            const bool wanted[2] = {left[0] == use, left[1] == use};
            UNROLL for (u32 half = 0; half < 2; half++) left[half] = wanted[half] ? 0 : left[half];
            visit(Update(a.updates, slot_of(use), expert), chunks_of(use), wanted);
        }
    }

    // For the middle of the sums. By then it has its rows' uses, and what it fetches stays in L1 until the end.
    DEVICE void prefetch_updates() const {
        each_update([&](const Update& update, u32, const bool (&)[2]) {
            const u8* b = update.b(0, first_channel);
            const u32 bytes = min(TILE_N, a.channels - min(first_channel, a.channels)) * RANK_BYTES;
            for (u32 byte = lane_id() * LINE; byte < bytes; byte += 32 * LINE) prefetch(b + byte);
        });
    }

    // A row that has no adapter keeps every bit.
    DEVICE void add_updates(f32 (&sums)[TILE_N / 2], const f32 (&factors)[2]) const {
        each_update([&](const Update& update, u32 chunks, const bool (&wanted)[2]) {
            for (u32 left = __ballot_sync(FULL_WARP, part != NONE); left;) {
                const u32 next = __shfl_sync(FULL_WARP, part, __ffs(left) - 1), groups = __ballot_sync(FULL_WARP, part == next);
                left &= ~groups;
                ROLLED for (u32 chunk = 0; chunk < chunks; chunk++) add_chunk(sums, update, chunk, next, groups, wanted, factors);
            }
        });
    }

    DEVICE void finish(f32 (&sums)[TILE_N / 2]) {
        f32 norms[2] = {1, 1};
        UNROLL for (u32 half = 0; half < 2; half++) {
            if (is_normed()) row_scale[half] *= norms[half] = inverse_rms(squares[half], a.inverse_width, a.eps);
        }
        if constexpr (SCALES_EARLY) {
            UNROLL for (u32 i = 0; i < 2 * GROUPS; i++) set_four_channels(sums, i / 2, i % 2, scaled(sums, i / 2, i % 2));
            add_updates(sums, norms);
        } else if constexpr (ADAPTERS) {
            add_updates(sums, {1, 1});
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
