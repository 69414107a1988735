// Attention on Hopper for a step of few tokens, whose items would leave most multiprocessors idle. It has the bits of
// attention_hopper.cu, for keys of up to 128 channels in bf16.
//
// An item is up to CLUSTER_QUERIES queries against up to 8 blocks of keys, and a cluster of 8 thread blocks shares it. In each
// of those, warp w works on the item's w-th block of keys:
//
// 1. In thread block r, it scores page r of that block, and sends the scores to the whole cluster.
// 2. It turns the scores of all 8 pages into weights. For that it needs only the largest score of each earlier block.
// 3. In thread block r, it adds the block's values to channels 16r to 16r + 15 of the result, and hands those to warp w + 1.
//
// Keys and values go straight to registers, before the previous kernel has ended unless this step stores them. So a thread
// block needs little shared memory, and runs beside the matmuls before and after it.
#define CLUSTERED 1
#include "attention.cuh"
#include "hopper.cuh"
#include "plain.cuh"

constexpr u32 PAGES = BLOCK_KEYS / PAGE_TOKENS, WARPS = SPAN_KEYS / BLOCK_KEYS, CHUNKS = KEY_DIM / 8;
static_assert(PAGES == CLUSTER_BLOCKS && PARTS == 1 && CLUSTER_QUERIES == 8);
// The thread blocks that have channels of the result.
constexpr u32 RECEIVERS = PART_DIM / 16;

// `[page of the item][lane that has a query]`: the scores of keys 2q, 2q + 1, 2q + 8 and 2q + 9.
extern __shared__ float4 scores_of_pages[];

DEVICE u32 rank() { return blockIdx.x % CLUSTER_BLOCKS; }

// A lane's part of an 8x8 matrix in a page: rows `8 * half` on, of one chunk.
template <u32 DIM> DEVICE u32 load_matrix(const u8* page, u32 half, u32 chunk) {
    return fresh<u32>(page + head_offset<DIM>(8 * half + lane_id() / 4, chunk) + lane_id() % 4 * 4);
}

// One warp's block of keys. Lane 4g + q has query g.
struct KeyBlock {
    const Deal& deal;
    u32 first_key, pages, own_page;
    u32 keys[2][CHUNKS] = {}, values[PAGES][4] = {};

    DEVICE KeyBlock(const Deal& deal, u32 warp) : deal(deal), first_key(deal.item->first_key + warp * BLOCK_KEYS) {
        pages = min(PAGES, div_ceil(deal.item->end_key - min(first_key, deal.item->end_key), PAGE_TOKENS));
        own_page = lane_id() < pages ? fresh<u32>(deal.pages() + first_key / PAGE_TOKENS + lane_id()) : 0;
    }

    // Loads those of its pages from `first` to `end`.
    DEVICE void load(u32 first, u32 end) {
        auto page_at = [&](u32 page) { return keys_at(deal.a.kv, __shfl_sync(FULL_WARP, own_page, page), deal.kv_head); };
        if (first <= rank() && rank() < end) {
            const u8* from = page_at(rank());
            UNROLL for (u32 i = 0; i < 2 * CHUNKS; i++) keys[i % 2][i / 2] = load_matrix<KEY_DIM>(from, i % 2, i / 2);
        }
        UNROLL for (u32 page = 0; page < PAGES; page++) {
            if (rank() >= RECEIVERS || page < first || page >= end) continue;
            const u8* from = page_at(page) + values_offset(0);
            UNROLL for (u32 i = 0; i < 4; i++) values[page][i] = load_matrix<PART_DIM>(from, i % 2, 2 * rank() + i / 2);
        }
    }

    // Those of this thread block's page. A key that the query does not see has -infinity.
    DEVICE float4 scores(const u32 (&q)[CHUNKS], u32 position, u32 window) const {
        f32 sums[8] = {};
        UNROLL for (u32 i = 0; i < CHUNKS; i += 2) {
            const u32 rows[4] = {q[i], 0, q[i + 1], 0};
            mma_16x16(sums, rows, {keys[0][i], keys[0][i + 1], keys[1][i], keys[1][i + 1]});
        }
        // A key after the query wraps around to a distance beyond any window.
        const u32 distance = position - (first_key + rank() * PAGE_TOKENS + lane_id() % 4 * 2);
        auto seen = [&](u32 i, u32 offset) { return distance - offset < window ? sums[i] : -INFINITY; };
        return {seen(0, 0), seen(1, 1), seen(4, 8), seen(5, 9)};
    }

    DEVICE float4 add_values(float4 before, const u32 (&weights)[2 * PAGES]) const {
        f32 sums[8] = {};
        set_four_channels(sums, 0, 0, before);
        UNROLL for (u32 page = 0; page < PAGES; page++) {
            const u32 rows[4] = {weights[2 * page], 0, weights[2 * page + 1], 0};
            if (page < pages) mma_16x16(sums, rows, values[page]);
        }
        return four_channels(sums, 0, 0);
    }
};

// What one warp hands to the next: a lane's part of the open span, and of the total of the one before.
struct Fold {
    float4 out, kept;
    f32 sum, total_top, total_sum;

    // Returns the total with the open span in it.
    DEVICE Total close_span(f32 top) {
        Total total = {total_top, total_sum};
        total.join(top, across_lanes<4>(sum, Sum()));
        *this = {{}, total.mix(kept, out), 0, total.top, total.sum};
        return total;
    }
};

