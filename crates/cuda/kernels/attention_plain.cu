// Paged causal attention for any card since compute capability 8.0, over the same items as on Hopper. Hopper
// uses it too, for wide or latent keys in FP8.
//
// Each of eight warps keeps 16 queries in registers. All threads copy blocks of KEYS keys and values, the next while the
// present one is used. FP8 pages are then widened into one more stage. attention.cuh has the order of the sums.
#include "attention.cuh"
#include "plain.cuh"

// Two stages must fit the smallest card's shared memory.
constexpr u32 KEYS = KEY_DIM > 256 ? 32 : 64;
constexpr u32 THREADS = 256, PAGES = KEYS / PAGE_TOKENS, PAGE_WARPS = THREADS / 32 / PAGES;
// The keys of a stage, as they are multiplied and as they are stored. Its values follow them.
constexpr u32 KEY_TILE = KEYS * KEY_DIM * 2, STORED_KEYS = PAGES * PAGE_BYTES<KEY_DIM>;
constexpr u32 STAGE_BYTES = STORED_KEYS + PAGES * PART_BYTES;

template <u32 DIM> DEVICE void widen(u8* to, const u8* pages) {
    UNROLL_4 for (u32 i = threadIdx.x; i < KEYS * DIM / 8; i += THREADS) {
        u32 key = i / (DIM / 8), chunk = i % (DIM / 8), token = key % PAGE_TOKENS;
        const u8* page = pages + key / PAGE_TOKENS * PAGE_BYTES<DIM>;
        auto [low, high] = *(const uint2*)(page + token * DIM + 8 * chunk);
        u32 scale = *(const u32*)(page + scale_offset<DIM>(token));
        *(uint4*)(to + head_offset<DIM>(key, chunk)) = {fp8_pair_to_bf16(low, scale), fp8_pair_to_bf16(low >> 16, scale),
                                                        fp8_pair_to_bf16(high, scale), fp8_pair_to_bf16(high >> 16, scale)};
    }
}

DEVICE void prefetch_page(const u8* page, u32 part) {
    auto prefetch_lines = [](const u8* from, u32 bytes) {
        for (u32 byte = lane_id() * LINE; byte < bytes; byte += 32 * LINE) prefetch_to_l2(from + byte);
    };
    prefetch_lines(page, PAGE_BYTES<KEY_DIM>);
    prefetch_lines(page + values_offset(part), PART_BYTES);
}

DEVICE void attend_block(Queries& queries, const u32 (&q)[KEY_DIM / 16][4], u32 keys, u32 first_key) {
    f32 scores[KEYS / 2] = {};
    u32 weights[KEYS / 4], b[4];
    UNROLL for (u32 i = 0; i < KEY_DIM / 16; i++) {
        UNROLL for (u32 group = 0; group < KEYS / 16; group++) {
            u32 offset = head_offset<KEY_DIM>(16 * group + columns_first().row, 2 * i + columns_first().chunk);
            load_matrices(b, keys + offset);
            mma_16x16(scores + 8 * group, q[i], b);
        }
    }
    queries.weigh(scores, first_key, queries.deal.item->seen_from, queries.deal.item->seen_to);
    queries.rescale();
    pack_weights(weights, scores);
    UNROLL for (u32 i = 0; i < KEYS / 16; i++) {
        UNROLL for (u32 group = 0; group < PART_DIM / 16; group++) {
            u32 row = 16 * i + rows_first().row, chunk = 2 * group + rows_first().chunk;
            u32 offset = LATENT ? head_offset<KEY_DIM>(row, queries.deal.part * PART_DIM / 8 + chunk)
                                : KEY_TILE + head_offset<PART_DIM>(row, chunk);
            load_matrices_transposed(b, keys + offset);
            mma_16x16(queries.out + 8 * group, weights + 4 * i, b);
        }
    }
}

KERNEL __launch_bounds__(THREADS, 1) attention(const __grid_constant__ AttentionArgs a) {
    extern __shared__ __align__(1024) u8 memory[];
    await_inputs(a.stamp);
    auto stage = [&](u32 key) { return memory + key / KEYS % 2 * STAGE_BYTES; };
    u8* widened = memory + 2 * STAGE_BYTES;
    for (Deal deal(a); deal.next();) {
        u32 first_key = deal.item->first_key, end_key = deal.item->end_key, warp = threadIdx.x / 32;
        // A warp copies pages of its own, and looks up those of a block while it copies the block before.
        // The last page stands in for missing ones, whose weights are zero.
        const u32 place = warp / PAGE_WARPS;
        auto page_at = [&](u32 key) { return deal.pages()[min(key + place * PAGE_TOKENS, end_key - 1) / PAGE_TOKENS]; };
        u32 next_page = page_at(first_key);
        auto fetch = [&](u32 key) {
            const u8* page = keys_at(a.kv, next_page, deal.kv_head);
            next_page = page_at(key + KEYS);
            if (key < end_key) {
                u32 keys = shared_address(stage(key)) + place * PAGE_BYTES<KEY_DIM>;
                u32 values = shared_address(stage(key)) + STORED_KEYS + place * PART_BYTES;
                copy_async<32 * PAGE_WARPS>(keys, page, PAGE_BYTES<KEY_DIM>);
                copy_async<32 * PAGE_WARPS>(values, page + values_offset(deal.part), PART_BYTES);
            }
            commit_copies();
        };
        __syncthreads();
        fetch(first_key);

        Queries queries(deal, warp);
        u32 q[KEY_DIM / 16][4];
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u8* from = a.q + deal.q_offset(min(queries.query(half), deal.queries() - 1)) + lane_id() % 4 * 4;
            UNROLL for (u32 i = 0; i < KEY_DIM / 8; i++) q[i / 2][i % 2 * 2 + half] = fresh<u32>(from + 16 * i);
        }
        float4 total[PART_DIM / 8];
        auto kept = [&](u32 i) -> float4& { return total[i]; };
        if (deal.item->resumes) queries.resume();
        for (u32 key = first_key; key < end_key; key += KEYS) {
            await_copies<0>();
            __syncthreads();
            fetch(key + KEYS);
            if constexpr (KV_FP8) {
                widen<KEY_DIM>(widened, stage(key));
                if constexpr (!LATENT) widen<PART_DIM>(widened + KEY_TILE, stage(key) + STORED_KEYS);
                __syncthreads();
            }
            if (key > first_key && key % SPAN_KEYS == 0) queries.close_span(), queries.keep_span(kept);
            if (queries.halves > 0) attend_block(queries, q, shared_address(KV_FP8 ? widened : stage(key)), key);
            // One stage in flight cannot hide the wait for memory, so a warp with no queries brings the next to L2.
            else if (key + 2 * KEYS < end_key) prefetch_page(keys_at(a.kv, next_page, deal.kv_head), deal.part);
        }
        queries.finish(kept);
    }
}
