// The kernels around the experts' two matmuls: `route` and `gather` or else `dispatch` before them, `combine` after.
//
// A token's place among an expert's rows depends on timing, but no row's result depends on its place. Ranks must agree on
// the places, so in a shard `order` follows `route`.
// Defined per variant: what routing.cuh needs, ACTIVATION, and SHARED, which is 1 if every token also goes to one more
// expert. If that one has a gate, its logit starts the plane after the others'.
#include "residual.cuh"
#include "routing.cuh"

constexpr u32 QUEUES = EXPERTS + SHARED, CHOICES = TOP_K + SHARED;
static_assert(CHOICES <= 32);
// For each lane of a warp.
constexpr u32 QUEUES_EACH = (QUEUES + 31) / 32;

// One warp routes a token. Lane r gets its choice of rank r, with the place in that expert's queue that `take_place` gives.
template <class TakePlace> DEVICE Choice route_token(Router& router, u32 token, TakePlace take_place) {
    const RouteArgs& a = router.a;
    const f32* logits = a.logits + (u64)token * a.logits_stride;
    f32 shared_logit = SHARED && a.shared_is_gated ? fresh<f32>(logits + round_up(EXPERTS, LINE / 2)) : INFINITY;
    u32 expert = router.choose(logits);
    u32 place = lane_id() < CHOICES ? take_place(expert) : 0;
    f32 share = router.share(expert);
    return {expert, place, SHARED && lane_id() == TOP_K ? sigmoid(shared_logit) : share};
}

DEVICE void record(const RouteArgs& a, u32 token, u32 expert) {
    if (a.record && lane_id() < TOP_K) a.record[(u64)a.tokens[token].slot * a.record_width + lane_id()] = expert;
}

KERNEL __launch_bounds__(128) route(const __grid_constant__ RouteArgs a) {
    start_next_kernel();
    u32 token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, live = constant<u32>(a.live);
    Router router(a);
    await_inputs(a.stamp);
    if (token >= live) return;
    Choice choice = route_token(router, token, [&](u32 expert) { return atomicAdd(a.queues.lengths + expert, 1); });
    if (lane_id() < CHOICES) a.queues.choices[token * CHOICES + lane_id()] = choice;
    record(a, token, choice.expert);
}

// Gives the tokens in a queue the places that `dispatch` would, a block to a queue.
KERNEL __launch_bounds__(1024) order(const __grid_constant__ OrderArgs a) {
    start_next_kernel();
    const u32 count = constant<u32>(a.live) * CHOICES;
    await_inputs(a.stamp);
    for (u32 first = 0, taken = 0, more; first < count; first += blockDim.x, taken += more) {
        Choice* choice = a.queues.choices + first + threadIdx.x;
        const bool is_own = first + threadIdx.x < count && fresh<u32>(&choice->expert) == blockIdx.x;
        const u32 place = taken + sum_before(is_own, more);
        if (is_own) choice->row = place;
    }
}

// A token's row on its way to its experts. Its block makes this early, so that the first reads overlap what follows.
struct Gathering {
    const GatherArgs& a;
    u32 token, byte, adapter;
    uint4 values;
    u64 squares;

    DEVICE Gathering(const GatherArgs& a, u32 token) : a(a), token(token), byte(threadIdx.x * 16), values(read()) {
        squares = a.from.squares ? fresh<u64>(a.from.squares + token) : 0;
        adapter = a.from_adapters ? fresh<u32>(a.from_adapters + token) : NONE;
    }

    DEVICE uint4 read() const { return byte < a.width * 2 ? fresh<uint4>(at(a.from.values, token, byte)) : uint4{}; }

