// A run of a row's channels, in registers. A row of WIDTH channels is cut into runs of RUN: heads, for a norm or a rope
// of each head, or else the whole row. RUN_LANES threads share a run, each with 8 neighbouring channels of every
// 8 * RUN_LANES. A sum over a run goes through each thread's channels in order, and then across the threads.
//
// Defined per variant: WIDTH, RUN, RUN_LANES (8, 16, 32, or all 256 of a block).
#pragma once
#include "residual.cuh"

constexpr u32 RUNS = (WIDTH + RUN - 1) / RUN, BLOCK_RUNS = 256 / RUN_LANES;
constexpr u32 EACH = (RUN + 8 * RUN_LANES - 1) / (8 * RUN_LANES) * 8;
// Planes and the residual stream have zeros up to here.
constexpr u32 PADDED = (WIDTH + 63) / 64 * 64;
// A thread's 8 channels start at a multiple of 8, and those past its run belong to no other.
constexpr bool IS_ALIGNED = RUNS == 1 || RUN % 8 == 0;

// The forms of a buffer, and then f32 weights: as wide as a row, or as one run.
enum Form { PLANES, PLAIN, RESIDUAL, WEIGHT, RUN_WEIGHT };

DEVICE u32 run_in_grid() { return blockIdx.x * BLOCK_RUNS + threadIdx.x / RUN_LANES; }
// A thread's `i`-th channel: in its run, and in its row.
DEVICE u32 in_run(u32 i) { return (i / 8 * RUN_LANES + threadIdx.x % RUN_LANES) * 8 + i % 8; }
DEVICE u32 in_row(u32 i) { return run_in_grid() % RUNS * RUN + in_run(i); }
DEVICE bool exists(u32 i) { return in_run(i) < RUN && (WIDTH % RUN == 0 || in_row(i) < WIDTH); }

struct Row {
    f32 at[EACH];

    template <class F> DEVICE static Row of(F f) {
        Row row;
        UNROLL for (u32 i = 0; i < EACH; i++) row.at[i] = exists(i) ? f(i) : 0;
        return row;
    }

    DEVICE float4 four(u32 i) const { return {at[i], at[i + 1], at[i + 2], at[i + 3]}; }
    DEVICE void set_four(u32 i, float4 v) { at[i] = v.x, at[i + 1] = v.y, at[i + 2] = v.z, at[i + 3] = v.w; }

    DEVICE f32 mean() const {
        f32 sum = 0;
        UNROLL for (u32 i = 0; i < EACH; i++) sum += at[i];
        if constexpr (RUN_LANES > 32) return across_block(sum, Sum()) / RUN;
        else return across_lanes<RUN_LANES>(sum, Sum()) / RUN;
    }
};

// A row from an expression in i. Its padding is zero.
#define ROW(...) Row::of([&](u32 i) { return __VA_ARGS__; })

template <Form FORM> DEVICE u8* address(const Operand& of, u32 index, u32 channel) {
    if constexpr (FORM == PLANES) return at(of.planes, index, channel * 2);
    else if constexpr (FORM == RESIDUAL) return (u8*)residual_at({of.plain, of.planes}, index, channel);
    else if constexpr (FORM == RUN_WEIGHT) return (u8*)(of.plain + channel - run_in_grid() % RUNS * RUN);
    else return (u8*)(of.plain + (u64)index * of.stride + channel);
}

// Whether a form can be moved in pieces of 16 bytes.
template <Form FORM> constexpr bool IN_VECTORS = IS_ALIGNED && (FORM == PLANES || FORM == RESIDUAL || WIDTH % 4 == 0);

// `source(i)` is the channel of `from` for this thread's `i`-th. Those that `has(i)` denies are zero.
template <Form FORM, bool VECTORS, class Has, class Source> DEVICE Row gather(const Operand& from, u32 index, Has has, Source source) {
    auto of = [&](u32 i) { return address<FORM>(from, index, source(i)); };
    Row row;
    if constexpr (!VECTORS) {
        row = ROW(!has(i) ? 0 : FORM == PLANES ? low_bf16(fresh<u16>(of(i))) : fresh<f32>(of(i)));
    } else if constexpr (FORM == PLANES) {
        UNROLL for (u32 i = 0; i < EACH; i += 8) {
            uint4 v = has(i) ? fresh<uint4>(of(i)) : uint4{};
            row.set_four(i, unpack_bf16({v.x, v.y})), row.set_four(i + 4, unpack_bf16({v.z, v.w}));
        }
    } else {
        UNROLL for (u32 i = 0; i < EACH; i += 4) {
            row.set_four(i, !has(i) ? float4{} : FORM >= WEIGHT ? constant<float4>(of(i)) : fresh<float4>(of(i)));
        }
    }
    return row;
}

template <Form FORM> DEVICE Row load(const Operand& from, u32 index) {
    return gather<FORM, IN_VECTORS<FORM>>(from, index, [](u32 i) { return exists(i); }, [](u32 i) { return in_row(i); });
}

// For a weight. With few rows, each load from memory would make the whole kernel wait.
template <Form FORM> DEVICE void prefetch_row(const Operand& from, u32 index) {
    UNROLL for (u32 i = 0; i < EACH; i += 8) {
        if (exists(i)) prefetch(address<FORM>(from, index, in_row(i)));
    }
}

// Each HEAD channels get LEN at AT, from those at FROM in a head of FROM_HEAD channels. The others are zero.
template <Form FORM, u32 HEAD, u32 AT, u32 LEN, u32 FROM_HEAD, u32 FROM> DEVICE Row load_slice(const Operand& from, u32 index) {
    constexpr bool VECTORS = IS_ALIGNED && (HEAD | AT | LEN | FROM_HEAD | FROM) % 8 == 0;
    auto within = [](u32 i) { return in_row(i) % HEAD - AT; };
    auto has = [&](u32 i) { return exists(i) && within(i) < LEN; };
    return gather<FORM, VECTORS>(from, index, has, [&](u32 i) { return in_row(i) / HEAD * FROM_HEAD + FROM + within(i); });
}

template <Form FORM> DEVICE void store_one(const Operand& to, u32 index, u32 channel, f32 value) {
    if constexpr (FORM == PLANES) *(u16*)address<FORM>(to, index, channel) = pack_bf16(value, 0);
    else *(f32*)address<FORM>(to, index, channel) = value;
}

template <Form FORM> DEVICE void store(const Operand& to, u32 index, const Row& row) {
    constexpr u32 STEP = !IN_VECTORS<FORM> ? 1 : FORM == PLANES ? 8 : 4;
    UNROLL for (u32 i = 0; i < EACH; i += STEP) {
        if (!exists(i)) continue;
        if constexpr (STEP == 8) {
            uint2 low = pack_bf16(row.four(i)), high = pack_bf16(row.four(i + 4));
            *(uint4*)address<FORM>(to, index, in_row(i)) = {low.x, low.y, high.x, high.y};
        } else if constexpr (STEP == 4) {
            *(float4*)address<FORM>(to, index, in_row(i)) = row.four(i);
        } else {
            store_one<FORM>(to, index, in_row(i), row.at[i]);
        }
    }
    if constexpr (FORM != PLAIN && WIDTH < PADDED) {
        u32 channel = round_up(WIDTH, STEP) + threadIdx.x % RUN_LANES;
        for (; run_in_grid() % RUNS == 0 && channel < PADDED; channel += RUN_LANES) store_one<FORM>(to, index, channel, 0);
    }
}
