// x * weight^T on Hopper with packed weights, for any number of rows.
//
// A persistent block computes tiles of TILE_M (8 to 256) rows by `tile_channels`. One thread copies planes of x and
// slabs of the weight into a ring of stages. Each warpgroup unpacks 64 channels into its registers while the tensor
// cores multiply those before. packed.cuh has the order of the sums.
//
// The two blocks of a cluster either share their rows, and each multicasts half of x, or are PAIRED: they then have one
// tile, and the first sends its half's sums to the second.
//
// Defined per variant: what packed.cuh needs, and ROUTED for experts.
#include "packed.cuh"
#include "ring.cuh"

// High tiles need the registers of a whole loading warpgroup.
constexpr bool BORROWS_REGISTERS = TILE_M > 128;
constexpr u32 MOST_THREADS = TILE_M <= 64 && !PAIRED ? 416 : 384;
// The runs of 32 inputs that are unpacked and then multiplied together, and how many such batches may be under way
// during the next. More of either hides more latency, and takes 8 registers for each run.
constexpr u32 BATCH_RUNS = 2, PENDING = 1;

DEVICE u32 first_tile(const Block& b) { return PAIRED ? blockIdx.x / 2 : b.first_tile(); }
DEVICE Half half_at(const GemmArgs& a, u32 pass) { return Half(a, PAIRED ? blockIdx.x % 2 : pass); }
DEVICE u32 pair_barrier() { return shared_address(memory) + BARRIER_BYTES - 16; }

// From the start of shared memory.
DEVICE u32 w_offset(const Block& b, u32 stage, u32 group) {
    return b.x(b.a.stages) - b.base + group_offset(b.a, stage, group);
}

// One thread's instructions wait for each other, so the loops that copy only add to their addresses.
DEVICE void load_x(const Block& b, const Tile& tile, u32 bytes, u32 stage, u32 plane, u32 slabs) {
    const GemmArgs& a = b.a;
    const u32 planes = slabs * SLAB_PLANES, full = b.full(stage), offset = b.rank_n * bytes / 2;
    const u64 policy = cache_policy(false);
    const u8* from = x_plane(a, tile, plane) + offset;
    u32 to = b.x(stage) + offset;
    // If the matrix is one tile high, its planes are adjacent.
    if (b.cluster == 1 && bytes == X_BYTES && a.x.rows == TILE_M && plane + planes <= a.planes) {
        return bulk_copy(to, from, planes * bytes, full, policy);
    }
    const u32 stride = a.x.rows * LINE;
    ROLLED for (u32 end = plane + planes; plane < end; plane += 2, to += 2 * X_BYTES, from += 2 * (u64)stride) {
        // As `x_plane` has it.
        const u8* second = from + (plane + 1 < a.planes ? stride : 0);
        if (b.cluster == 1) {
            bulk_copy(to, from, bytes, full, policy);
            bulk_copy(to + X_BYTES, second, bytes, full, policy);
        } else {
            bulk_multicast(to, from, bytes / 2, full, policy, 0b11);
            bulk_multicast(to + X_BYTES, second, bytes / 2, full, policy, 0b11);
        }
    }
}

