// scale * A x for the rows that have an adapter, before a matmul. adapters.cuh has the layouts.
//
// A team of BLOCKS blocks, which is a cluster or one block, has a tile of rows and one chunk of ranks of one part. It takes up to
// 8 * OCTETS rows at a time, and their adapters one after another. `sharers` teams have the same tile, and take its adapters
// in turn. A block is small enough to wait beside the matmul before it, with its share of A in its registers.
//
// The team's warps take the planes of the input in turn, and each sums its own from left to right. The warps' sums are then
// added in order, and after those the blocks'. So a row's result does not depend on the rows beside it.
//
// Defined per variant: OCTETS, BLOCKS.
#include "adapters.cuh"
#if BLOCKS > 1
#include "hopper.cuh"
#endif

constexpr u32 WARPS = 8, ROWS = 8 * OCTETS;
// More planes in flight hide more latency, and each takes 16 registers and 8 more for each octet.
constexpr u32 PLANES_AT_ONCE = OCTETS == 1 ? 2 : 1;
// The threads that add up the sums. Each has four ranks of a row.
constexpr u32 ADDERS = ROWS * CHUNK_RANKS / 4;

DEVICE u32 rank_in_team() { return blockIdx.x % BLOCKS; }
DEVICE u32 own_sharer(const ShrinkArgs& a) { return blockIdx.x / BLOCKS % a.sharers; }
DEVICE u32 own_part(const ShrinkArgs& a) { return blockIdx.y % a.updates.parts; }
DEVICE u32 own_chunk(const ShrinkArgs& a) { return blockIdx.y / a.updates.parts; }

// Adds up the blocks' sums in the team's first one.
struct Team {
#if BLOCKS > 1
    u32 barrier, parity = 0;

    DEVICE Team() {
        __shared__ u64 own_barrier;
        barrier = shared_address(&own_barrier);
        if (threadIdx.x == 0) barrier_init(barrier, 1);
        share_barriers();
    }

    // The whole team calls this. `use` gets each adder's total.
    template <class Use> DEVICE void add_up(float4 sum, Use use) {
        __shared__ float4 of_block[BLOCKS][ADDERS];
        if (threadIdx.x < ADDERS) send(0, shared_address(&of_block[rank_in_team()][threadIdx.x]), &sum.x, barrier);
        if (rank_in_team() == 0 && threadIdx.x < ADDERS) {
            if (threadIdx.x == 0) barrier_expect(barrier, sizeof(of_block));
            barrier_wait(barrier, parity);
            float4 total = {};
            UNROLL for (u32 block = 0; block < BLOCKS; block++) total = total + of_block[block][threadIdx.x];
            use(total);
        }
        parity ^= 1;
        // No block ends, or sends again, until the first has read its sums.
        arrive_at_cluster();
        await_cluster();
    }
#else
    template <class Use> DEVICE void add_up(float4 sum, Use use) {
        if (threadIdx.x < ADDERS) use(sum);
    }
#endif
};

// Visits this team's share of the slots that the lanes have, each with a bit for each of its lanes.
template <class Visit> DEVICE void each_slot(const ShrinkArgs& a, u32 slot, Visit visit) {
    u32 left = __ballot_sync(FULL_WARP, slot != NONE);
    for (u32 turn = 0; left; turn++) {
        const u32 next = __shfl_sync(FULL_WARP, slot, __ffs(left) - 1), lanes = __ballot_sync(FULL_WARP, slot == next);
        left &= ~lanes;
        if (turn % a.sharers == own_sharer(a)) visit(next, lanes);
    }
}

// With few rows, this kernel and the matmul's end are all latency. The parts' teams each fetch a share of B.
DEVICE void prefetch_factors(const ShrinkArgs& a, const Update& update) {
    const u32 chunk = own_chunk(a), part = own_part(a), piece = threadIdx.x * BLOCKS + rank_in_team();
    const u32 a_bytes = a.updates.inputs * RANK_BYTES, b_bytes = a.updates.channels * RANK_BYTES;
    const u32 in_a = piece * PREFETCH_PIECE, in_b = (piece * a.updates.parts + part) * PREFETCH_PIECE;
    if (in_a < a_bytes) prefetch_to_l2(update.a(chunk, part) + in_a, min(PREFETCH_PIECE, a_bytes - in_a));
    if (in_b < b_bytes) prefetch_to_l2(update.b(chunk, 0) + in_b, min(PREFETCH_PIECE, b_bytes - in_b));
}

