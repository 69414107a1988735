// The bookkeeping of recurrent states: what each span does with its row's, and clearing the pages that may have held one.
// Defined per variant: what state.cuh needs.
#include "spans.cuh"
#include "state.cuh"

// One of the kernels that plan a pass, with a thread for each token. It follows the runtime's `RowRecurrence::replay`.
KERNEL __launch_bounds__(256) resume(const __grid_constant__ ResumeArgs a) {
    start_next_kernel();
    stamp_time(a.stamp);
    u32 token = blockIdx.x * blockDim.x + threadIdx.x, tokens = a.step.counts->tokens;
    const Located at(a.step, min(token, tokens - 1));
    if (token < tokens) a.span_of[token] = at.index;
    if (token < tokens && at.offset == 0) {
        StateRow& row = a.rows[at.span.row];
        u32* tables = a.tables + (u64)at.span.row * a.row_stride;
        u32* restore = tables + a.working_pages;
        StateSpan& span = a.spans[at.index];
        u32 first = row.is_new ? at.start : row.position;
        u32 kept_from = (at.start + (at.span.lookup ? 1 : at.span.len)) / PAGE_TOKENS * PAGE_TOKENS;
        span.first_token = token, span.start = at.start, span.end = at.start + at.span.len;
        span.first = first, span.kept_from = kept_from, span.queue_head = row.queue_head, span.is_new = row.is_new;
        span.from = first == 0 ? nullptr : row.is_new ? restore : tables;
        span.pages = tables;
        u32 saves = row.snapshots;
        for (u32 i = 0; i < saves; i++) span.saves[i] = {row.snapshot_positions[i], restore + (1 + i) * a.snapshot_pages};
        if (kept_from > row.position) span.saves[saves++] = {kept_from, tables};
        span.save_count = saves;
        row.queue_head += min(kept_from, at.start) - first;
        row.position = kept_from, row.is_new = false, row.snapshots = 0;
    }
    await_inputs();
}

// Attention multiplies the values in a page's unused places by zero, so they must be finite. A block clears one chunk.
KERNEL __launch_bounds__(STATE_CHUNK / 16) clear_pages(const __grid_constant__ ClearArgs a) {
    ((uint4*)state_at(a.chunks, a.pages + blockIdx.x, blockIdx.y * STATE_CHUNK))[threadIdx.x] = {};
}
