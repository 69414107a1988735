// Activation functions, for the epilogues of matmuls and for row-wise kernels.
#pragma once
#include "common.cuh"

DEVICE f32 sigmoid(f32 x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE f32 silu(f32 x) { return __fdividef(x, 1 + __expf(-x)); }
DEVICE f32 gelu(f32 x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
// tanh(u) + 1 is twice the logistic function of 2u.
DEVICE f32 gelu_tanh(f32 x) { return __fdividef(x, 1 + __expf(-1.59576912f * x * fmaf(0.044715f * x, x, 1))); }
