// x * weight^T on Hopper, for any number of rows.
//
// A persistent block computes tiles of TILE_M (64 or 128) rows by TILE_N channels. One thread copies planes of both
// operands into a ring of stages; each warpgroup multiplies 64 rows. The blocks of a cluster each fetch a part of the
// operand that they share, and multicast it. Every sum runs over K from left to right in one accumulator, never split,
// so the tile shape cannot change a bit.
#include "gemm.cuh"
#include "ring.cuh"

constexpr u32 MULTIPLIERS = TILE_M / 16;  // warps
// Wide tiles need the registers of a whole loading warpgroup.
constexpr bool BORROWS_REGISTERS = TILE_M == 128 && TILE_N * (OPERANDS == FP8_BLOCKS ? 2 : 1) > 128;
constexpr u32 THREADS = MULTIPLIERS * 32 + (BORROWS_REGISTERS ? 128 : 32);
constexpr u32 W_BYTES = TILE_N * LINE;

// A warpgroup always reads 64 lines of x; those past `x_rows` are whatever follows, and reach only sums that nobody stores.
DEVICE u32 w_stage(const Block& b, u32 stage) { return b.x(b.a.stages) + stage * b.a.depth * W_BYTES; }

// This block's part of one operand of a tile.
struct Source {
    const u8* from;
    u32 plane_bytes, offset, bytes, sharers;
    u16 blocks;
    u64 policy;

    DEVICE Source(Planes matrix, u32 row, u32 rows, u32 sharers, u32 rank, u16 blocks, u64 policy)
        : plane_bytes(matrix.rows * LINE), bytes(rows * LINE / sharers), sharers(sharers), blocks(blocks),
          policy(policy) {
        offset = rank * bytes;
        from = matrix.data + (u64)row * LINE + offset;
    }

    DEVICE const u8* plane(u32 index) const { return from + (u64)index * plane_bytes; }

    DEVICE void copy(u32 to, u32 stride, u32 first, u32 count, u32 barrier) const {
        if (bytes == plane_bytes && bytes == stride) return bulk_copy(to, plane(first), count * bytes, barrier, policy);
        ROLLED for (u32 i = 0; i < count; i++) {
            if (sharers == 1) bulk_copy(to + i * stride, plane(first + i), bytes, barrier, policy);
            else bulk_multicast(to + i * stride + offset, plane(first + i), bytes, barrier, policy, blocks);
        }
    }
};

DEVICE void load(const Block& b) {
    const GemmArgs& a = b.a;
    Tiles tiles(a, TILE_N);
    Ring ring;
    // Ranks count down the rows first.
    u16 same_channels = ((1 << a.cluster_m) - 1) << b.rank_n * a.cluster_m, same_rows = 0;
    for (u32 n = 0; n < a.cluster_n; n++) same_rows |= 1 << (n * a.cluster_m + b.rank_m);
    u64 w_policy = cache_policy(a.read_once), x_policy = cache_policy(false);

    for (u32 index = b.first_tile(); index < tiles.count(); index += b.tile_step()) {
        Tile tile = tiles.get(index, b.rank_m, b.rank_n);
        // If the matrix is one tile high, its planes are adjacent and all of a stage is one copy.
        u32 x_rows = a.x.rows == a.x_rows && !a.expert_tiles ? a.x_rows : max(8, round_up(tile.rows, 8));
        Planes weight = {a.weight.data + (u64)tile.expert * a.planes * a.channels * LINE, a.weight.rows};
        Source w(weight, tile.channel, TILE_N, a.cluster_m, b.rank_m, same_channels, w_policy);
        Source x(tile.x(a), tile.row, x_rows, a.cluster_n, b.rank_n, same_rows, x_policy);
        auto load_w = [&](u32 stage, u32 plane) {
            barrier_expect(b.full(stage), b.depth_at(plane) * (W_BYTES + x_rows * LINE));
            w.copy(w_stage(b, stage), W_BYTES, plane, b.depth_at(plane), b.full(stage));
        };
        auto prefetch_w = [&](u32 plane) {
            for (u32 i = 0; i < b.depth_at(plane); i++) prefetch_to_l2(w.plane(plane + i), w.bytes);
        };

        u32 early = 0;
        if (index == b.first_tile()) {
            early = fetch_early(b, load_w, prefetch_w);
            await_inputs();
        }
        for (u32 plane = 0; plane < a.planes; plane += a.depth, ring.advance(a.stages)) {
            if (plane >= early) {
                barrier_wait(b.empty(ring.stage), ring.parity ^ 1);
                load_w(ring.stage, plane);
            }
            x.copy(b.x(ring.stage), a.x_rows * LINE, plane, b.depth_at(plane), b.full(ring.stage));
            // Near the end of a wide tile, one group of the residual stream for each stage.
            if (u32 group = a.planes - 1 - plane; EPILOGUE == ADD_TO_RESIDUAL && TILE_N > 64 && group < TILE_N / 16) {
                u32 channel = tile.channel + 16 * group;
                if (channel < a.channels) {
                    prefetch_to_l2(residual_at(a.residual, tile.row, channel), x_rows * 16 * sizeof(f32));
                }
            }
        }
    }
    close_ring(b, ring);
}