DEVICE void await_handover(u32 warp) { asm volatile("bar.sync %0, 64;" ::"r"(warp) : "memory"); }
DEVICE void hand_over_to(u32 warp) { asm volatile("bar.arrive %0, 64;" ::"r"(warp) : "memory"); }

// Ends the item's last span, and writes its result.
DEVICE void finish(const Deal& deal, Fold fold, f32 top, u32 query, bool live, u32 first_slot) {
    const Heads& heads = deal.a.heads;
    const u32 head = deal.head(query), channel = 16 * rank() + lane_id() % 4 * 4;
    if (!deal.item->saves) {
        Total total = fold.close_span(top);
        total.add_sink(heads, head);
        total.store(heads, deal.token(query), head, channel, fold.kept, live);
    } else if (live) {
        f32* to = partial_at(heads, first_slot + deal.item->first_key / SPAN_KEYS, head, 0);
        *(float4*)(to + channel) = fold.out;
        if (rank() == 0) to[PART_DIM + lane_id() % 4] = fold.sum;
        if (channel == 0) to[PART_DIM + 4] = top;
    }
}

KERNEL __launch_bounds__(WARPS * 32, 2) attention(const __grid_constant__ AttentionArgs a) {
    __shared__ u64 barriers[WARPS];
    __shared__ f32 tops[WARPS][CLUSTER_QUERIES];
    __shared__ Fold handed[32];
    // It is read again at the very end, when there is no time to wait for L2.
    __shared__ Item item;
    start_next_kernel();
    if (blockIdx.x / CLUSTER_BLOCKS >= constant<u32>(a.item_count) * a.kv.heads) return;
    Deal deal(a, blockIdx.x / CLUSTER_BLOCKS);
    if (threadIdx.x == 0) item = *deal.item;
    __syncthreads();
    deal.item = &item;
    const u32 warp = warp_id(), barrier = shared_address(barriers + warp), lanes = 4 * deal.queries();
    const bool live = lane_id() < lanes;
    const u32 query = live ? lane_id() / 4 : 0;
    const Member member = deal.member(query);
    KeyBlock block(deal, warp);
    const u32 settled = min(block.pages, (max(deal.item->settled, block.first_key) - block.first_key) / PAGE_TOKENS);
    block.load(0, settled);
    if (lane_id() == 0) {
        barrier_init(barrier, 1);
        barrier_expect(barrier, block.pages * lanes * sizeof(float4));
    }
    share_barriers();
    if (block.pages == 0) return;

    const u8* own_query = a.q + deal.q_offset(query) + lane_id() % 4 * 4;
    const bool is_last = block.first_key + BLOCK_KEYS >= deal.item->end_key;
    const u32 first_of_span = warp - min(warp, block.first_key % SPAN_KEYS / BLOCK_KEYS);
    float4* own_scores = scores_of_pages + warp * PAGES * lanes + lane_id();
    await_inputs(a.stamp);
    u32 q[CHUNKS];
    UNROLL for (u32 i = 0; i < CHUNKS; i++) q[i] = fresh<u32>(own_query + 16 * i);
    block.load(settled, block.pages);
    if (rank() < block.pages) {
        const float4 four = block.scores(q, member.position, OWN_WINDOWS ? member.window : a.window);
        UNROLL for (u32 to = 0; to < RECEIVERS; to++) {
            if (live) send(to, shared_address(own_scores + rank() * lanes), &four.x, barrier);
        }
    }
    if (rank() >= RECEIVERS) {
        // It stays until they have landed.
        arrive_at_cluster();
        return await_cluster();
    }
    UNROLL for (u32 i = 0; i < 4 * PAGES; i++) block.values[i / 4][i % 4] = transposed(block.values[i / 4][i % 4]);

    barrier_wait(barrier, 0);
    arrive_at_cluster();
    f32 scores[4 * PAGES];
    UNROLL for (u32 page = 0; page < PAGES; page++) {
        const float4 unseen = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
        const float4 four = live && page < block.pages ? own_scores[page * lanes] : unseen;
        scores[4 * page] = four.x, scores[4 * page + 1] = four.y, scores[4 * page + 2] = four.z, scores[4 * page + 3] = four.w;
    }
    auto score = [&](u32 i) -> f32& { return scores[i]; };
    const f32 largest = largest_score<4 * PAGES>(score) * a.scale_log2;
    tops[warp][lane_id() / 4] = largest;
    __syncthreads();
    f32 old_top = NO_SCORE;
    UNROLL for (u32 earlier = 0; earlier < WARPS - 1; earlier++) {
        if (first_of_span <= earlier && earlier < warp) old_top = fmaxf(old_top, tops[earlier][lane_id() / 4]);
    }
    const f32 top = fmaxf(old_top, largest), shrink = power_of_2(old_top - top);
    const f32 sum = turn_into_weights<4 * PAGES>(score, a.scale_log2, top);
    u32 weights[2 * PAGES];
    pack_weights(weights, scores);

    Fold fold = {{}, {}, 0, NO_SCORE, 0};
    if (warp > 0) await_handover(warp), fold = handed[lane_id()];
    fold.sum = fmaf(fold.sum, shrink, sum);
    fold.out = block.add_values(fold.out * shrink, weights);
    if (is_last) {
        finish(deal, fold, top, query, live, member.first_slot);
    } else {
        if ((block.first_key + BLOCK_KEYS) % SPAN_KEYS == 0) fold.close_span(top);
        handed[lane_id()] = fold;
        hand_over_to(warp + 1);
    }
    await_cluster();
}
