// x * weight^T in bf16 for any card since compute capability 8.0.
//
// A block computes tiles of TILE_M rows by TILE_N channels, each warp 16 rows of them. All threads copy planes into a
// ring of PLAIN_STAGES, `depth` to a stage. Every sum runs over K from left to right in one accumulator, so tiles
// cannot change a bit.
#include "gemm.cuh"
#include "plain.cuh"

DEVICE void multiply_plane(f32 (&sums)[TILE_N / 2], u32 x_plane, u32 row, u32 w_plane) {
    UNROLL for (u32 chunk = 0; chunk < 8; chunk += 2) {
        u32 x[4], w[4];
        load_matrices(x, x_plane + swizzled(row, chunk + rows_first().chunk));
        UNROLL for (u32 group = 0; group < TILE_N / 16; group++) {
            load_matrices(w, w_plane + swizzled(16 * group + columns_first().row, chunk + columns_first().chunk));
            mma_16x16(sums + 8 * group, x, w);
        }
    }
}

KERNEL __launch_bounds__(TILE_M * 2) gemm(const __grid_constant__ GemmArgs a) {
    extern __shared__ __align__(1024) u8 memory[];
    await_inputs(a.stamp);
    const u32 warp = threadIdx.x / 32, plane_bytes = (TILE_N + a.x_rows) * LINE;
    // A plane of the weight, which that of x follows.
    auto w_plane = [&](u32 turn, u32 i) { return shared_address(memory) + (turn % PLAIN_STAGES * a.depth + i) * plane_bytes; };
    auto depth_at = [&](u32 turn) { return min(a.depth, a.planes - min(turn * a.depth, a.planes)); };
    Tiles tiles(a, TILE_N);
    for (u32 index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
        Tile tile = tiles.get(index, 0, 0);
        u32 x_rows = round_up(tile.rows, 8);
        auto fetch = [&](u32 turn) {
            ROLLED for (u32 i = 0; i < depth_at(turn); i++) {
                u32 plane = turn * a.depth + i;
                u64 w_line = ((u64)tile.expert * a.planes + plane) * a.channels + tile.channel;
                copy_async<TILE_M * 2>(w_plane(turn, i), a.weight.data + w_line * LINE, TILE_N * LINE);
                copy_async<TILE_M * 2>(w_plane(turn, i) + TILE_N * LINE, at(tile.x(a), tile.row, plane * LINE), x_rows * LINE);
            }
            commit_copies();
        };
        ROLLED for (u32 turn = 0; turn < PLAIN_STAGES - 1; turn++) fetch(turn);
        Epilogue epilogue(a, tile, warp);
        f32 sums[TILE_N / 2] = {};
        for (u32 turn = 0; turn * a.depth < a.planes; turn++) {
            await_copies<PLAIN_STAGES - 2>();
            __syncthreads();
            fetch(turn + PLAIN_STAGES - 1);
            if (16 * warp >= tile.rows) continue;
            u32 row = min(16 * warp + rows_first().row, x_rows - 1);
            ROLLED for (u32 i = 0; i < depth_at(turn); i++) {
                multiply_plane(sums, w_plane(turn, i) + TILE_N * LINE, row, w_plane(turn, i));
            }
        }
        epilogue.finish(sums);
        __syncthreads();
    }
}
