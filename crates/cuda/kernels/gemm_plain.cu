// x * weight^T in bf16 for any card since compute capability 8.0.
//
// A block computes tiles of TILE_M rows by TILE_N channels, each warp 16 rows of them. All threads copy planes into a
// ring of PLAIN_STAGES. Every sum runs over K from left to right in one accumulator, so tiles cannot change a bit.
#include "gemm.cuh"
#include "plain.cuh"

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * LINE + (chunk ^ row % 8) * 16; }

KERNEL __launch_bounds__(TILE_M * 2) gemm(const __grid_constant__ GemmArgs a) {
    extern __shared__ __align__(1024) u8 memory[];
    await_inputs(a.stamp);
    u32 warp = threadIdx.x / 32;
    auto w_stage = [&](u32 plane) {
        return shared_address(memory) + plane % PLAIN_STAGES * (TILE_N + a.x_rows) * LINE;
    };
    Tiles tiles(a);
    for (u32 index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
        Tile tile = tiles.get(index, 0, 0);
        u32 x_rows = round_up(tile.rows, 8);
        auto fetch = [&](u32 plane) {
            if (plane < a.planes) {
                u64 w_line = ((u64)tile.expert * a.planes + plane) * a.channels + tile.channel;
                copy_async(w_stage(plane), a.weight.data + w_line * LINE, TILE_N * LINE);
                copy_async(w_stage(plane) + TILE_N * LINE, at(a.x, tile.row, plane * LINE), x_rows * LINE);
            }
            commit_copies();
        };
        for (u32 plane = 0; plane < PLAIN_STAGES - 1; plane++) fetch(plane);
        Epilogue epilogue(a, tile, warp);
        f32 sums[TILE_N / 2] = {};
        for (u32 plane = 0; plane < a.planes; plane++) {
            await_copies<PLAIN_STAGES - 2>();
            __syncthreads();
            fetch(plane + PLAIN_STAGES - 1);
            if (16 * warp >= tile.rows) continue;
            UNROLL for (u32 chunk = 0; chunk < 8; chunk += 2) {
                u32 x[4], w[4], row = min(16 * warp + rows_first().row, x_rows - 1);
                load_matrices(x, w_stage(plane) + TILE_N * LINE + swizzled(row, chunk + rows_first().chunk));
                UNROLL for (u32 group = 0; group < TILE_N / 16; group++) {
                    u32 offset = swizzled(16 * group + columns_first().row, chunk + columns_first().chunk);
                    load_matrices(w, w_stage(plane) + offset);
                    mma_16x16(sums + 8 * group, x, w);
                }
            }
        }
        epilogue.finish(sums);
        __syncthreads();
    }
}
