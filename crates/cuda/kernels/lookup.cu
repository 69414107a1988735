// Drafts from a row's own tokens, as the program crate's `Lookup` defines it. Each span has a block.
#include "common.cuh"

KERNEL __launch_bounds__(1024) look_up(const __grid_constant__ LookupArgs a) {
    const RowSpan span = a.step.spans[blockIdx.x];
    if (!span.lookup) return;
    u32 count = a.step.rows.lengths[span.row], *tokens = a.step.rows.history + (u64)span.row * a.step.rows.context;
    u32 newest = tokens[count - 1];
    u64 best = 0;
    UNROLL_4 for (u32 end = 1 + threadIdx.x; end < count; end += blockDim.x) {
        u32 len = tokens[end - 1] == newest;
        while (len > 0 && len < min(end, a.longest) && tokens[end - 1 - len] == tokens[count - 1 - len]) len++;
        best = max(best, (u64)len << 32 | end);
    }
    best = across_block(best, Max());
    u32 matched = best >> 32, from = best, i = threadIdx.x;
    if (span.lookup == GUESSES_ASIDE) {
        if (i == 0) a.guesses[span.first_guess + span.len - 1] = matched >= a.shortest ? tokens[from] : NONE;
        return;
    }
    if (i >= max(span.len - 1, 1)) return;
    bool found = matched >= a.shortest && (matched == a.longest || i < LOOKUP_REACH * matched);
    // The step has its size already, so a position without a draft computes some token, and is never accepted.
    tokens[count + i] = found ? tokens[from + i % (count - from)] : newest;
    a.guesses[span.first_guess + i] = found ? tokens[count + i] : NONE;
}
