// The residual stream. There is no norm kernel: whoever writes the stream also writes it times the next norm's gain,
// and adds up its squares. The next product then multiplies its result by 1/rms.
#pragma once
#include "common.cuh"

// Squares are summed in fixed point, so their order does not matter. The scale leaves room for a norm of 4 million.
constexpr f32 SQUARE_SCALE = 1 << 20;

DEVICE f32* stream_at(const Stream& stream, u32 token, u32 channel) {
    return stream.values + (u64)(channel / 16) * (stream.normed.rows * 16) + (token * 16 + channel % 16);
}

// Writes four channels of the token `below` rows (a multiple of 8) under `token`, and returns their sum of squares.
DEVICE u64 write_stream(bool live, const Stream& stream, u32 token, u32 below, u32 channel, float4 value) {
    store_if(live, stream_at(stream, token, channel) + below * 16, value);
    store_if(live, at(stream.normed, token, channel * 2) + below * LINE,
             pack_bf16(value * constant<float4>(stream.gain + channel)));
    return __float2ull_rn(live ? sum_of_squares(value) * SQUARE_SCALE : 0);
}

// Writes a token's whole row with the block. `value` gives four channels.
template <class Value> DEVICE void write_stream_row(const Stream& stream, u32 token, u32 width, Value value) {
    u64 squares = 0;
    for (u32 channel = threadIdx.x * 4; channel < width; channel += blockDim.x * 4) {
        squares += write_stream(true, stream, token, 0, channel, value(channel));
    }
    squares = across_lanes(squares, Sum());
    if (lane_id() == 0) atomicAdd(stream.squares + token, squares);
}

DEVICE f32 inverse_rms(u64 squares, f32 inverse_width, f32 eps) {
    return rsqrtf(fmaf((f32)squares / SQUARE_SCALE, inverse_width, eps));
}
