// How LoRA adapters lie in their slots. An update of a matrix adds B (scale * A x) to its result: `shrink` computes the
// bracket before the matmul, and the matmul multiplies that by B before it finishes its sums.
//
// A matrix's room in a slot starts with a header: the number of its chunks of CHUNK_RANKS ranks, and then the scale of each
// part of each copy. The chunks follow. For each copy, a chunk has A as `[part][rank][input]` and then B as `[channel][rank]`,
// with channels in the order of `stored_channel`. Both are bf16, and zero where an update has no such rank.
//
// Defined per variant of a matmul: ADAPTERS, if its matrix has updates.
#pragma once
#include "plain.cuh"

#ifndef ADAPTERS
#define ADAPTERS 0
#endif

// Of a channel of B, and of a row of what `shrink` makes.
constexpr u32 RANK_BYTES = CHUNK_RANKS * 2;

// The updates of one copy of a matrix in one slot.
struct Update {
    const Updates& all;
    const u8* header;
    u32 copy;

    DEVICE Update(const Updates& all, u32 slot, u32 copy) : all(all), header(all.first + slot * all.slot_bytes), copy(copy) {}

    DEVICE u32 chunks() const { return constant<u32>(header); }
    DEVICE f32 scale(u32 part) const { return constant<f32>(header + 4 * (1 + copy * all.parts + part)); }

    DEVICE const u8* a(u32 chunk, u32 part) const {
        const u32 copy_bytes = (all.parts * all.inputs + all.channels) * RANK_BYTES;
        return header + all.header_bytes + (u64)(chunk * all.copies + copy) * copy_bytes + part * all.inputs * RANK_BYTES;
    }
    DEVICE const u8* b(u32 chunk, u32 channel) const { return a(chunk, all.parts) + channel * RANK_BYTES; }
};

DEVICE u32 use_of(u32 slot, u32 chunks) { return chunks ? slot << 16 | chunks : 0; }
DEVICE u32 slot_of(u32 use) { return use >> 16; }
DEVICE u32 chunks_of(u32 use) { return use & 0xffff; }

DEVICE u32 part_of(const Updates& all, u32 channel) {
    return all.part_of_group ? (u32)constant<f32>(all.part_of_group + channel / 16) : 0;
}

DEVICE u8* shrunk_at(const Updates& all, const Shrunk& shrunk, u32 chunk, u32 part, u32 row) {
    return (u8*)shrunk.values + ((u64)(chunk * all.parts + part) * shrunk.rows + row) * RANK_BYTES;
}

// A lane's four ranks of 8 rows or channels, which are one operand of the tensor cores or half of one.
DEVICE u32 own_ranks() { return lane_id() * 8; }

// Four channels of what a table's update adds to one of its rows.
DEVICE float4 row_update(const Update& update, u32 row, u32 channel) {
    float4 sum = {};
    for (u32 chunk = 0; chunk < update.chunks(); chunk++) {
        UNROLL_4 for (u32 rank = 0; rank < CHUNK_RANKS; rank++) {
            const uint2 a = constant<uint2>(update.a(chunk, 0) + (rank * update.all.inputs + channel) * 2);
            sum = fma4(unpack_bf16(a), low_bf16(constant<u16>(update.b(chunk, row) + 2 * rank)), sum);
        }
    }
    return sum * update.scale(0);
}
