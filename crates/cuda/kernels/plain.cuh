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

// sums += a * b, for 16 rows, 8 columns and 16 terms.
DEVICE void mma_16x8(f32* sums, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same for 16 columns. `b` holds both halves of the terms for 8 columns, then the same for the other 8.
DEVICE void mma_16x16(f32* sums, const u32* a, const u32 (&b)[4]) {
    mma_16x8(sums, a, b);
    mma_16x8(sums + 4, a, b + 2);
}

// Transposes an 8x8 matrix of 16-bit values.
DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Where a 16-byte chunk of a row lies in a plane.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * LINE + (chunk ^ row % 8) * 16; }

// A lane's row and 16-byte chunk in a 16x16 piece, for matrices taken down the rows first or across the columns first.
struct Place {
    u32 row, chunk;
};
DEVICE Place rows_first() { return {lane_id() % 16, lane_id() / 16}; }
DEVICE Place columns_first() { return {lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2}; }

DEVICE void prefetch_to_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Starts a copy with THREADS neighbouring threads.
template <u32 THREADS> DEVICE void copy_async(u32 to, const u8* from, u32 bytes) {
    constexpr u32 STRIDE = THREADS * 16, AT_ONCE = 4;
    const u32 first = threadIdx.x % THREADS * 16, end = to + bytes;
    ROLLED for (to += first, from += first; to < end; to += AT_ONCE * STRIDE, from += AT_ONCE * STRIDE) {
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) copy_16_async_if(to + i * STRIDE < end, to + i * STRIDE, from + i * STRIDE);
    }
}
