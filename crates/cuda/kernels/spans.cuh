// Where a step's tokens turn out to be. The host plans as if every draft in flight were accepted; only the rows on the
// device know how many were.
#pragma once
#include "common.cuh"

// One token of a step.
struct Located {
    RowSpan span;
    // Of its span, and then its own place in that.
    u32 index = 0, start, offset, position;
    // How far its span could not move back.
    u32 excess;

    DEVICE Located(const StepPlan& step, u32 token) {
        u32 spans = step.counts->spans;
        for (u32 stride = 1 << (31 - __clz(spans)); stride > 0; stride /= 2) {
            if (index + stride < spans && step.spans[index + stride].first_token <= token) index += stride;
        }
        span = step.spans[index];
        const u32 back = span.newest - min(span.newest, step.rows.lengths[span.row] - 1);
        excess = back - min(back, span.start - span.of_head.least_start);
        start = span.start - back + excess;
        offset = token - span.first_token, position = start + offset;
    }

    DEVICE bool may_select() const { return offset >= span.len - span.selects; }
    // Its place among the step's tokens that may.
    DEVICE u32 sparse_index() const { return span.first_sparse + offset - (span.len - span.selects); }
};

// How many pages a position of a sparse row keeps, or 0 if it reads them all.
DEVICE u32 kept_pages(const RowTables& rows, u32 row, u32 position) {
    bool generated = position >= rows.settings[row].prompt_len;
    return generated ? rows.budgets[(u64)row * rows.table_stride + position / PAGE_TOKENS] : 0;
}

// The page table that `choose` writes for a sparse token's first KV head.
DEVICE u32 chosen_table(const RowTables& rows, u32 sparse_index, u32 kv_heads) {
    return rows.count + sparse_index * kv_heads;
}
