// Paged causal attention on Hopper: prefill, decode and shared prefixes alike, with keys of up to 256 channels.
//
// An item is up to 128 queries (tokens times the heads of one KV head) against a range of one row's keys. One warp
// copies blocks of keys and values into a ring, a page at a time; another gathers the queries. Two warpgroups take
// 64 queries each. Each overlaps a block's softmax with the previous block's values, and they take turns at the tensor
// cores. attention.cuh has the order of the sums.
#include "attention.cuh"
#include "hopper.cuh"

// Wide keys come in half blocks, so that two stages fit and one can load while the other is used. Changes the bits.
constexpr u32 STAGE_KEYS = BLOCK_KEYS / (KEY_DIM > 128 ? 2 : 1);
constexpr u32 STAGES = ATTENTION_RING_BYTES / (STAGE_KEYS * (KEY_DIM + PART_DIM) * 2), STAGE_PAGES = STAGE_KEYS / PAGE_TOKENS;
constexpr u32 MULTIPLIERS = 8;  // warps
enum Side { KEYS, VALUES };

extern __shared__ __align__(1024) u8 memory[];

constexpr u32 Q_BYTES = 128 * KEY_DIM * 2;
constexpr u32 tile_bytes(u32 side) { return STAGE_KEYS * (side == KEYS ? KEY_DIM : PART_DIM) * 2; }

// Offsets in shared memory.
constexpr u32 Q_TILE = BARRIER_BYTES, KEY_TILES = Q_TILE + Q_BYTES;
constexpr u32 VALUE_TILES = KEY_TILES + STAGES * tile_bytes(KEYS), TOTALS = VALUE_TILES + STAGES * tile_bytes(VALUES);
DEVICE u32 tile_offset(u32 side, u32 stage) { return (side == KEYS ? KEY_TILES : VALUE_TILES) + stage * tile_bytes(side); }

DEVICE u32 shared(u32 offset) { return shared_address(memory) + offset; }
DEVICE u32 q_full() { return shared(0); }
DEVICE u32 q_empty() { return shared(8); }
DEVICE u32 full(u32 side, u32 stage) { return shared(16 + (side * STAGES + stage) * 24); }
DEVICE u32 empty(u32 side, u32 stage) { return full(side, stage) + 8; }
// FP8 pages have landed before they are full: they are widened in between.
DEVICE u32 landed(u32 side, u32 stage) { return full(side, stage) + (KV_FP8 ? 16 : 0); }

DEVICE u32 pages_in_block(u32 key, u32 end_key) { return min(STAGE_PAGES, div_ceil(end_key - key, PAGE_TOKENS)); }

DEVICE void load_pages(const AttentionArgs& a) {
    Ring ring;
    for (Deal deal(a); deal.next();) {
        u32 end_key = deal.item->end_key, settled = deal.item->settled;
        u64 policy = cache_policy(deal.item->members == 1 && PARTS == 1);
        const u32* pages = deal.pages() + lane_id();
        auto page_at = [&](u32 key) {
            bool exists = lane_id() < STAGE_PAGES && key + lane_id() * PAGE_TOKENS < end_key;
            return exists ? fresh<u32>(pages + key / PAGE_TOKENS) : 0;
        };
        if (deal.item->chosen) await_inputs();
        u32 page = page_at(deal.item->first_key);
        for (u32 key = deal.item->first_key; key < end_key; key += STAGE_KEYS, ring.advance(STAGES)) {
            const u8* from = keys_at(a.kv, page, deal.kv_head);
            u32 count = pages_in_block(key, end_key);
            page = page_at(key + STAGE_KEYS);
            if (key + STAGE_KEYS > settled) await_inputs();
            UNROLL for (u32 side = KEYS; side <= VALUES; side++) {
                barrier_wait(empty(side, ring.stage), ring.parity ^ 1);
                u32 bytes = side == KEYS ? PAGE_BYTES<KEY_DIM> : PAGE_BYTES<PART_DIM>;
                if (lane_id() == 0) barrier_expect(landed(side, ring.stage), count * bytes);
                __syncwarp();
                u32 to = shared(tile_offset(side, ring.stage)) + lane_id() * (tile_bytes(side) / STAGE_PAGES);
                u32 offset = side == KEYS ? 0 : values_offset(deal.part);
                if (lane_id() < count) bulk_copy(to, from + offset, bytes, landed(side, ring.stage), policy);
                __syncwarp();
            }
        }
    }
}

