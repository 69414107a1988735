// The gated delta rule for a tile of 16 tokens at once, on the tensor cores.
//
// With S the state before the tile, and queries and keys as they come, token i adds the outer product k_i w_i to it:
//
//     w = mixing (value_factor v + recall_factor S'k)       since w_i depends on the w_j before it, and linearly
//     result = read_factor S'q + reading w
//     S = kept S + sum of k_i (write_factor_i w_i)
//
// The factors hold the gates, and the norms of q and k. `mixing` and `reading` are lower triangular, so a token's result
// has the same bits whether or not the tokens after it are known yet. S is summed and stored in f32.
//
// MAMBA has no norms and recalls nothing, so w = value_factor v. Its result also has a multiple of v.
#pragma once
#include "activations.cuh"
#include "plain.cuh"

constexpr u32 TILE = PAGE_TOKENS, KEY_STEPS = KEY_DIM / 16;

struct alignas(16) Tile {
    // In bf16. The padding spreads the rows over the banks.
    uint4 q[TILE][KEY_DIM / 8 + 1], k[TILE][KEY_DIM / 8 + 1], v[TILE][DELTA_COLUMNS / 8 + 1];
    f32 mixing[TILE][TILE], reading[TILE][TILE];
    f32 value_factor[TILE], recall_factor[TILE], read_factor[TILE], write_factor[TILE], kept;
};
static_assert(sizeof(Tile) == DELTA_TILE_BYTES + 2 * TILE * KEY_DIM * 2);

// A warp's 16x16 sums: a thread's entry `i` is at this row and column.
DEVICE u32 row_of(u32 i) { return lane_id() / 4 + i / 2 % 2 * 8; }
DEVICE u32 column_of(u32 i) { return lane_id() % 4 * 2 + i % 2 + i / 4 * 8; }

template <u32 N> DEVICE u32 piece(const uint4 (&rows)[TILE][N], Place place, u32 step) {
    return shared_address(&rows[place.row][2 * step + place.chunk]);
}

DEVICE void pack(u32 (&to)[4], const f32* sums) {
    UNROLL for (u32 i = 0; i < 4; i++) to[i] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
}

DEVICE u32 to_tf32(f32 x) {
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
    return rounded;
}

DEVICE f32 rounded_to_tf32(f32 x) { return __uint_as_float(to_tf32(x)); }

// sums += x * transpose(lower), in tf32, to which `lower` has been rounded. The instruction's terms t and t + 4 are a thread's two neighbouring columns.
DEVICE void add_triangular(f32 (&sums)[8], const f32 (&x)[8], const f32 (&lower)[TILE][TILE]) {
    UNROLL for (u32 to = 0; to < 8; to += 4) {
        UNROLL for (u32 from = 0; from <= to; from += 4) {
            float2 b = *(const float2*)&lower[2 * to + row_of(0)][column_of(from)];
            asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
                " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(sums[to]), "+f"(sums[to + 1]), "+f"(sums[to + 2]), "+f"(sums[to + 3])
                : "r"(to_tf32(x[from])), "r"(to_tf32(x[from + 2])), "r"(to_tf32(x[from + 1])), "r"(to_tf32(x[from + 3])),
                  "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
        }
    }
}

// The diagonal's entry for the token of this lane.
DEVICE f32 diagonal(const f32 (&sums)[8]) {
    u32 token = lane_id() % TILE, owner = token % 8 * 4 + token % 8 / 2;
    bool is_odd = row_of(0) % 2;
    f32 upper = __shfl_sync(FULL_WARP, is_odd ? sums[1] : sums[0], owner);
    f32 lower = __shfl_sync(FULL_WARP, is_odd ? sums[7] : sums[6], owner);
    return token < 8 ? upper : lower;
}

// Replaces a strictly lower triangle L with the inverse of 1 + L, in tf32. Each lane solves for one column.
DEVICE void invert(f32 (&matrix)[TILE][TILE]) {
    f32 column[TILE];
    UNROLL for (u32 i = 0; i < TILE; i++) {
        column[i] = i == lane_id();
        UNROLL for (u32 j = 0; j < i; j++) column[i] = fmaf(-matrix[i][j], column[j], column[i]);
    }
    __syncwarp();
    UNROLL for (u32 i = 0; i < TILE; i++) {
        if (lane_id() < TILE) matrix[i][lane_id()] = rounded_to_tf32(column[i]);
    }
}

