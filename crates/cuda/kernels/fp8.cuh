// Conversions to and from E4M3. Hopper has instructions for them, and other cards get the same values by moving bits.
#pragma once
#include "common.cuh"

constexpr f32 FP8_MAX = 448;
// The difference between the exponent biases of bf16 and E4M3.
constexpr u32 FP8_SHIFT = 120;

// Two bytes of a word as a pair of bf16, 2^FP8_SHIFT times too small. It does not know NaN.
DEVICE u32 tiny_fp8_pair(u32 word, u32 first, u32 second) {
    return permute(word, 0, first * 0x11 + second * 0x1100 | 0x8080) << 4 & 0x87f087f0;
}

// For `fp8_pair_to_bf16`, `scale` has the same power of two in both its halves, so nothing is rounded.
#if HOPPER
DEVICE u32 pack_fp8(float4 v) {
    u16 low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(v.y), "f"(v.x));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(v.w), "f"(v.z));
    return low | (u32)high << 16;
}

DEVICE u32 fp8_pair_to_bf16(u16 pair, u32 scale) {
    u32 halves, scaled;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(scaled) : "r"(pack_bf16(from_f16(halves), from_f16(halves >> 16))), "r"(scale));
    return scaled;
}
#else
DEVICE u32 to_fp8(f32 x) {
    u32 bits = __float_as_uint(fminf(fabsf(x), FP8_MAX) * __uint_as_float((127 - FP8_SHIFT) << 23));
    u32 nearest_even = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return x != x ? 0x7f : nearest_even | __float_as_uint(x) >> 31 << 7;
}

DEVICE u32 pack_fp8(float4 v) { return to_fp8(v.x) | to_fp8(v.y) << 8 | to_fp8(v.z) << 16 | to_fp8(v.w) << 24; }

DEVICE u32 fp8_pair_to_bf16(u16 pair, u32 scale) {
    u32 tiny = tiny_fp8_pair(pair, 0, 1);
    // Only NaN's magnitude, which is all ones, carries into the bit above it.
    u32 is_nan = (tiny & 0x07f007f0) + 0x00100010 & 0x08000800;
    return mul_bf16(mul_bf16(tiny + is_nan * 15, (127 + FP8_SHIFT) * 0x00800080), scale);
}
#endif
