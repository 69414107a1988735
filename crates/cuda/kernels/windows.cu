// Lays the rows that a convolution's window covers end to end, as the input of a matmul.
//
// A block fills one plane of 32 places, and a thread 8 channels.
#include "common.cuh"

KERNEL __launch_bounds__(256) gather_windows(const __grid_constant__ WindowArgs a) {
    start_next_kernel();
    u32 place = blockIdx.x * 32 + threadIdx.x / 8, channel = blockIdx.y * 64 + threadIdx.x % 8 * 8;
    u32 in_batch = a.first_place + min(place, a.places - 1), item = item_of(a.starts, in_batch);
    const ItemGrid grid = a.grids[item];
    u32 in_item = in_batch - a.starts[item];
    // Where a channel of the window lies in the input, or null in the padding.
    auto source = [&](u32 channel) -> const u8* {
        u32 tap = channel / a.width;
        // In the padding before the grid, these wrap around to beyond it.
        u32 y = (in_item / grid.across * a.stride[0] + tap / a.size[1] - a.padding[0]) / a.zoom;
        u32 x = (in_item % grid.across * a.stride[1] + tap % a.size[1] - a.padding[1]) / a.zoom;
        bool exists = tap < a.size[0] * a.size[1] && y < grid.height && x < grid.width;
        return exists ? at(a.from, grid.first_row + y * grid.width + x, channel % a.width * 2) : nullptr;
    };
    const u8* first = source(channel);
    await_inputs();
    if (place >= a.places) return;
    u8* to = at(a.to, place, channel * 2);
    if (a.width % 8 == 0) {
        *(uint4*)to = first ? fresh<uint4>(first) : uint4{};
        return;
    }
    // The 8 channels may come from several rows.
    ROLLED for (u32 i = 0; i < 8; i++) {
        const u8* from = source(channel + i);
        ((u16*)to)[i] = from ? fresh<u16>(from) : 0;
    }
}
