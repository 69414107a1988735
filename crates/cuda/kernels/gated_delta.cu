// The gated delta rule or Mamba-2, in tiles of 16 tokens at absolute positions, so that a token has the same arithmetic
// however it is reached. delta_tile.cuh has that arithmetic.
//
// A block takes DELTA_COLUMNS value channels of one head of one span, and keeps their state in registers. It fetches up to
// four tiles at a time. Each warp prepares one of them, and then takes its own channels through all.
//
// The state is written only at the end of a tile. The inputs since then wait in a queue, and are replayed.
// A prompt's blocks have a multiprocessor each, so their speed is that of one warp's instructions, and a decode
// step's blocks are too short to hide theirs. That is why sizes are constants, and addresses serve all the tiles of a fetch.
// Defined per variant: what state.cuh needs, KEY_HEADS, VALUE_HEADS, HEADS_ALTERNATE, KEY_CHANNELS and VALUE_CHANNELS (of
// a head), KEY_DIM (the former, padded to a multiple of 64), QUEUE_LEN, and MAMBA.
#include "delta_tile.cuh"
#include "state.cuh"

constexpr u32 KEY_WIDTH = KEY_HEADS * KEY_CHANNELS, VALUE_WIDTH = VALUE_HEADS * VALUE_CHANNELS;
constexpr u32 COLUMN_BLOCKS = (VALUE_CHANNELS + DELTA_COLUMNS - 1) / DELTA_COLUMNS;
// The threads that fetch a token.
constexpr u32 LANES = DELTA_COLUMNS / 8, THREADS = TILE * LANES, WARPS = THREADS / 32;
static_assert(DELTA_COLUMNS == WARPS * 16);
// The runs of 8 channels that a thread fetches of a token's query, key and value.
constexpr u32 RUNS = 2 * KEY_DIM / 8 / LANES + 1;
// From a token's place in a plane to that of the token one tile later.
constexpr u32 TILE_STRIDE = TILE * LINE;

extern __shared__ Tile tiles[];

