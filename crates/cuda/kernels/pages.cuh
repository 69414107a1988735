// How a layer's keys and values lie in a page.
//
// A KV head has its keys, and then its values in parts of PART_DIM channels, which attention computes apart. In bf16,
// each of those is PAGE_TOKENS rows in the tensor cores' swizzle. In FP8 it is plain rows, followed by a scale for each.
// With LATENT it has keys alone, whose first channels are its values.
//
// Defined per variant: KEY_DIM and VALUE_DIM (a head's widths, padded), PART_DIM, LATENT, KV_FP8, and WIDE for
// attention_wide.cu.
#pragma once
#include "fp8.cuh"

constexpr u32 PARTS = VALUE_DIM / PART_DIM;

template <u32 DIM> constexpr u32 PAGE_BYTES = PAGE_TOKENS * (KV_FP8 ? DIM + sizeof(u32) : DIM * 2);
constexpr u32 PART_BYTES = LATENT ? 0 : PAGE_BYTES<PART_DIM>;
// From 8 rows to the next 8.
template <u32 DIM> constexpr u32 ATOM_STRIDE = 8 * DIM * 2;

// Where 16-byte chunk `chunk` of a bf16 row lies in a page, or in a tile of queries.
template <u32 DIM> DEVICE u32 head_offset(u32 row, u32 chunk) {
    return row / 8 * ATOM_STRIDE<DIM> + chunk / 8 * 8 * LINE + row % 8 * LINE + (chunk % 8 ^ row % 8) * 16;
}

// Where a key has what a query has at `index`, and the reverse. The wide kernel gives a thread 8 neighbouring channels
// of a query, and the tensor cores take those for every fourth pair of 32.
DEVICE u32 key_index(u32 index) { return WIDE ? index & ~30 | (index & 6) << 2 | (index & 24) >> 2 : index; }

// Where a token's scale lies in an FP8 page.
template <u32 DIM> DEVICE u32 scale_offset(u32 token) { return PAGE_TOKENS * DIM + token * sizeof(u32); }

DEVICE u8* keys_at(const Kv& kv, u32 page, u32 head) {
    return kv.data + ((u64)page * kv.heads + head) * (PAGE_BYTES<KEY_DIM> + PARTS * PART_BYTES);
}

// From a head's keys to a part of its values.
DEVICE u32 values_offset(u32 part) { return PAGE_BYTES<KEY_DIM> + part * PART_BYTES; }
