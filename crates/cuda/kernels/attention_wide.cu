// Paged causal attention on Hopper, for latent keys and those of more than 256 channels.
//
// An item is up to WIDE_TILE queries, and takes as many keys at a time. One warp copies blocks of keys, and of values unless
// they are latent, into a ring of SLOTS, each of which holds PIECE_DIM channels of a block. The first warpgroup turns scores
// into weights. It keeps as much of the queries as fits in its registers, where the tensor cores read them fastest. It hands
// the weights to two more warpgroups, each of which sums half of the values' channels. attention.cuh has the order of the sums.
//
// Defined per variant: what attention.cuh needs, PIECE_DIM, SLOTS, and Q_LEAD, the channels of a query that `q_lead` has.
#include "attention.cuh"
#include "hopper.cuh"

static_assert(PARTS == 2 && !KV_FP8);
constexpr u32 KEY_PIECES = KEY_DIM / PIECE_DIM, VALUE_PIECES = LATENT ? 0 : VALUE_DIM / PIECE_DIM;
constexpr u32 PIECE_STRIDE = ATOM_STRIDE<PIECE_DIM>, SLOT_BYTES = WIDE_TILE / 8 * PIECE_STRIDE;
static_assert(SLOTS >= KEY_PIECES + (LATENT ? KEY_PIECES : VALUE_PIECES));
// A query's channels in registers, and those after them in shared memory.
constexpr u32 HELD_DIM = KEY_DIM < HELD_QUERY_DIM ? KEY_DIM : HELD_QUERY_DIM, REST_DIM = KEY_DIM - HELD_DIM;

extern __shared__ __align__(1024) u8 memory[];

// Offsets in shared memory.
constexpr u32 WEIGHTS = BARRIER_BYTES, STATISTICS = WEIGHTS + WIDE_TILE * LINE, Q_REST = WEIGHTS + HANDOVER_BYTES;
constexpr u32 FIRST_SLOT = Q_REST + WIDE_TILE * REST_DIM * 2;

DEVICE u32 shared(u32 offset) { return shared_address(memory) + offset; }
DEVICE u32 slot(u32 index) { return shared(FIRST_SLOT + index * SLOT_BYTES); }
// A thread's largest scores and sums so far.
DEVICE float4& statistics() { return ((float4*)(memory + STATISTICS))[threadIdx.x % 128]; }

// A block's weights are written, and then used. With latent keys, they wait in between until the next block is scored, so
// that they have the tensor cores during its softmax. Other keys are bound by their loads, and free their slots sooner.
DEVICE u32 written() { return shared(0); }
DEVICE u32 released() { return shared(8); }
DEVICE u32 used() { return shared(16); }
DEVICE u32 full(u32 index) { return shared(24 + 16 * index); }
DEVICE u32 empty(u32 index) { return full(index) + 8; }

DEVICE Ring later(Ring ring, u32 slots) {
    const bool wraps = ring.stage + slots >= SLOTS;
    return {ring.stage + slots - (wraps ? SLOTS : 0), ring.parity ^ wraps};
}

