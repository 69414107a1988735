// Paged causal attention on Hopper, for latent keys and those of more than 256 channels.
//
// An item is up to WIDE_TILE queries, and takes as many keys at a time. One warp copies pages into two slots, and three
// gather the queries. The sums of a wide value would not fit one warpgroup's registers, so each of two has half of
// them. The first also computes the scores, and hands their weights to the second. attention.cuh has the order of the sums.
//
// Latent blocks take the slots in turn. Otherwise keys have the first slot, and values the second.
#include "attention.cuh"
#include "hopper.cuh"

static_assert(PARTS == 2 && !KV_FP8);
constexpr u32 MULTIPLIERS = 8, QUERY_LOADERS = 3;  // warps
constexpr u32 PAGES = WIDE_TILE / PAGE_TOKENS, KEY_BYTES = PAGES * PAGE_BYTES<KEY_DIM>;
// From 8 values to the next 8, and from the first part of a value to the second.
constexpr u32 VALUE_STRIDE = ATOM_STRIDE<LATENT ? KEY_DIM : PART_DIM>;
constexpr u32 PART_STRIDE = LATENT ? ATOM_STRIDE<PART_DIM> : PAGES * PART_BYTES;

extern __shared__ __align__(1024) u8 memory[];

// Offsets in shared memory.
constexpr u32 HANDOVER = BARRIER_BYTES, Q_TILE = HANDOVER + HANDOVER_BYTES, SLOTS = Q_TILE + KEY_BYTES;

DEVICE u32 shared(u32 offset) { return shared_address(memory) + offset; }
DEVICE u32 slot(u32 index) { return shared(SLOTS + index * KEY_BYTES); }
DEVICE u32 q_full() { return shared(0); }
DEVICE u32 q_empty() { return shared(8); }
DEVICE u32 full(u32 index) { return shared(16 + 16 * index); }
DEVICE u32 empty(u32 index) { return full(index) + 8; }

DEVICE void load_pages(const AttentionArgs& a) {
    Ring ring;
    auto fill = [&](const u8* from, u32 copies, u32 bytes, u64 policy) {
        barrier_wait(empty(ring.stage), ring.parity ^ 1);
        if (lane_id() == 0) barrier_expect(full(ring.stage), copies * bytes);
        __syncwarp();
        if (lane_id() < copies) bulk_copy(slot(ring.stage) + lane_id() * bytes, from, bytes, full(ring.stage), policy);
        __syncwarp();
        ring.advance(2);
    };
    for (Deal deal(a); deal.next();) {
        const u32 end_key = deal.item->end_key, settled = deal.item->settled;
        const u64 policy = cache_policy(deal.item->members == 1 && GROUP <= WIDE_TILE);
        const u32* pages = deal.pages();
        // The last page stands in for missing ones, whose weights are zero.
        auto page_at = [&](u32 key) { return fresh<u32>(pages + min(key / PAGE_TOKENS + lane_id() % PAGES, (end_key - 1) / PAGE_TOKENS)); };
        if (deal.item->chosen) await_inputs();
        u32 page = page_at(deal.item->first_key);
        for (u32 key = deal.item->first_key; key < end_key; key += WIDE_TILE) {
            const u8* from = keys_at(a.kv, page, deal.kv_head);
            page = page_at(key + WIDE_TILE);
            if (key + WIDE_TILE > settled) await_inputs();
            fill(from, PAGES, PAGE_BYTES<KEY_DIM>, policy);
            if constexpr (!LATENT) fill(from + values_offset(lane_id() / PAGES), PARTS * PAGES, PART_BYTES, policy);
        }
    }
}

DEVICE void load_queries(const AttentionArgs& a, u32 loader) {
    u32 parity = 1;
    for (Deal deal(a); deal.next(); parity ^= 1) {
        const u32 queries = deal.queries();
        // Lane i has that of this warp's i-th query.
        const u32 own_offset = deal.q_offset(min(lane_id() * QUERY_LOADERS + loader, queries - 1));
        await_inputs();
        barrier_wait(q_empty(), parity);
        ROLLED for (u32 query = loader, i = 0; query < queries; query += QUERY_LOADERS, i++) {
            const u8* from = a.q + __shfl_sync(FULL_WARP, own_offset, i);
            UNROLL for (u32 first = 0; first < KEY_DIM / 8; first += 32) {
                const u32 chunk = first + lane_id();
                copy_16_async_if(chunk < KEY_DIM / 8, shared(Q_TILE) + head_offset<KEY_DIM>(query, chunk), from + 16 * chunk);
            }
        }
        commit_copies();
        await_copies<0>();
        publish_shared();
        warp_arrive(q_full());
    }
}

// A block's weights and statistics, from each thread of the first warpgroup to the same thread of the second. Each such
// pair of warps has two named barriers.
struct Handover {
    static constexpr u32 WORDS = WIDE_TILE / 4;
    u32 written;

    DEVICE Handover(u32 warp) : written(1 + warp % 4 * 2) {}
    DEVICE static void arrive(u32 barrier) { asm volatile("bar.arrive %0, 64;" ::"r"(barrier) : "memory"); }
    DEVICE static void wait(u32 barrier) { asm volatile("bar.sync %0, 64;" ::"r"(barrier) : "memory"); }
    DEVICE void free() const { arrive(written + 1); }
    template <class T> DEVICE static T& place(u32 index) { return ((T*)(memory + HANDOVER))[index * 128 + threadIdx.x % 128]; }

