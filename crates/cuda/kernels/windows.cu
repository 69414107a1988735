// Lays the rows that a convolution's window covers end to end, as the input of a product.
//
// A block fills one plane of 32 places, and a thread 8 channels.
#include "common.cuh"

KERNEL __launch_bounds__(256) gather_windows(const __grid_constant__ WindowArgs a) {
    start_next_kernel();
    u32 place = blockIdx.x * 32 + threadIdx.x / 8, channel = blockIdx.y * 64 + threadIdx.x % 8 * 8;
    u32 in_batch = a.first_place + min(place, a.places - 1), item = item_of(a.starts, in_batch);
    const ItemGrid grid = a.grids[item];
    u32 in_item = in_batch - a.starts[item], tap = channel / a.width;
    // In the padding before the grid, these wrap around to beyond it.
    u32 y = (in_item / grid.across * a.stride[0] + tap / a.size[1] - a.padding[0]) / a.zoom;
    u32 x = (in_item % grid.across * a.stride[1] + tap % a.size[1] - a.padding[1]) / a.zoom;
    bool exists = tap < a.size[0] * a.size[1] && y < grid.height && x < grid.width;
    await_inputs();
    uint4 values = exists ? fresh<uint4>(at(a.from, grid.first_row + y * grid.width + x, channel % a.width * 2)) : uint4{};
    if (place < a.places) *(uint4*)at(a.to, place, channel * 2) = values;
}
