// The gated delta rule, one token after another with the state in registers, so that a token has the same arithmetic
// however it is reached.
//
// A block takes DELTA_COLUMNS value channels of one head of one span. Eight lanes share two of those columns, each with
// every eighth run of four key channels. A dot product sums a lane's channels in four interleaved parts, then those, then
// the lanes. Tokens come in tiles of 16 at absolute positions: the block norms a tile's queries and keys into shared
// memory, while the next tile's are on their way.
//
// The state is written only at the end of a tile. The inputs since then wait in a queue, and are replayed.
// Defined per variant: KEY_DIM (padded to 64 or 128).
#include "activations.cuh"
#include "state.cuh"

constexpr u32 TILE = PAGE_TOKENS, LANES = 8, FOURS = KEY_DIM / 4 / LANES, EIGHTS = KEY_DIM / 8 / LANES;
constexpr u32 THREADS = TILE * LANES, WARP_BYTES = KEY_DIM * 8 * sizeof(f32);
static_assert(DELTA_COLUMNS == THREADS / LANES * 2 && STATE_CHUNK % WARP_BYTES == 0);

struct Staged {
    float4 q[TILE][KEY_DIM / 4], k[TILE][KEY_DIM / 4], v[TILE][DELTA_COLUMNS / 4];
    // What is kept of the state, and the strength of the update.
    float2 gates[TILE];
};

// A thread's share of one token's inputs, in bf16.
struct Inputs {
    uint4 q[EIGHTS] = {}, k[EIGHTS] = {}, v = {};
    u32 gates = 0;
};

