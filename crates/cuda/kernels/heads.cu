// The small kernels on either side of attention: `rotate` before it, `merge` after it.
#include "attention.cuh"

DEVICE void store_chunk(u8* page, u32 token, u32 chunk, float4 low, float4 high) {
#if KV_FP8
    *(uint2*)(page + token * HEAD + chunk * 8) = {pack_fp8(low), pack_fp8(high)};
#else
    uint2 a = pack_bf16(low), b = pack_bf16(high);
    *(uint4*)(page + head_offset(token, chunk)) = {a.x, a.y, b.x, b.y};
#endif
}

// Norms and rotates each query and key head, and stores keys and values in their pages. HEAD / 8 threads share a head,
// each with four pairs. They store their eight results together: queries and keys agree on that order.
// Attention to a source runs it twice: once without queries, and once without KV heads.
KERNEL __launch_bounds__(256) rotate(const __grid_constant__ RotateArgs a) {
    constexpr u32 LANES = HEAD / 8;
    start_next_kernel();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, chunk = thread % LANES, pairs = a.width / 2;
    u32 head = thread / LANES % (a.heads + a.kv.heads), token = thread / LANES / (a.heads + a.kv.heads);
    bool live = token < constant<u32>(a.live), is_key = head >= a.heads, has_pairs = live && 4 * chunk < pairs;
    const f32* gain = is_key ? a.k_gain : a.q_gain;
    float4 low_gain = {}, high_gain = {}, low = {}, high = {}, cos = {1, 1, 1, 1}, sin = {};
    if (gain && has_pairs) {
        low_gain = constant<float4>(gain + 4 * chunk), high_gain = constant<float4>(gain + pairs + 4 * chunk);
    }
    u32 slot = live ? a.tokens[token].slot : 0;
    await_inputs(a.stamp);

    u32 first = is_key ? a.first_key_channel + (head - a.heads) * a.width : head * a.width;
    if (has_pairs) {
        low = unpack_bf16(fresh<uint2>(at(a.qkv, token, (first + 4 * chunk) * 2)));
        high = unpack_bf16(fresh<uint2>(at(a.qkv, token, (first + pairs + 4 * chunk) * 2)));
#ifndef NO_ROPE
        // Through L1, which a token's heads share. Nothing in this step read them before they were written.
        cos = *(float4*)(a.turns + token * a.width + 4 * chunk);
        sin = *(float4*)(a.turns + token * a.width + pairs + 4 * chunk);
#endif
    }
    // Values are stored in the order of `stored_channel`.
    u32 v[4] = {};
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 channel = chunk / 2 * 16 + 4 * i + chunk % 2 * 2;
        u32 first_value = a.first_value_channel + (head - a.heads) * a.width;
        if (live && is_key && channel < a.width) v[i] = fresh<u32>(at(a.qkv, token, (first_value + channel) * 2));
    }
    float4 v_low = unpack_bf16({v[0], v[1]}), v_high = unpack_bf16({v[2], v[3]});

    f32 squares = across_lanes<LANES>(sum_of_squares(low) + sum_of_squares(high), Sum());
    if (gain) {
        f32 inverse_rms = rsqrtf(squares / a.width + a.eps);
        low = low * inverse_rms * low_gain, high = high * inverse_rms * high_gain;
    }
    float4 new_low = low * cos - high * sin, new_high = high * cos + low * sin;
    // A masked key still has its value multiplied by zero, so the pool must never hold a value that is not finite.
    // Its key carries the NaN instead, to exactly the queries that see it.
    if (!(sum_of_squares(v_low * 0 + v_high * 0) == 0)) {
        v_low = v_high = {};
        new_low.x = __int_as_float(0x7fffffff);
    }
    if (!live) return;
    if (is_key) {
        u8* page = keys_at(a.kv, slot / PAGE_TOKENS, head - a.heads);
        store_chunk(page, slot % PAGE_TOKENS, chunk, new_low, new_high);
        store_chunk(page + PAGE_BYTES, slot % PAGE_TOKENS, chunk, v_low, v_high);
    } else {
        uint2 x = pack_bf16(new_low), y = pack_bf16(new_high);
        *(uint4*)(a.q + ((u64)token * a.heads + head) * HEAD * 2 + 16 * chunk) = {x.x, x.y, y.x, y.y};
    }
}

// Folds the spans that were computed apart. HEAD / 4 threads share a head.
KERNEL __launch_bounds__(256) merge(const __grid_constant__ MergeArgs a) {
    constexpr u32 LANES = HEAD / 4, AT_ONCE = 8;
    start_next_kernel();
    u32 units = constant<u32>(&a.lists.counts->merges) * a.heads.count, channel = threadIdx.x % LANES * 4;
    await_inputs(a.stamp);
    u32 at_once = gridDim.x * blockDim.x / LANES;
    for (u32 unit = (blockIdx.x * blockDim.x + threadIdx.x) / LANES; unit < units; unit += at_once) {
        Merge job = a.lists.merges[unit / a.heads.count];
        u32 head = unit % a.heads.count;
        Total total;
        float4 out = {};
        for (u32 first = 0; first < job.spans; first += AT_ONCE) {
            float4 values[AT_ONCE], sums[AT_ONCE];
            f32 tops[AT_ONCE];
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                const f32* from = partial_at(a.heads, job.first_slot + min(first + i, job.spans - 1), head);
                values[i] = fresh<float4>(from + channel), sums[i] = fresh<float4>(from + HEAD);
                tops[i] = fresh<f32>(from + HEAD + 4);
            }
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                if (first + i >= job.spans) break;
                total.join(tops[i], (sums[i].x + sums[i].y) + (sums[i].z + sums[i].w));
                out = total.mix(out, values[i]);
            }
        }
        total.store(a.heads, job.token, head, channel, out);
    }
}
