// Looks for NaN and infinity in a trainer's tensor. A value is one of those if it has all the bits of `mask`.

typedef unsigned long long u64;

// `lent.rs` fills it as five words.
struct Args {
    u64 values, count, value_bytes, mask;
    unsigned* found;
};

template <class T> __device__ void search(const Args& a) {
    const T* values = (const T*)a.values;
    const T mask = (T)a.mask;
    const u64 stride = (u64)gridDim.x * blockDim.x;
    bool found = false;
    // Without an early exit, no load waits for the one before it.
#pragma unroll 8
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += stride) {
        found |= (values[i] & mask) == mask;
    }
    if (found) *a.found = 1;
}

extern "C" __global__ void __launch_bounds__(256) find_not_finite(const Args a) {
    if (a.value_bytes == 1) search<unsigned char>(a);
    if (a.value_bytes == 2) search<unsigned short>(a);
    if (a.value_bytes == 4) search<unsigned>(a);
}
