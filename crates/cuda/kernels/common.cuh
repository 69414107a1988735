// What every kernel shares: the argument structs, the memory layouts, and the hand-over between kernels.
//
// Kernels are compiled without fused multiply-add contraction, so one expression rounds alike in every kernel.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
template <class T, int N> using Array = T[N];

#include "abi.cuh"  // generated from src/abi/structs

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)
constexpr u32 FULL_WARP = 0xffffffff;

DEVICE u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE u32 round_up(u32 a, u32 b) { return div_ceil(a, b) * b; }
DEVICE u32 lane_id() { return threadIdx.x % 32; }

// On Hopper a kernel starts while its predecessor still runs. Until `await_inputs` it may read only weights, the
// step's plan and the KV of earlier steps: `embed` holds back all later kernels until the plan is made. What kernels
// of this step wrote is read past L1, with `fresh`.
DEVICE void start_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void stamp_time(u64* stamp) {
    if (threadIdx.x == 0 && blockIdx.x == 0 && blockIdx.y == 0) {
        u64 now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        *stamp = now;
    }
}

// Also notes when the predecessor ended, which is all that a profile needs.
DEVICE void await_inputs(u64* stamp) {
    await_inputs();
    stamp_time(stamp);
}

template <class T> DEVICE T fresh(const void* address) { return __ldcg((const T*)address); }
template <class T> DEVICE T constant(const void* address) { return __ldg((const T*)address); }
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

DEVICE void prefetch_to_l2(const void* from, u32 bytes) {
#if HOPPER
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Which of the PREFETCH_PIECEs this thread asks for, in one of a grid's last PREFETCH_BLOCKS. Most are past the last.
DEVICE u32 own_prefetch() { return threadIdx.x * PREFETCH_BLOCKS + (gridDim.x - 1 - blockIdx.x); }

// Four channels of a plain row, which has zeros past its width.
DEVICE float4 fresh_four(const f32* row, u32 channel, u32 width) {
    if (width % 4 == 0) return channel < width ? fresh<float4>(row + channel) : float4{};
    auto one = [&](u32 i) { return channel + i < width ? fresh<f32>(row + channel + i) : 0; };
    return {one(0), one(1), one(2), one(3)};
}

// Accesses under a predicate. A branch would keep the compiler from overlapping the work around them.
#define UNLESS_ZERO(flag) "{ .reg .pred p; setp.ne.b32 p, " flag ", 0; @p "
DEVICE void add_if(bool wanted, u64* to, u64 v) {
    asm volatile(UNLESS_ZERO("%0") "red.global.add.u64 [%1], %2; }" ::"r"((u32)wanted), "l"(to), "l"(v));
}
DEVICE void add_if(bool wanted, f32* to, float4 v) {
#if HOPPER
    asm volatile(UNLESS_ZERO("%0") "red.global.add.v4.f32 [%1], {%2, %3, %4, %5}; }"
#else
    asm volatile(UNLESS_ZERO("%0") "red.global.add.f32 [%1], %2; @p red.global.add.f32 [%1+4], %3;"
                 "@p red.global.add.f32 [%1+8], %4; @p red.global.add.f32 [%1+12], %5; }"
#endif
                 ::"r"((u32)wanted), "l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
}
DEVICE void store_if(bool wanted, void* to, u32 v) {
    asm volatile(UNLESS_ZERO("%0") "st.global.b32 [%1], %2; }" ::"r"((u32)wanted), "l"(to), "r"(v));
}
DEVICE void store_if(bool wanted, void* to, uint2 v) {
    asm volatile(UNLESS_ZERO("%0") "st.global.v2.b32 [%1], {%2, %3}; }"
                 ::"r"((u32)wanted), "l"(to), "r"(v.x), "r"(v.y));
}
DEVICE void store_if(bool wanted, void* to, float4 v) {
    asm volatile(UNLESS_ZERO("%0") "st.global.v4.f32 [%1], {%2, %3, %4, %5}; }"
                 ::"r"((u32)wanted), "l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
}
DEVICE float4 fresh_if(bool wanted, const void* from) {
    float4 v = {};
    asm volatile(UNLESS_ZERO("%4") "ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%5]; }"
                 : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "r"((u32)wanted), "l"(from));
    return v;
}
DEVICE uint2 fresh_pair_if(bool wanted, const void* from) {
    uint2 v = {};
    asm volatile(UNLESS_ZERO("%2") "ld.global.cg.v2.b32 {%0, %1}, [%3]; }" : "+r"(v.x), "+r"(v.y) : "r"((u32)wanted), "l"(from));
    return v;
}
DEVICE uint2 constant_pair_if(bool wanted, const void* from) {
    uint2 v = {};
    asm volatile(UNLESS_ZERO("%2") "ld.global.nc.v2.b32 {%0, %1}, [%3]; }" : "+r"(v.x), "+r"(v.y) : "r"((u32)wanted), "l"(from));
    return v;
}

DEVICE u32 pack_bf16(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
DEVICE uint2 pack_bf16(float4 v) { return {pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)}; }
DEVICE f32 low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE f32 high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE float4 unpack_bf16(uint2 v) { return {low_bf16(v.x), high_bf16(v.x), low_bf16(v.y), high_bf16(v.y)}; }

DEVICE f32 from_f16(u16 half) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

// a * b + c in both halves, rounded once. Subnormals count.
DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}
DEVICE u32 mul_bf16(u32 a, u32 b) { return fma_bf16(a, b, 0x80008000); }

// Each of the selector's low four nibbles chooses one of the 8 bytes, or with its top bit, 8 copies of that byte's sign.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
    u32 chosen;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(selector));
    return chosen;
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator-(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, f32 b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
DEVICE float4 fma4(float4 a, f32 b, float4 c) {
    return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}
// With the rounding of `add_if`, which takes subnormals for zero.
DEVICE float4 add_as_in_memory(float4 a, float4 b) {
    auto add = [](f32 a, f32 b) {
        asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
        return a;
    };
    return {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)};
}
DEVICE f32 sum_of_squares(float4 v) { return fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, v.x * v.x))); }
DEVICE f32 largest_size(float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); }

