// Looks up each token's row in a packed embedding, for `embed` to read. A block has one token, and its warps take
// the slabs in turn.
#include "given.cuh"
#include "slab.cuh"

KERNEL __launch_bounds__(256) unpack_rows(const __grid_constant__ UnpackRowsArgs a) {
    await_inputs(a.stamp);
    start_next_kernel();
    u32 token = blockIdx.x;
    if (token >= *a.live) return;
    u32 row = table_row(a.given, a.tokens, token, a.range);
    if (row == NONE) return;
    for (u32 plane = threadIdx.x / 32 * SLAB_PLANES; plane < a.planes; plane += blockDim.x / 32 * SLAB_PLANES) {
        const Unpacker slab(slab_at(a.table, a.planes, 0, row, plane));
        UNROLL for (u32 run = 0; run < SLAB_RUNS; run++) {
            u32 w[8];
            slab.runs<1>(run, w);
            UNROLL for (u32 i = 0; i < 8; i++) {
                u32 byte = plane * LINE + 2 * (32 * run + i / 2 * 8 + lane_id() % 4 * 2);
                bool is_wanted = i % 2 * 8 + lane_id() / 4 == row % 16 && byte < a.planes * LINE;
                store_if(is_wanted, at(a.to, token, byte), mul_bf16(w[i], bf16_power(SHRUNK_BITS)));
            }
        }
    }
}