DEVICE void load_queries(const AttentionArgs& a) {
    constexpr u32 CHUNKS = KEY_DIM / 8, AT_ONCE = 32 / CHUNKS;
    u32 parity = 1;
    for (Deal deal(a); deal.next(); parity ^= 1) {
        u32 queries = deal.queries(), offsets[4];
        UNROLL for (u32 i = 0; i < 4; i++) offsets[i] = deal.q_offset(min(32 * i + lane_id(), queries - 1));
        await_inputs();
        barrier_wait(q_empty(), parity);
        UNROLL for (u32 i = 0; i < 4; i++) {
            for (u32 first = 32 * i; first < min(32 * i + 32, queries); first += AT_ONCE) {
                u32 query = first + lane_id() / CHUNKS, chunk = lane_id() % CHUNKS;
                u32 offset = __shfl_sync(FULL_WARP, offsets[i], query % 32);
                copy_16_async(shared(Q_TILE) + head_offset<KEY_DIM>(query, chunk), a.q + offset + 16 * chunk);
            }
        }
        commit_copies();
        await_copies<0>();
        publish_shared();
        warp_arrive(q_full());
    }
}

// Widens an FP8 page to bf16 where it lies. Its last rows go first, so that none is overwritten before it is read.
template <u32 DIM> DEVICE void widen_page(u8* page) {
    constexpr u32 CHUNKS = DIM / 8, ROWS = DIM > 128 ? 8 : PAGE_TOKENS, EACH = ROWS * CHUNKS / 32;
    u32 scales = *(u32*)(page + scale_offset<DIM>(lane_id() % PAGE_TOKENS));
    UNROLL for (u32 end = PAGE_TOKENS; end > 0; end -= ROWS) {
        uint2 narrow[EACH];
        UNROLL for (u32 i = 0; i < EACH; i++) narrow[i] = ((uint2*)page)[(end - ROWS) * CHUNKS + 32 * i + lane_id()];
        __syncwarp();
        UNROLL for (u32 i = 0; i < EACH; i++) {
            auto [low, high] = narrow[i];
            u32 token = end - ROWS + (32 * i + lane_id()) / CHUNKS, scale = __shfl_sync(FULL_WARP, scales, token);
            *(uint4*)(page + head_offset<DIM>(token, lane_id() % CHUNKS)) = {
                fp8_pair_to_bf16(low, scale), fp8_pair_to_bf16(low >> 16, scale), fp8_pair_to_bf16(high, scale),
                fp8_pair_to_bf16(high >> 16, scale)};
        }
    }
}

template <u32 DIM> DEVICE void widen_pages(const AttentionArgs& a, u32 side) {
    Ring ring;
    for (Deal deal(a); deal.next();) {
        for (u32 key = deal.item->first_key; key < deal.item->end_key; key += STAGE_KEYS, ring.advance(STAGES)) {
            barrier_wait(landed(side, ring.stage), ring.parity);
            u8* page = memory + tile_offset(side, ring.stage);
            for (u32 left = pages_in_block(key, deal.item->end_key); left > 0; left--, page += PAGE_TOKENS * DIM * 2) {
                widen_page<DIM>(page);
            }
            publish_shared();
            warp_arrive(full(side, ring.stage));
        }
    }
}

DEVICE void start_scores(f32 (&scores)[STAGE_KEYS / 2], u32 group, u32 stage) {
    u64 q = operand(shared(Q_TILE) + group * Q_BYTES / 2, ATOM_STRIDE<KEY_DIM>);
    u64 k = operand(shared(tile_offset(KEYS, stage)), ATOM_STRIDE<KEY_DIM>);
    pin(scores);
    wgmma_fence();
    UNROLL for (u32 i = 0; i < KEY_DIM / 16; i++) {
        u32 offset = head_offset<KEY_DIM>(0, 2 * i) / 16;
        wgmma_bf16(scores, q + offset, k + offset, i > 0);
    }
    wgmma_commit();
}

DEVICE void start_values(f32 (&out)[PART_DIM / 2], u32 (&weights)[STAGE_KEYS / 4], Ring block) {
    u64 v = operand(shared(tile_offset(VALUES, block.stage)), ATOM_STRIDE<PART_DIM>);
    barrier_wait(full(VALUES, block.stage), block.parity);
    pin(out);
    pin(weights);
    wgmma_fence();
    UNROLL for (u32 i = 0; i < STAGE_KEYS / 16; i++) {
        wgmma_transposed(out, weights + 4 * i, v + i * 2 * ATOM_STRIDE<PART_DIM> / 16);
    }
    wgmma_commit();
}

DEVICE void await_turn(u32 group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
DEVICE void pass_turn(u32 group) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); }

