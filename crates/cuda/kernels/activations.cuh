// Activation functions, for the epilogues of matmuls and for row-wise kernels.
#pragma once
#include "common.cuh"

DEVICE f32 sigmoid(f32 x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE f32 silu(f32 x) { return __fdividef(x, 1 + __expf(-x)); }
DEVICE f32 gelu(f32 x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
// tanh(u) + 1 is twice the logistic function of 2u.
DEVICE f32 gelu_tanh(f32 x) { return __fdividef(x, 1 + __expf(-1.59576912f * x * fmaf(0.044715f * x, x, 1))); }

template <u32 FUNCTION> DEVICE f32 activate(f32 x) {
    if constexpr (FUNCTION == SILU) return silu(x);
    else if constexpr (FUNCTION == GELU) return gelu(x);
    else if constexpr (FUNCTION == GELU_TANH) return gelu_tanh(x);
    else if constexpr (FUNCTION == SIGMOID) return sigmoid(x);
    else if constexpr (FUNCTION == TANH) return tanhf(x);
    else if constexpr (FUNCTION == SQUARED_RELU) return x < 0 ? 0 : x * x;
    else return x;
}

template <u32 FUNCTION> DEVICE f32 gated(f32 gate, f32 up, Clamp clamp) {
    if constexpr (FUNCTION != CLAMPED_SWIGLU) return activate<FUNCTION>(gate) * up;
    // Unlike fminf, this keeps a NaN.
    gate = gate > clamp.limit ? clamp.limit : gate;
    return gate * sigmoid(clamp.alpha * gate) * (fminf(fmaxf(up, -clamp.limit), clamp.limit) + 1);
}

template <u32 FUNCTION> DEVICE float4 activate(float4 v) {
    return {activate<FUNCTION>(v.x), activate<FUNCTION>(v.y), activate<FUNCTION>(v.z), activate<FUNCTION>(v.w)};
}

template <u32 FUNCTION> DEVICE float4 gated(float4 gate, float4 up, Clamp clamp) {
    return {gated<FUNCTION>(gate.x, up.x, clamp), gated<FUNCTION>(gate.y, up.y, clamp),
            gated<FUNCTION>(gate.z, up.z, clamp), gated<FUNCTION>(gate.w, up.w, clamp)};
}
