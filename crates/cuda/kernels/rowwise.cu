// Some ops that each take a row by itself, in one pass over memory. src/lower/rowwise.rs writes the body, which starts by
// awaiting its inputs, and row.cuh has the threads' shares and the order of their sums.
#include "activations.cuh"
#include "given.cuh"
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

// Unlike fminf and fmaxf, it keeps a NaN.
DEVICE Row clamp(const Row& x, float2 bounds) {
    return ROW(x.at[i] < bounds.x ? bounds.x : x.at[i] > bounds.y ? bounds.y : x.at[i]);
}

DEVICE Row scaled(const Row& x, f32 factor) { return ROW(x.at[i] * factor); }

// The one value of a row.
template <Form FORM> DEVICE f32 scalar(const Operand& from, u32 row) {
    const u8* first = address<FORM>(from, row, 0);
    return FORM == PLANES ? low_bf16(fresh<u16>(first)) : fresh<f32>(first);
}

// A channel of an input that holds whole numbers. A NaN or a negative one counts as 0.
DEVICE u32 whole_number(const Operand& input, u32 row, u32 channel) {
    return __float2uint_rz(fresh<f32>(address<PLAIN>(input, row, channel)));
}

// A table is stored as a matmul's weight is, so its rows are in the order of output channels.
DEVICE Row table_entry(const Operand& table, u32 index) { return load<PLANES>(table, stored_channel(index)); }

enum class Reduction { First, Last, Max, Mean, RootMean, WeightedMean };

// Folds a range of an item's rows, from its first to its last.
template <Form FORM, Reduction HOW> DEVICE Row pool(const Operand& x, const Operand& ranges, u32 item, u32 row) {
    const u32 first = constant<u32>(x.starts + item);
    u32 end = min(whole_number(ranges, row, 1), constant<u32>(x.starts + item + 1) - first);
    u32 start = min(whole_number(ranges, row, 0), end);
    if (HOW == Reduction::First) end = min(end, start + 1);
    if (HOW == Reduction::Last && start < end) start = end - 1;
    Row folded = Row::of([](u32) { return HOW == Reduction::Max ? -INFINITY : 0.0f; });
    f32 total = 0;
    UNROLL_4 for (u32 position = start; position < end; position++) {
        const Row next = load<FORM>(x, first + position);
        const f32 weight = HOW == Reduction::WeightedMean ? position + 1 : 1;
        total += weight;
        // Unlike fmaxf, this keeps a NaN.
        if constexpr (HOW == Reduction::Max) folded = ROW(next.at[i] > folded.at[i] || next.at[i] != next.at[i] ? next.at[i] : folded.at[i]);
        else folded = ROW(fmaf(next.at[i], weight, folded.at[i]));
    }
    return scaled(folded, HOW == Reduction::Max ? 1 : 1 / (HOW == Reduction::RootMean ? sqrtf(total) : total));
}

// Puts a run where all its threads can read it. The whole block calls this.
template <u32 CHANNELS> DEVICE const f32* share(const Row& x) {
    __shared__ f32 runs[BLOCK_RUNS][CHANNELS];
    __syncthreads();
    UNROLL for (u32 i = 0; i < EACH; i++) {
        if (exists(i)) runs[threadIdx.x / RUN_LANES][in_run(i)] = x.at[i];
    }
    __syncthreads();
    return runs[threadIdx.x / RUN_LANES];
}

// Rotates the first `pairs` pairs of a head. `cos_sin` gives a pair's cosine and sine.
template <class CosSin> DEVICE Row rotate(const Row& x, u32 pairs, CosSin cos_sin) {
    const f32* head = share<RUN>(x);
    return Row::of([&](u32 i) {
        u32 channel = in_run(i);
        if (channel >= 2 * pairs) return x.at[i];
        float2 by = cos_sin(channel < pairs ? channel : channel - pairs);
        return x.at[i] * by.x + (channel < pairs ? -head[channel + pairs] : head[channel - pairs]) * by.y;
    });
}

template <u32 PAIRS>
DEVICE Row rope(const Row& x, const f32* frequencies, const f32* axes, f32 scale, const Given& given, u32 row, u32 position) {
    return rotate(x, PAIRS, [&](u32 pair) {
        f32 sin, cos;
        sincosf(rope_position(given, row, position, axes, pair) * constant<f32>(frequencies + pair), &sin, &cos);
        return float2{cos * scale, sin * scale};
    });
}

template <u32 PAIRS> DEVICE Row rotate_by(const Row& x, const Operand& cos_sin, u32 row) {
    const f32* given = cos_sin.plain + (u64)row * cos_sin.stride;
    return rotate(x, PAIRS, [&](u32 pair) { return float2{fresh<f32>(given + pair), fresh<f32>(given + PAIRS + pair)}; });
}

DEVICE Row add_embedding(const Row& x, const Given& given, u32 part, u32 row) {
    if (!has_vectors(given, row)) return x;
    const Row more = load<PLAIN>({{}, given.values + (u64)part * given.capacity * WIDTH, WIDTH}, row);
    return ROW(x.at[i] + more.at[i]);
}

KERNEL __launch_bounds__(256) rowwise(const __grid_constant__ RowwiseArgs a) {
    start_next_kernel();
    const u32 rows = constant<u32>(a.live);
    if (blockIdx.x * BLOCK_RUNS / RUNS >= rows) return;
    // Threads past the last row repeat it, so that their block stays whole.
    [[maybe_unused]] const bool live = run_in_grid() / RUNS < rows;
    const u32 row = min(run_in_grid() / RUNS, rows - 1);
    // An encoder's rows belong to items, and a decoder's to the step's tokens or to its draws.
    const u32 item = a.starts ? item_of(a.starts, row) : 0;
    [[maybe_unused]] const u32 position = a.starts   ? row - constant<u32>(a.starts + item)
                                          : a.tokens ? a.tokens[row].position - a.text_start
                                                     : 0;
    [[maybe_unused]] const u32 selected = a.draws ? a.draws[row].token : 0;
#include "generated.cuh"
}
