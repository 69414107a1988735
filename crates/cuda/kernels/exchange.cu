// What surrounds the collectives of a model that is spread over ranks. `blockIdx.x` is the row.
#include "common.cuh"

template <class Unit> DEVICE void join_units(const JoinArgs& a, u32 row) {
    const u32 units = a.row_bytes / sizeof(Unit);
    for (u32 unit = blockIdx.y * blockDim.x + threadIdx.x; unit < units; unit += gridDim.y * blockDim.x) {
        const int source = constant<f32>(a.sources + unit);
        const u32 byte = source * sizeof(Unit), rank = byte / a.piece_bytes;
        const u8* from = a.to_stride ? a.from.data + ((u64)rank * a.from.rows + row) * a.piece_bytes + byte % a.piece_bytes : at(a.from, row, byte);
        u8* to = a.to_stride ? a.to.data + (u64)row * a.to_stride + unit * sizeof(Unit) : at(a.to, row, unit * sizeof(Unit));
        *(Unit*)to = source < 0 ? Unit{} : fresh<Unit>(from);
    }
}

// Puts the ranks' pieces of a row where their channels belong.
KERNEL __launch_bounds__(256) join(const __grid_constant__ JoinArgs a) {
    start_next_kernel();
    await_inputs(a.stamp);
    if (a.unit_bytes == sizeof(uint4)) join_units<uint4>(a, blockIdx.x);
    else if (a.unit_bytes == sizeof(u32)) join_units<u32>(a, blockIdx.x);
    else join_units<u16>(a, blockIdx.x);
}

KERNEL __launch_bounds__(256) clear(const __grid_constant__ ClearRowsArgs a) {
    await_inputs(a.stamp);
    for (u32 byte = threadIdx.x * 16; byte < a.row_bytes; byte += blockDim.x * 16) *(uint4*)at(a.rows, blockIdx.x, byte) = {};
}