DEVICE void load(const Block& b) {
    const GemmArgs& a = b.a;
    Tiles tiles(a, a.tile_channels);
    Ring ring;
    const u64 policy = cache_policy(a.read_once);
    const u32 stripe_stride = div_ceil(a.planes, SLAB_PLANES) * STRIPE_BYTES, room = stripe_room(a);
    for (u32 index = first_tile(b); index < tiles.count(); index += b.tile_step()) {
        const Tile tile = tiles.get(index, 0, b.rank_n);
        const u32 groups = groups_of(a, tile), x_bytes = round_up(tile.rows, 8) * LINE;
        ROLLED for (u32 pass = 0; pass < PASSES; pass++) {
            // Planes are counted from the half's first.
            const Half half = half_at(a, pass);
            const u8* first_slab = slab_at(a.weight, a.planes, tile.expert, tile.channel, half.first);
            auto slabs_at = [&](u32 plane) { return half.slabs_at(half.first + plane); };
            auto each_stripe = [&](u32 plane, auto visit) {
                const u8* from = first_slab + plane / SLAB_PLANES * STRIPE_BYTES;
                const u32 bytes = slabs_at(plane) * STRIPE_BYTES;
                ROLLED for (u32 left = groups / STRIPE_SLABS; left > 0; left--, from += stripe_stride) visit(from, bytes);
            };
            auto load_w = [&](u32 stage, u32 plane) {
                u32 to = b.base + w_offset(b, stage, 0), full = b.full(stage);
                barrier_expect(full, slabs_at(plane) * (groups * SLAB_BYTES + SLAB_PLANES * x_bytes));
                each_stripe(plane, [&](const u8* from, u32 bytes) { bulk_copy(to, from, bytes, full, policy), to += room; });
            };
            auto prefetch_w = [&](u32 plane) { each_stripe(plane, [](const u8* from, u32 bytes) { prefetch_to_l2(from, bytes); }); };

            u32 early = 0;
            if (index == first_tile(b) && pass == 0) {
                early = fetch_early(b, load_w, prefetch_w);
                await_inputs();
            }
            for (u32 plane = 0; plane < half.end - half.first; plane += a.depth, ring.advance(a.stages)) {
                if (plane >= early) {
                    barrier_wait(b.empty(ring.stage), ring.parity ^ 1);
                    load_w(ring.stage, plane);
                }
                load_x(b, tile, x_bytes, ring.stage, half.first + plane, slabs_at(plane));
            }
        }
    }
    close_ring(b, ring);
}

// Where a warp finds its operands in each stage.
struct Stages {
    u32 x_first, x_stride, w_first, w_stride;

    DEVICE Stages(const Block& b, u32 group)
        : x_first(b.x(0)), x_stride(b.x(1) - x_first), w_first(w_offset(b, 0, group)), w_stride(w_offset(b, 1, group) - w_first) {}

    DEVICE u32 x(u32 stage) const { return x_first + stage * x_stride; }
    DEVICE const u8* slabs(u32 stage) const { return memory + (w_first + stage * w_stride); }
};