DEVICE f32 softplus(f32 x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// One block's part of a span.
struct Unit {
    const GatedDeltaArgs& a;
    const StateSpan& span;
    u32 index, start, end, kept_from, first_token, head, first_column;

    DEVICE Unit(const GatedDeltaArgs& a, const StateSpan& span, u32 index)
        : a(a), span(span), index(index), start(span.start), end(span.end), kept_from(max(span.kept_from, start)),
          first_token(span.first_token), head(index / COLUMN_BLOCKS), first_column(index % COLUMN_BLOCKS * DELTA_COLUMNS) {}

    DEVICE bool is_new(u32 position) const { return position >= start && position < end; }

    // Where a channel of a position lies. For one before the span's start, it is only good for counting tiles from.
    DEVICE u8* in_step(Planes planes, u32 position, u32 channel) const {
        int token = first_token + position - start;
        return at(planes, token & 7, 2 * channel) + (token & ~7) * (long long)LINE;
    }

    // Whether the step brings this token, and a later span will replay it.
    DEVICE bool is_queued(u32 position) const { return position >= kept_from && position < end; }

    // A queued token is its keys, its values and its gates.
    DEVICE u32 queue_entry(u32 position) const {
        u32 skipped = position < start ? 0 : kept_from - start;
        return a.queue_offset + (span.queue_head + position - span.first - skipped) % QUEUE_LEN * a.entry_bytes;
    }

    DEVICE u8* in_queue(u32 entry, u32 channel) const {
        return state_at(a.chunks, span.pages, entry + 2 * (channel - KEY_WIDTH));
    }

    // Calls `visit` for this thread's runs of 8 channels of a token, with the run's place in the tile, its channel in
    // the op's input or NONE for padding, and whether it is of the query.
    template <class Visit> DEVICE void each_run(Tile& tile, Visit visit) const {
        u32 row = threadIdx.x / LANES, lane = threadIdx.x % LANES;
        u32 key_head = HEADS_ALTERNATE ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS);
        UNROLL for (u32 i = 0; i < KEY_DIM / 8; i += LANES) {
            u32 run = i + lane, channel = key_head * KEY_CHANNELS + 8 * run;
            visit(tile.q[row][run], 8 * run < KEY_CHANNELS ? channel : NONE, true);
            visit(tile.k[row][run], 8 * run < KEY_CHANNELS ? KEY_WIDTH + channel : NONE, false);
        }
        u32 column = first_column + 8 * lane;
        visit(tile.v[row][lane], column < VALUE_CHANNELS ? 2 * KEY_WIDTH + head * VALUE_CHANNELS + column : NONE, false);
    }

    // Starts to fill the rows of the tile at `first` that lie before the span's start. Their results are not wanted.
    DEVICE void fetch_queued(Tile& tile, u32 first) const {
        u32 position = first + threadIdx.x / LANES;
        if (position >= start) return;
        u32 entry = queue_entry(position);
        each_run(tile, [&](uint4& to, u32 channel, bool is_query) {
            if (is_query || channel == NONE) to = {};
            else copy_16_async(shared_address(&to), in_queue(entry, channel));
        });
    }

    // Starts to fill the other rows of `count` tiles from `first` on. Those past the span's end get zeros.
    DEVICE void fetch_new(u32 first, u32 count) const {
        u32 position = first + threadIdx.x / LANES, runs = 0, to[RUNS];
        const u8* from[RUNS];
        bool exists[RUNS];
        each_run(tiles[0], [&](uint4& place, u32 channel, bool) {
            to[runs] = shared_address(&place), from[runs] = in_step(a.qkv, position, channel), exists[runs++] = channel != NONE;
        });
        ROLLED for (u32 i = 0; i < count; i++, position += TILE) {
            if (position < start) continue;
            UNROLL for (u32 run = 0; run < RUNS; run++) {
                copy_16_or_zeros_async(to[run] + i * sizeof(Tile), from[run] + i * TILE_STRIDE, exists[run] && position < end);
            }
        }
    }

    DEVICE void enqueue(Tile& tile, u32 first) const {
        u32 position = first + threadIdx.x / LANES;
        if (!is_queued(position)) return;
        u32 entry = queue_entry(position);
        each_run(tile, [&](uint4& from, u32 channel, bool is_query) {
            if (!is_query && channel != NONE) *(uint4*)in_queue(entry, channel) = from;
        });
    }

    DEVICE u32* queued_gates(u32 position) const {
        return (u32*)in_queue(queue_entry(position), 2 * KEY_WIDTH + VALUE_WIDTH + 2 * head);
    }

    // A token's decay and strength, in bf16.
    DEVICE u32 new_gates(u32 position) const {
        auto one = [&](Planes from) { return (u32)fresh<u16>(at(from, first_token + position - start, head * 2)); };
        return one(a.decay) | one(a.strength) << 16;
    }

    // The value channel of this thread's results, in the left (0) or the right (1) half of its warp's.
    DEVICE u32 result_column(u32 half) const { return first_column + threadIdx.x / 32 * 16 + column_of(half * 4); }

    // `to` has their places in the upper of its two rows of the tile at `first`.
    DEVICE void write(const f32 (&results)[8], u32 first, u8* const (&to)[2]) const {
        u32 packed[4];
        pack(packed, results);
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 pair = transposed(packed[i]);
            if (is_new(first + row_of(i / 2 * 2)) && result_column(i % 2) < VALUE_CHANNELS) *(u32*)(to[i % 2] + i / 2 * 8 * LINE) = pair;
        }
    }

    // The result's last plane has zeros after the values.
    DEVICE void write_padding() const {
        u32 padding = VALUE_WIDTH + threadIdx.x % LANES * 8;
        if (index != 0 || padding >= round_up(VALUE_WIDTH, LINE / 2)) return;
        for (u32 position = start + threadIdx.x / LANES; position < end; position += TILE) {
            *(uint4*)in_step(a.out, position, padding) = {};
        }
    }

    // Calls `visit` with each four of this thread's entries, and their place in a saved state.
    template <class Visit> DEVICE void each_stored(State& state, const u32* pages, Visit visit) const {
        constexpr u32 FOURS = STATE_CHUNK / sizeof(float4) / 32, CHUNKS = 2 * KEY_STEPS / FOURS;
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            u32 offset = ((index * THREADS + threadIdx.x) / 32 * CHUNKS + chunk) * STATE_CHUNK;
            float4* stored = (float4*)state_at(a.chunks, pages, a.offset + offset) + lane_id();
            UNROLL for (u32 i = 0; i < FOURS; i++) visit(state.entries[(chunk * FOURS + i) / 2] + i % 2 * 4, stored + 32 * i);
        }
    }

    DEVICE void load(State& state) const {
        each_stored(state, span.from, [](f32* to, const float4* from) {
            float4 four = fresh<float4>(from);
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        });
    }

    // Bit i tells whether the state is to be saved i tiles after `first`. Later fetches leave bit 0 to the one before.
    DEVICE u32 wanted_saves(u32 first) const {
        u32 wanted = 0;
        ROLLED for (u32 i = 0; i < span.save_count; i++) {
            u32 later = (span.saves[i].position - first) / TILE;
            if (later <= WARPS) wanted |= 1 << later;
        }
        return first == span.first ? wanted : wanted & ~1;
    }

    DEVICE void save(State& state, u32 position) const {
        ROLLED for (u32 i = 0; i < span.save_count; i++) {
            if (span.saves[i].position != position) continue;
            each_stored(state, span.saves[i].pages, [](const f32* from, float4* to) { *to = {from[0], from[1], from[2], from[3]}; });
        }
    }

    // Takes the state through `count` prepared tiles from `first` on.
    DEVICE void run(State& state, u32 first, u32 count, f32 skip) const {
        const u32 saves = wanted_saves(first);
        auto place = [&](u32 half) { return in_step(a.out, first + row_of(0), head * VALUE_CHANNELS + result_column(half)); };
        u8* to[2] = {place(0), place(1)};
        ROLLED for (u32 i = 0, position = first;; i++, position += TILE, to[0] += TILE_STRIDE, to[1] += TILE_STRIDE) {
            if (saves >> i & 1) save(state, position);
            if (i == count) break;
            f32 w[8] = {}, results[8] = {};
            state.read(tiles[i], skip, w, results);
            write(results, position, to);
            if (position + TILE > end) break;
            state.advance(tiles[i], w);
        }
    }
};

