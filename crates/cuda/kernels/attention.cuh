// The arithmetic of attention, shared by the attention kernels and by the merge.
//
// A query folds blocks of keys from left to right within a span of SPAN_KEYS positions, starting each span from
// nothing, and then folds the spans from left to right. A block or span in which it sees no key changes no bit. So the
// result is the same whichever queries share a tile, and whether one thread block folds the spans or `merge` does.
//
// Defined per variant: GROUP (query heads per KV head), OWN_WINDOWS (if members may differ from the layer's window), and what pages.cuh needs.
#pragma once
#include "pages.cuh"

#ifndef CLUSTERED
#define CLUSTERED 0
#endif

// The largest score before any key. It is finite, so that differences from it are never NaN.
constexpr f32 NO_SCORE = -1e30f;

DEVICE f32 power_of_2(f32 exponent) {
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// The largest of a query's scores in a block, of which this thread has N, and three more threads the others.
template <u32 N, class Score> DEVICE f32 largest_score(Score score) {
    f32 largest[2] = {-INFINITY, -INFINITY};
    UNROLL for (u32 i = 0; i < N; i++) largest[i % 2] = fmaxf(largest[i % 2], score(i));
    return across_lanes<4>(fmaxf(largest[0], largest[1]), Max());
}

// Replaces those N with their weights, and returns the sum of these.
template <u32 N, class Score> DEVICE f32 turn_into_weights(Score score, f32 scale_log2, f32 top) {
    f32 part[2] = {};
    UNROLL for (u32 i = 0; i < N; i++) {
        score(i) = power_of_2(fmaf(score(i), scale_log2, -top));
        part[i % 2] = i < 2 ? score(i) : part[i % 2] + score(i);
    }
    return part[0] + part[1];
}

// A span's unnormalised result for one query: PART_DIM values, four parts of the sum of weights, and the largest score.
DEVICE f32* partial_at(const Heads& heads, u32 slot, u32 head, u32 part) {
    return heads.partials + (((u64)slot * heads.count + head) * PARTS + part) * (PART_DIM + PARTIAL_EXTRA);
}

// The fold over spans. `join` takes in a span's statistics; `mix` then does the same for four values.
struct Total {
    f32 top = NO_SCORE, sum = 0, old_share, new_share;

    DEVICE void join(f32 span_top, f32 span_sum) {
        f32 new_top = fmaxf(top, span_top);
        old_share = power_of_2(top - new_top);
        new_share = power_of_2(span_top - new_top);
        top = new_top;
        sum = fmaf(span_sum, new_share, sum * old_share);
    }

    DEVICE float4 mix(float4 total, float4 span) const { return fma4(span, new_share, total * old_share); }

    // After the last span.
    DEVICE void add_sink(const Heads& heads, u32 head) {
        if (heads.sinks) sum += power_of_2(constant<f32>(heads.sinks + head) - top);
    }

    // `channel` is where the four would start if values were stored in the order of `stored_channel`. Latent ones
    // are in that of the keys.
    DEVICE void store(const Heads& heads, u32 token, u32 head, u32 channel, float4 total, bool live = true) const {
        auto to = [&](u32 channel) { return at(heads.out, token, (head * heads.width + channel) * 2); };
        const uint2 four = pack_bf16(total * __fdividef(1, sum));
        if constexpr (LATENT && WIDE) {
            const u32 first = key_index(stored_channel(channel));
            store_if(live && first < heads.width, to(first), four);
        } else if constexpr (LATENT) {
            const u32 low = stored_channel(channel), high = stored_channel(channel + 2);
            store_if(live && low < heads.width, to(low), four.x);
            store_if(live && high < heads.width, to(high), four.y);
        } else {
            store_if(live && channel < heads.width, to(channel), four);
        }
    }
};

// The work of a thread block: items sorted by cost, each once for every KV head and part of the values, dealt out back
// and forth. Every other block takes its share from the end, so that some decode, which waits for memory, while others
// prefill.
struct Deal {
    // In the wide kernel, each warpgroup has one part of the values, and sets `part` itself.
    static constexpr u32 DEALT_PARTS = WIDE ? 1 : PARTS;
    // Unless it is 0, a tile's queries make several items of this many.
    static constexpr u32 ITEM_QUERIES = WIDE ? WIDE_TILE : CLUSTERED ? CLUSTER_QUERIES : 0;

    const AttentionArgs& a;
    u32 rounds, round = 0, kv_head, part;
    const Item* item;

    DEVICE Deal(const AttentionArgs& a) : a(a) {
        u32 count = constant<u32>(a.item_count) * a.kv.heads * DEALT_PARTS;
        rounds = count / gridDim.x + (dealt(count / gridDim.x) < count);
    }

    // Just the work with this index.
    DEVICE Deal(const AttentionArgs& a, u32 index) : a(a) { take(index); }

    DEVICE static u32 dealt(u32 round) {
        return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    }

    DEVICE void take(u32 index) {
        item = a.items + index / DEALT_PARTS / a.kv.heads;
        kv_head = index / DEALT_PARTS % a.kv.heads;
        part = index % DEALT_PARTS;
    }

    DEVICE bool next() {
        take(dealt(blockIdx.x % 2 ? rounds - 1 - round : round));
        return round++ < rounds;
    }

    DEVICE u32 first_query() const { return ITEM_QUERIES ? item->first_query : 0; }
    DEVICE u32 queries() const { return ITEM_QUERIES ? min(item->members * GROUP - first_query(), ITEM_QUERIES) : item->members * GROUP; }
    DEVICE u32 token(u32 query) const { return item->first_member + (first_query() + query) / GROUP; }
    DEVICE const Member& member(u32 query) const { return a.members[token(query)]; }
    DEVICE u32 head(u32 query) const { return kv_head * GROUP + (first_query() + query) % GROUP; }
    // In bytes from `a.q`.
    DEVICE u32 q_offset(u32 query) const { return (token(query) * a.heads.count + head(query)) * KEY_DIM * 2; }
    DEVICE const u32* pages() const {
        return a.page_tables + (u64)(item->row + item->chosen * kv_head) * a.table_stride;
    }
};

// One thread's part of 16 queries, in the tensor cores' layout: two rows, 8 apart.
struct Queries {
    const Deal& deal;
    u32 first, position[2];
    // How many of the warp's two runs of 8 rows hold a query.
    u32 halves;
    f32 top[2], sum[2], shrink[2] = {}, out[PART_DIM / 2] = {};
    Total total[2];
    bool has_total = false;

    DEVICE Queries(const Deal& deal, u32 warp) : deal(deal), first(warp * 16 + lane_id() / 4) {
        halves = __shfl_sync(FULL_WARP, live(0) + live(1), 0);
        UNROLL for (u32 half = 0; half < 2; half++) {
            position[half] = live(half) ? deal.member(query(half)).position : 0;
            top[half] = NO_SCORE, sum[half] = 0;
        }
    }

    DEVICE u32 query(u32 half) const { return first + 8 * half; }
    DEVICE bool live(u32 half) const { return query(half) < deal.queries(); }

    DEVICE f32* partial(u32 half) const {
        u32 slot = deal.member(query(half)).first_slot + deal.item->first_key / SPAN_KEYS;
        return partial_at(deal.a.heads, slot, deal.head(query(half)), deal.part);
    }

    // Takes up the span where an earlier item left it.
    DEVICE void resume() {
        UNROLL for (u32 half = 0; half < 2; half++) {
            if (!live(half)) continue;
            const f32* from = partial(half);
            sum[half] = fresh<f32>(from + PART_DIM + lane_id() % 4);
            top[half] = fresh<f32>(from + PART_DIM + 4);
            UNROLL for (u32 group = 0; group < PART_DIM / 16; group++) {
                set_four_channels(out, group, half, fresh<float4>(from + 16 * group + lane_id() % 4 * 4));
            }
        }
    }

    // Turns a block's scores into weights. `rescale` must follow before the block's values are added.
    template <u32 N> DEVICE void weigh(f32 (&scores)[N], u32 first_key, u32 seen_from, u32 seen_to) {
        // Decoding leaves most rows empty. Whatever their scores are, they reach no other row.
        if (halves == 2) weigh_halves<2>(scores, first_key, seen_from, seen_to);
        else if (halves == 1) weigh_halves<1>(scores, first_key, seen_from, seen_to);
    }

    template <u32 HALVES, u32 N> DEVICE void weigh_halves(f32 (&scores)[N], u32 first_key, u32 seen_from, u32 seen_to) {
        if (first_key < seen_from || first_key + 2 * N > seen_to) {
            auto window = [&](u32 half) { return OWN_WINDOWS && live(half) ? deal.member(query(half)).window : deal.a.window; };
            const u32 windows[2] = {window(0), window(1)};
            UNROLL for (u32 i = 0; i < N; i++) {
                // A key after the query wraps around to a distance beyond any window.
                u32 distance = position[i / 2 % 2] - (first_key + lane_id() % 4 * 2) - (i / 4 * 8 + i % 2);
                if (i / 2 % 2 < HALVES) scores[i] = distance < windows[i / 2 % 2] ? scores[i] : -INFINITY;
            }
        }
        UNROLL for (u32 half = 0; half < HALVES; half++) {
            auto score = [&](u32 i) -> f32& { return scores[i / 2 * 4 + 2 * half + i % 2]; };
            f32 new_top = fmaxf(top[half], largest_score<N / 2>(score) * deal.a.scale_log2);
            move_top(half, new_top);
            sum[half] = fmaf(sum[half], shrink[half], turn_into_weights<N / 2>(score, deal.a.scale_log2, new_top));
        }
    }

    DEVICE void move_top(u32 half, f32 new_top) {
        shrink[half] = power_of_2(top[half] - new_top);
        top[half] = new_top;
    }

    DEVICE void rescale() {
        UNROLL for (u32 i = 0; i < PART_DIM / 2; i++) out[i] *= shrink[i / 2 % 2];
    }

    // Leaves the span for `merge`, or for an item that resumes it.
    DEVICE void save_span() const {
        UNROLL for (u32 half = 0; half < 2; half++) {
            if (!live(half)) continue;
            f32* to = partial(half);
            UNROLL for (u32 group = 0; group < PART_DIM / 16; group++) {
                *(float4*)(to + 16 * group + lane_id() % 4 * 4) = four_channels(out, group, half);
            }
            to[PART_DIM + lane_id() % 4] = sum[half];
            if (lane_id() % 4 == 0) to[PART_DIM + 4] = top[half];
        }
    }

    // A span ends in two parts, so that the next one can be weighed in between: its statistics join the total...
    DEVICE void close_span() {
        UNROLL for (u32 half = 0; half < 2; half++) {
            total[half].join(top[half], across_lanes<4>(sum[half], Sum()));
            top[half] = NO_SCORE, sum[half] = 0;
        }
    }

    // ...and then its values, which `kept(i)` holds from one span to the next.
    template <class Kept> DEVICE void keep_span(Kept kept) {
        each_folded(kept, [&](u32 group, u32 half, float4 total) { kept(2 * group + half) = total; });
        UNROLL for (u32 i = 0; i < PART_DIM / 2; i++) out[i] = 0;
        has_total = true;
    }

    template <u32 FIRST = 0, class Kept, class Use> DEVICE void each_folded(Kept kept, Use use) const {
        // Totals that are not in shared memory are slow to read, and a read waits for the writes before it. The wide kernel
        // has few registers to read into, beside those of the sums that it is done with.
        constexpr u32 AT_ONCE = WIDE ? (FIRST < 2 ? 2 : FIRST) : PART_DIM > SHARED_TOTAL_DIM ? 8 : 1;
        float4 totals[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) totals[i] = folded(kept, (FIRST + i) / 2, (FIRST + i) % 2);
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) use((FIRST + i) / 2, (FIRST + i) % 2, totals[i]);
        if constexpr (WIDE) asm volatile("" ::: "memory");
        if constexpr (FIRST + AT_ONCE < PART_DIM / 8) each_folded<FIRST + AT_ONCE>(kept, use);
    }

    template <class Kept> DEVICE float4 folded(Kept kept, u32 group, u32 half) const {
        return total[half].mix(has_total ? kept(2 * group + half) : float4{}, four_channels(out, group, half));
    }

    // Ends the item's last span, and writes its result.
    template <class Kept> DEVICE void finish(Kept kept) {
        if (deal.item->saves) return save_span();
        close_span();
        if constexpr (WIDE) store_by_groups(kept);
        else store_by_halves(kept);
    }

    template <class Kept> DEVICE void store_by_halves(Kept kept) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            if (!live(half)) continue;
            u32 token = deal.token(query(half)), head = deal.head(query(half));
            total[half].add_sink(deal.a.heads, head);
            UNROLL for (u32 group = 0; group < PART_DIM / 16; group++) {
                u32 channel = deal.part * PART_DIM + 16 * group + lane_id() % 4 * 4;
                total[half].store(deal.a.heads, token, head, channel, folded(kept, group, half));
            }
        }
    }

    // The same in the order that frees registers soonest.
    template <class Kept> DEVICE void store_by_groups(Kept kept) {
        const u32 tokens[2] = {deal.token(query(0)), deal.token(query(1))}, heads[2] = {deal.head(query(0)), deal.head(query(1))};
        UNROLL for (u32 half = 0; half < 2; half++) total[half].add_sink(deal.a.heads, heads[half]);
        const bool is_live[2] = {live(0), live(1)};
        each_folded(kept, [&](u32 group, u32 half, float4 sums) {
            const u32 channel = deal.part * PART_DIM + 16 * group + lane_id() % 4 * 4;
            total[half].store(deal.a.heads, tokens[half], heads[half], channel, sums, is_live[half]);
        });
    }
};

// Weights as the left operand of the matmul with the values: four registers for each 16 keys.
template <u32 N> DEVICE void pack_weights(u32 (&packed)[N / 2], const f32 (&weights)[N]) {
    UNROLL for (u32 i = 0; i < N / 2; i++) packed[i] = pack_bf16(weights[2 * i], weights[2 * i + 1]);
}
