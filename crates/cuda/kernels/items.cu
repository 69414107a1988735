// Cuts a step's attention into items, sorted by falling cost. Any cut gives the same bits, so this is about speed alone.
//
// A tile of tokens is normally one item, or one for each `tile_queries` of its queries. A tile that would keep one
// multiprocessor busy while the others idle is cut at span boundaries, and merged afterwards. So is one in a group, whose shared blocks are items of their own. A sparse
// token is a tile by itself, and reads its kept pages as if they were all of a row.
//
// One block does it all, a thread to a token. A tile's first token speaks for it.
#include "spans.cuh"

// Costs that the sort tells apart, in blocks of keys. Each of the two lists has this many bins, and each bin a thread.
constexpr u32 COSTS = 512;

// The keys that a query sees.
struct Seen {
    u32 first, end;
};

struct Tile {
    // Its queries against all the keys that are left to it. Without members, the token does not start a tile.
    Item item = {};
    u32 position, first_span, spans, group, tile_queries;
    bool grouped;
    Located at;

    DEVICE Tile(const CutArgs& a, u32 token) : group(a.group), tile_queries(a.tile_queries), at(a.step, token) {
        u32 selects = a.sparse ? at.span.selects : 0, tiled = at.span.len - selects;
        u32 kept = at.offset >= tiled ? kept_pages(a.step.rows, at.span.row, at.position) : 0;
        position = kept ? (kept - 1) * PAGE_TOKENS + at.position % PAGE_TOKENS : at.position - a.skipped;
        grouped = at.span.shared > 0 && a.window == NO_WINDOW && selects == 0;
        item.row = kept ? chosen_table(a.step.rows, at.sparse_index(), a.kv_heads) : at.span.row;
        item.chosen = kept > 0;
        item.first_member = token;
        item.members = at.offset >= tiled ? 1 : at.offset % a.tile_tokens ? 0 : min(a.tile_tokens, tiled - at.offset);
        const Seen by_first = seen_by(a, 0), by_last = seen_by(a, max(item.members, 1) - 1);
        item.end_key = by_last.end, item.seen_from = by_last.first, item.seen_to = by_first.end;
        item.first_key = grouped ? at.span.shared : by_first.first / BLOCK_KEYS * BLOCK_KEYS;
        item.settled = at.span.settled && !kept ? at.start - a.skipped : 0;
        first_span = by_first.first / SPAN_KEYS, spans = div_ceil(item.end_key, SPAN_KEYS) - first_span;
    }

    DEVICE Seen seen_by(const CutArgs& a, u32 member) const {
        if (a.source) return {0, a.source};
        const u32 end = position + member + 1, first = end - min(end, a.window);
        if (a.keys == AFTER_FIRST) return {max(first, 1), end};
        if (a.keys == WHOLE_SPAN) return {first, at.start + at.span.len};
        if (a.keys == EARLIER) return {first, end - 1};
        return {first, end + (a.given ? a.given[item.first_member + member].ahead : 0)};
    }

    template <class F> DEVICE void each_item(bool cut, F f) const {
        if (grouped && at.span.group_tokens > 0) {
            Item shared = item;
            shared.members = at.span.group_tokens, shared.first_key = 0, shared.end_key = shared.seen_to = at.span.shared;
            each_piece(shared, true, f);
        }
        each_piece(item, cut, f);
    }

    template <class F> DEVICE void each_piece(Item piece, bool cut, F f) const {
        for (u32 end_key = piece.end_key; piece.first_key < end_key; piece.first_key = piece.end_key) {
            piece.end_key = cut ? min(end_key, round_up(piece.first_key + 1, SPAN_KEYS)) : end_key;
            piece.saves = cut, piece.resumes = grouped && piece.first_key % SPAN_KEYS > 0;
            for (piece.first_query = 0; piece.first_query < piece.members * group; piece.first_query += tile_queries) f(piece);
        }
    }
};

DEVICE u32 blocks(const Item& item) { return div_ceil(item.end_key - item.first_key, BLOCK_KEYS); }
DEVICE u32 bin(const Item& item) { return item.resumes * COSTS + COSTS - min(blocks(item), COSTS); }

KERNEL __launch_bounds__(2 * COSTS) cut(const __grid_constant__ CutArgs a) {
    __shared__ u32 bins[2 * COSTS], used_slots, merges, first_list;
    start_next_kernel();
    stamp_time(a.stamp);
    u32 tokens = a.step.counts->tokens;
    auto each_tile = [&](auto f) {
        ROLLED for (u32 token = threadIdx.x; token < tokens; token += blockDim.x) {
            Tile tile(a, token);
            if (tile.item.members > 0) f(tile);
        }
        __syncthreads();
    };
    bins[threadIdx.x] = 0;
    if (threadIdx.x == 0) used_slots = a.step.counts->group_slots, merges = 0;

    u64 own = 0;
    each_tile([&](const Tile& tile) { tile.each_item(false, [&](const Item& item) { own += blocks(item); }); });
    u64 fair_share = across_block(own, Sum()) * a.kv_heads / a.multiprocessors;
    u64 too_long = !a.may_cut ? ~0ull : a.is_clustered ? SPAN_KEYS / BLOCK_KEYS : max(fair_share / 2, (u64)NEVER_CUT_KEYS / BLOCK_KEYS);

    each_tile([&](const Tile& tile) {
        u32 slot = tile.at.span.first_slot, members = tile.item.members, wanted = members * tile.spans;
        bool cut = tile.grouped;
        // Once the slots are used up, tiles run uncut.
        if (!cut && blocks(tile.item) > too_long) cut = (slot = atomicAdd(&used_slots, wanted)) + wanted <= a.slots;
        u32 merge = cut ? atomicAdd(&merges, members) : 0;
        for (u32 i = 0, token = tile.item.first_member; i < members; i++, token++, slot += tile.spans) {
            const Seen seen = tile.seen_by(a, i);
            a.lists.members[token] = {seen.end - 1, seen.end - seen.first, slot - tile.first_span, cut};
            if (cut) a.lists.merges[merge + i] = {token, slot, tile.spans};
        }
        tile.each_item(cut, [&](const Item& item) { atomicAdd(bins + bin(item), 1); });
    });

    u32 items, before = sum_before(bins[threadIdx.x], items);
    if (threadIdx.x == COSTS) first_list = before;
    __syncthreads();
    bins[threadIdx.x] = threadIdx.x < COSTS ? before : before - first_list;
    if (threadIdx.x == 0) *a.lists.counts = {{first_list, items - first_list}, merges};
    __syncthreads();
    each_tile([&](const Tile& tile) {
        bool cut = fresh<u32>(&a.lists.members[tile.item.first_member].cut);
        tile.each_item(cut, [&](const Item& item) {
            (item.resumes ? a.lists.items[1] : a.lists.items[0])[atomicAdd(bins + bin(item), 1)] = item;
        });
    });
    await_inputs();
}
