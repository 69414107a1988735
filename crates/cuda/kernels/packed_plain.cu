// x * weight^T with packed weights, for any card since compute capability 8.0.
//
// A block computes tiles of TILE_M (8 to 64) rows by `tile_channels`. It is one team of warps, or with PAIRED halves one
// for each. A team's last PACKED_LOADERS threads copy planes of x and slabs of the weight into its ring of PLAIN_STAGES.
// Each other warp unpacks and multiplies WARP_GROUPS groups of 16 channels. packed.cuh has the order of the sums.
//
// Defined per variant: what packed.cuh needs, and WARP_GROUPS.
#include "packed.cuh"

extern __shared__ __align__(1024) u8 memory[];

// Shared memory holds the stages of x of all teams, and then those of the weight.
struct Team {
    static constexpr u32 COUNT = PAIRED ? 2 : 1;

    const GemmArgs& a;
    u32 threads = blockDim.x / COUNT, index = PAIRED && threadIdx.x >= threads, thread = threadIdx.x - index * threads;

    DEVICE Half half(u32 pass) const { return Half(a, PAIRED ? index : pass); }
    DEVICE u32 x(u32 stage) const { return shared_address(memory) + (index * PLAIN_STAGES + stage) * a.depth * X_BYTES; }
    DEVICE u8* w(u32 stage, u32 group) const {
        return memory + COUNT * PLAIN_STAGES * a.depth * X_BYTES + group_offset(a, index * PLAIN_STAGES + stage, group);
    }

    // Announces a stage, and frees the one before it.
    DEVICE void meet() const { asm volatile("barrier.sync %0, %1;" ::"r"(1 + index), "r"(threads) : "memory"); }
};

// A loading warp's instructions wait for each other, so a thread keeps to one stripe, and only adds to its addresses.
DEVICE void load_half(const Team& team, const Tile& tile, const Half& half) {
    const GemmArgs& a = team.a;
    const u32 thread = team.thread - (team.threads - PACKED_LOADERS), sharers = PACKED_LOADERS * STRIPE_CHANNELS / a.tile_channels;
    const u32 group = thread / sharers * STRIPE_SLABS, w_byte = thread % sharers * 16, w_step = sharers * 16;
    const u32 w_bytes = group < groups_of(a, tile) ? STRIPE_BYTES : 0;
    const u8* w_from = slab_at(a.weight, a.planes, tile.expert, tile.channel + 16 * group, half.first) + w_byte;
    // Half of the threads take the even planes of x.
    constexpr u32 X_STEP = PACKED_LOADERS / SLAB_PLANES * 16;
    const u32 odd = thread * 16 / X_STEP, x_byte = thread * 16 % X_STEP;
    ROLLED for (u32 turn = 0, plane = half.first; plane < half.end + (PLAIN_STAGES - 1) * a.depth; turn++, plane += a.depth) {
        if (turn >= PLAIN_STAGES - 1) {
            await_copies<PLAIN_STAGES - 2>();
            team.meet();
        }
        const u32 slabs = plane < half.end ? half.slabs_at(plane) : 0, stage = turn % PLAIN_STAGES;
        const u32 w_to = shared_address(team.w(stage, group)), end = w_to + slabs * w_bytes;
        const u8* from = w_from;
        ROLLED for (u32 to = w_to + w_byte; to < end;) {
            UNROLL for (u32 i = 0; i < 4; i++, to += w_step, from += w_step) copy_16_async_if(to < end, to, from);
        }
        w_from += stripe_room(a);
        const u32 x_to = team.x(stage) + odd * X_BYTES + x_byte;
        UNROLL_4 for (u32 slab = 0; slab < (x_byte < tile.rows * LINE ? slabs : 0); slab++) {
            const u8* line = x_plane(a, tile, plane + slab * SLAB_PLANES + odd) + x_byte;
            UNROLL for (u32 byte = 0; byte < X_BYTES; byte += X_STEP) {
                copy_16_async_if(x_byte + byte < tile.rows * LINE, x_to + slab * SLAB_PLANES * X_BYTES + byte, line + byte);
            }
        }
        commit_copies();
    }
}

// One warp's operands for a slab of inputs. With one group to a warp, the second unpacker is unused, and the compiler drops it.
struct WarpOperands {
    // With few rows, the sums are too few to hide the wait for x, so it is read ahead like the weights.
    static constexpr bool HOLDS_X = TILE_M <= 16;

    Unpacker weights[2];
    u32 x_planes, x[HOLDS_X ? SLAB_RUNS * TILE_M / 8 : 1][4];

    DEVICE WarpOperands(const u8* slabs, u32 x_planes)
        : weights{Slab(slabs), Slab(slabs + (WARP_GROUPS - 1) * SLAB_BYTES)}, x_planes(x_planes) {
        if constexpr (HOLDS_X) {
            UNROLL for (u32 i = 0; i < SLAB_RUNS * TILE_M / 8; i++) load_x(x[i], i % SLAB_RUNS, i / SLAB_RUNS);
        }
    }