DEVICE f32 softplus(f32 x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// One block's part of a span.
struct Unit {
    const GatedDeltaArgs& a;
    const StateSpan& span;
    u32 start, end, head, first_column, key_channel, lane = threadIdx.x % LANES;

    DEVICE Unit(const GatedDeltaArgs& a, const StateSpan& span, u32 index) : a(a), span(span), start(span.start), end(span.end) {
        head = index / a.column_blocks, first_column = index % a.column_blocks * DELTA_COLUMNS;
        u32 key_head = a.heads_alternate ? head % a.key_heads : head / (a.value_heads / a.key_heads);
        key_channel = key_head * a.key_dim;
    }

    DEVICE u32 token(u32 position) const { return span.first_token + position - start; }
    DEVICE u32 key_width() const { return a.key_heads * a.key_dim; }
    DEVICE u32 value_width() const { return a.value_heads * a.value_dim; }

    // Gets this thread's share of the tile at `tile`: from the queue before the span's start, and from there on from the
    // step, which it queues if a later span will replay it. A queued token is its keys, its values and its gates.
    DEVICE Inputs fetch(u32 tile) const {
        Inputs x;
        u32 position = tile + threadIdx.x / LANES;
        if (position >= end) return x;
        bool is_replayed = position < start, is_queued = !is_replayed && position >= span.kept_from;
        u32 skipped = is_replayed ? 0 : max(span.kept_from, start) - start;
        u32 entry = a.queue_offset + (span.queue_head + position - span.first - skipped) % a.queue_len * a.entry_bytes;
        auto get = [&](auto& to, u32 byte, auto from_step) {
            auto queued = [&] { return (decltype(&to))state_at(a.memory, span.pages, entry + byte); };
            to = is_replayed ? __ldcg(queued()) : from_step();
            if (is_queued) *queued() = to;
        };
        auto eight = [&](u32 channel) { return fresh<uint4>(at(a.qkv, token(position), channel * 2)); };
        UNROLL for (u32 i = 0; i < EIGHTS; i++) {
            if (8 * (i * LANES + lane) >= a.key_dim) continue;
            u32 channel = key_channel + 8 * (i * LANES + lane);
            if (!is_replayed) x.q[i] = eight(channel);
            get(x.k[i], 2 * channel, [&] { return eight(key_width() + channel); });
        }
        if (8 * lane < DELTA_COLUMNS && first_column + 8 * lane < a.value_dim) {
            u32 channel = key_width() + head * a.value_dim + first_column + 8 * lane;
            get(x.v, 2 * channel, [&] { return eight(key_width() + channel); });
        } else if (lane == LANES - 1) {
            auto one = [&](Planes from) { return (u32)fresh<u16>(at(from, token(position), head * 2)); };
            get(x.gates, 2 * (key_width() + value_width()) + 4 * head, [&] { return one(a.decay) | one(a.strength) << 16; });
        }
        // The result's padding.
        u32 padding = value_width() + 8 * lane;
        if (!is_replayed && head + first_column == 0 && padding < round_up(value_width(), LINE / 2)) {
            *(uint4*)at(a.out, token(position), padding * 2) = {};
        }
        return x;
    }

    DEVICE void stage(Staged& staged, const Inputs& x) const {
        u32 j = threadIdx.x / LANES;
        auto unit_length = [&](float4* to, const uint4 (&from)[EIGHTS], f32 factor) {
            f32 squares = 0;
            UNROLL for (uint4 it : from) squares += sum_of_squares(unpack_bf16({it.x, it.y})) + sum_of_squares(unpack_bf16({it.z, it.w}));
            factor *= rsqrtf(across_lanes<LANES>(squares, Sum()) + 1e-6f);
            UNROLL for (u32 i = 0; i < EIGHTS; i++) {
                to[2 * (i * LANES + lane)] = unpack_bf16({from[i].x, from[i].y}) * factor;
                to[2 * (i * LANES + lane) + 1] = unpack_bf16({from[i].z, from[i].w}) * factor;
            }
        };
        unit_length(staged.q[j], x.q, rsqrtf(a.key_dim));
        unit_length(staged.k[j], x.k, 1);
        if (8 * lane < DELTA_COLUMNS) {
            staged.v[j][2 * lane] = unpack_bf16({x.v.x, x.v.y}), staged.v[j][2 * lane + 1] = unpack_bf16({x.v.z, x.v.w});
        } else if (lane == LANES - 1) {
            f32 steps = softplus(low_bf16(x.gates) + constant<f32>(a.decay_bias + head));
            staged.gates[j] = {expf(-constant<f32>(a.rate + head) * steps), sigmoid(high_bf16(x.gates))};
        }
    }
};

// A thread's part of two columns of the state.
struct Columns {
    float4 entries[2][FOURS] = {};

    DEVICE static float4* stored(const GatedDeltaArgs& a, const u32* pages, u32 unit) {
        u32 warp = unit * (THREADS / 32) + threadIdx.x / 32;
        return (float4*)state_at(a.memory, pages, a.offset + warp * WARP_BYTES) + lane_id();
    }

    DEVICE void load(const float4* from) {
        UNROLL for (u32 i = 0; i < 2 * FOURS; i++) entries[i / FOURS][i % FOURS] = fresh<float4>(from + 32 * i);
    }

    DEVICE void save(float4* to) const {
        UNROLL for (u32 i = 0; i < 2 * FOURS; i++) to[32 * i] = entries[i / FOURS][i % FOURS];
    }

    // Both columns' dot products with a staged query or key.
    DEVICE float2 dot(const float4* with) const {
        float4 sums[2] = {};
        UNROLL for (u32 i = 0; i < FOURS; i++) {
            float4 x = with[i * LANES + threadIdx.x % LANES];
            UNROLL for (u32 c = 0; c < 2; c++) {
                const float4 &e = entries[c][i], &s = sums[c];
                sums[c] = {fmaf(e.x, x.x, s.x), fmaf(e.y, x.y, s.y), fmaf(e.z, x.z, s.z), fmaf(e.w, x.w, s.w)};
            }
        }
        auto total = [](float4 s) { return across_lanes<LANES>((s.x + s.y) + (s.z + s.w), Sum()); };
        return {total(sums[0]), total(sums[1])};
    }

    // The decay is applied to the dot product apart, so that the state's own can overlap the wait for the other lanes.
    DEVICE void update(const Staged& staged, u32 j) {
        auto [kept, strength] = staged.gates[j];
        float2 v = ((const float2*)staged.v[j])[threadIdx.x / LANES], recalled = dot(staged.k[j]);
        f32 deltas[2] = {strength * fmaf(-kept, recalled.x, v.x), strength * fmaf(-kept, recalled.y, v.y)};
        UNROLL for (u32 i = 0; i < FOURS; i++) {
            float4 k = staged.k[j][i * LANES + threadIdx.x % LANES];
            UNROLL for (u32 c = 0; c < 2; c++) entries[c][i] = fma4(k, deltas[c], entries[c][i] * kept);
        }
    }
};

KERNEL __launch_bounds__(THREADS, 4) gated_delta(const __grid_constant__ GatedDeltaArgs a) {
    __shared__ Staged staged;
    start_next_kernel();
    u32 each_span = a.value_heads * a.column_blocks, spans = constant<u32>(a.span_count);
    for (u32 work = blockIdx.x; work < spans * each_span; work += gridDim.x) {
        // Long spans are listed last, and should start first.
        const StateSpan& span = a.spans[spans - 1 - work / each_span];
        const u32 index = work % each_span;
        const Unit unit(a, span, index);
        Columns state;
        if (span.from) state.load(Columns::stored(a, span.from, index));
        await_inputs();
        if (work == 0) stamp_time(a.stamp);
        u32 column = unit.first_column + threadIdx.x / LANES * 2;
        bool writes = unit.lane == 0 && column < a.value_dim;
        Inputs next = unit.fetch(span.first);
        for (u32 tile = span.first; tile <= unit.end; tile += TILE) {
            for (u32 i = 0; i < span.save_count; i++) {
                if (span.saves[i].position == tile) state.save(Columns::stored(a, span.saves[i].pages, index));
            }
            if (tile == unit.end) break;
            __syncthreads();
            unit.stage(staged, next);
            __syncthreads();
            next = unit.fetch(tile + TILE);
            u32 count = min(TILE, unit.end - tile), replayed = min(count, unit.start - min(unit.start, tile));
            for (u32 j = 0; j < replayed; j++) state.update(staged, j);
            UNROLL_4 for (u32 j = replayed; j < count; j++) {
                state.update(staged, j);
                float2 result = state.dot(staged.q[j]);
                u8* to = at(a.out, unit.token(tile + j), (unit.head * a.value_dim + column) * 2);
                if (writes) *(u32*)to = pack_bf16(result.x, result.y);
            }
        }
    }
}
