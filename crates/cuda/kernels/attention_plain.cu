// Paged causal attention for any card since compute capability 8.0, over the same items as on Hopper. Hopper
// uses it too, for keys of more than 256 channels.
//
// Each of eight warps keeps 16 queries in registers. All threads copy blocks of KEYS keys and values, the next while the
// present one is used. attention.cuh has the order of the sums.
#include "attention.cuh"
#include "plain.cuh"

// Two stages must fit the smallest card's shared memory.
constexpr u32 KEYS = KEY_DIM > 256 ? 32 : 64;
constexpr u32 KEY_TILE = KEYS * KEY_DIM * 2, STAGE_BYTES = KEY_TILE + KEYS * PART_DIM * 2;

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
            u32 offset = head_offset<PART_DIM>(16 * i + rows_first().row, 2 * group + rows_first().chunk);
            load_matrices_transposed(b, keys + KEY_TILE + offset);
            mma_16x16(queries.out + 8 * group, weights + 4 * i, b);
        }
    }
}

KERNEL __launch_bounds__(256, 1) attention(const __grid_constant__ AttentionArgs a) {
    extern __shared__ __align__(1024) u8 memory[];
    await_inputs(a.stamp);
    auto stage = [&](u32 key) { return shared_address(memory) + key / KEYS % 2 * STAGE_BYTES; };
    for (Deal deal(a); deal.next();) {
        u32 first_key = deal.item->first_key, end_key = deal.item->end_key, warp = threadIdx.x / 32;
        auto fetch = [&](u32 key) {
            // The last page stands in for missing ones, whose weights are zero.
            for (u32 i = 0; key < end_key && i < KEYS / PAGE_TOKENS; i++) {
                u32 place = min(key + i * PAGE_TOKENS, end_key - 1) / PAGE_TOKENS;
                const u8* page = keys_at(a.kv, deal.pages()[place], deal.kv_head);
                copy_async(stage(key) + i * PAGE_BYTES<KEY_DIM>, page, PAGE_BYTES<KEY_DIM>);
                u32 values = stage(key) + KEY_TILE + i * PAGE_BYTES<PART_DIM>;
                copy_async(values, page + values_offset(deal.part), PAGE_BYTES<PART_DIM>);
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
            if (key > first_key && key % SPAN_KEYS == 0) queries.close_span(), queries.keep_span(kept);
            if (queries.halves > 0) attend_block(queries, q, stage(key), key);
        }
        queries.finish(kept);
    }
}