    DEVICE void load_x(u32 (&to)[4], u32 run, u32 octet) const {
        u32 place = swizzled(lane_id() % 8, run % 2 * 4 + lane_id() / 8);
        load_matrices(to, x_planes + place + (run / 2 * X_BYTES + 8 * octet * LINE));
    }

    DEVICE void multiply(f32 (&sums)[WARP_GROUPS][TILE_M / 2]) const {
        UNROLL for (u32 run = 0; run < SLAB_RUNS; run++) {
            u32 w[WARP_GROUPS][8], loaded[4];
            UNROLL for (u32 group = 0; group < WARP_GROUPS; group++) weights[group].runs<1>(run, w[group]);
            UNROLL for (u32 octet = 0; octet < TILE_M / 8; octet++) {
                if constexpr (!HOLDS_X) load_x(loaded, run, octet);
                const u32* rows = HOLDS_X ? x[octet * SLAB_RUNS + run] : loaded;
                UNROLL for (u32 group = 0; group < WARP_GROUPS; group++) {
                    mma_16x8(sums[group] + 4 * octet, w[group], rows);
                    mma_16x8(sums[group] + 4 * octet, w[group] + 4, rows + 2);
                }
            }
        }
    }
};

// Takes one warp through a stage of `count` slabs. It reads a slab ahead, so after the last it reads whatever follows.
DEVICE void multiply_stage(f32 (&sums)[WARP_GROUPS][TILE_M / 2], const u8* slabs, u32 x, u32 count) {
    WarpOperands operands(slabs, x);
    auto step = [&] {
        const WarpOperands next(slabs += STRIPE_BYTES, x += SLAB_PLANES * X_BYTES);
        operands.multiply(sums);
        operands = next;
    };
    // At the end of a turn the warp waits for its reads, which low tiles cannot afford after every slab.
    ROLLED for (; TILE_M <= 16 && count >= 4; count -= 4) step(), step(), step(), step();
    ROLLED for (; count > 0; count--) step();
}

// For all warps but the loaders. With one group to a warp, the second epilogue is unused too.
DEVICE void multiply_tile(const Team& team, const Tile& tile, u32 first_group) {
    const GemmArgs& a = team.a;
    const bool has_channels = first_group < groups_of(a, tile);
    const u32 own = has_channels ? first_group : 0;
    Epilogue<TILE_M> epilogues[2] = {{a, tile, own}, {a, tile, own + WARP_GROUPS - 1}};
    f32 sums[WARP_GROUPS][TILE_M / 2] = {};
    ROLLED for (u32 pass = 0; pass < PASSES; pass++) {
        if (pass > 0 && has_channels) {
            UNROLL for (u32 group = 0; group < WARP_GROUPS; group++) epilogues[group].add_first_half(sums[group]);
        }
        const Half half = team.half(pass);
        for (u32 plane = half.first, stage = 0; plane < half.end; plane += a.depth, stage = (stage + 1) % PLAIN_STAGES) {
            team.meet();
            if (has_channels) multiply_stage(sums, team.w(stage, first_group), team.x(stage), half.slabs_at(plane));
        }
        team.meet();
    }
    f32 first_half[WARP_GROUPS][TILE_M / 2];
    if constexpr (PAIRED) {
        // Through the first team's ring, which is done with.
        const u32 multipliers = team.threads - PACKED_LOADERS;
        f32* room = (f32*)memory + team.thread;
        UNROLL for (u32 i = 0; i < TILE_M / 2; i++) {
            if (team.index == 0) room[i * multipliers] = sums[0][i];
        }
        asm volatile("barrier.sync 3, %0;" ::"r"(2 * multipliers) : "memory");
        if (team.index == 0) return;
        UNROLL for (u32 i = 0; i < TILE_M / 2; i++) first_half[0][i] = room[i * multipliers];
    }
    if (!has_channels) return;
    UNROLL for (u32 group = 0; group < WARP_GROUPS; group++) epilogues[group].finish(sums[group], first_half[group]);
}

static_assert(!PAIRED || WARP_GROUPS == 1);

KERNEL __launch_bounds__(PAIRED ? 512 : 384) gemm(const __grid_constant__ GemmArgs a) {
    await_inputs(a.stamp);
    const Team team = {a};
    Tiles tiles(a, a.tile_channels);
    for (u32 index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
        const Tile tile = tiles.get(index, 0, 0);
        if (team.thread < team.threads - PACKED_LOADERS) {
            multiply_tile(team, tile, team.thread / 32 * WARP_GROUPS);
        } else {
            ROLLED for (u32 pass = 0; pass < PASSES; pass++) {
                load_half(team, tile, team.half(pass));
                team.meet();
            }
        }
        __syncthreads();
    }
}
