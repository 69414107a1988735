// What the matmuls with packed weights share: how their stages are filled, and what becomes of their sums.
//
// They compute weight * x^T, since only the left operand of the tensor cores can come from registers, where it is
// unpacked. So a warp has 16 channels of all TILE_M rows of a tile, and transposes its sums before it stores them.
//
// A sum runs over the inputs from left to right in one accumulator. But a matmul that adds to the residual stream has few
// channels and many inputs, and with few rows those long chains would leave half of the card idle. So it may have two
// HALVES, which are summed apart and added to the stream one after the other. If they are PAIRED, different warps sum
// them at the same time. That changes no bit, and nor does the shape of a tile.
//
// Defined per variant: what tiles.cuh, slab.cuh and adapters.cuh need, EPILOGUE, ACTIVATION, BIAS, HALVES (1 or 2), PAIRED.
#pragma once
#include "activations.cuh"
#include "adapters.cuh"
#include "residual.cuh"
#include "slab.cuh"
#include "tiles.cuh"

constexpr u32 X_BYTES = TILE_M * LINE;

// The room for a stripe in a stage.
DEVICE u32 stripe_room(const GemmArgs& a) { return a.depth / SLAB_PLANES * STRIPE_BYTES; }

// Where the first slab of a group of 16 channels lies among the weights of all stages.
DEVICE u32 group_offset(const GemmArgs& a, u32 stage, u32 group) {
    u32 stripe = stage * (a.tile_channels / STRIPE_CHANNELS) + group / STRIPE_SLABS;
    return stripe * stripe_room(a) + group % STRIPE_SLABS * SLAB_BYTES;
}

// The planes of one half of the inputs.
struct Half {
    u32 first, end, depth;

    DEVICE Half(const GemmArgs& a, u32 index) : depth(a.depth) {
        u32 middle = HALVES == 1 ? a.planes : div_ceil(a.planes, 2 * SLAB_PLANES) * SLAB_PLANES;
        first = index == 0 ? 0 : middle, end = index == 0 ? middle : a.planes;
    }

    // How many slabs of each group the stage from this plane on has.
    DEVICE u32 slabs_at(u32 plane) const { return div_ceil(min(depth, end - plane), SLAB_PLANES); }
};

// How many halves one warp sums.
constexpr u32 PASSES = PAIRED ? 1 : HALVES;

// The groups that a tile has inside the matrix.
DEVICE u32 groups_of(const GemmArgs& a, const Tile& tile) {
    return min(a.tile_channels, a.channels - min(tile.channel, a.channels)) / 16;
}

// The last slab may reach past x. Its weights are zero there, and meet the last plane again.
DEVICE const u8* x_plane(const GemmArgs& a, const Tile& tile, u32 plane) {
    return at(a.x, tile.row, (tile.first_plane + min(plane, a.planes - 1)) * LINE);
}