KERNEL __launch_bounds__(THREADS, KEY_DIM > 128 ? 2 : 4) gated_delta(const __grid_constant__ GatedDeltaArgs a) {
    start_next_kernel();
    const u32 warp = threadIdx.x / 32, each_span = VALUE_HEADS * COLUMN_BLOCKS, spans = constant<u32>(a.span_count);
    for (u32 work = blockIdx.x; work < spans * each_span; work += gridDim.x) {
        // Long spans are listed last, and should start first.
        const Unit unit(a, a.spans[spans - 1 - work / each_span], work % each_span);
        const f32 rate = constant<f32>(a.rate + unit.head), decay_bias = constant<f32>(a.decay_bias + unit.head);
        const f32 skip = MAMBA ? constant<f32>(a.skip + unit.head) : 0;
        State state;
        if (unit.span.from) unit.load(state);
        for (u32 first = unit.span.first; first < unit.end; first += a.tiles * TILE) {
            const u32 count = min(a.tiles, div_ceil(unit.end - first, TILE));
            // The token whose gates this lane has, if its warp prepares a tile.
            const u32 own = warp < count ? first + warp * TILE + lane_id() % TILE : unit.end;
            u32 gates = own < unit.start ? fresh<u32>(unit.queued_gates(own)) : 0;
            __syncthreads();
            ROLLED for (u32 i = 0; i < count && first + i * TILE < unit.start; i++) unit.fetch_queued(tiles[i], first + i * TILE);
            await_inputs();
            if (work == 0 && first == unit.span.first) stamp_time(a.stamp);
            if (unit.is_new(own)) gates = unit.new_gates(own);
            unit.fetch_new(first, count);
            commit_copies();
            const f32 step = softplus(low_bf16(gates) + decay_bias);
            const f32 log_kept = -rate * step, strength = MAMBA ? step : sigmoid(high_bf16(gates));
            await_copies<0>();
            __syncthreads();
            if (warp < count) prepare(tiles[warp], log_kept, strength, rsqrtf(KEY_CHANNELS));
            ROLLED for (u32 i = 0; i < count && first + count * TILE > unit.kept_from; i++) unit.enqueue(tiles[i], first + i * TILE);
            if (unit.is_queued(own)) *unit.queued_gates(own) = gates;
            __syncthreads();
            unit.run(state, first, count, skip);
        }
        unit.write_padding();
    }
}