    DEVICE void give(const Queries& queries, const u32 (&weights)[WORDS]) const {
        wait(written + 1);
        UNROLL for (u32 i = 0; i < WORDS; i += 4) place<uint4>(i / 4) = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
        place<float4>(WORDS / 4) = {queries.top[0], queries.top[1], queries.sum[0], queries.sum[1]};
        arrive(written);
    }

    DEVICE void take(Queries& queries, u32 (&weights)[WORDS]) const {
        wait(written);
        const float4 statistics = place<float4>(WORDS / 4);
        UNROLL for (u32 i = 0; i < WORDS; i += 4) {
            const uint4 four = place<uint4>(i / 4);
            weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
        }
        queries.move_top(0, statistics.x), queries.move_top(1, statistics.y);
        queries.sum[0] = statistics.z, queries.sum[1] = statistics.w;
        free();
    }
};

DEVICE void score(f32 (&scores)[WIDE_TILE / 2], Ring keys) {
    const u64 q = operand(shared(Q_TILE), ATOM_STRIDE<KEY_DIM>), k = operand(slot(keys.stage), ATOM_STRIDE<KEY_DIM>);
    barrier_wait(full(keys.stage), keys.parity);
    pin(scores);
    wgmma_fence();
    UNROLL for (u32 i = 0; i < KEY_DIM / 16; i++) {
        const u32 offset = head_offset<KEY_DIM>(0, 2 * i) / 16;
        wgmma_bf16(scores, q + offset, k + offset, i > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
    if constexpr (!LATENT) warp_arrive(empty(keys.stage));
}

DEVICE void add_values(f32 (&out)[PART_DIM / 2], u32 (&weights)[WIDE_TILE / 4], Ring values, u32 part) {
    const u64 v = operand(slot(values.stage) + part * PART_STRIDE, VALUE_STRIDE);
    barrier_wait(full(values.stage), values.parity);
    pin(out);
    pin(weights);
    wgmma_fence();
    UNROLL for (u32 i = 0; i < WIDE_TILE / 16; i++) wgmma_transposed(out, weights + 4 * i, v + i * 2 * VALUE_STRIDE / 16);
    wgmma_commit();
    wgmma_wait<0>();
    pin(out);
    pin(weights);
    warp_arrive(empty(values.stage));
}

DEVICE void attend(const AttentionArgs& a, u32 warp) {
    const u32 part = warp / 4;
    const Handover handover(warp);
    if (part == 1) handover.free();
    Ring ring;
    u32 parity = 0;
    for (Deal deal(a); deal.next(); parity ^= 1) {
        deal.part = part;
        const u32 first_key = __shfl_sync(FULL_WARP, deal.item->first_key, 0);
        const u32 end_key = __shfl_sync(FULL_WARP, deal.item->end_key, 0);
        const u32 seen_from = deal.item->seen_from, seen_to = deal.item->seen_to;
        Queries queries(deal, warp % 4);
        // The compiler does not know that threadIdx.y is 0, so it keeps the totals in local memory, and out of the registers.
        float4 totals[PART_DIM / 8];
        auto kept = [&](u32 i) -> float4& { return totals[threadIdx.y + i]; };
        if (deal.round == 1) await_inputs(a.stamp);
        if (deal.item->resumes) queries.resume();
        if (part == 0) barrier_wait(q_full(), parity);
        for (u32 key = first_key; key < end_key; key += WIDE_TILE, ring.advance(2)) {
            if (key > first_key && key % SPAN_KEYS == 0) queries.close_span(), queries.keep_span(kept);
            u32 weights[WIDE_TILE / 4];
            if (part == 0) {
                f32 scores[WIDE_TILE / 2];
                score(scores, ring);
                if (key + WIDE_TILE >= end_key) warp_arrive(q_empty());
                queries.weigh(scores, key, seen_from, seen_to);
                pack_weights(weights, scores);
                handover.give(queries, weights);
            } else {
                handover.take(queries, weights);
            }
            if constexpr (!LATENT) ring.advance(2);
            queries.rescale();
            add_values(queries.out, weights, ring, part);
        }
        queries.finish(kept);
    }
}

KERNEL __launch_bounds__(384, 1) attention(const __grid_constant__ AttentionArgs a) {
    start_next_kernel();
    // A block without work makes room for the next kernel at once. Block 0 stays, to keep the kernels in order.
    if (!Deal(a).next()) {
        if (blockIdx.x == 0) await_inputs(a.stamp);
        return;
    }
    if (threadIdx.x < 2) {
        barrier_init(full(threadIdx.x), 1);
        barrier_init(empty(threadIdx.x), LATENT || threadIdx.x == 1 ? MULTIPLIERS : MULTIPLIERS / 2);
    } else if (threadIdx.x == 32) {
        barrier_init(q_full(), QUERY_LOADERS);
        barrier_init(q_empty(), MULTIPLIERS / 2);
    }
    publish_shared();
    __syncthreads();

    const u32 warp = warp_id();
    if (warp >= MULTIPLIERS) {
        shrink_registers<40>();
        if (warp == MULTIPLIERS) load_pages(a);
        else load_queries(a, warp - MULTIPLIERS - 1);
    } else {
        grow_registers<232>();
        attend(a, warp);
    }
}