DEVICE void load_pages(const AttentionArgs& a) {
    // A piece is contiguous only within 8 keys, so a lane copies those.
    const u32 first_own = lane_id() * 8 % WIDE_TILE, is_lower = lane_id() % 2;
    Ring ring;
    auto fill = [&](const u8* from, u32 pieces, u64 policy) {
        ROLLED for (; pieces > 0; pieces--, from += PIECE_STRIDE, ring.advance(SLOTS)) {
            barrier_wait(empty(ring.stage), ring.parity ^ 1);
            if (lane_id() == 0) barrier_expect(full(ring.stage), SLOT_BYTES);
            __syncwarp();
            if (lane_id() < WIDE_TILE / 8) bulk_copy(slot(ring.stage) + lane_id() * PIECE_STRIDE, from, PIECE_STRIDE, full(ring.stage), policy);
            __syncwarp();
        }
    };
    for (Deal deal(a); deal.next();) {
        const u32 end_key = deal.item->end_key, settled = deal.item->settled;
        const u64 policy = cache_policy(deal.item->members == 1 && GROUP <= WIDE_TILE);
        const u32* pages = deal.pages();
        // The last page stands in for missing ones, whose weights are zero.
        auto page_at = [&](u32 key) { return fresh<u32>(pages + min(key + first_own, end_key - 1) / PAGE_TOKENS); };
        if (deal.item->chosen) await_inputs();
        u32 page = page_at(deal.item->first_key);
        for (u32 key = deal.item->first_key; key < end_key; key += WIDE_TILE) {
            const u8* from = keys_at(a.kv, page, deal.kv_head);
            page = page_at(key + WIDE_TILE);
            if (key + WIDE_TILE > settled) await_inputs();
            fill(from + is_lower * ATOM_STRIDE<KEY_DIM>, KEY_PIECES, policy);
            UNROLL for (int part = 0; part < (LATENT ? 0 : (int)PARTS); part++) {
                fill(from + values_offset(part) + is_lower * ATOM_STRIDE<PART_DIM>, VALUE_PIECES / PARTS, policy);
            }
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
    const u32 own[2] = {min(queries.query(0), deal.queries() - 1), min(queries.query(1), deal.queries() - 1)};
    auto place = [&](u32 query, u32 channel) {
        const u32 byte = 2 * channel + 16 * (lane_id() % 4);
        if ((int)channel >= Q_LEAD) return deal.a.q + deal.q_offset(query) + byte;
        return at(deal.a.q_lead, deal.token(query), byte % LINE) + (u64)(deal.head(query) * (Q_LEAD / 64) + channel / 64) * (deal.a.q_lead.rows * LINE);
    };
    auto load = [&](u32* to, u32 first_channel, u32 channels) {
        UNROLL for (u32 i = 0; i < channels / 16; i++) {
            const uint4 four = fresh<uint4>(place(own[i % 2], first_channel + i / 2 * 32));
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

DEVICE void start_scores(f32 (&scores)[WIDE_TILE / 2], const u32 (&q)[HELD_DIM / 4], Ring first) {
    auto from = [](u32 channel) { return head_offset<KEY_DIM>(0, channel / 8) / 16; };
    const u64 rest = operand(shared(Q_REST), ATOM_STRIDE<REST_DIM>);
    pin(scores);
    UNROLL for (u32 piece = 0; piece < KEY_PIECES; piece++) {
        const Ring keys = later(first, piece);
        const u64 k = operand(slot(keys.stage), PIECE_STRIDE);
        barrier_wait(full(keys.stage), keys.parity);
        wgmma_fence();
        UNROLL for (u32 within = 0; within < PIECE_DIM; within += 16) {
            const u32 channel = piece * PIECE_DIM + within;
            if (channel < HELD_DIM) wgmma_registers(scores, q + channel / 4, k + from(within), channel > 0);
            else wgmma_bf16(scores, rest + from(channel - HELD_DIM), k + from(within), true);
        }
        wgmma_commit();
    }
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
            start_scores(scores, q, ring);
            if (LATENT && key > first_key) warp_arrive(released());
            wgmma_wait<0>();
            pin(scores);
            // Each warp stands for two of those that free other slots.
            if (!LATENT && lane_id() < 2 * KEY_PIECES) barrier_arrive(empty(later(ring, lane_id() / 2).stage));
            ring = later(ring, KEY_PIECES + VALUE_PIECES);
            if (key > first_key && key % SPAN_KEYS == 0) queries.close_span();
            queries.weigh(scores, key, seen_from, seen_to);
            hand_over(queries, scores, parity);
        }
        if constexpr (LATENT) warp_arrive(released());
    }
}

// Starts the sums of a part's channels from FIRST on. An instruction stays within a piece, and a wider one than 192 needs
// more registers than a thread of this kernel starts with.
template <u32 PART, u32 FIRST = 0> DEVICE void start_values(f32 (&out)[PART_DIM / 2], Ring first) {
    constexpr u32 CHANNEL = PART * PART_DIM + FIRST, WITHIN = CHANNEL % PIECE_DIM;
    constexpr u32 LEFT = PIECE_DIM - WITHIN < PART_DIM - FIRST ? PIECE_DIM - WITHIN : PART_DIM - FIRST;
    constexpr u32 WIDTH = LEFT > 192 ? 128 : LEFT;
    const u64 weights = operand(shared(WEIGHTS), ATOM_STRIDE<WIDE_TILE>);
    const u64 v = operand(slot(later(first, CHANNEL / PIECE_DIM).stage) + ATOM_STRIDE<WITHIN>, PIECE_STRIDE);
    UNROLL for (u32 i = 0; i < WIDE_TILE / 16; i++) {
        wgmma_transposed((f32(&)[WIDTH / 2])out[FIRST / 2], weights + 2 * i, v + i * 2 * PIECE_STRIDE / 16, true);
    }
    if constexpr (FIRST + WIDTH < PART_DIM) start_values<PART, FIRST + WIDTH>(out, first);
}

// `block` is the place of its first piece of keys.
template <u32 PART> DEVICE void add_values(f32 (&out)[PART_DIM / 2], Ring block) {
    constexpr u32 PIECES = LATENT ? KEY_PIECES : VALUE_PIECES;
    const Ring first = later(block, LATENT ? 0 : KEY_PIECES);
    UNROLL for (int piece = 0; piece < (int)VALUE_PIECES; piece++) barrier_wait(full(later(first, piece).stage), later(first, piece).parity);
    wgmma_fence();
    start_values<PART>(out, first);
    wgmma_commit();
    wgmma_wait<0>();
    pin(out);
    warp_arrive(used());
    if (lane_id() < PIECES) barrier_arrive(empty(later(first, lane_id()).stage));
}

template <u32 PART> DEVICE void sum_values(const AttentionArgs& a, u32 warp) {
    Ring ring;
    u32 parity = 0;
    for (Deal deal(a); deal.next();) {
        deal.part = PART;
        const u32 first_key = uniform(deal.item->first_key), end_key = uniform(deal.item->end_key);
        Queries queries(deal, warp);
        // The compiler does not know that threadIdx.y is 0, so it keeps the totals in local memory, and out of the registers.
        float4 totals[PART_DIM / 8];
        auto kept = [&](u32 i) -> float4& { return totals[threadIdx.y + i]; };
        if (deal.round == 1) await_inputs();
        if (deal.item->resumes) queries.resume();
        for (u32 key = first_key; key < end_key; key += WIDE_TILE, parity ^= 1, ring = later(ring, KEY_PIECES + VALUE_PIECES)) {
            if (key > first_key && key % SPAN_KEYS == 0) queries.close_span(), queries.keep_span(kept);
            barrier_wait(written(), parity);
            const float4 latest = statistics();
            queries.move_top(0, latest.x), queries.move_top(1, latest.y);
            queries.sum[0] = latest.z, queries.sum[1] = latest.w;
            queries.rescale();
            pin(queries.out);
            if constexpr (LATENT) barrier_wait(released(), parity);
            add_values<PART>(queries.out, ring);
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
        barrier_init(full(threadIdx.x), 1);
        barrier_init(empty(threadIdx.x), 8);
    } else if (threadIdx.x == 32) {
        barrier_init(written(), 4);
        barrier_init(released(), 4);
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
        if (warp < 8) sum_values<0>(a, warp % 4);
        else sum_values<1>(a, warp % 4);
    } else {
        shrink_registers<32>();
        if (warp == 12) load_pages(a);
    }
}
