// Paged causal attention on Hopper, for latent keys and those of more than 256 channels.
//
// An item is up to WIDE_TILE queries, and takes as many keys at a time. One warp copies blocks of keys, and of values unless
// they are latent, into a ring of SLOTS. The first warpgroup turns scores into weights. It keeps as much of the queries as
// fits in its registers, where the tensor cores read them fastest. It hands the weights to two more warpgroups, each of which
// sums half of the values' channels. attention.cuh has the order of the sums.
//
// Defined per variant: what attention.cuh needs, and SLOTS.
#include "attention.cuh"
#include "hopper.cuh"

static_assert(PARTS == 2 && !KV_FP8);
constexpr u32 PAGES = WIDE_TILE / PAGE_TOKENS, SLOT_BYTES = PAGES * PAGE_BYTES<KEY_DIM>;
// From 8 values to the next 8, and from the first part of a value to the second.
constexpr u32 VALUE_STRIDE = ATOM_STRIDE<LATENT ? KEY_DIM : PART_DIM>;
constexpr u32 PART_STRIDE = LATENT ? ATOM_STRIDE<PART_DIM> : PAGES * PART_BYTES;
// A query's channels in registers, and those after them in shared memory.
constexpr u32 HELD_DIM = KEY_DIM < HELD_QUERY_DIM ? KEY_DIM : HELD_QUERY_DIM, REST_DIM = KEY_DIM - HELD_DIM;
// Two slots cannot hide a whole load, so latent keys then arrive in pieces of channels, and each is scored as it lands.
constexpr u32 PIECES = LATENT && SLOTS == 2 ? 3 : 1, PIECE_DIM = KEY_DIM / PIECES;
static_assert(PIECE_DIM % 64 == 0);

extern __shared__ __align__(1024) u8 memory[];

// Offsets in shared memory.
constexpr u32 WEIGHTS = BARRIER_BYTES, STATISTICS = WEIGHTS + WIDE_TILE * LINE, Q_REST = WEIGHTS + HANDOVER_BYTES;
constexpr u32 FIRST_SLOT = Q_REST + WIDE_TILE * REST_DIM * 2;

DEVICE u32 shared(u32 offset) { return shared_address(memory) + offset; }
DEVICE u32 slot(u32 index) { return shared(FIRST_SLOT + index * SLOT_BYTES); }
// A thread's largest scores and sums so far.
DEVICE float4& statistics() { return ((float4*)(memory + STATISTICS))[threadIdx.x % 128]; }

// A block's weights are written, and then used.
DEVICE u32 written() { return shared(0); }
DEVICE u32 used() { return shared(8); }
DEVICE u32 empty(u32 index) { return shared(16 + 32 * index); }
DEVICE u32 full(u32 index, u32 piece = 0) { return empty(index) + 8 + 8 * piece; }

DEVICE void load_pages(const AttentionArgs& a) {
    Ring ring;
    // Lane i brings the i-th `bytes` of the slot, or each piece of them.
    auto fill = [&](const u8* from, u32 copies, u32 bytes, u64 policy) {
        barrier_wait(empty(ring.stage), ring.parity ^ 1);
        ROLLED for (u32 piece = 0; piece < PIECES; piece++) {
            const u32 barrier = full(ring.stage, piece), offset = piece * (bytes / PIECES);
            if (lane_id() == 0) barrier_expect(barrier, copies * bytes / PIECES);
            __syncwarp();
            if (lane_id() < copies) bulk_copy(slot(ring.stage) + lane_id() * bytes + offset, from + offset, bytes / PIECES, barrier, policy);
            __syncwarp();
        }
        ring.advance(SLOTS);
    };
    // A piece is contiguous only within 8 keys.
    constexpr u32 PAGE_COPIES = PIECES > 1 ? PAGE_TOKENS / 8 : 1, COPY_BYTES = PAGE_BYTES<KEY_DIM> / PAGE_COPIES;
    const u32 place = lane_id() / PAGE_COPIES % PAGES;
    for (Deal deal(a); deal.next();) {
        const u32 end_key = deal.item->end_key, settled = deal.item->settled;
        const u64 policy = cache_policy(deal.item->members == 1 && GROUP <= WIDE_TILE);
        const u32* pages = deal.pages();
        // The last page stands in for missing ones, whose weights are zero.
        auto page_at = [&](u32 key) { return fresh<u32>(pages + min(key / PAGE_TOKENS + place, (end_key - 1) / PAGE_TOKENS)); };
        if (deal.item->chosen) await_inputs();
        u32 page = page_at(deal.item->first_key);
        for (u32 key = deal.item->first_key; key < end_key; key += WIDE_TILE) {
            const u8* from = keys_at(a.kv, page, deal.kv_head);
            page = page_at(key + WIDE_TILE);
            if (key + WIDE_TILE > settled) await_inputs();
            fill(from + lane_id() % PAGE_COPIES * COPY_BYTES, PAGES * PAGE_COPIES, COPY_BYTES, policy);
            if constexpr (!LATENT) fill(from + values_offset(lane_id() / PAGES), PARTS * PAGES, PART_BYTES, policy);
        }
    }
}

