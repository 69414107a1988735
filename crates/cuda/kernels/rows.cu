// Kernels that move whole rows, one block to a row.
#include "adapters.cuh"
#include "fp8.cuh"
#include "given.cuh"
#include "residual.cuh"

// Copies the host's changes from pinned memory to where they belong.
KERNEL __launch_bounds__(256) patch(const __grid_constant__ PatchArgs a) {
    Patch patch = a.patches[blockIdx.x];
    for (u32 i = threadIdx.x; i < patch.words; i += blockDim.x) patch.to[i] = a.words[patch.from + i];
}

// Looks up a token's embedding. A pass's first also clears the token's sums of squares, and computes the cosines and
// sines of all ropes that attention applies.
KERNEL __launch_bounds__(256) embed(const __grid_constant__ EmbedArgs a) {
    await_inputs(a.stamp);
    start_next_kernel();
    u32 token = blockIdx.x;
    if (token >= *a.live) return;
    const u32 position = fresh<u32>(&a.tokens[token].position) - a.text_start, row = table_row(a.given, a.tokens, token, a.range);
    const u32 adapter = a.updates.first ? fresh<u32>(a.adapters + token) : NONE;
    for (u32 norm = threadIdx.x; norm < a.norms; norm += blockDim.x) {
        a.squares[(u64)norm * a.residual.normed.rows + token] = 0;
    }
    for (u32 pair = threadIdx.x; pair < a.pairs; pair += blockDim.x) {
        f32 sin, cos;
        f32 scale = a.rope_scales[pair];
        sincosf(rope_position(a.given, token, position, a.axes, pair) * a.frequencies[pair], &sin, &cos);
        a.cos_sin[token * 2 * a.pairs + pair] = cos * scale;
        a.cos_sin[token * 2 * a.pairs + a.pairs + pair] = sin * scale;
    }
    __syncthreads();
    bool is_given = a.takes_vectors && has_vectors(a.given, token);
    const Update update(a.updates, adapter, 0);
    const bool is_updated = adapter != NONE && row != NONE && !is_given && update.chunks() > 0;
    write_residual_row(a.residual, token, a.width, [&](u32 channel) {
        float4 value = {};
        if (is_given) value = fresh_four(a.given.values + (u64)token * a.unpadded, channel, a.unpadded);
        else if (a.is_looked_up) value = fresh<float4>(residual_at(a.residual, token, channel));
        else if (row != NONE) value = unpack_bf16(fresh<uint2>(at(a.table, a.is_unpacked ? token : row, channel * 2)));
        if (is_updated) value = value + row_update(update, row, channel);
        if (!a.positions) return value * a.factor;
        const f32* learned = a.positions + (u64)position * a.unpadded;
        return value * a.factor + fresh_four(learned, channel, a.unpadded);
    });
}

// Gathers the tokens whose logits are wanted, from a folded norm.
KERNEL __launch_bounds__(256) select(const __grid_constant__ SelectArgs a) {
    start_next_kernel();
    if (blockIdx.x >= *a.live) return;
    u32 token = a.draws[blockIdx.x].token;
    await_inputs(a.stamp);
    copy_row(a.to.values, blockIdx.x, a.from.values, token, a.width * 2);
    if (threadIdx.x == 0) a.to.squares[blockIdx.x] = fresh<u64>(a.from.squares + token);
}

// Hands the host the recorded experts of the positions before a draw.
KERNEL __launch_bounds__(256) read_routes(const __grid_constant__ ReadRoutesArgs a) {
    const RouteQuery query = a.queries[blockIdx.x];
    const Draw draw = a.draws[query.draw];
    const u32* pages = a.rows.pages + (u64)draw.row * a.rows.table_stride;
    for (u32 i = blockIdx.y * blockDim.x + threadIdx.x; i < query.positions * a.width; i += gridDim.y * blockDim.x) {
        u32 position = draw.position - query.positions + i / a.width;
        u64 slot = (u64)pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
        query.to[i] = a.record[slot * a.width + i % a.width];
    }
}

