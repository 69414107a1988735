// Comes before attention: norms and rotates each query and key head, and stores keys and values in their pages.
//
// LANES threads share a head, each with chunks of 8 channels. A chunk of a query or key is four of the rope's pairs, or
// past those, 8 neighbours. Chunks are stored as they are, since queries and keys agree on that order. A norm sums
// each thread's chunks in order, and then across the threads.
//
// A latent head may start with LEAD channels from an input of their own. Those are not rotated, and they alone are normed.
//
// Attention to a source runs it twice: once without queries, and once without KV heads.
// Defined per variant: what pages.cuh needs, ROPE, LEAD, VALUE_NORM, and PADDING (the channels that attention's result lacks of a plane).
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

// Where a thread's `i`-th chunk of a query or key comes from: its input's width, and the first channel of each half.
struct Origin {
    bool is_lead, is_rotated, exists, is_normed;
    u32 width, low, high;

    DEVICE Origin(const RotateArgs& a, u32 i) : is_lead((int)chunk_index(i) < LEAD / 8), width(is_lead ? LEAD : a.key_width) {
        const u32 chunk = chunk_index(i) - (is_lead ? 0 : LEAD / 8);
        is_rotated = !is_lead && 4 * chunk < a.pairs;
        exists = 8 * chunk < width, is_normed = LEAD == 0 || is_lead;
        low = is_rotated ? 4 * chunk : 8 * chunk, high = low + (is_rotated ? a.pairs : 4);
    }
};

// The first of two neighbouring channels, which are pair `j` of a value's chunk. That is the order of `stored_channel`.
DEVICE u32 value_channel(u32 chunk, u32 j) { return chunk / 2 * 16 + 4 * j + chunk % 2 * 2; }

DEVICE bool is_finite(const Chunk& it) { return sum_of_squares(it.low * 0 + it.high * 0) == 0; }

// The whole warp calls it.
DEVICE void load_values(const RotateArgs& a, bool live, u32 token, u32 head, Chunk (&values)[VALUE_CHUNKS]) {
    f32 squares = 0;
    Chunk gains[VALUE_CHUNKS];
    UNROLL for (u32 i = 0; i < VALUE_CHUNKS; i++) {
        u32 pairs[4] = {};
        float2 gain[4] = {};
        UNROLL for (u32 j = 0; j < 4; j++) {
            u32 channel = value_channel(chunk_index(i), j);
            if (!live || channel >= a.value_width) continue;
            pairs[j] = fresh<u32>(at(a.v, token, (head * a.value_width + channel) * 2));
            if (VALUE_NORM) gain[j] = constant<float2>(a.v_gain + channel);
        }
        values[i] = {unpack_bf16({pairs[0], pairs[1]}), unpack_bf16({pairs[2], pairs[3]})};
        gains[i] = {{gain[0].x, gain[0].y, gain[1].x, gain[1].y}, {gain[2].x, gain[2].y, gain[3].x, gain[3].y}};
        squares += sum_of_squares(values[i].low) + sum_of_squares(values[i].high);
    }
    if constexpr (VALUE_NORM) {
        f32 inverse_rms = rsqrtf(across_lanes<LANES>(squares, Sum()) / a.value_width + a.eps);
        UNROLL for (u32 i = 0; i < VALUE_CHUNKS; i++) {
            values[i] = {values[i].low * inverse_rms * gains[i].low, values[i].high * inverse_rms * gains[i].high};
        }
    }
}

// A masked key still has its value multiplied by zero, so the pool must never hold a value that is not finite. Its key
// carries the NaN instead, to exactly the queries that see it: a latent one in its last channel, which is no value.
DEVICE void move_faults_to_key(Chunk (&key)[KEY_CHUNKS], Chunk (&values)[VALUE_CHUNKS]) {
    const f32 nan = __int_as_float(0x7fffffff);
    if constexpr (LATENT) {
        u32 has_fault = 0;
        UNROLL for (const Chunk& it : key) has_fault |= !is_finite(it);
        if (!across_lanes<LANES>(has_fault, Max())) return;
        UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) key[i] = {{}, {0, 0, 0, chunk_index(i) + 1 == KEY_DIM / 8 ? nan : 0}};
    } else {
        UNROLL for (Chunk& it : values) {
            if (!is_finite(it)) it = {}, key[0].low.x = nan;
        }
    }
}

// Stores a token's key, or its value in parts. The whole warp calls it.
template <bool IS_KEY, u32 COUNT> DEVICE void store(bool live, u8* to, u32 token, const Chunk (&chunks)[COUNT]) {
    constexpr u32 DIM = IS_KEY ? KEY_DIM : PART_DIM, RUNS = IS_KEY ? 1 : PARTS;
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
        const uint4 four = chunks[i].as_bf16();
        if constexpr (WIDE && IS_KEY) {
            const u32 pairs[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (u32 j = 0; j < 4; j++) {
                const u32 index = key_index(8 * chunk + 2 * j);
                *(u32*)(page + head_offset<DIM>(token, index / 8) + index % 8 * 2) = pairs[j];
            }
        } else {
            *(uint4*)(page + head_offset<DIM>(token, chunk)) = four;
        }
#endif
    }
}