// Where this lane stores 16 channels of its warp's queries or weights, in a tile of DIM channels.
template <u32 DIM> DEVICE u32 fragment_offset(u32 step) {
    return head_offset<DIM>(threadIdx.x / 32 * 16 + lane_id() % 16, 2 * step + lane_id() / 16);
}

// See `key_index` for their order.
DEVICE void load_queries(const Queries& queries, u32 (&q)[HELD_DIM / 4]) {
    const Deal& deal = queries.deal;
    auto row = [&](u32 half) { return (const uint4*)(deal.a.q + deal.q_offset(min(queries.query(half), deal.queries() - 1))); };
    const uint4* rows[2] = {row(0) + lane_id() % 4, row(1) + lane_id() % 4};
    auto load = [&](u32* to, u32 first_channel, u32 channels) {
        UNROLL for (u32 i = 0; i < channels / 16; i++) {
            const uint4 four = fresh<uint4>(rows[i % 2] + first_channel / 8 + i / 2 * 4);
            u32* first = to + i / 2 * 8 + i % 2;
            first[0] = four.x, first[2] = four.y, first[4] = four.z, first[6] = four.w;
        }
    };
    if constexpr (REST_DIM > 0) {
        u32 rest[REST_DIM / 4 + 1];
        load(rest, HELD_DIM, REST_DIM);
        UNROLL for (int i = 0; i < (int)REST_DIM / 16; i++) store_matrices(shared(Q_REST) + fragment_offset<REST_DIM>(i), rest + 4 * i);
        publish_shared();
    }
    load(q, 0, HELD_DIM);
    asm volatile("bar.sync 1, 128;" ::: "memory");
    pin(q);
}

DEVICE void score(f32 (&scores)[WIDE_TILE / 2], const u32 (&q)[HELD_DIM / 4], Ring keys) {
    const u64 k = operand(slot(keys.stage), ATOM_STRIDE<KEY_DIM>), rest = operand(shared(Q_REST), ATOM_STRIDE<REST_DIM>);
    pin(scores);
    UNROLL for (u32 piece = 0; piece < PIECES; piece++) {
        barrier_wait(full(keys.stage, piece), keys.parity);
        wgmma_fence();
        UNROLL for (u32 channel = piece * PIECE_DIM; channel < (piece + 1) * PIECE_DIM; channel += 16) {
            auto from = [](u32 channel) { return head_offset<KEY_DIM>(0, channel / 8) / 16; };
            if (channel < HELD_DIM) wgmma_registers(scores, q + channel / 4, k + from(channel), channel > 0);
            else wgmma_bf16(scores, rest + from(channel - HELD_DIM), k + from(channel), true);
        }
        wgmma_commit();
    }
    wgmma_wait<0>();
    pin(scores);
}

DEVICE void hand_over(const Queries& queries, const f32 (&scores)[WIDE_TILE / 2], u32 parity) {
    u32 weights[WIDE_TILE / 4];
    pack_weights(weights, scores);
    barrier_wait(used(), parity ^ 1);
    UNROLL for (u32 i = 0; i < WIDE_TILE / 16; i++) store_matrices(shared(WEIGHTS) + fragment_offset<WIDE_TILE>(i), weights + 4 * i);
    statistics() = {queries.top[0], queries.top[1], queries.sum[0], queries.sum[1]};
    publish_shared();
    warp_arrive(written());
}

// Through a shuffle, so that it takes no thread's register.
DEVICE u32 uniform(u32 value) { return __shfl_sync(FULL_WARP, value, 0); }