// Puts a row's channels in the order in which a packed weight has its inputs.
KERNEL __launch_bounds__(256) reorder(const __grid_constant__ ReorderArgs a) {
    extern __shared__ uint4 staged[];
    __shared__ u32 expert;
    start_next_kernel();
    if (threadIdx.x == 0) expert = NONE;
    __syncthreads();
    await_inputs(a.stamp);
    u32 row = blockIdx.x, live = fresh<u32>(a.live);
    if (!a.expert_tiles && row < live && threadIdx.x == 0) expert = 0;
    for (u32 i = threadIdx.x; a.expert_tiles && i < live; i += blockDim.x) {
        const ExpertTile* tile = a.expert_tiles + i;
        if (row - fresh<u32>(&tile->row) < fresh<u32>(&tile->rows)) expert = fresh<u32>(&tile->expert);
    }
    UNROLL_4 for (u32 i = threadIdx.x; i < a.width / 8; i += blockDim.x) {
        staged[i] = fresh<uint4>(at(a.from, row, 16 * i));
    }
    __syncthreads();
    if (expert == NONE) return;
    auto one = [](f32 channel) { return (u32)((u16*)staged)[(u32)channel]; };
    UNROLL_4 for (u32 channel = threadIdx.x * 4; channel < a.width; channel += blockDim.x * 4) {
        float4 from = constant<float4>(a.orders + (u64)expert * a.width + channel);
        *(uint2*)at(a.to, row, channel * 2) = {one(from.x) | one(from.y) << 16, one(from.z) | one(from.w) << 16};
    }
}

#if HOPPER
// Writes a row as E4M3, scaled so that its largest value fits. `value` gives four channels. Returns the scale.
template <class Value> DEVICE f32 quantize_row(Planes to, u32 row, u32 width, Value value) {
    f32 largest = 0;
    UNROLL_4 for (u32 channel = threadIdx.x * 4; channel < width; channel += blockDim.x * 4) {
        largest = fmaxf(largest, largest_size(value(channel)));
    }
    f32 scale = fmaxf(across_block(largest, Max()), 1e-20f) / FP8_MAX, inverse = 1 / scale;
    UNROLL_4 for (u32 channel = threadIdx.x * 4; channel < round_up(width, LINE); channel += blockDim.x * 4) {
        *(u32*)at(to, row, channel) = channel < width ? pack_fp8(value(channel) * inverse) : 0;
    }
    return scale;
}

// Makes the FP8 input of a matmul. The row waits in shared memory between the two passes.
KERNEL __launch_bounds__(1024) quantize(const __grid_constant__ QuantizeArgs a) {
    extern __shared__ uint4 staged[];
    start_next_kernel();
    await_inputs(a.stamp);
    u32 row = blockIdx.x, live = fresh<u32>(a.live);
    UNROLL_4 for (u32 i = threadIdx.x; i < a.width / 8; i += blockDim.x) {
        staged[i] = fresh<uint4>(at(a.from, row, 16 * i));
    }
    if (row >= live) return;
    __syncthreads();
    auto four = [](u32 channel) { return unpack_bf16(((uint2*)staged)[channel / 4]); };
    f32 scale = quantize_row(a.to, row, a.width, four);
    if (threadIdx.x == 0) a.scales[row] = scale;
}
#endif

// Moves a checkpoint's rows into a matrix of planes, whose padding is already zero.
KERNEL __launch_bounds__(256) arrange(const __grid_constant__ ArrangeArgs a) {
    u32 source_row = a.first_row + blockIdx.x;
    u32 channel = a.first_channel + source_row / 16 * a.group_stride + source_row % 16, row = stored_channel(channel);
    u64 first = (u64)blockIdx.x * a.width;
    if (a.format == FROM_FP8) {
        for (u32 i = threadIdx.x; i < a.width; i += blockDim.x) *at(a.to, row, i) = a.from[first + i];
        return;
    }
    auto one = [&](u32 i) {
        if (i >= a.width) return 0.0f;
        if (a.format == FROM_F32) return ((const f32*)a.from)[first + i];
        u16 bits = ((const u16*)a.from)[first + i];
        return a.format == FROM_F16 ? from_f16(bits) : low_bf16(bits);
    };
    auto four = [&](u32 i) { return float4{one(i), one(i + 1), one(i + 2), one(i + 3)}; };
#if HOPPER
    if (a.scales) {
        f32 scale = quantize_row(a.to, row, a.width, four);
        if (threadIdx.x == 0) a.scales[channel] = scale;
        return;
    }
#endif
    for (u32 i = threadIdx.x * 4; i < a.width; i += blockDim.x * 4) *(uint2*)at(a.to, row, i * 2) = pack_bf16(four(i));
}