// With few tokens, attention has few multiprocessors, and each waits long for what comes from memory.
DEVICE void prefetch_pages(const RotateArgs& a) {
    const KvPrefetch& p = a.prefetch;
    const u32 piece = own_prefetch(), tokens = constant<u32>(a.live), page_pieces = div_ceil(p.page_bytes, PREFETCH_PIECE);
    if (piece >= PREFETCH_BYTES / PREFETCH_PIECE) return;
    const Token token = a.tokens[piece % tokens];
    const u32 first_key = token.position + 1 - min(token.position + 1, p.window);
    const u32 place = first_key / PAGE_TOKENS + piece / tokens / page_pieces, offset = piece / tokens % page_pieces * PREFETCH_PIECE;
    if (place * PAGE_TOKENS >= token.position) return;
    const u64 page = p.page_tables[(u64)token.row * p.table_stride + place];
    prefetch_to_l2(p.data + page * p.page_bytes + offset, min(PREFETCH_PIECE, p.page_bytes - offset));
}

KERNEL __launch_bounds__(256) rotate(const __grid_constant__ RotateArgs a) {
    start_next_kernel();
    if (blockIdx.x + a.prefetch.blocks >= gridDim.x) return prefetch_pages(a);
    u32 unit = (blockIdx.x * blockDim.x + threadIdx.x) / LANES;
    u32 head = unit % (a.heads + a.kv.heads), token = unit / (a.heads + a.kv.heads);
    bool live = token < constant<u32>(a.live), is_key = head >= a.heads;
    if (is_key) head -= a.heads;
    const f32* gain = is_key ? a.k_gain : a.q_gain;
    Chunk gains[KEY_CHUNKS], x[KEY_CHUNKS], values[VALUE_CHUNKS];
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        if (const Origin origin(a, i); gain && origin.exists && origin.is_normed) {
            gains[i] = {constant<float4>(gain + origin.low), constant<float4>(gain + origin.high)};
        }
    }
    u32 slot = live && is_key ? a.tokens[token].slot : 0;
    await_inputs(a.stamp);

    float4 cos[KEY_CHUNKS], sin[KEY_CHUNKS];
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        const Origin origin(a, i);
        const Planes from = origin.is_lead ? (is_key ? a.k_lead : a.q_lead) : is_key ? a.k : a.q;
        auto four = [&](u32 channel) { return unpack_bf16(fresh<uint2>(at(from, token, (head * origin.width + channel) * 2))); };
        cos[i] = {1, 1, 1, 1}, sin[i] = {};
        if (live && origin.exists && (!origin.is_lead || from.data)) x[i] = {four(origin.low), four(origin.high)};
        if (ROPE && live && origin.is_rotated) {
            // Through L1, which a token's heads share. Nothing in this pass read them before they were written.
            cos[i] = *(float4*)(a.cos + token * a.cos_sin_stride + origin.low);
            sin[i] = *(float4*)(a.sin + token * a.cos_sin_stride + origin.low);
        }
    }
    if constexpr (!LATENT) load_values(a, live && is_key, token, head, values);

    f32 squares = 0;
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        if (Origin(a, i).is_normed) squares += sum_of_squares(x[i].low) + sum_of_squares(x[i].high);
    }
    f32 inverse_rms = rsqrtf(across_lanes<LANES>(squares, Sum()) / (LEAD ? LEAD : a.key_width) + a.eps);
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        auto [low, high] = x[i];
        if (gain && Origin(a, i).is_normed) low = low * inverse_rms * gains[i].low, high = high * inverse_rms * gains[i].high;
        x[i] = {low * cos[i] - high * sin[i], high * cos[i] + low * sin[i]};
    }
    move_faults_to_key(x, values);

    u8* page = keys_at(a.kv, slot / PAGE_TOKENS, head);
    store<true>(live && is_key, page, slot % PAGE_TOKENS, x);
    if constexpr (!LATENT) store<false>(live && is_key, page + values_offset(0), slot % PAGE_TOKENS, values);
    if (!live || is_key) return;
    UNROLL for (u32 i = 0; i < KEY_CHUNKS; i++) {
        uint4* query = (uint4*)(a.queries + ((u64)token * a.heads + head) * KEY_DIM * 2);
        if (chunk_index(i) < KEY_DIM / 8 && (!Origin(a, i).is_lead || a.q_lead.data)) query[chunk_index(i)] = x[i].as_bf16();
    }
#if PADDING
    u32 channel = a.heads * a.value_width + 8 * chunk_index(0);
    if (head == 0 && 8 * chunk_index(0) < PADDING) *(uint4*)at(a.attended, token, channel * 2) = {};
#endif
}