// Finishes 16 channels of up to ROWS of a tile in one warp. It is made before the sums, so that its loads overlap them.
template <u32 ROWS> struct Epilogue {
    static constexpr u32 OCTETS = ROWS / 8;
    // Runs of 8 rows of the residual stream in flight: more hides more latency, and takes 4 registers each.
    static constexpr u32 AHEAD = OCTETS < 8 ? OCTETS : 8;
    // High tiles have no registers for them until the sums are done, and a first pass changes them.
    static constexpr bool LOADS_EARLY = ROWS <= 32 && PASSES == 1;

    const GemmArgs& a;
    u32 row, rows, channel;
    const f32* biases;
    // A lane has those of every 32nd row.
    u64 squares[(ROWS + 31) / 32];
    float4 addends[AHEAD];
    // For adapters, with `uses` like `squares`.
    u32 expert, part, uses[(ROWS + 31) / 32];

    DEVICE Epilogue(const GemmArgs& a, const Tile& tile, u32 group)
        : a(a), row(tile.row + lane_id() / 4), rows(tile.rows), channel(tile.channel + 16 * group + lane_id() % 4 * 4),
          biases(tile.bias(a)), expert(tile.expert), part(ADAPTERS && EPILOGUE != GATED ? part_of(a.updates, channel) : 0) {
        UNROLL for (u32 first = 0; first < ROWS; first += 32) {
            bool is_wanted = is_normed() && first + lane_id() < rows;
            squares[first / 32] = is_wanted ? fresh<u64>(a.squares + tile.row + first + lane_id()) : 0;
            uses[first / 32] = ADAPTERS && first + lane_id() < rows ? fresh<u32>(a.shrunk.uses + tile.row + first + lane_id()) : 0;
        }
        if (EPILOGUE == ADD_TO_RESIDUAL) prefetch(a.residual.gain + channel);
        if (BIAS) prefetch(biases + channel);
        if (LOADS_EARLY) start_loads();
    }

    DEVICE bool is_normed() const { return EPILOGUE != ADD_TO_RESIDUAL && a.squares; }

    DEVICE bool has(u32 octet) const { return 8 * octet + lane_id() / 4 < rows; }

    DEVICE void load_residual(u32 octet) {
        if (EPILOGUE != ADD_TO_RESIDUAL || octet >= OCTETS) return;
        addends[octet % AHEAD] = fresh_if(has(octet), residual_at(a.residual, row, channel) + 8 * octet * 16);
    }

    DEVICE void start_loads() {
        UNROLL for (u32 octet = 0; octet < AHEAD; octet++) load_residual(octet);
    }

    // Transposes an 8x8 matrix of f32, as its upper and its lower bits.
    DEVICE static float2 transposed_sums(f32 left, f32 right) {
        u32 first = __float_as_uint(left), second = __float_as_uint(right);
        u32 low = transposed(permute(first, second, 0x5410)), high = transposed(permute(first, second, 0x7632));
        return {__uint_as_float(permute(low, high, 0x5410)), __uint_as_float(permute(low, high, 0x7632))};
    }

    // This thread's four channels of one row.
    DEVICE static float4 four(const f32* sums, u32 octet) {
        float2 low = transposed_sums(sums[4 * octet], sums[4 * octet + 1]);
        float2 high = transposed_sums(sums[4 * octet + 2], sums[4 * octet + 3]);
        return {low.x, low.y, high.x, high.y};
    }

    // Between two passes. The second starts from zero.
    DEVICE void add_first_half(f32 (&sums)[ROWS / 2]) {
        UNROLL for (u32 octet = 0; octet < OCTETS; octet++) {
            add_if(has(octet), residual_at(a.residual, row, channel) + 8 * octet * 16, four(sums, octet) * SHRUNK * a.factor);
        }
        UNROLL for (f32& sum : sums) sum = 0;
    }

    // Adds a chunk of an update to the rows that have their bits in `wanted`. A gated weight has two parts in each group:
    // the gates are its upper rows.
    DEVICE void add_chunk(f32* sums, const Update& update, u32 chunk, const u32 (&wanted)[(ROWS + 31) / 32]) const {
        const u8* b = update.b(chunk, channel / 16 * 16) + own_ranks();
        const uint2 upper = constant<uint2>(b), lower = constant<uint2>(b + 8 * RANK_BYTES);
        const u32 channels[4] = {upper.x, lower.x, upper.y, lower.y};
        UNROLL for (u32 side = 0; side < (EPILOGUE == GATED ? 2 : 1); side++) {
            const u8* shrunk = shrunk_at(a.updates, a.shrunk, chunk, part + side, row - lane_id() / 4) + own_ranks();
            UNROLL for (u32 octet = 0; octet < OCTETS; octet++, shrunk += 8 * RANK_BYTES) {
                const u32 own = wanted[octet / 4] >> octet % 4 * 8;
                const uint2 ranks = fresh_pair_if(own >> lane_id() / 4 & 1, shrunk);
                f32 products[4] = {};
                mma_16x8(products, channels, &ranks.x);
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const bool is_wanted = (EPILOGUE != GATED || i / 2 == side) & own >> (lane_id() % 4 * 2 + i % 2) & 1;
                    sums[4 * octet + i] = is_wanted ? fmaf(products[i], 1 / SHRUNK, sums[4 * octet + i]) : sums[4 * octet + i];
                }
            }
        }
    }

    // It takes the rows' adapters one after another. A row that has none keeps every bit.
    DEVICE void add_updates(f32* sums) {
        while (true) {
            u32 use = 0, wanted[(ROWS + 31) / 32];
            UNROLL for (u32 own : uses) use = max(use, own);
            if ((use = __reduce_max_sync(FULL_WARP, use)) == 0) return;
            UNROLL for (u32 i = 0; i < (ROWS + 31) / 32; i++) {
                wanted[i] = __ballot_sync(FULL_WARP, uses[i] == use);
                uses[i] = uses[i] == use ? 0 : uses[i];
            }
            ROLLED for (u32 chunk = 0; chunk < chunks_of(use); chunk++) add_chunk(sums, Update(a.updates, slot_of(use), expert), chunk, wanted);
        }
    }

    // `first_half` is for paired halves alone.
    DEVICE void finish(f32* sums, const f32* first_half = nullptr) {
        if constexpr (ADAPTERS) add_updates(sums);
        if (!LOADS_EARLY) start_loads();
        const float4 bias = BIAS ? constant<float4>(biases + channel) : float4{};
        f32 scales;
        UNROLL for (u32 octet = 0; octet < OCTETS; octet++) {
            if (octet % 4 == 0) scales = SHRUNK * (is_normed() ? inverse_rms(squares[octet / 4], a.inverse_width, a.eps) : 1);
            f32 scale = EPILOGUE == ADD_TO_RESIDUAL ? SHRUNK : __shfl_sync(FULL_WARP, scales, octet % 4 * 8 + lane_id() / 4);
            float4& addend = addends[octet % AHEAD];
            if constexpr (PAIRED) addend = add_as_in_memory(addend, four(first_half, octet) * SHRUNK * a.factor);
            float4 v = four(sums, octet) * scale;
            store(BIAS ? v + bias : v, octet);
            load_residual(octet + AHEAD);
        }
    }

    DEVICE void store(float4 v, u32 octet) {
        u32 below = 8 * octet;
        if constexpr (EPILOGUE == STORE_BF16) {
            store_if(has(octet), at(a.out, row, channel * 2) + below * LINE, pack_bf16(activate<ACTIVATION>(v)));
        } else if constexpr (EPILOGUE == STORE_F32) {
            store_if(has(octet), a.logits + (u64)(row + below) * a.logits_stride + channel, v * a.factor);
        } else if constexpr (EPILOGUE == GATED) {
            // The weight has two gate rows, then their two up rows.
            u32 pair = pack_bf16(gated<ACTIVATION>(v.x, v.z, a.clamp), gated<ACTIVATION>(v.y, v.w, a.clamp));
            store_if(has(octet), at(a.out, row, channel) + below * LINE, pair);
        } else {
            float4 sum = fma4(v, a.factor, addends[octet % AHEAD]);
            u64 total = across_lanes<4>(write_residual(has(octet), a.residual, row, below, channel, sum), Sum());
            add_if(has(octet) && lane_id() % 4 == 0, a.residual.squares + row + below, total);
        }
    }
};
