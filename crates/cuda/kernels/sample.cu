// Sampling, as the program crate's sampler defines it.
//
// `scan` gives each warp a run of RUN_LOGITS logits: it applies masks, biases and penalties, and notes the run's
// largest values and its Gumbel winner. `pick` gives each draw a block. Without cuts or logprobs it only compares the
// runs' winners; with them, it revisits the runs whose largest value can matter. Cuts are found by radix search over a
// score's distance below the best, with integer sums, so nothing is sorted and nothing depends on timing.
//
// Drafts are verified here too. `scan` lifts the length of each row that draws, and `pick` lowers it to just past
// every token that was not the drafter's guess. What is left is the row up to the first of those.
#include "common.cuh"

constexpr u32 EACH = RUN_LOGITS / 32;
constexpr u32 FARTHEST = 0x7f7fffff;  // the bits of the largest finite distance
constexpr f32 NOISE_SPREAD = 26;

DEVICE u32 token_of(u32 run, u32 i) { return run * RUN_LOGITS + i / 4 * 128 + lane_id() * 4 + i % 4; }

DEVICE void load_run(f32 (&values)[EACH], const f32* row, u32 run, u32 vocab) {
    UNROLL for (u32 i = 0; i < EACH; i += 4) {
        float4 v = fresh<float4>(row + token_of(run, i));
        values[i] = v.x, values[i + 1] = v.y, values[i + 2] = v.z, values[i + 3] = v.w;
    }
    UNROLL for (u32 i = 0; i < EACH; i++) values[i] = token_of(run, i) < vocab ? values[i] : -INFINITY;
}

DEVICE f32 largest_of(const f32 (&values)[EACH]) {
    f32 largest = -INFINITY;
    UNROLL for (u32 i = 0; i < EACH; i++) largest = fmaxf(largest, values[i]);
    return across_lanes(largest, Max());
}

// A score and its token in one number. The largest has the best score, and of equal scores the lowest token.
DEVICE u64 entry(f32 score, u32 token) { return (u64)sortable(score) << 32 | ~token; }
DEVICE f32 entry_score(u64 entry) { return from_sortable(entry >> 32); }
DEVICE u32 entry_token(u64 entry) { return ~(u32)entry; }

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

