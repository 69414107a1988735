// The ring of stages that Hopper's matmuls share between one loading thread and the warps that multiply.
//
// Shared memory holds the barriers, all stages of x, then all stages of the weight. A stage has `depth` planes of x, and
// the weights that they meet.
#pragma once
#include "hopper.cuh"

extern __shared__ __align__(1024) u8 memory[];

struct Block {
    const GemmArgs& a;
    u32 base, cluster, rank_m, rank_n;
    // Set once the previous kernel has ended.
    volatile u32* has_inputs;

    DEVICE u32 full(u32 stage) const { return base + 16 * stage; }
    DEVICE u32 empty(u32 stage) const { return base + 16 * stage + 8; }
    DEVICE u32 x(u32 stage) const { return base + BARRIER_BYTES + stage * a.depth * a.x_rows * LINE; }
    DEVICE u32 depth_at(u32 plane) const { return min(a.depth, a.planes - plane); }
    DEVICE u32 first_tile() const { return blockIdx.x / cluster; }
    DEVICE u32 tile_step() const { return gridDim.x / cluster; }
};

// Sets up the barriers for this many multiplying warps, and lets the next kernel start. All threads call it.
DEVICE Block open_ring(const GemmArgs& a, u32 multipliers) {
    u32 cluster = a.cluster_m * a.cluster_n, rank = blockIdx.x % cluster;
    u32* has_inputs = (u32*)(memory + BARRIER_BYTES) - 1;
    Block b = {a, shared_address(memory), cluster, rank % a.cluster_m, rank / a.cluster_m, has_inputs};
    if (threadIdx.x == 0) *b.has_inputs = false;
    if (threadIdx.x < a.stages) {
        barrier_init(b.full(threadIdx.x), 1);
        barrier_init(b.empty(threadIdx.x), multipliers * cluster);
        publish_shared();
    }
    __syncthreads();
    if (cluster > 1) share_barriers();
    // The experts' tiles come from an earlier kernel of this step. The first matmul waits for them before it lets the
    // second one start, which can therefore fetch its weights early.
    if (a.awaits_tiles) await_inputs();
    start_next_kernel();
    return b;
}

// Weights do not depend on the previous kernel, so they keep memory busy while it ends: first they fill the ring, then
// L2. A burst would delay that kernel's own reads, so they are paced. Returns how many planes went to the ring.
template <class Load, class Prefetch> DEVICE u32 fetch_early(const Block& b, Load load_stage, Prefetch prefetch_stage) {
    const GemmArgs& a = b.a;
    u32 start = clock(), plane = 0;
    for (u32 stage = 0; plane < a.early_planes && !*b.has_inputs; stage++, plane += a.depth) {
        if (stage < a.stages) load_stage(stage, plane);
        else prefetch_stage(plane);
        while ((u32)clock() - start < plane * a.plane_cycles && !*b.has_inputs) __nanosleep(40);
    }
    return min(plane, a.stages * a.depth);
}

// The loading thread calls this last: a block must outlive its neighbours' arrivals at its barriers.
DEVICE void close_ring(const Block& b, Ring& ring) {
    for (u32 stage = 0; b.cluster > 1 && stage < b.a.stages; stage++, ring.advance(b.a.stages)) {
        barrier_wait(b.empty(ring.stage), ring.parity ^ 1);
    }
}

DEVICE void release(const Block& b, u32 stage) {
    if (b.cluster == 1) {
        if (lane_id() == 0) barrier_arrive(b.empty(stage));
    } else if (lane_id() < b.cluster) {
        barrier_arrive_at(b.empty(stage), lane_id());
    }
}

// For a warp that has no part in a tile.
DEVICE void skip_planes(const Block& b, Ring& ring, u32 count) {
    for (u32 plane = 0; plane < count; plane += b.a.depth, ring.advance(b.a.stages)) {
        barrier_wait(b.full(ring.stage), ring.parity);
        __syncwarp();
        release(b, ring.stage);
    }
}
