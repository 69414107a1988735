// An encoder's run of ops that each take a row by itself, in one pass over memory. src/encoder/chain.rs writes the body.
#include "activations.cuh"
#include "row.cuh"

DEVICE Row rms_norm(const Row& x, const Row& gain, f32 eps) {
    f32 shrink = rsqrtf(ROW(x.at[i] * x.at[i]).mean() + eps);
    return ROW(x.at[i] * shrink * gain.at[i]);
}

DEVICE Row layer_norm(const Row& x, const Row& gain, const Row& bias, f32 eps) {
    f32 mean = x.mean();
    Row normed = rms_norm(ROW(x.at[i] - mean), gain, eps);
    return ROW(normed.at[i] + bias.at[i]);
}

template <Form A, Form B> DEVICE Row join(const Operand& a, const Operand& b, u32 item, u32 position) {
    u32 row = a.starts[item] + position, end = a.starts[item + 1];
    return row < end ? load<A>(a, row) : load<B>(b, b.starts[item] + row - end);
}

KERNEL __launch_bounds__(256) chain(const __grid_constant__ ChainArgs a) {
    start_next_kernel();
    // Threads past the last row repeat it, so that their warp stays whole.
    const bool live = row_in_grid() < a.rows;
    const u32 row = min(row_in_grid(), a.rows - 1), item = item_of(a.starts, row);
    [[maybe_unused]] const u32 position = row - constant<u32>(a.starts + item);
    await_inputs();
#include "generated.cuh"
}