// Works out all that does not depend on the state, with one warp. A lane gives the gates of token `lane % TILE`.
DEVICE void prepare(Tile& tile, f32 log_kept, f32 strength, f32 query_scale) {
    f32 kk[8] = {}, qk[8] = {}, qq[8] = {};
    UNROLL for (u32 step = 0; step < KEY_STEPS; step++) {
        u32 k[4], q[4];
        load_matrices(k, piece(tile.k, rows_first(), step));
        load_matrices(q, piece(tile.q, rows_first(), step));
        const u32 k_across[4] = {k[0], k[2], k[1], k[3]}, q_across[4] = {q[0], q[2], q[1], q[3]};
        mma_16x16(kk, k, k_across), mma_16x16(qk, q, k_across), mma_16x16(qq, q, q_across);
    }
    u32 token = lane_id() % TILE;
    // It becomes the sum from the tile's start.
    UNROLL for (u32 back = 1; back < TILE; back *= 2) {
        f32 earlier = __shfl_up_sync(FULL_WARP, log_kept, back, TILE);
        if (token >= back) log_kept += earlier;
    }
    f32 key_norm = MAMBA ? 1 : rsqrtf(diagonal(kk) + 1e-6f);
    f32 query_norm = MAMBA ? 1 : query_scale * rsqrtf(diagonal(qq) + 1e-6f);
    f32 kept = expf(log_kept), value_factor = strength * key_norm, key_factor = value_factor * key_norm;
    auto of = [](f32 value, u32 token) { return __shfl_sync(FULL_WARP, value, token); };
    f32 write_factor = expf(of(log_kept, TILE - 1) - log_kept);
    if (lane_id() < TILE) {
        tile.value_factor[token] = value_factor, tile.recall_factor[token] = -key_factor * kept;
        tile.read_factor[token] = query_norm * kept, tile.write_factor[token] = write_factor;
        if (token == TILE - 1) tile.kept = kept;
    }
    UNROLL for (u32 i = 0; i < 8; i++) {
        u32 row = row_of(i), column = column_of(i);
        f32 between = __expf(of(log_kept, row) - of(log_kept, column));
        f32 mixing = of(key_factor, row) * between * kk[i], reading = of(query_norm, row) * between * qk[i];
        tile.mixing[row][column] = column < row ? mixing : 0;
        tile.reading[row][column] = column <= row ? rounded_to_tf32(reading) : 0;
    }
    __syncwarp();
    if constexpr (!MAMBA) invert(tile.mixing);
}

// A warp's 16 value channels of the state, which are the rows of its sums.
struct State {
    f32 entries[KEY_STEPS][8] = {};

    // Gives `w` and the results, with a column for each token.
    DEVICE void read(const Tile& tile, f32 skip, f32 (&w)[8], f32 (&results)[8]) const {
        f32 recalled[8] = {};
        UNROLL for (u32 step = 0; step < KEY_STEPS; step++) {
            u32 rounded[4], k[4], q[4];
            pack(rounded, entries[step]);
            load_matrices(k, piece(tile.k, columns_first(), step));
            load_matrices(q, piece(tile.q, columns_first(), step));
            mma_16x16(recalled, rounded, k), mma_16x16(results, rounded, q);
        }
        u32 v[4];
        load_matrices_transposed(v, piece(tile.v, columns_first(), threadIdx.x / 32));
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32 token = column_of(i);
            f32 value = i % 2 ? high_bf16(v[i / 2]) : low_bf16(v[i / 2]);
            results[i] *= tile.read_factor[token];
            if constexpr (MAMBA) w[i] = tile.value_factor[token] * value, results[i] = fmaf(skip, value, results[i]);
            else recalled[i] = fmaf(tile.recall_factor[token], recalled[i], tile.value_factor[token] * value);
        }
        if constexpr (!MAMBA) add_triangular(w, recalled, tile.mixing);
        add_triangular(results, w, tile.reading);
    }

    // Moves on to the end of a whole tile.
    DEVICE void advance(const Tile& tile, f32 (&w)[8]) {
        UNROLL for (u32 i = 0; i < 8; i++) w[i] *= tile.write_factor[column_of(i)];
        u32 rounded[4];
        pack(rounded, w);
        const f32 kept = tile.kept;
        UNROLL for (u32 step = 0; step < KEY_STEPS; step++) {
            u32 k[4];
            load_matrices_transposed(k, piece(tile.k, rows_first(), step));
            UNROLL for (f32& entry : entries[step]) entry *= kept;
            mma_16x16(entries[step], rounded, k);
        }
    }
};
