// The residual stream, with a norm folded in. Whoever writes the stream also writes it times the next norm's gain, and
// adds up its squares. The matmuls that read the norm then multiply their results by 1/rms, so it needs no kernel.
#pragma once
#include "common.cuh"

// Squares are summed in fixed point, so their order does not matter. The scale leaves room for a norm of 4 million.
constexpr f32 SQUARE_SCALE = 1 << 20;

DEVICE f32* residual_at(const Residual& residual, u32 token, u32 channel) {
    return residual.values + (u64)(channel / 16) * (residual.normed.rows * 16) + (token * 16 + channel % 16);
}

// Writes four channels of the token `below` rows (a multiple of 8) under `token`, and returns their sum of squares.
DEVICE u64 write_residual(bool live, const Residual& residual, u32 token, u32 below, u32 channel, float4 value, float4 gain) {
    store_if(live, residual_at(residual, token, channel) + below * 16, value);
    store_if(live, at(residual.normed, token, channel * 2) + below * LINE, pack_bf16(value * gain));
    return __float2ull_rn(live ? sum_of_squares(value) * SQUARE_SCALE : 0);
}

DEVICE u64 write_residual(bool live, const Residual& residual, u32 token, u32 below, u32 channel, float4 value) {
    return write_residual(live, residual, token, below, channel, value, constant<float4>(residual.gain + channel));
}

// Writes a token's whole row with the block. `value` gives four channels. Without a gain, no norm is folded in.
template <class Value> DEVICE void write_residual_row(const Residual& residual, u32 token, u32 width, Value value) {
    u64 squares = 0;
    for (u32 channel = threadIdx.x * 4; channel < width; channel += blockDim.x * 4) {
        float4 four = value(channel);
        if (residual.gain) squares += write_residual(true, residual, token, 0, channel, four);
        else *(float4*)residual_at(residual, token, channel) = four;
    }
    squares = across_lanes(squares, Sum());
    if (residual.gain && lane_id() == 0) atomicAdd(residual.squares + token, squares);
}

DEVICE f32 inverse_rms(u64 squares, f32 inverse_width, f32 eps) {
    return rsqrtf(fmaf((f32)squares / SQUARE_SCALE, inverse_width, eps));
}
