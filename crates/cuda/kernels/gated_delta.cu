// The gated delta rule, in tiles of 16 tokens at absolute positions, so that a token has the same arithmetic however it is
// reached. delta_tile.cuh has that arithmetic.
//
// A block takes DELTA_COLUMNS value channels of one head of one span, and keeps their state in registers. It fetches up to
// four tiles at a time. Each warp prepares one of them, and then takes its own channels through all.
//
// The state is written only at the end of a tile. The inputs since then wait in a queue, and are replayed.
// Defined per variant: KEY_DIM (padded to 64 or 128).
#include "delta_tile.cuh"
#include "state.cuh"

// The threads that fetch a token.
constexpr u32 LANES = DELTA_COLUMNS / 8, THREADS = TILE * LANES;
static_assert(DELTA_COLUMNS == THREADS / 32 * 16);

extern __shared__ Tile tiles[];

DEVICE f32 softplus(f32 x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// Transposes an 8x8 matrix of bf16.
DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// One block's part of a span.
struct Unit {
    const GatedDeltaArgs& a;
    const StateSpan& span;
    u32 index, start, end, head, first_column;

    DEVICE Unit(const GatedDeltaArgs& a, const StateSpan& span, u32 index)
        : a(a), span(span), index(index), start(span.start), end(span.end), head(index / a.column_blocks),
          first_column(index % a.column_blocks * DELTA_COLUMNS) {}

    DEVICE u32 token(u32 position) const { return span.first_token + position - start; }
    DEVICE u32 key_width() const { return a.key_heads * a.key_dim; }
    DEVICE u32 value_width() const { return a.value_heads * a.value_dim; }

    // Whether the step brings this token, and a later span will replay it.
    DEVICE bool is_queued(u32 position) const { return position >= max(start, span.kept_from) && position < end; }

    // A queued token is its keys, its values and its gates.
    DEVICE u8* in_queue(u32 position, u32 byte) const {
        u32 skipped = position < start ? 0 : max(span.kept_from, start) - start;
        u32 entry = (span.queue_head + position - span.first - skipped) % a.queue_len;
        return state_at(a.memory, span.pages, a.queue_offset + entry * a.entry_bytes + byte);
    }

    // Calls `visit` for this thread's runs of 8 channels of a token, with the run's place in the tile and its channel in
    // the op's input, or NONE for padding.
    template <class Visit> DEVICE void each_run(Tile& tile, Visit visit) const {
        u32 row = threadIdx.x / LANES, lane = threadIdx.x % LANES;
        u32 key_head = a.heads_alternate ? head % a.key_heads : head / (a.value_heads / a.key_heads);
        UNROLL for (u32 i = 0; i < KEY_DIM / 8; i += LANES) {
            u32 run = i + lane, channel = key_head * a.key_dim + 8 * run;
            visit(tile.q[row][run], 8 * run < a.key_dim ? channel : NONE);
            visit(tile.k[row][run], 8 * run < a.key_dim ? key_width() + channel : NONE);
        }
        u32 column = first_column + 8 * lane;
        visit(tile.v[row][lane], column < a.value_dim ? 2 * key_width() + head * a.value_dim + column : NONE);
    }

    // Starts to fill the tile at `first`: from the queue before the span's start, and from there on from the step.
    DEVICE void fetch(Tile& tile, u32 first) const {
        u32 position = first + threadIdx.x / LANES;
        bool is_replayed = position < start;
        if (!is_replayed && position < end) await_inputs();
        each_run(tile, [&](uint4& to, u32 channel) {
            if (position >= end || channel == NONE || (is_replayed && channel < key_width())) {
                to = {};
            } else {
                copy_16_async(shared_address(&to), is_replayed ? in_queue(position, 2 * (channel - key_width()))
                                                               : at(a.qkv, token(position), 2 * channel));
            }
        });
    }

    DEVICE void enqueue(Tile& tile, u32 first) const {
        u32 position = first + threadIdx.x / LANES;
        if (!is_queued(position)) return;
        each_run(tile, [&](uint4& from, u32 channel) {
            if (channel != NONE && channel >= key_width()) *(uint4*)in_queue(position, 2 * (channel - key_width())) = from;
        });
    }

    DEVICE u32* queued_gates(u32 position) const {
        return (u32*)in_queue(position, 2 * (key_width() + value_width()) + 4 * head);
    }

    // A token's decay and strength, in bf16.
    DEVICE u32 gates(u32 position) const {
        if (position >= end) return 0;
        if (position < start) return fresh<u32>(queued_gates(position));
        auto one = [&](Planes from) { return (u32)fresh<u16>(at(from, token(position), head * 2)); };
        return one(a.decay) | one(a.strength) << 16;
    }

    DEVICE void write(const f32 (&results)[8], u32 first) const {
        u32 packed[4];
        pack(packed, results);
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 pair = transposed(packed[i]), position = first + row_of(i / 2 * 2);
            u32 column = first_column + threadIdx.x / 32 * 16 + column_of(i % 2 * 4);
            if (position < start || position >= end || column >= a.value_dim) continue;
            *(u32*)at(a.out, token(position), (head * a.value_dim + column) * 2) = pair;
        }
        u32 position = first + threadIdx.x / LANES, padding = value_width() + threadIdx.x % LANES * 8;
        if (index == 0 && position >= start && position < end && padding < round_up(value_width(), LINE / 2)) {
            *(uint4*)at(a.out, token(position), padding * 2) = {};
        }
    }

    // Calls `visit` with each four of this thread's entries, and their place in a saved state.
    template <class Visit> DEVICE void each_stored(State& state, const u32* pages, Visit visit) const {
        constexpr u32 FOURS = STATE_CHUNK / sizeof(float4) / 32, CHUNKS = 2 * KEY_STEPS / FOURS;
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            u32 offset = ((index * THREADS + threadIdx.x) / 32 * CHUNKS + chunk) * STATE_CHUNK;
            float4* stored = (float4*)state_at(a.memory, pages, a.offset + offset) + lane_id();
            UNROLL for (u32 i = 0; i < FOURS; i++) visit(state.entries[(chunk * FOURS + i) / 2] + i % 2 * 4, stored + 32 * i);
        }
    }

    DEVICE void load(State& state) const {
        each_stored(state, span.from, [](f32* to, const float4* from) {
            float4 four = fresh<float4>(from);
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        });
    }

    DEVICE void save_if_wanted(State& state, u32 position) const {
        for (u32 i = 0; i < span.save_count; i++) {
            if (span.saves[i].position != position) continue;
            each_stored(state, span.saves[i].pages, [](const f32* from, float4* to) { *to = {from[0], from[1], from[2], from[3]}; });
        }
    }
};