DEVICE void weigh_keys(const AttentionArgs& a, u32 warp) {
    Ring ring;
    u32 parity = 0;
    for (Deal deal(a); deal.next();) {
        const u32 first_key = uniform(deal.item->first_key), end_key = uniform(deal.item->end_key);
        const u32 seen_from = uniform(deal.item->seen_from), seen_to = uniform(deal.item->seen_to);
        Queries queries(deal, warp);
        if (deal.round == 1) await_inputs(a.stamp);
        if (deal.item->resumes) queries.resume();
        u32 q[HELD_DIM / 4];
        load_queries(queries, q);
        for (u32 key = first_key; key < end_key; key += WIDE_TILE, parity ^= 1) {
            f32 scores[WIDE_TILE / 2];
            score(scores, q, ring);
            // For the eight warps that free other slots.
            if (!LATENT && lane_id() < 2) barrier_arrive(empty(ring.stage));
            UNROLL for (u32 slots = LATENT ? 1 : 2; slots > 0; slots--) ring.advance(SLOTS);
            if (key > first_key && key % SPAN_KEYS == 0) queries.close_span();
            queries.weigh(scores, key, seen_from, seen_to);
            hand_over(queries, scores, parity);
        }
    }
}

DEVICE void add_values(f32 (&out)[PART_DIM / 2], Ring values, u32 part) {
    const u64 weights = operand(shared(WEIGHTS), ATOM_STRIDE<WIDE_TILE>);
    const u64 v = operand(slot(values.stage) + part * PART_STRIDE, VALUE_STRIDE);
    if constexpr (!LATENT) barrier_wait(full(values.stage), values.parity);
    wgmma_fence();
    // A wider instruction needs more registers than a thread of this kernel starts with.
    constexpr u32 WIDTH = PART_DIM < 128 ? PART_DIM : 128;
    UNROLL for (u32 i = 0; i < WIDE_TILE / 16; i++) {
        UNROLL for (u32 first = 0; first < PART_DIM; first += WIDTH) {
            const u32 offset = i * 2 * VALUE_STRIDE + first / 64 * 8 * LINE;
            wgmma_transposed((f32(&)[WIDTH / 2])out[first / 2], weights + 2 * i, v + offset / 16, true);
        }
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(out);
    warp_arrive(used());
    warp_arrive(empty(values.stage));
}

DEVICE void sum_values(const AttentionArgs& a, u32 warp, u32 part) {
    Ring ring;
    u32 parity = 0;
    for (Deal deal(a); deal.next();) {
        deal.part = part;
        const u32 first_key = uniform(deal.item->first_key), end_key = uniform(deal.item->end_key);
        Queries queries(deal, warp);
        // The compiler does not know that threadIdx.y is 0, so it keeps the totals in local memory, and out of the registers.
        float4 totals[PART_DIM / 8];
        auto kept = [&](u32 i) -> float4& { return totals[threadIdx.y + i]; };
        if (deal.round == 1) await_inputs();
        if (deal.item->resumes) queries.resume();
        for (u32 key = first_key; key < end_key; key += WIDE_TILE, parity ^= 1, ring.advance(SLOTS)) {
            if (key > first_key && key % SPAN_KEYS == 0) queries.close_span(), queries.keep_span(kept);
            barrier_wait(written(), parity);
            const float4 latest = statistics();
            queries.move_top(0, latest.x), queries.move_top(1, latest.y);
            queries.sum[0] = latest.z, queries.sum[1] = latest.w;
            queries.rescale();
            pin(queries.out);
            if constexpr (!LATENT) ring.advance(SLOTS);
            add_values(queries.out, ring, part);
        }
        queries.finish(kept);
    }
}

KERNEL __launch_bounds__(512, 1) attention(const __grid_constant__ AttentionArgs a) {
    start_next_kernel();
    // A block without work makes room for the next kernel at once. Block 0 stays, to keep the kernels in order.
    if (!Deal(a).next()) {
        if (blockIdx.x == 0) await_inputs(a.stamp);
        return;
    }
    // Barriers count warps.
    if (threadIdx.x < SLOTS) {
        UNROLL for (u32 piece = 0; piece < PIECES; piece++) barrier_init(full(threadIdx.x, piece), 1);
        barrier_init(empty(threadIdx.x), 8);
    } else if (threadIdx.x == 32) {
        barrier_init(written(), 4);
        barrier_init(used(), 8);
    }
    publish_shared();
    __syncthreads();

    const u32 warp = warp_id();
    if (warp < 4) {
        grow_registers<160>();
        weigh_keys(a, warp);
    } else if (warp < 12) {
        grow_registers<160>();
        sum_values(a, warp % 4, warp / 4 - 1);
    } else {
        shrink_registers<32>();
        if (warp == 12) load_pages(a);
    }
}
