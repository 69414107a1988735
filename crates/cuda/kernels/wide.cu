// Attention with one head that is too wide for the attention kernels. Two matmuls do its sums: these kernels come
// before the first, and between the two.
#include "common.cuh"

// Arranges the keys as the weight that gives the scores, and the values, transposed, as the one that mixes them.
// A block takes 8 rows, and a thread one channel of them at a time. The rows past the last become zeros.
KERNEL __launch_bounds__(256) as_weights(const __grid_constant__ AsWeightsArgs a) {
    start_next_kernel();
    await_inputs();
    for (u32 channel = threadIdx.x; channel < a.values.rows; channel += blockDim.x) {
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32 row = 8 * blockIdx.x + i;
            auto read = [&](Planes from) { return row < a.rows ? fresh<u16>(at(from, row, channel * 2)) : (u16)0; };
            *(u16*)at(a.keys, stored_channel(row), channel * 2) = read(a.k);
            *(u16*)at(a.values, stored_channel(channel), row * 2) = read(a.v);
        }
    }
}

// A block to a row.
KERNEL __launch_bounds__(256) softmax(const __grid_constant__ SoftmaxArgs a) {
    start_next_kernel();
    await_inputs();
    const f32* scores = a.scores + (u64)blockIdx.x * a.stride;
    auto each = [&](auto visit) {
        UNROLL_4 for (u32 key = threadIdx.x * 4; key < a.stride; key += blockDim.x * 4) {
            float4 v = fresh<float4>(scores + key);
            auto seen = [&](u32 i, f32 score) { return key + i < a.keys ? score : -INFINITY; };
            visit(key, float4{seen(0, v.x), seen(1, v.y), seen(2, v.z), seen(3, v.w)});
        }
    };
    f32 top = -INFINITY, sum = 0;
    each([&](u32, float4 v) { top = fmaxf(top, fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w))); });
    top = from_sortable(across_block(sortable(top), Max()));
    auto powers = [&](float4 v) { return float4{__expf(v.x - top), __expf(v.y - top), __expf(v.z - top), __expf(v.w - top)}; };
    each([&](u32, float4 v) { v = powers(v), sum += (v.x + v.y) + (v.z + v.w); });
    f32 shrink = 1 / across_block(sum, Sum());
    each([&](u32 key, float4 v) { *(uint2*)at(a.to, blockIdx.x, key * 2) = pack_bf16(powers(v) * shrink); });
}