template <u32 N> DEVICE void sum_half(const Block& b, Ring& ring, const Stages& stages, const Half& half, f32 (&sums)[N]) {
    const GemmArgs& a = b.a;
    // A lane answers to each block that fills this one's stages. A pair shares none.
    const u32 loader = PAIRED ? blockIdx.x % 2 : lane_id() % 2;
    u32 previous = 0;
    pin(sums);
    for (u32 plane = half.first; plane < half.end; plane += a.depth, ring.advance(a.stages)) {
        u64 x = operand(b.x(ring.stage), 8 * LINE);
        const u8* from = stages.slabs(ring.stage);
        u32 left = half.slabs_at(plane);
        bool releases = plane > half.first && lane_id() < b.cluster;
        barrier_wait(b.full(ring.stage), ring.parity);
        Slab next(from);
        ROLLED do {
            const Unpacker slab(next);
            UNROLL for (u32 batch = 0; batch < SLAB_RUNS / BATCH_RUNS; batch++) {
                u32 w[8 * BATCH_RUNS];
                slab.runs<BATCH_RUNS>(batch * BATCH_RUNS, w);
                pin(w);
                // After the stage's last slab, this reads whatever follows.
                if (batch + 1 == SLAB_RUNS / BATCH_RUNS) next = Slab(from += STRIPE_BYTES);
                wgmma_fence();
                UNROLL for (u32 i = 0; i < 2 * BATCH_RUNS; i++) {
                    u32 step = 2 * BATCH_RUNS * batch + i;
                    wgmma_registers(sums, w + 4 * i, x + step / 4 * X_BYTES / 16 + step % 4 * 2);
                }
                wgmma_commit();
                wgmma_wait<PENDING>();
                // The stage before is now done with.
                if (batch + 1 == PENDING) barrier_arrive_at_if(releases, b.empty(previous), loader);
            }
            releases = false;
            x += SLAB_PLANES * X_BYTES / 16;
        } while (--left > 0);
        previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(b, previous);
}

// The second block of a pair has room for the first one's sums after its ring.
DEVICE void finish_pair(const Block& b, Epilogue<TILE_M>& epilogue, u32 groups, f32 (&sums)[TILE_M / 2]) {
    const u32 room = w_offset(b, b.a.stages, 0) + (threadIdx.x / 32 * TILE_M / 8 * 32 + lane_id()) * sizeof(float4);
    constexpr u32 APART = 32 * sizeof(float4);
    if (blockIdx.x % 2 == 0) {
        UNROLL for (u32 i = 0; i < TILE_M / 8; i++) send(1, b.base + room + i * APART, sums + 4 * i, pair_barrier());
        // It stays until they have landed.
        arrive_at_cluster();
        return await_cluster();
    }
    if (threadIdx.x == 0) barrier_expect(pair_barrier(), groups * 16 * TILE_M * sizeof(f32));
    barrier_wait(pair_barrier(), 0);
    arrive_at_cluster();
    float4 first_half[TILE_M / 8];
    UNROLL for (u32 i = 0; i < TILE_M / 8; i++) first_half[i] = *(const float4*)(memory + room + i * APART);
    epilogue.finish(sums, (const f32*)first_half);
}

// For a tile of up to ROWS.
template <u32 ROWS> DEVICE void multiply_tile(const Block& b, Ring& ring, const Stages& stages, const Tile& tile, u32 warp, u32 groups) {
    Epilogue<ROWS> epilogue(b.a, tile, warp);
    f32 sums[ROWS / 2] = {};
    ROLLED for (u32 pass = 0; pass < PASSES; pass++) {
        if (pass > 0) epilogue.add_first_half(sums);
        sum_half(b, ring, stages, half_at(b.a, pass), sums);
    }
    if constexpr (PAIRED) finish_pair(b, epilogue, groups, sums);
    else epilogue.finish(sums);
}

DEVICE void multiply(const Block& b, u32 warp) {
    const GemmArgs& a = b.a;
    Tiles tiles(a, a.tile_channels);
    Ring ring;
    const Stages stages(b, warp);
    u32 index = first_tile(b);
    Tile tile = index < tiles.count() ? tiles.get(index, 0, b.rank_n) : Tile{};
    await_inputs(a.stamp);
    if (threadIdx.x == 0) *b.has_inputs = true;
    while (index < tiles.count()) {
        const u32 groups = __shfl_sync(FULL_WARP, groups_of(a, tile), 0);
        if (warp < groups) {
            if constexpr (ROUTED && TILE_M == 128) {
                // An expert's last tile is seldom full.
                const u32 rows = __shfl_sync(FULL_WARP, tile.rows, 0);
                if (rows <= 64) multiply_tile<64>(b, ring, stages, tile, warp, groups);
                else if (rows <= 96) multiply_tile<96>(b, ring, stages, tile, warp, groups);
                else multiply_tile<128>(b, ring, stages, tile, warp, groups);
            } else {
                multiply_tile<TILE_M>(b, ring, stages, tile, warp, groups);
            }
        } else {
            for (u32 pass = 0; pass < PASSES; pass++) skip_planes(b, ring, half_at(a, pass).end - half_at(a, pass).first);
        }
        index += b.tile_step();
        if (index < tiles.count()) tile = tiles.get(index, 0, b.rank_n);
    }
}

KERNEL __launch_bounds__(MOST_THREADS, 1) gemm(const __grid_constant__ GemmArgs a) {
    const u32 multipliers = a.tile_channels / 16;
    if constexpr (PAIRED) {
        if (threadIdx.x == 0) barrier_init(pair_barrier(), 1);
        share_barriers();
    }
    Block b = open_ring(a, multipliers);
    u32 warp = warp_id();
    if (warp >= multipliers) {
        if constexpr (BORROWS_REGISTERS) shrink_registers<40>();
        if (warp == multipliers && is_elected()) load(b);
    } else {
        if constexpr (BORROWS_REGISTERS) grow_registers<232>();
        multiply(b, warp);
    }
}