DEVICE f32 gumbel(const Draw& draw, u32 token) {
    u32 bits = mix(mix(token ^ (u32)draw.key) + (u32)(draw.key >> 32));
    f32 u = fminf(((f32)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    // The fast logarithm is imprecise near 1, which is where the winners are.
    f32 series = u * fmaf(u, fmaf(u, fmaf(u, fmaf(u, 0.2f, 0.25f), 1.0f / 3), 0.5f), 1);
    return -__logf(u < 0x1p-4f ? series : -__logf(1 - u));
}

DEVICE bool is_penalised(const Settings& s) { return s.repetition != 1 || s.presence != 0 || s.frequency != 0; }
DEVICE bool is_cut(const Settings& s) { return s.top_k > 0 || s.top_p < 1 || s.log_min_p > -INFINITY; }
DEVICE bool is_adjusted(const Draw& draw, const Settings& s) {
    return !draw.given && (draw.masked || draw.suppressed > 0 || s.biases > 0 || is_penalised(s) || s.pooled_from != NONE);
}

DEVICE void adjust(const SampleArgs& a, const Draw& draw, const Settings& s, u32 run, f32 (&scores)[EACH]) {
    constexpr u32 LOGITS = SCAN_RUNS * RUN_LOGITS, IN_PROMPT = 1u << 31;
    __shared__ f32 biases[LOGITS];
    __shared__ u32 counts[LOGITS];
    u32 first = blockIdx.x * LOGITS;
    for (u32 i = threadIdx.x; i < LOGITS; i += blockDim.x) biases[i] = 0, counts[i] = 0;
    __syncthreads();
    for (u32 i = threadIdx.x; i < s.biases; i += blockDim.x) {
        Bias bias = a.rows.biases[draw.row * MAX_BIASES + i];
        if (bias.token - first < LOGITS) biases[bias.token - first] = bias.value;
    }
    for (u32 position = threadIdx.x; is_penalised(s) && position < draw.position; position += blockDim.x) {
        u32 i = fresh<u32>(a.rows.history + (u64)draw.row * a.rows.context + position) - first;
        if (i < LOGITS) position < s.prompt_len ? atomicOr(counts + i, IN_PROMPT) : atomicAdd(counts + i, 1);
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < draw.suppressed; i += blockDim.x) {
        u32 token = a.rows.suppress[draw.row * MAX_BIASES + i];
        if (token - first < LOGITS) biases[token - first] = -INFINITY;
    }
    __syncthreads();
    UNROLL for (u32 i = 0; i < EACH; i++) {
        u32 token = token_of(run, i), count = counts[token - first], generated = count & ~IN_PROMPT;
        f32 score = scores[i] + biases[token - first];
        if (count) score = score > 0 ? score / s.repetition : score * s.repetition;
        if (generated) score -= s.frequency * generated + s.presence;
        if (draw.masked && !(a.masks[((u64)blockIdx.y * a.stride + token) / 32] >> token % 32 & 1)) score = -INFINITY;
        a.scores[(u64)blockIdx.y * a.stride + token] = scores[i] = score;
    }
}

KERNEL __launch_bounds__(SCAN_RUNS * 32) scan(const __grid_constant__ SampleArgs a) {
    start_next_kernel();
    const Draw draw = a.draws[blockIdx.y];
    const Settings s = a.rows.settings[draw.row];
    u32 run = blockIdx.x * SCAN_RUNS + threadIdx.x / 32;
    await_inputs(a.stamp);
    if (!a.are_drafts && !draw.given && run == 0) a.rows.lengths[draw.row] = NONE;

    f32 scores[EACH];
    load_run(scores, a.logits + (u64)blockIdx.y * a.stride, run, a.vocab);
    bool finite = true;
    UNROLL for (u32 i = 0; i < EACH; i++) finite &= fabsf(scores[i]) < INFINITY || token_of(run, i) >= a.vocab;
    f32 raw_best = largest_of(scores), best = raw_best;
    if (is_adjusted(draw, s)) {
        adjust(a, draw, s, run, scores);
        best = largest_of(scores);
    }
    bool noisy = !draw.given && s.temperature > 0 && !is_cut(s);
    f32 winning = -INFINITY, coldness = noisy ? 1 / s.temperature : 1;
    u32 winner = 0;
    UNROLL for (u32 i = 0; i < EACH; i++) {
        f32 score = (scores[i] - best) * coldness;
        if (noisy) score += gumbel(draw, token_of(run, i));
        if (score > winning) winning = score, winner = token_of(run, i);
    }
    u64 won = across_lanes(entry(winning, winner), Max());
    raw_best = __all_sync(FULL_WARP, finite) ? raw_best : INFINITY;
    if (lane_id() == 0) {
        a.runs[blockIdx.y * (a.stride / RUN_LOGITS) + run] = {raw_best, best, entry_score(won), entry_token(won)};
    }
}

// The scores of one draw that are still in play: those at most `limit` below the best, as bits of a float.
struct Field {
    const f32 *values, *run_best;
    u32 vocab, runs;
    f32 best, temperature;
    u32 limit = FARTHEST;

    DEVICE u32 distance(f32 score) const { return __float_as_uint(best - score) & 0x7fffffff; }
    DEVICE f32 tempered(f32 score) const { return (score - best) / temperature; }
    DEVICE void keep_within(f32 gap) { limit = min(limit, __float_as_uint(fabsf(gap))); }

    template <class Visit> DEVICE void each(Visit visit) const {
        for (u32 run = threadIdx.x / 32; run < runs; run += 32) {
            if (distance(run_best[run]) > limit) continue;
            f32 scores[EACH];
            load_run(scores, values, run, vocab);
            UNROLL for (u32 i = 0; i < EACH; i++) {
                if (distance(scores[i]) <= limit) visit(scores[i], token_of(run, i));
            }
        }
    }

    // Narrows to a field that still has the best `count`: none is below the best of the count-th best run.
    DEVICE void keep_best_runs(u32 count) {
        if (count > runs) return;
        u32 own = threadIdx.x < runs ? distance(run_best[threadIdx.x]) : 0, better = 0;
        for (u32 run = 0; threadIdx.x < runs && run < runs; run++) better += distance(run_best[run]) < own;
        limit = min(limit, across_block(better < count ? own : 0, Max()));
    }

    // Narrows to the fewest best scores whose weights reach `wanted(total weight)`.
    template <class Weight, class Wanted> DEVICE void cut(Weight weight, Wanted wanted_of) {
        __shared__ u32 low[2048], high[2048], found;
        __shared__ u64 of_warp[32], rest;
        u32 prefix = 0;
        u64 wanted = 0;
        ROLLED for (int shift = 20; shift >= 0; shift -= 10) {
            for (u32 bin = threadIdx.x; bin < 2048; bin += 1024) low[bin] = high[bin] = 0;
            __syncthreads();
            each([&](f32 score, u32) {
                if (distance(score) < prefix) return;
                u32 bin = (distance(score) - prefix) >> shift;
                u64 w = weight(score);
                u32 carry = (atomicAdd(low + bin, (u32)w) + (w & 0xffffffff) >> 32) + (w >> 32);
                if (carry) atomicAdd(high + bin, carry);
            });
            __syncthreads();
            u32 bin = 2 * threadIdx.x;
            u64 first = (u64)high[bin] << 32 | low[bin], both = first + ((u64)high[bin + 1] << 32 | low[bin + 1]);
            u64 through = running_sum(both);
            if (lane_id() == 31) of_warp[threadIdx.x / 32] = through;
            __syncthreads();
            u64 warps = running_sum(of_warp[lane_id()]), total = __shfl_sync(FULL_WARP, warps, 31);
            u64 before = __shfl_sync(FULL_WARP, warps - of_warp[lane_id()], threadIdx.x / 32) + through - both;
            if (shift == 20) wanted = max(1ull, min(total, wanted_of(total)));
            if (before < wanted && wanted <= before + both) {
                bool second = wanted > before + first;
                found = bin + second, rest = wanted - before - (second ? first : 0);
            }
            __syncthreads();
            prefix += found << shift, wanted = rest;
            limit = min(limit, prefix + (1 << shift) - 1);
        }
    }
};

// If the tokens from `first` on are together likelier than any other, takes the others out of the field, whose scores
// and runs' bests these are. Returns whether it did.
DEVICE bool pool(Field& field, u32 first, f32* scores, f32* run_best) {
    u32 other = sortable(-INFINITY), pooled = other, beside = other, mixed_run = first / RUN_LOGITS;
    f32 mass = 0;
    field.each([&](f32 score, u32 token) {
        if (token < first) return void(other = max(other, sortable(score)));
        mass += __expf(score - field.best), pooled = max(pooled, sortable(score));
        if (token / RUN_LOGITS == mixed_run) beside = max(beside, sortable(score));
    });
    if (!(across_block(mass, Sum()) > __expf(from_sortable(across_block(other, Max())) - field.best))) return false;
    field.best = from_sortable(across_block(pooled, Max()));
    beside = across_block(beside, Max());
    if (threadIdx.x <= mixed_run) run_best[threadIdx.x] = threadIdx.x < mixed_run ? -INFINITY : from_sortable(beside);
    if (threadIdx.x < first % RUN_LOGITS) scores[mixed_run * RUN_LOGITS + threadIdx.x] = -INFINITY;
    __syncthreads();
    return true;
}

DEVICE u32 best_token(Field field) {
    u64 won = 0;
    field.keep_within(0);
    field.each([&](f32 score, u32 token) { won = max(won, entry(score, token)); });
    return entry_token(across_block(won, Max()));
}

DEVICE u32 draw_with_cuts(Field& field, const Draw& draw, const Settings& s) {
    field.keep_within(s.log_min_p * s.temperature);
    if (s.top_k > 0) {
        field.keep_best_runs(s.top_k);
        field.cut([](f32) { return 1ull; }, [&](u64) { return (u64)s.top_k; });
    }
    if (s.top_p < 1) {
        auto mass = [&](f32 score) { return __float2ull_rn(__expf(field.tempered(score)) * 0x1p40f); };
        field.cut(mass, [&](u64 total) { return (u64)ceil((double)total * s.top_p); });
    }
    Field contenders = field;
    contenders.keep_within(NOISE_SPREAD * s.temperature);
    u64 won = 0;
    contenders.each([&](f32 score, u32 token) {
        won = max(won, entry(field.tempered(score) + gumbel(draw, token), token));
    });
    return entry_token(across_block(won, Max()));
}

DEVICE void report(Field field, u32 token, u32 alternatives, Picked& out) {
    f32 own = fresh<f32>(field.values + token), mass = 0;
    u32 likelier = 0;
    field.each([&](f32 score, u32) { mass += __expf(field.tempered(score)), likelier += score > own; });
    f32 log_mass = logf(across_block(mass, Sum()));
    likelier = across_block(likelier, Sum());
    if (alternatives > 0) field.keep_best_runs(alternatives);
    u32 count = 0;
    for (u64 last = ~0ull; count < alternatives; count++) {
        u64 next = 0;
        field.each([&](f32 score, u32 other) {
            next = max(next, entry(score, other) < last ? entry(score, other) : 0);
        });
        last = across_block(next, Max());
        if (last == 0) break;
        if (threadIdx.x == 0) out.top[count] = {entry_token(last), field.tempered(entry_score(last)) - log_mass};
    }
    if (threadIdx.x == 0) out.logprob = field.tempered(own) - log_mass, out.rank = likelier + 1, out.top_count = count;
}

// A vocabulary has at most 1,024 runs, so each has a thread.
KERNEL __launch_bounds__(1024) pick(const __grid_constant__ SampleArgs a) {
    __shared__ f32 raw_bests[1024], bests[1024];
    const Draw draw = a.draws[blockIdx.x];
    const Settings s = a.rows.settings[draw.row];
    u32 runs = div_ceil(a.vocab, RUN_LOGITS);
    u32* in_history = a.rows.history + (u64)draw.row * a.rows.context + draw.position;
    u32 guess = threadIdx.x == 0 && !a.are_drafts && !draw.given && !draw.last ? a.guesses[draw.guess] : NONE;
    await_inputs(a.stamp);

    float4 run = {-INFINITY, -INFINITY};
    if (threadIdx.x < runs) run = fresh<float4>(a.runs + blockIdx.x * (a.stride / RUN_LOGITS) + threadIdx.x);
    raw_bests[threadIdx.x] = run.x, bests[threadIdx.x] = run.y;
    f32 raw_best = from_sortable(across_block(sortable(run.x), Max()));
    f32 best = from_sortable(across_block(sortable(run.y), Max()));
    f32 *logits = a.logits + (u64)blockIdx.x * a.stride, *scores = a.scores + (u64)blockIdx.x * a.stride;
    Field raw = {logits, raw_bests, a.vocab, runs, raw_best, 1};
    f32 temperature = s.temperature > 0 ? s.temperature : 1;
    Field field = {is_adjusted(draw, s) ? scores : logits, bests, a.vocab, runs, best, temperature};

    bool corrupted = raw_best == INFINITY || fabsf(best) == INFINITY;
    u32 token = 0;
    if (draw.given) {
        token = fresh<u32>(in_history);
    } else if (!corrupted && s.pooled_from != NONE && pool(field, s.pooled_from, scores, bests)) {
        token = s.temperature > 0 ? draw_with_cuts(field, draw, s) : best_token(field);
    } else if (!corrupted && s.temperature > 0 && is_cut(s)) {
        token = draw_with_cuts(field, draw, s);
    } else if (!corrupted) {
        u64 own = run.y > -INFINITY ? entry(field.tempered(run.y) + run.z, __float_as_uint(run.w)) : 0;
        token = entry_token(across_block(own, Max()));
    }
    if (threadIdx.x == 0) {
        *in_history = token;
        if (a.are_drafts) a.guesses[draw.guess] = token;
        else if (!draw.given && (corrupted || token != guess)) atomicMin(a.rows.lengths + draw.row, draw.position + 1);
    }
    if (!a.picked) return;
    Picked& out = a.picked[a.are_drafts ? draw.guess : blockIdx.x];
    if (threadIdx.x == 0) out.position = draw.position, out.token = token, out.corrupted = corrupted;
    if (!corrupted && s.logprobs != NONE) report(s.processed && !draw.given ? field : raw, token, s.logprobs, out);
    stamp_time(a.stamp + 1);
}