DEVICE void attend_item(Queries& queries, Ring& ring, u32 group, u32 key, u32 end_key) {
    const Item& item = *queries.deal.item;
    u32 seen_from = item.seen_from, seen_to = item.seen_to;
    bool in_turns = queries.deal.queries() > 64;
    f32 scores[STAGE_KEYS / 2];
    u32 weights[STAGE_KEYS / 4];
    // Shared memory has no room for the totals of the widest values. The compiler does not know that threadIdx.y is 0,
    // so it keeps them in local memory, and out of the registers.
    float4 local[PART_DIM / 8];
    auto kept = [&](u32 i) -> float4& {
        if constexpr (PART_DIM > SHARED_TOTAL_DIM) return local[threadIdx.y + i];
        else return ((float4*)(memory + TOTALS))[i * MULTIPLIERS * 32 + threadIdx.x];
    };
    auto weigh = [&] {
        pin(scores);
        warp_arrive(empty(KEYS, ring.stage));
        if (key + STAGE_KEYS >= end_key) warp_arrive(q_empty());
        queries.weigh(scores, key, seen_from, seen_to);
    };
    auto finish_values = [&](Ring block) {
        wgmma_wait<0>();
        pin(queries.out);
        pin(weights);
        warp_arrive(empty(VALUES, block.stage));
    };

    if (item.resumes) queries.resume();
    barrier_wait(full(KEYS, ring.stage), ring.parity);
    start_scores(scores, group, ring.stage);
    wgmma_wait<0>();
    weigh();
    queries.rescale();
    pack_weights(weights, scores);
    for (key += STAGE_KEYS; key < end_key; key += STAGE_KEYS) {
        Ring previous = ring;
        ring.advance(STAGES);
        barrier_wait(full(KEYS, ring.stage), ring.parity);
        if (in_turns) await_turn(group);
        start_scores(scores, group, ring.stage);
        start_values(queries.out, weights, previous);
        if (in_turns) pass_turn(group);
        bool new_span = key % SPAN_KEYS == 0;
        if (new_span) queries.close_span();
        wgmma_wait<1>();
        weigh();
        // This wait passes at once. Its branch keeps the assembler from moving the softmax behind the next wait.
        pin(scores);
        barrier_wait(full(VALUES, previous.stage), previous.parity);
        finish_values(previous);
        if (new_span) queries.keep_span(kept);
        else queries.rescale();
        pack_weights(weights, scores);
    }
    start_values(queries.out, weights, ring);
    finish_values(ring);
    ring.advance(STAGES);
    queries.finish(kept);
}

DEVICE void attend(const AttentionArgs& a, u32 warp) {
    u32 group = warp / 4, parity = 0;
    Ring ring;
    if (group == 1) pass_turn(group);
    for (Deal deal(a); deal.next(); parity ^= 1) {
        u32 first_key = __shfl_sync(FULL_WARP, deal.item->first_key, 0);
        u32 end_key = __shfl_sync(FULL_WARP, deal.item->end_key, 0);
        Queries queries(deal, warp);
        if (deal.round == 1) await_inputs(a.stamp);
        barrier_wait(q_full(), parity);
        if (group * 64 >= __shfl_sync(FULL_WARP, deal.queries(), 0)) {
            // A warpgroup without queries only keeps the barriers' counts.
            warp_arrive(q_empty());
            for (u32 key = first_key; key < end_key; key += STAGE_KEYS, ring.advance(STAGES)) {
                UNROLL for (u32 side = KEYS; side <= VALUES; side++) {
                    barrier_wait(full(side, ring.stage), ring.parity);
                    warp_arrive(empty(side, ring.stage));
                }
            }
            continue;
        }
        attend_item(queries, ring, group, first_key, end_key);
    }
}

KERNEL __launch_bounds__(384, 1) attention(const __grid_constant__ AttentionArgs a) {
    start_next_kernel();
    // A block without work makes room for the next kernel at once. Block 0 stays, to keep the kernels in order.
    if (!Deal(a).next()) {
        if (blockIdx.x == 0) await_inputs(a.stamp);
        return;
    }
    if (threadIdx.x < 2 * STAGES) {
        u32 side = threadIdx.x / STAGES, stage = threadIdx.x % STAGES;
        barrier_init(full(side, stage), 1);
        barrier_init(empty(side, stage), MULTIPLIERS);
        if (KV_FP8) barrier_init(landed(side, stage), 1);
    } else if (threadIdx.x == 32) {
        barrier_init(q_full(), 1);
        barrier_init(q_empty(), MULTIPLIERS);
    }
    // A last block's missing pages are not copied. Their weights are zero, so their values need only be finite.
    for (u32 i = threadIdx.x; i < STAGES * tile_bytes(VALUES) / 16; i += 384) {
        ((uint4*)(memory + tile_offset(VALUES, 0)))[i] = {};
    }
    publish_shared();
    __syncthreads();

    u32 warp = warp_id();
    if (warp >= MULTIPLIERS) {
        shrink_registers<40>();
        if (warp == MULTIPLIERS) load_pages(a);
        else if (warp == MULTIPLIERS + 1) load_queries(a);
        else if (KV_FP8 && warp == MULTIPLIERS + 2) widen_pages<KEY_DIM>(a, KEYS);
        else if (KV_FP8) widen_pages<PART_DIM>(a, VALUES);
    } else {
        grow_registers<232>();
        attend(a, warp);
    }
}