DEVICE void multiply_plane(f32 (&sums)[TILE_N / 2], u64 x, u64 w, bool accumulate) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        if constexpr (OPERANDS == BF16) wgmma_bf16(sums, x + 2 * i, w + 2 * i, accumulate || i > 0);
        else wgmma_fp8(sums, x + 2 * i, w + 2 * i, accumulate || i > 0);
    }
}

DEVICE void sum_tile(const Block& b, Ring& ring, u32 first_row, const Epilogue& epilogue, f32 (&sums)[TILE_N / 2]) {
    const GemmArgs& a = b.a;
    u32 previous = 0;
    pin(sums);
    for (u32 plane = 0; plane < a.planes; plane += a.depth, ring.advance(a.stages)) {
        u64 x = operand(b.x(ring.stage) + first_row * LINE, 8 * LINE), w = operand(w_stage(b, ring.stage), 8 * LINE);
        u32 next = plane, end = plane + b.depth_at(plane);
        barrier_wait(b.full(ring.stage), ring.parity);
        ROLLED do {
            wgmma_fence();
            multiply_plane(sums, x, w, next > 0);
            wgmma_commit();
            x += a.x_rows * LINE / 16, w += W_BYTES / 16;
        } while (++next < end);
        wgmma_wait<1>();
        if (plane > 0) release(b, previous);
        if (ADAPTERS && a.planes / 2 - plane < a.depth) epilogue.prefetch_updates();
        previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(b, previous);
}

// Each plane of the weight has its own scales, so its sum leaves the tensor cores before it joins the total.
DEVICE void sum_scaled_tile(const Block& b, Ring& ring, u32 first_row, const Tile& tile, f32 (&sums)[TILE_N / 2]) {
    const GemmArgs& a = b.a;
    const f32* scales = a.weight_scales + ((u64)tile.expert * a.planes * a.channels + tile.channel) / 16;
    for (u32 plane = 0; plane < a.planes; plane += a.depth, ring.advance(a.stages)) {
        u64 x = operand(b.x(ring.stage) + first_row * LINE, 8 * LINE), w = operand(w_stage(b, ring.stage), 8 * LINE);
        barrier_wait(b.full(ring.stage), ring.parity);
        ROLLED for (u32 i = 0; i < b.depth_at(plane); i++, x += a.x_rows * LINE / 16, w += W_BYTES / 16) {
            f32 part[TILE_N / 2], scale[TILE_N / 16];
            UNROLL for (u32 group = 0; group < TILE_N / 16; group++) scale[group] = constant<f32>(scales + group);
            scales += a.channels / 16;
            pin(part);
            wgmma_fence();
            multiply_plane(part, x, w, false);
            wgmma_commit();
            wgmma_wait<0>();
            pin(part);
            UNROLL for (u32 j = 0; j < TILE_N / 2; j++) sums[j] = fmaf(part[j], scale[j / 8], sums[j]);
        }
        release(b, ring.stage);
    }
}

DEVICE void multiply(const Block& b, u32 warp) {
    const GemmArgs& a = b.a;
    Tiles tiles(a, TILE_N);
    Ring ring;
    u32 first_row = warp / 4 * 64, index = b.first_tile();
    Tile tile = index < tiles.count() ? tiles.get(index, b.rank_m, b.rank_n) : Tile{};
    await_inputs(a.stamp);
    if (threadIdx.x == 0) *b.has_inputs = true;
    while (index < tiles.count()) {
        if (first_row < __shfl_sync(FULL_WARP, tile.rows, 0)) {
            Epilogue epilogue(a, tile, warp);
            f32 sums[TILE_N / 2] = {};
            if constexpr (OPERANDS == FP8_BLOCKS) sum_scaled_tile(b, ring, first_row, tile, sums);
            else sum_tile(b, ring, first_row, epilogue, sums);
            epilogue.finish(sums);
        } else {
            skip_planes(b, ring, a.planes);
        }
        index += b.tile_step();
        if (index < tiles.count()) tile = tiles.get(index, b.rank_m, b.rank_n);
    }
}

KERNEL __launch_bounds__(THREADS, 1) gemm(const __grid_constant__ GemmArgs a) {
    Block b = open_ring(a, MULTIPLIERS);
    u32 warp = warp_id();
    if (warp >= MULTIPLIERS) {
        if constexpr (BORROWS_REGISTERS) shrink_registers<56>();
        if (warp == MULTIPLIERS && is_elected()) load(b);
    } else {
        if constexpr (BORROWS_REGISTERS) grow_registers<224>();
        multiply(b, warp);
    }
}