// A float's bits, changed so that they sort as the float does.
DEVICE u32 sortable(f32 value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}
DEVICE f32 from_sortable(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};
struct Min {
    template <class T> DEVICE T operator()(T a, T b) const { return min(a, b); }
};

// Combines the values of each run of LANES lanes, and gives the result to all of them.
template <u32 LANES = 32, class T, class Op> DEVICE T across_lanes(T value, Op op) {
    UNROLL for (u32 distance = 1; distance < LANES; distance *= 2) {
        value = op(value, __shfl_xor_sync(FULL_WARP, value, distance));
    }
    return value;
}

// The same over a whole block, for operations to which zero is neutral.
template <class T, class Op> DEVICE T across_block(T value, Op op) {
    __shared__ T of_warp[32];
    value = across_lanes(value, op);
    __syncthreads();
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return across_lanes(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : T(0), op);
}

// The sum over the lanes up to and including this one.
template <class T> DEVICE T running_sum(T value) {
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        T before = __shfl_up_sync(FULL_WARP, value, distance);
        if (lane_id() >= distance) value += before;
    }
    return value;
}

// The sum over the block's threads before this one. `total` is that over all.
DEVICE u32 sum_before(u32 value, u32& total) {
    __shared__ u32 of_warp[32];
    u32 through = running_sum(value);
    __syncthreads();
    if (lane_id() == 31) of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    u32 own = lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0, warps = running_sum(own);
    total = __shfl_sync(FULL_WARP, warps, 31);
    return __shfl_sync(FULL_WARP, warps - own, threadIdx.x / 32) + through - value;
}

// Where a byte of a row lies in a matrix of planes.
DEVICE u8* at(Planes matrix, u32 row, u32 byte) {
    return matrix.data + (u64)(byte / LINE) * (matrix.rows * LINE) + (row * LINE + (byte % LINE ^ row % 8 * 16));
}

// Tensor cores give a thread columns 2q, 2q+1, 2q+8 and 2q+9 of every 16. Output channels are stored in this order so
// that those are four neighbours, which the thread can write at once.
DEVICE u32 stored_channel(u32 channel) { return (channel & ~14) | (channel & 2) << 2 | (channel & 12) >> 1; }

// Those four channels from group `group` of 16, for the thread's upper (0) or lower (1) row.
template <u32 N> DEVICE float4 four_channels(const f32 (&sums)[N], u32 group, u32 half) {
    u32 i = 8 * group + 2 * half;
    return {sums[i], sums[i + 1], sums[i + 4], sums[i + 5]};
}
template <u32 N> DEVICE void set_four_channels(f32 (&sums)[N], u32 group, u32 half, float4 v) {
    u32 i = 8 * group + 2 * half;
    sums[i] = v.x, sums[i + 1] = v.y, sums[i + 4] = v.z, sums[i + 5] = v.w;
}

// Copies a row between matrices of planes, with the whole block.
DEVICE void copy_row(Planes to, u32 to_row, Planes from, u32 from_row, u32 bytes) {
    for (u32 byte = threadIdx.x * 16; byte < bytes; byte += blockDim.x * 16) {
        *(uint4*)at(to, to_row, byte) = fresh<uint4>(at(from, from_row, byte));
    }
}

// The item of an encoder's batch that a row belongs to.
DEVICE u32 item_of(const u32* starts, u32 row) {
    u32 item = 0;
    while (constant<u32>(starts + item + 1) <= row) item++;
    return item;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE void copy_16_async(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void copy_16_async_if(bool wanted, u32 to, const void* from) {
    asm volatile(UNLESS_ZERO("%0") "cp.async.cg.shared.global [%1], [%2], 16; }" ::"r"((u32)wanted), "r"(to), "l"(from) : "memory");
}
// Unless it is wanted, `from` is not read.
DEVICE void copy_16_or_zeros_async(u32 to, const void* from, bool is_wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_wanted ? 16 : 0) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <u32 PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
