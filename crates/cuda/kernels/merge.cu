// Folds the spans of attention that were computed apart, from left to right. PART_DIM / 4 threads share a part of a head.
#include "attention.cuh"

KERNEL __launch_bounds__(256) merge(const __grid_constant__ MergeArgs a) {
    constexpr u32 LANES = PART_DIM / 4, AT_ONCE = 8;
    start_next_kernel();
    u32 units = constant<u32>(&a.lists.counts->merges) * a.heads.count * PARTS, channel = threadIdx.x % LANES * 4;
    await_inputs(a.stamp);
    u32 at_once = gridDim.x * blockDim.x / LANES;
    for (u32 unit = (blockIdx.x * blockDim.x + threadIdx.x) / LANES; unit < units; unit += at_once) {
        Merge job = a.lists.merges[unit / PARTS / a.heads.count];
        u32 head = unit / PARTS % a.heads.count, part = unit % PARTS;
        Total total;
        float4 out = {};
        for (u32 first = 0; first < job.spans; first += AT_ONCE) {
            float4 values[AT_ONCE], sums[AT_ONCE];
            f32 tops[AT_ONCE];
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                const f32* from = partial_at(a.heads, job.first_slot + min(first + i, job.spans - 1), head, part);
                values[i] = fresh<float4>(from + channel), sums[i] = fresh<float4>(from + PART_DIM);
                tops[i] = fresh<f32>(from + PART_DIM + 4);
            }
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                if (first + i >= job.spans) break;
                total.join(tops[i], (sums[i].x + sums[i].y) + (sums[i].z + sums[i].w));
                out = total.mix(out, values[i]);
            }
        }
        total.add_sink(a.heads, head);
        total.store(a.heads, job.token, head, part * PART_DIM + channel, out);
    }
}
