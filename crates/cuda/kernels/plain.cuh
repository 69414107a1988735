// The tensor core instructions that every card since compute capability 8.0 has, under plain names.
#pragma once
#include "common.cuh"

// Loads four 8x8 matrices. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
DEVICE void load_matrices(u32 (&to)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

DEVICE void load_matrices_transposed(u32 (&to)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// sums += a * b, for 16 rows, 16 columns and 16 terms. `b` holds both halves of the terms for 8 columns, then the same
// for the other 8.
DEVICE void mma_16x16(f32* sums, const u32* a, const u32 (&b)[4]) {
    UNROLL for (u32 i = 0; i < 2; i++, sums += 4) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
    }
}

// A lane's row and 16-byte chunk in a 16x16 piece, for matrices taken down the rows first or across the columns first.
struct Place {
    u32 row, chunk;
};
DEVICE Place rows_first() { return {lane_id() % 16, lane_id() / 16}; }
DEVICE Place columns_first() { return {lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2}; }

// Starts a copy with the whole block.
DEVICE void copy_async(u32 to, const u8* from, u32 bytes) {
    for (u32 byte = threadIdx.x * 16; byte < bytes; byte += blockDim.x * 16) copy_16_async(to + byte, from + byte);
}
