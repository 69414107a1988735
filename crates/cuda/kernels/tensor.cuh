// The values of a sparse policy, in registers. DIM_LANES neighbouring lanes share a value, each with LANE_VALUES of its channels.
// One without channels is the same in all of them. Every loop unrolls, so what a policy does not use costs nothing.
// Defined per variant: LANE_VALUES (a multiple of 8), and WIDEST_DIM, the channels that all those lanes have.
#pragma once
#include "common.cuh"

constexpr u32 DIM_LANES = WIDEST_DIM / LANE_VALUES;

DEVICE u32 first_channel() { return threadIdx.x % DIM_LANES * LANE_VALUES; }

// Heads, tokens and channels. An axis of size 1 repeats.
template <u32 H, u32 T, u32 D> struct Tensor {
    f32 values[H][T][D];

    DEVICE f32 at(u32 h, u32 t, u32 d) const { return values[H > 1 ? h : 0][T > 1 ? t : 0][D > 1 ? d : 0]; }

    template <class F> DEVICE static Tensor of(F f) {
        Tensor result;
        UNROLL for (u32 i = 0; i < H * T * D; i++) {
            result.values[i / D / T][i / D % T][i % D] = f(i / D / T, i / D % T, i % D);
        }
        return result;
    }
};

// A tensor from an expression in h, t and d.
#define EACH(H, T, D, ...) Tensor<H, T, D>::of([&](u32 h, u32 t, u32 d) { return __VA_ARGS__; })

template <u32 COUNT, class Op, class F> DEVICE f32 fold(Op op, F f) {
    f32 total = f(0);
    UNROLL for (u32 i = 1; i < COUNT; i++) total = op(total, f(i));
    return total;
}

// Folds an expression in i.
#define FOLD(COUNT, OP, ...) fold<COUNT>(OP, [&](u32 i) { return __VA_ARGS__; })

// Channels past COUNT may hold anything.
template <u32 COUNT, class Op, class X> DEVICE f32 across_channels(Op op, f32 neutral, const X& x, u32 h, u32 t) {
    auto own = [&](u32 d) { return COUNT == WIDEST_DIM || first_channel() + d < COUNT ? x.at(h, t, d) : neutral; };
    return across_lanes<DIM_LANES>(fold<LANE_VALUES>(op, own), op);
}

// The channel that lies `distance` after this lane's first.
template <class X> DEVICE f32 channel_after(const X& x, u32 h, u32 t, u32 distance) {
    f32 value = x.at(h, t, distance % LANE_VALUES);
    return distance < LANE_VALUES ? value : __shfl_down_sync(FULL_WARP, value, distance / LANE_VALUES, DIM_LANES);
}
