// The kernels around the experts' two matmuls: `route` and `gather` before them, `combine` after.
//
// A token's place among an expert's rows depends on timing, but no row's result depends on its place.
// Defined per variant: what routing.cuh needs, ACTIVATION, and SHARED, which is 1 if every token also goes to one more
// expert. If that one has a gate, its logit starts the plane after the others'.
#include "residual.cuh"
#include "routing.cuh"

constexpr u32 QUEUES = EXPERTS + SHARED, CHOICES = TOP_K + SHARED;
static_assert(CHOICES <= 32);
// For each lane of a warp.
constexpr u32 QUEUES_EACH = (QUEUES + 31) / 32;

// One warp chooses a token's experts, and takes a place in the queue of each.
KERNEL __launch_bounds__(128) route(const __grid_constant__ RouteArgs a) {
    start_next_kernel();
    u32 token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, live = constant<u32>(a.live);
    Router router(a);
    await_inputs(a.stamp);
    if (token >= live) return;

    const f32* logits = a.logits + (u64)token * a.logits_stride;
    f32 shared_logit = SHARED && a.shared_is_gated ? fresh<f32>(logits + round_up(EXPERTS, LINE / 2)) : INFINITY;
    u32 expert = router.choose(logits);
    u32 place = lane_id() < CHOICES ? atomicAdd(a.queues.lengths + expert, 1) : 0;
    f32 share = router.share(expert);
    if (SHARED && lane_id() == TOP_K) share = sigmoid(shared_logit);
    if (lane_id() < CHOICES) a.queues.choices[token * CHOICES + lane_id()] = {expert, place, share};
    if (a.record && lane_id() < TOP_K) a.record[(u64)a.tokens[token].slot * a.record_width + lane_id()] = expert;
}

// Lays the queues end to end, each from a multiple of 8 rows, and copies a token's row into its places.
// Block 0 also cuts the queues into tiles.
KERNEL __launch_bounds__(256) gather(const __grid_constant__ GatherArgs a) {
    __shared__ u32 starts[QUEUES_EACH * 32], rows[CHOICES];
    start_next_kernel();
    u32 token = blockIdx.x, live = constant<u32>(a.live);
    await_inputs(a.stamp);
    if (token >= live) return;

    u32 byte = threadIdx.x * 16;
    uint4 values = byte < a.width * 2 ? fresh<uint4>(at(a.from.values, token, byte)) : uint4{};
    if (threadIdx.x < 32) {
        Choice* choice = a.queues.choices + token * CHOICES + min(lane_id(), CHOICES - 1);
        u32 expert = fresh<u32>(&choice->expert), place = fresh<u32>(&choice->row);
        u32 lengths[QUEUES_EACH], row = 0, tile = 0;
        u64 squares = a.from.squares ? fresh<u64>(a.from.squares + token) : 0;
        UNROLL for (u32 i = 0; i < QUEUES_EACH; i++) {
            u32 queue = QUEUES_EACH * lane_id() + i;
            lengths[i] = queue < QUEUES ? fresh<u32>(a.queues.lengths + queue) : 0;
            row += round_up(lengths[i], 8), tile += div_ceil(lengths[i], a.tile_rows);
        }
        row = running_sum(row) - row, tile = running_sum(tile) - tile;
        UNROLL for (u32 i = 0; i < QUEUES_EACH; i++) {
            starts[QUEUES_EACH * lane_id() + i] = row;
            for (u32 done = 0; token == 0 && done < lengths[i]; done += a.tile_rows) {
                a.tiles[tile++] = {QUEUES_EACH * lane_id() + i, row + done, min(a.tile_rows, lengths[i] - done)};
            }
            row += round_up(lengths[i], 8);
        }
        if (token == 0 && lane_id() == 31) *a.tile_count = tile, *a.row_count = row;
        __syncwarp();
        if (lane_id() < CHOICES) {
            choice->row = rows[lane_id()] = starts[expert] + place;
            a.to.squares[starts[expert] + place] = squares;
        }
    }
    __syncthreads();
    while (byte < a.width * 2) {
        UNROLL for (u32 rank = 0; rank < CHOICES; rank++) *(uint4*)at(a.to.values, rows[rank], byte) = values;
        byte += blockDim.x * 16;
        if (byte < a.width * 2) values = fresh<uint4>(at(a.from.values, token, byte));
    }
}

// Where experts differ in their formats, each format has its own matmul. This lists the tiles of one, with one warp.
KERNEL __launch_bounds__(32) choose_tiles(const __grid_constant__ ChooseTilesArgs a) {
    await_inputs(a.stamp);
    u32 all = fresh<u32>(a.from_count), count = 0;
    for (u32 first = 0; first < all; first += 32) {
        const ExpertTile* tile = a.from + min(first + lane_id(), all - 1);
        f32 copy = constant<f32>(a.copies + fresh<u32>(&tile->expert));
        u32 is_chosen = first + lane_id() < all && copy >= 0, end = count + running_sum(is_chosen);
        if (is_chosen) a.to[end - 1] = {(u32)copy, fresh<u32>(&tile->row), fresh<u32>(&tile->rows)};
        count = __shfl_sync(FULL_WARP, end, 31);
    }
    if (lane_id() == 0) *a.to_count = count;
}

// Their gates and ups are then apart too. This replaces a row of gates with its product, a block to a row.
KERNEL __launch_bounds__(256) apply_gates(const __grid_constant__ ApplyGatesArgs a) {
    await_inputs(a.stamp);
    for (u32 channel = threadIdx.x * 4; channel < a.width; channel += blockDim.x * 4) {
        uint2* to = (uint2*)at(a.gates, blockIdx.x, channel * 2);
        float4 gate = unpack_bf16(fresh<uint2>(to)), up = unpack_bf16(fresh<uint2>(at(a.ups, blockIdx.x, channel * 2)));
        *to = pack_bf16(gated<ACTIVATION>(gate, up, a.clamp));
    }
}

// Sums a token's experts in rank order, perhaps onto its residual stream, and empties the queues for the next layer.
KERNEL __launch_bounds__(512) combine(const __grid_constant__ CombineArgs a) {
    start_next_kernel();
    u32 token = blockIdx.x;
    // The choices are older than the experts' first matmul, which started this kernel only after it saw them.
    bool live = token < constant<u32>(a.live);
    u32 rows[CHOICES];
    f32 shares[CHOICES];
    UNROLL for (u32 rank = 0; rank < CHOICES; rank++) {
        const Choice* choice = a.queues.choices + token * CHOICES + rank;
        rows[rank] = fresh<u32>(&choice->row), shares[rank] = fresh<f32>(&choice->share);
    }
    await_inputs(a.stamp);
    if (!live) return;
    for (u32 expert = threadIdx.x; token == 0 && expert < QUEUES; expert += blockDim.x) a.queues.lengths[expert] = 0;
    write_residual_row(a.residual, token, a.width, [&](u32 channel) {
        float4 sum = {};
        UNROLL for (u32 rank = 0; rank < CHOICES; rank++) {
            sum = fma4(unpack_bf16(fresh<uint2>(at(a.from, rows[rank], channel * 2))), shares[rank], sum);
        }
        return fma4(sum, a.factor, a.adds ? fresh<float4>(residual_at(a.residual, token, channel)) : float4{});
    });
}
