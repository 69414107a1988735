// Turns a step's spans into what the other kernels read: each token's position and slot, each draw, and each sparse
// token's share of the scoring. With `cut` in items.cu, these run side by side at the start of the graph. Each waits
// for the one before it only as it ends, so that `embed` starts after all of them.
#include "spans.cuh"

// As `noise_key` in the program crate.
DEVICE u64 noise_key(u64 seed, u32 position) {
    auto mix = [](u64 x) {
        x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
        x = (x ^ x >> 27) * 0x94d049bb133111eb;
        return x ^ x >> 31;
    };
    return mix(mix(seed) + (position + 1ull) * 0x9e3779b97f4a7c15);
}

KERNEL __launch_bounds__(256) place(const __grid_constant__ PlaceArgs a) {
    start_next_kernel();
    stamp_time(a.stamp);
    u32 token = blockIdx.x * blockDim.x + threadIdx.x;
    if (token >= a.step.counts->tokens) return;
    const RowTables& rows = a.step.rows;
    const Located at(a.step, token);
    const HeadSpan& of_head = at.span.of_head;
    const u32 row = at.span.row, next = at.position + of_head.ahead + 1;
    const u32 id = of_head.mask != NONE && at.offset > 0 ? of_head.mask : rows.history[(u64)row * rows.context + next - 1];
    const Settings& s = rows.settings[row];
    for (u32 group = 0; group < a.groups; group++) {
        const u32* table = rows.pages + ((u64)group * rows.group_tables + row) * rows.table_stride;
        u32 slot = table[at.position / PAGE_TOKENS] * PAGE_TOKENS + at.position % PAGE_TOKENS;
        a.tokens[group * a.group_stride + token] = {row, at.position, slot, id};
    }
    if (a.filled && (at.position + 1) % PAGE_TOKENS == 0) a.filled[atomicAdd(&a.step.counts->filled, 1)] = token;
    if (a.token_adapters) a.token_adapters[token] = s.adapter;

    u32 pick = at.offset + at.excess - (at.span.len - at.span.picks);
    if (pick >= at.span.picks) return;
    if (a.draw_adapters) a.draw_adapters[at.span.first_draw + pick] = s.adapter;
    Draw draw = {token, row, next, next < rows.lengths[row]};
    draw.suppressed = next < s.suppress_until ? s.suppressed : 0;
    draw.guess = at.span.first_guess + pick;
    draw.last = pick + 1 == at.span.picks;
    draw.key = noise_key(s.seed, next);
    a.draws[at.span.first_draw + pick] = draw;
}

// The pages that a row's latest sparse position before `position` scored.
DEVICE u32 pages_with_state(const RowTables& rows, u32 row, u32 position) {
    for (u32 end = position; end > rows.settings[row].prompt_len; end = (end - 1) / PAGE_TOKENS * PAGE_TOKENS) {
        if (kept_pages(rows, row, end - 1)) return (end - 1) / PAGE_TOKENS;
    }
    return 0;
}

// Gives each token that may be sparse its budget, and lays all their runs of pages end to end for `measure`.
KERNEL __launch_bounds__(1024) budget(const __grid_constant__ BudgetArgs a) {
    start_next_kernel();
    stamp_time(a.stamp);
    const RowTables& rows = a.step.rows;
    u32 tokens = a.step.counts->tokens, runs = 0;
    for (u32 first = 0; first < tokens; first += blockDim.x) {
        u32 token = first + threadIdx.x, more;
        const Located at(a.step, min(token, tokens - 1));
        bool live = token < tokens && at.may_select();
        u32 row = at.span.row, kept = live ? kept_pages(rows, row, at.position) : 0;
        u32 pages = kept ? at.position / PAGE_TOKENS : 0;
        u32 first_run = runs + sum_before(div_ceil(pages, RUN_PAGES), more);
        runs += more;
        if (!live) continue;
        const Settings& s = rows.settings[row];
        u32 index = at.sparse_index(), earlier = index - at.span.first_sparse;
        SparseToken sparse = {token, row, at.position, s.policy, pages, kept, s.first_pages, s.last_pages, first_run};
        sparse.table = chosen_table(rows, index, a.kv_heads);
        sparse.with_state = s.stateful && kept ? pages_with_state(rows, row, at.position) : 0;
        sparse.chain = !s.stateful ? 1 : earlier == 0 ? at.span.selects : 0;
        sparse.report = at.span.report ? at.span.report + earlier * at.span.report_words : nullptr;
        a.tokens[index] = sparse;
    }
    if (threadIdx.x == 0) a.step.counts->runs = runs;
    await_inputs();
}
