// Turns a group norm into a slope and a shift for each item and channel, which a row-wise kernel then applies.
//
// `sum_slices` adds up every SLICES-th row of an item, in order. `fit` gives each group a block, which adds those in f64.
// Defined per variant: X_FORM, and what row.cuh needs, with whole rows as runs.
#include "row.cuh"

KERNEL __launch_bounds__(256) sum_slices(const __grid_constant__ GroupArgs a) {
    start_next_kernel();
    u32 slice = run_in_grid(), item = blockIdx.y, end = a.x.starts[item + 1];
    await_inputs();
    Row sums = {}, squares = {};
    UNROLL_4 for (u32 row = a.x.starts[item] + slice; row < end; row += SLICES) {
        Row x = load<(Form)X_FORM>(a.x, row);
        sums = ROW(sums.at[i] + x.at[i]), squares = ROW(fmaf(x.at[i], x.at[i], squares.at[i]));
    }
    store<PLAIN>({{}, a.sums, WIDTH}, 2 * (item * SLICES + slice), sums);
    store<PLAIN>({{}, a.sums, WIDTH}, 2 * (item * SLICES + slice) + 1, squares);
}

KERNEL __launch_bounds__(1024) fit(const __grid_constant__ GroupArgs a) {
    start_next_kernel();
    u32 item = blockIdx.y, channels = WIDTH / gridDim.x, first = blockIdx.x * channels;
    double count = (double)(a.x.starts[item + 1] - a.x.starts[item]) * channels, sum = 0, squares = 0;
    await_inputs();
    UNROLL_4 for (u32 i = threadIdx.x; i < SLICES * channels; i += blockDim.x) {
        const f32* from = a.sums + 2ull * (item * SLICES + i / channels) * WIDTH + first + i % channels;
        sum += fresh<f32>(from), squares += fresh<f32>(from + WIDTH);
    }
    double mean = across_block(sum, Sum()) / count, variance = across_block(squares, Sum()) / count - mean * mean;
    for (u32 channel = first + threadIdx.x; channel < first + channels; channel += blockDim.x) {
        f32 slope = a.gain[channel] * rsqrtf(fmaxf(variance, 0) + a.eps);
        a.slopes[item * WIDTH + channel] = slope, a.shifts[item * WIDTH + channel] = a.bias[channel] - (f32)mean * slope;
    }
}