// This warp's planes of the rows from `row` on that have their bits in `wanted`.
DEVICE void sum_planes(const ShrinkArgs& a, const Update& update, u32 row, u32 wanted, f32 (&sums)[OCTETS][4]) {
    constexpr u32 STRIDE = BLOCKS * WARPS * LINE, HALVES = 2 * PLANES_AT_ONCE;
    const u32 row_bytes = a.updates.inputs * 2, own = lane_id() / 4, own_byte = lane_id() % 4 * 16;
    const u32 first_of_x = (a.has_heads ? own_part(a) * row_bytes : 0) + own_byte;
    const u8* factor = update.a(own_chunk(a), own_part(a)) + own * row_bytes + own_byte;
    for (u32 first = (threadIdx.x / 32 * BLOCKS + rank_in_team()) * LINE; first < row_bytes; first += PLANES_AT_ONCE * STRIDE) {
        auto byte = [&](u32 half) { return first + half / 2 * STRIDE + half % 2 * LINE / 2; };
        float4 upper[HALVES], lower[HALVES], x[HALVES][OCTETS];
        UNROLL for (u32 half = 0; half < HALVES; half++) {
            upper[half] = fresh_if(byte(half) < row_bytes, factor + byte(half));
            lower[half] = fresh_if(byte(half) < row_bytes, factor + 8 * row_bytes + byte(half));
        }
        await_inputs(a.stamp);
        UNROLL for (u32 i = 0; i < HALVES * OCTETS; i++) {
            const u32 half = i / OCTETS, member = i % OCTETS * 8 + own;
            x[half][i % OCTETS] = fresh_if(byte(half) < row_bytes & wanted >> member & 1, at(a.x, row + member, first_of_x + byte(half)));
        }
        UNROLL for (u32 i = 0; i < 2 * HALVES; i++) {
            const u32 *up = (const u32*)&upper[i / 2] + i % 2 * 2, *low = (const u32*)&lower[i / 2] + i % 2 * 2;
            const u32 ranks[4] = {up[0], low[0], up[1], low[1]};
            UNROLL for (u32 octet = 0; octet < OCTETS; octet++) mma_16x8(sums[octet], ranks, (const u32*)&x[i / 2][octet] + i % 2 * 2);
        }
    }
}

DEVICE void shrink_rows(const ShrinkArgs& a, Team& team, const Update& update, u32 row, u32 wanted) {
    __shared__ __align__(16) f32 of_warp[WARPS][ROWS][CHUNK_RANKS + 4];
    const f32 scale = update.scale(own_part(a));
    f32 sums[OCTETS][4] = {};
    sum_planes(a, update, row, wanted, sums);
    await_inputs();
    __syncthreads();
    UNROLL for (u32 i = 0; i < 4 * OCTETS; i++) {
        of_warp[threadIdx.x / 32][i / 4 * 8 + lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    }
    __syncthreads();
    const u32 member = threadIdx.x / 4 % ROWS, rank = threadIdx.x % 4 * 4;
    float4 sum = {};
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) {
        if (threadIdx.x < ADDERS) sum = sum + *(const float4*)&of_warp[warp][member][rank];
    }
    u8* to = shrunk_at(a.updates, a.to, own_chunk(a), own_part(a), row + member) + 2 * rank;
    team.add_up(sum, [&](float4 total) { store_if(wanted >> member & 1, to, pack_bf16(total * scale)); });
}

KERNEL __launch_bounds__(WARPS * 32, 3) shrink(const __grid_constant__ ShrinkArgs a) {
    start_next_kernel();
    // The experts' tiles and slots come from an earlier kernel of this step.
    if (a.expert_tiles) await_inputs(a.stamp);
    const u32 index = blockIdx.x / BLOCKS / a.sharers, live = fresh<u32>(a.live);
    ExpertTile tile = {0, index * ROWS, min(ROWS, live - min(index * ROWS, live))};
    if (a.expert_tiles) {
        if (index >= live) return;
        const ExpertTile* own = a.expert_tiles + index;
        tile = {fresh<u32>(&own->expert), fresh<u32>(&own->row), fresh<u32>(&own->rows)};
    }
    [[maybe_unused]] Team team;
    for (u32 row = tile.row; row < tile.row + tile.rows; row += ROWS) {
        const bool has_row = lane_id() < min(ROWS, tile.row + tile.rows - row);
        u32 slot = has_row ? fresh<u32>(a.slots + row + lane_id()) : NONE;
        const u32 chunks = slot == NONE ? 0 : Update(a.updates, slot, 0).chunks(), use = use_of(slot, chunks);
        if (own_chunk(a) >= chunks) slot = NONE;
        if (OCTETS == 1) each_slot(a, slot, [&](u32 slot, u32) { prefetch_factors(a, Update(a.updates, slot, tile.expert)); });
        each_slot(a, slot, [&](u32 slot, u32 wanted) { shrink_rows(a, team, Update(a.updates, slot, tile.expert), row, wanted); });
        // Blocks without work leave at once. This one stays, to keep the kernels in order.
        if (blockIdx.y == 0 && own_sharer(a) == 0 && rank_in_team() == 0) {
            // Otherwise it has waited already.
            if (__all_sync(FULL_WARP, slot == NONE)) await_inputs(a.stamp);
            if (threadIdx.x < 32 && has_row) a.to.uses[row + lane_id()] = use;
        }
    }
}