    // One warp lays the queues end to end, each from a multiple of 8 rows, and turns its choices' places into `rows`.
    // That of token 0 also cuts the queues into tiles.
    template <class Length> DEVICE void find_rows(Choice choice, Length length_of, u32* rows) const {
        __shared__ u32 starts[QUEUES_EACH * 32];
        u32 lengths[QUEUES_EACH], row = 0, tile = 0;
        UNROLL for (u32 i = 0; i < QUEUES_EACH; i++) {
            u32 queue = QUEUES_EACH * lane_id() + i;
            lengths[i] = queue < QUEUES ? length_of(queue) : 0;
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
        if (lane_id() >= CHOICES) return;
        rows[lane_id()] = choice.row += starts[choice.expert];
        a.queues.choices[token * CHOICES + lane_id()] = choice;
        a.to.squares[choice.row] = squares;
        if (a.from_adapters) a.to_adapters[choice.row] = adapter;
    }

    DEVICE void copy_to(const u32* rows) {
        for (; byte < a.width * 2; byte += blockDim.x * 16, values = read()) {
            UNROLL for (u32 rank = 0; rank < CHOICES; rank++) *(uint4*)at(a.to.values, rows[rank], byte) = values;
        }
    }
};

// Copies a token's row into its places, a block to a token.
KERNEL __launch_bounds__(256) gather(const __grid_constant__ GatherArgs a) {
    __shared__ u32 rows[CHOICES];
    start_next_kernel();
    u32 token = blockIdx.x, live = constant<u32>(a.live);
    await_inputs(a.stamp);
    if (token >= live) return;
    Gathering gathering(a, token);
    if (threadIdx.x < 32) {
        const Choice* own = a.queues.choices + token * CHOICES + min(lane_id(), CHOICES - 1);
        const Choice choice = {fresh<u32>(&own->expert), fresh<u32>(&own->row), fresh<f32>(&own->share)};
        gathering.find_rows(choice, [&](u32 queue) { return fresh<u32>(a.queues.lengths + queue); }, rows);
    }
    __syncthreads();
    gathering.copy_to(rows);
}

// Both of those in one, for up to FEW_TOKENS. A token's block routes all the tokens, a warp to each.
KERNEL __launch_bounds__(32 * FEW_TOKENS) dispatch(const __grid_constant__ DispatchArgs a) {
    // A queue is a bit for each of its tokens.
    __shared__ u32 queues[QUEUES], rows[CHOICES];
    start_next_kernel();
    // Memory is idle while tokens are routed, and one expert is known already.
    if (SHARED && a.shared_bytes > 0 && blockIdx.x + PREFETCH_BLOCKS >= gridDim.x) {
        const u32 offset = own_prefetch() * PREFETCH_PIECE;
        if (offset < a.shared_bytes) prefetch_to_l2(a.shared + offset, min(PREFETCH_PIECE, a.shared_bytes - offset));
        return;
    }
    const u32 token = blockIdx.x, warp = threadIdx.x / 32, live = constant<u32>(a.route.live);
    Router router(a.route);
    for (u32 queue = threadIdx.x; queue < QUEUES; queue += blockDim.x) queues[queue] = 0;
    __syncthreads();
    await_inputs(a.route.stamp);
    if (token >= live) return;
    Gathering gathering(a.gather, token);
    Choice choice = {};
    if (warp < live) choice = route_token(router, warp, [&](u32 expert) { return atomicOr(queues + expert, 1 << warp), 0; });
    __syncthreads();
    if (warp == token) {
        if (lane_id() < CHOICES) choice.row = __popc(queues[choice.expert] & (1 << token) - 1);
        gathering.find_rows(choice, [&](u32 queue) { return __popc(queues[queue]); }, rows);
        record(a.route, token, choice.expert);
    }
    __syncthreads();
    gathering.copy_to(rows);
}

// A matmul may have only some experts: those of one format, or those of this rank. This lists their tiles, with one warp.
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
// A warp has 128 channels of a token, and a block those of 8 neighbouring tokens, which lie together in the stream.
KERNEL __launch_bounds__(256) combine(const __grid_constant__ CombineArgs a) {
    start_next_kernel();
    const u32 token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, channel = (blockIdx.y * 32 + lane_id()) * 4;
    const bool live = token < constant<u32>(a.live), exists = channel < a.width;
    // The choices are older than the experts' first matmul, which started this kernel only after it saw them.
    const Choice* choice = a.queues.choices + (live ? token : 0) * CHOICES + min(lane_id(), CHOICES - 1);
    const u32 own_row = fresh<u32>(&choice->row);
    const f32 own_share = fresh<f32>(&choice->share);
    const float4 gain = a.residual.gain && exists ? constant<float4>(a.residual.gain + channel) : float4{};
    await_inputs(a.stamp);
    if (!live) return;
    for (u32 expert = lane_id(); token + blockIdx.y == 0 && expert < QUEUES; expert += 32) a.queues.lengths[expert] = 0;
    const float4 before = fresh_if(a.adds && exists, residual_at(a.residual, token, channel));
    uint2 results[CHOICES];
    UNROLL for (u32 rank = 0; rank < CHOICES; rank++) {
        const u32 row = __shfl_sync(FULL_WARP, own_row, rank);
        const bool is_apart = SHARED && rank == TOP_K && a.shared.data;
        const u8* from = is_apart ? at(a.shared, token, channel * 2) : at(a.from, row, (a.first + channel) * 2);
        results[rank] = channel < a.channels ? fresh<uint2>(from) : uint2{};
    }
    float4 sum = {};
    UNROLL for (u32 rank = 0; rank < CHOICES; rank++) sum = fma4(unpack_bf16(results[rank]), __shfl_sync(FULL_WARP, own_share, rank), sum);
    sum = fma4(sum, a.factor, before);
    if (!a.residual.gain) return store_if(exists, residual_at(a.residual, token, channel), sum);
    const u64 squares = across_lanes(write_residual(exists, a.residual, token, 0, channel, sum, gain), Sum());
    add_if(lane_id() == 0, a.residual.squares + token, squares);
}
