// Convolves each channel over a row's newest TAPS tokens, oldest first, and may add a bias and apply an activation.
//
// A thread has 8 channels of a few tokens. A span's first token speaks for those that reach back before the span, and
// keeps the row's state: the inputs before each saved position, and a ring of the latest ones, by position.
// Defined per variant: what state.cuh needs, TAPS, BIAS, ACTIVATION.
#include "activations.cuh"
#include "state.cuh"

constexpr int BEFORE = TAPS - 1;

struct Taps {
    float4 low[TAPS], high[TAPS], biases[2] = {};

    // `input` gives the channels of the token that is this many before the newest.
    template <class Input> DEVICE uint4 apply(Input input) const {
        float4 a = biases[0], b = biases[1];
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            uint4 x = input(BEFORE - tap);
            a = a + unpack_bf16({x.x, x.y}) * low[tap], b = b + unpack_bf16({x.z, x.w}) * high[tap];
        }
        uint2 first = pack_bf16(activate<ACTIVATION>(a)), second = pack_bf16(activate<ACTIVATION>(b));
        return {first.x, first.y, second.x, second.y};
    }
};

DEVICE void open_span(const CausalConvArgs& a, const StateSpan& span, const Taps& taps, u32 channel) {
    const int start = span.start, end = span.end;
    auto saved = [&](const u32* pages, u32 i) { return state_at(a.chunks, pages, a.offset + (i * a.width + channel) * 2); };
    auto in_ring = [&](u32 position) {
        return state_at(a.chunks, span.pages, a.ring_offset + (position % a.ring_len * a.width + channel) * 2);
    };
    uint4 before[BEFORE] = {};
    UNROLL for (int i = 0; i < BEFORE; i++) {
        if (int position = start - BEFORE + i; position >= 0) {
            before[i] = fresh<uint4>(span.is_new ? saved(span.from, i) : in_ring(position));
        }
    }
    await_inputs();
    auto input = [&](int position) {
        if (position >= start) return fresh<uint4>(at(a.x, span.first_token + position - start, channel * 2));
        if (position < start - BEFORE) return fresh<uint4>(in_ring(position));
        uint4 found = before[0];
        UNROLL for (int i = 1; i < BEFORE; i++) found = position == start - BEFORE + i ? before[i] : found;
        return found;
    };
    for (int position = start; position < min(end, start + BEFORE); position++) {
        uint4 result = taps.apply([&](int back) { return input(position - back); });
        *(uint4*)at(a.out, span.first_token + position - start, channel * 2) = result;
    }
    for (u32 save = 0; save < span.save_count; save++) {
        const StateSave to = span.saves[save];
        for (int i = 0; i < BEFORE; i++) *(uint4*)saved(to.pages, i) = input(to.position - BEFORE + i);
    }
    int first_unkept = max(span.is_new ? start - BEFORE : start, max(end - (int)a.ring_len, 0));
    for (int position = first_unkept; position < end; position++) *(uint4*)in_ring(position) = input(position);
}

// The usual case in a prompt: CONV_TOKENS tokens, and those that they reach back to, in one span. Each is read once.
DEVICE void inside_span(const CausalConvArgs& a, const Taps& taps, u32 first, u32 channel) {
    await_inputs();
    uint4 inputs[BEFORE + CONV_TOKENS];
    UNROLL for (u32 i = 0; i < BEFORE + CONV_TOKENS; i++) inputs[i] = fresh<uint4>(at(a.x, first - BEFORE + i, channel * 2));
    UNROLL for (u32 i = 0; i < CONV_TOKENS; i++) {
        *(uint4*)at(a.out, first + i, channel * 2) = taps.apply([&](int back) { return inputs[BEFORE + i - back]; });
    }
}

KERNEL __launch_bounds__(128) causal_conv(const __grid_constant__ CausalConvArgs a) {
    start_next_kernel();
    u32 channel = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
    u32 first = blockIdx.y * a.tokens_each, end = min(first + a.tokens_each, constant<u32>(a.live));
    if (channel >= a.width || first >= end) return;
    Taps taps;
    UNROLL for (u32 tap = 0; tap < TAPS; tap++) {
        taps.low[tap] = constant<float4>(a.weight + tap * a.width + channel);
        taps.high[tap] = constant<float4>(a.weight + tap * a.width + channel + 4);
    }
    if constexpr (BIAS) {
        UNROLL for (u32 i = 0; i < 2; i++) taps.biases[i] = constant<float4>(a.bias + channel + 4 * i);
    }
    if (end == first + CONV_TOKENS && first >= BEFORE && a.span_of[first - BEFORE] == a.span_of[end - 1]) {
        return inside_span(a, taps, first, channel);
    }
    for (u32 token = first; token < end; token++) {
        const StateSpan& span = a.spans[a.span_of[token]];
        u32 offset = token - span.first_token;
        if (offset == 0) open_span(a, span, taps, channel);
        if (token == 0) stamp_time(a.stamp);
        if (offset < BEFORE) continue;
        await_inputs();
        uint4 result = taps.apply([&](int back) { return fresh<uint4>(at(a.x, token - back, channel * 2)); });
        *(uint4*)at(a.out, token, channel * 2) = result;
    }
}
