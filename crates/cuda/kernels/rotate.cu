// Comes before attention: norms and rotates each query and key head, and stores keys and values in their pages.
//
// LANES threads share a head, each with chunks of 8 channels. A chunk of a query or key is four of the rope's pairs, or
// past those, 8 neighbours. Chunks are stored as they are, since queries and keys agree on that order. A norm sums
// each thread's chunks in order, and then across the threads.
//
// Attention to a source runs it twice: once without queries, and once without KV heads.
// Defined per variant: what pages.cuh needs, ROPE, and PADDING (the channels that attention's result lacks of a plane).
#include "pages.cuh"

constexpr u32 LANES = KEY_DIM < 256 ? KEY_DIM / 8 : 32;
constexpr u32 KEY_CHUNKS = (KEY_DIM / 8 + LANES - 1) / LANES, VALUE_CHUNKS = (VALUE_DIM / 8 + LANES - 1) / LANES;

struct Chunk {
    float4 low = {}, high = {};

    DEVICE uint4 as_bf16() const {
        uint2 a = pack_bf16(low), b = pack_bf16(high);
        return {a.x, a.y, b.x, b.y};
    }
};

// A thread's `i`-th chunk.
DEVICE u32 chunk_index(u32 i) { return i * LANES + threadIdx.x % LANES; }

// The first channel of each half of a query's or key's chunk.
DEVICE u32 low_channel(u32 chunk, u32 pairs) { return 4 * chunk < pairs ? 4 * chunk : 8 * chunk; }
DEVICE u32 high_channel(u32 chunk, u32 pairs) { return 4 * chunk < pairs ? pairs + 4 * chunk : 8 * chunk + 4; }

// Stores a token's key or value, which is cut into runs of DIM channels. The whole warp calls it.
template <u32 DIM, u32 RUNS, u32 COUNT> DEVICE void store(bool live, u8* to, u32 token, const Chunk (&chunks)[COUNT]) {
#if KV_FP8
    f32 largest = 0;
    UNROLL for (const Chunk& it : chunks) largest = fmaxf(largest, fmaxf(largest_size(it.low), largest_size(it.high)));
    // The least power of two that brings the head within FP8's range. Between these bounds, any value times it is a
    // normal bf16.
    u32 exponent = (__float_as_uint(across_lanes<LANES>(largest, Max()) * (1 / FP8_MAX)) + 0x7fffff) >> 23;
    exponent = min(max(exponent, 16), 246);
    f32 inverse = __uint_as_float((254 - exponent) << 23);
#endif
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        u32 run = chunk_index(i) / (DIM / 8), chunk = chunk_index(i) % (DIM / 8);
        if (!live || run >= RUNS) continue;
        u8* page = to + run * PAGE_BYTES<DIM>;
#if KV_FP8
        *(uint2*)(page + token * DIM + chunk * 8) = {pack_fp8(chunks[i].low * inverse), pack_fp8(chunks[i].high * inverse)};
        if (chunk == 0) *(u32*)(page + scale_offset<DIM>(token)) = exponent << 23 | exponent << 7;
#else
        *(uint4*)(page + head_offset<DIM>(token, chunk)) = chunks[i].as_bf16();
#endif
    }
}

KERNEL __launch_bounds__(256) rotate(const __grid_constant__ RotateArgs a) {
    start_next_kernel();
    u32 unit = (blockIdx.x * blockDim.x + threadIdx.x) / LANES;
    u32 head = unit % (a.heads + a.kv.heads), token = unit / (a.heads + a.kv.heads);
    bool live = token < constant<u32>(a.live), is_key = head >= a.heads;
    if (is_key) head -= a.heads;
    const f32* gain = is_key ? a.k_gain : a.q_gain;
    Chunk gains[KEY_CHUNKS], x[KEY_CHUNKS], values[VALUE_CHUNKS];
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        if (u32 chunk = chunk_index(i); gain && 8 * chunk < a.key_width) {
            gains[i].low = constant<float4>(gain + low_channel(chunk, a.pairs));
            gains[i].high = constant<float4>(gain + high_channel(chunk, a.pairs));
        }
    }
    u32 slot = live && is_key ? a.tokens[token].slot : 0;
    await_inputs(a.stamp);

    const Planes from = is_key ? a.k : a.q;
    float4 cos[KEY_CHUNKS], sin[KEY_CHUNKS];
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        u32 chunk = chunk_index(i), first = head * a.key_width;
        cos[i] = {1, 1, 1, 1}, sin[i] = {};
        if (live && 8 * chunk < a.key_width) {
            x[i].low = unpack_bf16(fresh<uint2>(at(from, token, (first + low_channel(chunk, a.pairs)) * 2)));
            x[i].high = unpack_bf16(fresh<uint2>(at(from, token, (first + high_channel(chunk, a.pairs)) * 2)));
        }
        if (ROPE && live && 4 * chunk < a.pairs) {
            // Through L1, which a token's heads share. Nothing in this pass read them before they were written.
            cos[i] = *(float4*)(a.cos + token * a.cos_sin_stride + 4 * chunk);
            sin[i] = *(float4*)(a.sin + token * a.cos_sin_stride + 4 * chunk);
        }
    }
    // Values are stored in the order of `stored_channel`.
    UNROLL for (u32 i = 0; i < VALUE_CHUNKS; i++) {
        u32 pairs[4] = {}, chunk = chunk_index(i), first = head * a.value_width;
        UNROLL for (u32 j = 0; j < 4; j++) {
            u32 channel = chunk / 2 * 16 + 4 * j + chunk % 2 * 2;
            if (live && is_key && channel < a.value_width) pairs[j] = fresh<u32>(at(a.v, token, (first + channel) * 2));
        }
        values[i] = {unpack_bf16({pairs[0], pairs[1]}), unpack_bf16({pairs[2], pairs[3]})};
    }

    f32 squares = 0;
    UNROLL for (const Chunk& it : x) squares += sum_of_squares(it.low) + sum_of_squares(it.high);
    f32 inverse_rms = rsqrtf(across_lanes<LANES>(squares, Sum()) / a.key_width + a.eps);
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        auto [low, high] = x[i];
        if (gain) low = low * inverse_rms * gains[i].low, high = high * inverse_rms * gains[i].high;
        x[i] = {low * cos[i] - high * sin[i], high * cos[i] + low * sin[i]};
    }
    // A masked key still has its value multiplied by zero, so the pool must never hold a value that is not finite.
    // Its key carries the NaN instead, to exactly the queries that see it.
    UNROLL for (Chunk& it : values) {
        if (sum_of_squares(it.low * 0 + it.high * 0) == 0) continue;
        it = {};
        x[0].low.x = __int_as_float(0x7fffffff);
    }

    u8* page = keys_at(a.kv, slot / PAGE_TOKENS, head);
    store<KEY_DIM, 1>(live && is_key, page, slot % PAGE_TOKENS, x);
    store<PART_DIM, PARTS>(live && is_key, page + values_offset(0), slot % PAGE_TOKENS, values);
    if (!live || is_key) return;
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        uint4* query = (uint4*)(a.queries + ((u64)token * a.heads + head) * KEY_DIM * 2);
        if (chunk_index(i) < KEY_DIM / 8) query[chunk_index(i)] = x[i].as_bf16();
    }
#if PADDING
    u32 channel = a.heads * a.value_width + 8 * chunk_index(0);
    if (head == 0 && 8 * chunk_index(0) < PADDING) *(uint4*)at(a.attended, token, channel * 2) = {};
#endif
}