KERNEL __launch_bounds__(THREADS, 3) gated_delta(const __grid_constant__ GatedDeltaArgs a) {
    start_next_kernel();
    const u32 warp = threadIdx.x / 32, each_span = a.value_heads * a.column_blocks, spans = constant<u32>(a.span_count);
    for (u32 work = blockIdx.x; work < spans * each_span; work += gridDim.x) {
        // Long spans are listed last, and should start first.
        const Unit unit(a, a.spans[spans - 1 - work / each_span], work % each_span);
        const f32 rate = constant<f32>(a.rate + unit.head), decay_bias = constant<f32>(a.decay_bias + unit.head);
        State state;
        if (unit.span.from) unit.load(state);
        for (u32 first = unit.span.first; first < unit.end; first += a.tiles * TILE) {
            const u32 count = min(a.tiles, div_ceil(unit.end - first, TILE));
            __syncthreads();
            for (u32 i = 0; i < count; i++) unit.fetch(tiles[i], first + i * TILE);
            commit_copies();
            await_inputs();
            if (work == 0 && first == unit.span.first) stamp_time(a.stamp);
            const u32 own = first + warp * TILE + lane_id() % TILE, gates = warp < count ? unit.gates(own) : 0;
            await_copies<0>();
            __syncthreads();
            if (warp < count) {
                prepare(tiles[warp], -rate * softplus(low_bf16(gates) + decay_bias), sigmoid(high_bf16(gates)), rsqrtf(a.key_dim));
            }
            __syncthreads();
            for (u32 i = 0; i < count; i++) {
                const u32 position = first + i * TILE;
                if (position == unit.span.first) unit.save_if_wanted(state, position);
                f32 w[8] = {}, results[8] = {};
                state.read(tiles[i], w, results);
                unit.write(results, position);
                unit.enqueue(tiles[i], position);
                if (position + TILE > unit.end) break;
                state.advance(tiles[i], w);
                unit.save_if_wanted(state, position + TILE);
            }
            if (warp < count && unit.is_queued(own)) *unit.queued_gates(own) = gates;
        }
    }
}
