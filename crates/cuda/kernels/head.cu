// What a draft head needs beside its programs: its states on their way to and from the pool, and its logits on their way
// to the sampler.
#include "spans.cuh"

// The logit of a token that a head lacks. The sampler takes only finite ones.
constexpr f32 ABSENT = -1e30f;

DEVICE f32* row_of(const PlainRows& rows, u32 row) { return rows.values + (u64)row * rows.stride; }

// A block to a token.
KERNEL __launch_bounds__(1024) keep_states(const __grid_constant__ KeepStatesArgs a) {
    start_next_kernel();
    if (blockIdx.x >= *a.live) return;
    u16* to = a.to.values + (u64)a.tokens[blockIdx.x].slot * a.to.width;
    await_inputs(a.stamp);
    UNROLL_4 for (u32 channel = threadIdx.x; channel < a.to.width; channel += blockDim.x) {
        to[channel] = pack_bf16(fresh<f32>(row_of(a.from, blockIdx.x) + channel), 0);
    }
}

// A block to a token. Like `embed`, it holds back all later kernels until the plan is made.
KERNEL __launch_bounds__(1024) load_states(const __grid_constant__ LoadStatesArgs a) {
    if (blockIdx.x >= a.step.counts->tokens) return;
    const Located at(a.step, blockIdx.x);
    const u32 position = at.position - a.lag, pick = at.span.of_head.from_pick;
    const u32 page = a.step.rows.pages[(u64)at.span.row * a.step.rows.table_stride + position / PAGE_TOKENS];
    const u16* kept = a.from.values + ((u64)page * PAGE_TOKENS + position % PAGE_TOKENS) * a.from.width;
    UNROLL_4 for (u32 channel = threadIdx.x; channel < a.from.width; channel += blockDim.x) {
        row_of(a.to, blockIdx.x)[channel] = pick == NONE ? low_bf16(kept[channel]) : row_of(a.carried, pick)[channel];
    }
    await_inputs(a.stamp);
    start_next_kernel();
}

// The least of the `kept` largest scores, as a sortable key. The whole block calls this.
DEVICE u32 least_kept(const f32* scores, u32 count, u32 kept) {
    u32 least = 0;
    ROLLED for (u32 bit = 1u << 31; bit > 0; bit /= 2) {
        u32 above = 0;
        for (u32 first = 0; first < count; first += blockDim.x) {
            const u32 index = first + threadIdx.x;
            above += __syncthreads_count(index < count && sortable(scores[index]) >= (least | bit));
        }
        if (above >= kept) least |= bit;
    }
    return least;
}

// Gives each draw a logit for every token. It holds back `scan`, which reads its draw as soon as it starts.
KERNEL __launch_bounds__(1024) spread(const __grid_constant__ SpreadArgs a) {
    await_inputs(a.stamp);
    start_next_kernel();
    u32 pick = blockIdx.y;
    if (a.is_block) {
        const Located at(a.step, fresh<u32>(&a.draws[blockIdx.y].token));
        pick = at.span.of_head.from_pick + at.offset;
    }
    const f32* scores = row_of(a.cluster_scores, pick);
    const u32 least = a.clusters ? least_kept(scores, a.clusters, a.kept) : 0;
    UNROLL for (u32 i = 0; i < SPREAD_LOGITS; i += 1024) {
        const u32 token = blockIdx.x * SPREAD_LOGITS + i + threadIdx.x;
        if (token >= a.vocab) continue;
        int index = a.indices ? (int)constant<f32>(a.indices + token) : (int)token;
        if (a.clusters && index >= 0) index = sortable(scores[index]) >= least ? (int)token : -1;
        f32 logit = index < 0 ? ABSENT : fresh<f32>(row_of(a.from, pick) + index);
        if (a.bias.values && index >= 0) logit += fresh<f32>(row_of(a.bias, blockIdx.y) + index);
        row_of(a.to, blockIdx.y)[token] = logit;
    }
}
