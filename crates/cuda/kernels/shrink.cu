// scale * A x for the rows that have an adapter, before a matmul. adapters.cuh has the layouts.
//
// A block has a tile of rows, and one chunk of ranks of one part. It takes up to 8 * OCTETS rows at a time, and their
// adapters one after another. `sharers` blocks have the same tile, and take its adapters in turn.
//
// Warp w sums planes w, w + WARPS and so on from left to right, and then the warps' sums are added in order. So a row's
// result does not depend on the rows beside it.
//
// Defined per variant: OCTETS.
#include "adapters.cuh"

constexpr u32 WARPS = 16, ROWS = 8 * OCTETS;
// More planes in flight hide more latency, and each takes 16 registers and 8 more for each octet.
constexpr u32 PLANES_AT_ONCE = OCTETS == 1 ? 4 : 2;

DEVICE u32 own_part(const ShrinkArgs& a) { return blockIdx.y % a.updates.parts; }
DEVICE u32 own_chunk(const ShrinkArgs& a) { return blockIdx.y / a.updates.parts; }

// Visits this block's share of the slots that the lanes have, each with a bit for each of its lanes.
template <class Visit> DEVICE void each_slot(const ShrinkArgs& a, u32 slot, Visit visit) {
    u32 left = __ballot_sync(FULL_WARP, slot != NONE);
    for (u32 turn = 0; left; turn++) {
        const u32 next = __shfl_sync(FULL_WARP, slot, __ffs(left) - 1), lanes = __ballot_sync(FULL_WARP, slot == next);
        left &= ~lanes;
        if (turn % a.sharers == blockIdx.x % a.sharers) visit(next, lanes);
    }
}

// With few rows, this kernel and the matmul's end are all latency. The parts' blocks each fetch a share of B.
DEVICE void prefetch_factors(const ShrinkArgs& a, const Update& update) {
    const u32 chunk = own_chunk(a), part = own_part(a), offset = threadIdx.x * PREFETCH_PIECE;
    const u32 a_bytes = a.updates.inputs * RANK_BYTES, b_bytes = a.updates.channels * RANK_BYTES;
    if (offset < a_bytes) prefetch_to_l2(update.a(chunk, part) + offset, min(PREFETCH_PIECE, a_bytes - offset));
    const u32 in_b = ((WARPS * 32 - 1 - threadIdx.x) * a.updates.parts + part) * PREFETCH_PIECE;
    if (in_b < b_bytes) prefetch_to_l2(update.b(chunk, 0) + in_b, min(PREFETCH_PIECE, b_bytes - in_b));
}

// For the rows from `row` on that have their bits in `wanted`.
DEVICE void shrink_rows(const ShrinkArgs& a, const Update& update, u32 row, u32 wanted) {
    __shared__ f32 of_warp[WARPS][ROWS][CHUNK_RANKS + 1];
    const u32 warp = threadIdx.x / 32, part = own_part(a), row_bytes = a.updates.inputs * 2;
    const u32 own = lane_id() / 4, own_byte = lane_id() % 4 * 16, first_byte = a.has_heads ? part * row_bytes : 0;
    const u8* factor = update.a(own_chunk(a), part) + own * row_bytes + own_byte;
    const f32 scale = update.scale(part);
    f32 sums[OCTETS][4] = {};
    for (u32 first = warp * LINE; first < row_bytes; first += PLANES_AT_ONCE * WARPS * LINE) {
        float4 upper[2 * PLANES_AT_ONCE], lower[2 * PLANES_AT_ONCE], x[2 * PLANES_AT_ONCE][OCTETS];
        UNROLL for (u32 i = 0; i < 2 * PLANES_AT_ONCE; i++) {
            const u32 byte = first + i / 2 * WARPS * LINE + i % 2 * LINE / 2;
            const bool exists = byte < row_bytes;
            upper[i] = fresh_if(exists, factor + byte), lower[i] = fresh_if(exists, factor + 8 * row_bytes + byte);
            UNROLL for (u32 octet = 0; octet < OCTETS; octet++) {
                const u8* from = at(a.x, row + 8 * octet + own, first_byte + byte + own_byte);
                x[i][octet] = fresh_if(exists & wanted >> (8 * octet + own) & 1, from);
            }
        }
        UNROLL for (u32 i = 0; i < 2 * PLANES_AT_ONCE; i++) {
            const u32 *up = (const u32*)&upper[i], *low = (const u32*)&lower[i];
            UNROLL for (u32 word = 0; word < 4; word += 2) {
                const u32 ranks[4] = {up[word], low[word], up[word + 1], low[word + 1]};
                UNROLL for (u32 octet = 0; octet < OCTETS; octet++) mma_16x8(sums[octet], ranks, (const u32*)&x[i][octet] + word);
            }
        }
    }
    __syncthreads();
    UNROLL for (u32 i = 0; i < 4 * OCTETS; i++) {
        of_warp[warp][i / 4 * 8 + lane_id() % 4 * 2 + i % 2][own + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    }
    __syncthreads();
    const u32 member = threadIdx.x / CHUNK_RANKS, rank = threadIdx.x % CHUNK_RANKS;
    if (member >= ROWS || !(wanted >> member & 1)) return;
    f32 sum = 0;
    UNROLL for (u32 other = 0; other < WARPS; other++) sum += of_warp[other][member][rank];
    ((u16*)shrunk_at(a.updates, a.to, own_chunk(a), part, row + member))[rank] = pack_bf16(sum * scale, 0);
}

KERNEL __launch_bounds__(WARPS * 32) shrink(const __grid_constant__ ShrinkArgs a) {
    start_next_kernel();
    // The experts' tiles and slots come from an earlier kernel of this step.
    if (a.expert_tiles) await_inputs(a.stamp);
    const u32 index = blockIdx.x / a.sharers, live = fresh<u32>(a.live);
    ExpertTile tile = {0, index * ROWS, min(ROWS, live - min(index * ROWS, live))};
    if (a.expert_tiles) {
        if (index >= live) return;
        const ExpertTile* own = a.expert_tiles + index;
        tile = {fresh<u32>(&own->expert), fresh<u32>(&own->row), fresh<u32>(&own->rows)};
    }
    for (u32 row = tile.row; row < tile.row + tile.rows; row += ROWS) {
        const bool has_row = lane_id() < min(ROWS, tile.row + tile.rows - row);
        u32 slot = has_row ? fresh<u32>(a.slots + row + lane_id()) : NONE;
        const u32 chunks = slot == NONE ? 0 : Update(a.updates, slot, 0).chunks(), use = use_of(slot, chunks);
        if (own_chunk(a) >= chunks) slot = NONE;
        if (OCTETS == 1) each_slot(a, slot, [&](u32 slot, u32) { prefetch_factors(a, Update(a.updates, slot, tile.expert)); });
        // Blocks without work leave at once. This one stays, to keep the kernels in order.
        if (blockIdx.y == 0 && blockIdx.x % a.sharers == 0) {
            await_inputs(a.stamp);
            if (threadIdx.x < 32 && has_row) a.to.uses[row + lane_id()] = use;
        }
        each_slot(a, slot, [&](u32 slot, u32 wanted) {
            await_inputs();
            shrink_rows(a, Update(a.updates, slot, tile.expert), row, wanted);
        });
    }
}
