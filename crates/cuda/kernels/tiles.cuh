// What all matmul kernels share: the order of their tiles.
//
// Defined per variant: TILE_M (rows).
#pragma once
#include "common.cuh"

struct Tile {
    u32 row, rows, channel, expert, first_plane;

    // The planes that it multiplies.
    DEVICE Planes x(const GemmArgs& a) const { return {at(a.x, 0, first_plane * LINE), a.x.rows}; }
    DEVICE const f32* bias(const GemmArgs& a) const { return a.bias + expert * a.channels; }
};

// The tiles of a matmul, in groups of `cluster_m` by `cluster_n` that one cluster computes together.
struct Tiles {
    // Row tiles that pass over the weights together. More reads the weights less often, fewer keeps x in L2.
    static constexpr u32 BAND = 16;

    const GemmArgs& a;
    u32 width, live, down, across;

    DEVICE Tiles(const GemmArgs& a, u32 width) : a(a), width(width) {
        live = fresh<u32>(a.live);
        down = a.expert_tiles ? live : div_ceil(live, TILE_M * a.cluster_m);
        across = div_ceil(a.channels, width * a.cluster_n);
    }

    DEVICE u32 count() const { return down * across; }

    DEVICE Tile get(u32 index, u32 rank_m, u32 rank_n) const {
        if (a.expert_tiles) {
            const ExpertTile* tile = a.expert_tiles + index / across;
            u32 channel = (index % across * a.cluster_n + rank_n) * width;
            return {fresh<u32>(&tile->row), fresh<u32>(&tile->rows), channel, fresh<u32>(&tile->expert)};
        }
        u32 first = index / (BAND * across) * BAND, within = index % (BAND * across), height = min(BAND, down - first);
        u32 row = ((first + within % height) * a.cluster_m + rank_m) * TILE_M;
        u32 channel = (within / height * a.cluster_n + rank_n) * width;
        u32 first_plane = a.head_channels ? channel / a.head_channels * a.planes : 0;
        return {row, min(TILE_M, live - min(row, live)), channel, 0, first_plane};
    }
};
