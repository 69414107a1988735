// Sparse attention's kernels, around the code that src/lower/policies.rs writes for each policy.
//
// `summarize` writes the fields of pages that have filled. `measure` reads a sparse token's fields, in runs of pages
// that are dealt out to all warps. `choose` gives each token and KV head a block, which finishes the scores and writes
// the kept pages as a page table for attention. Sums over pages have an order that only the page count decides.
//
// Defined per variant: those of attention.cuh and tensor.cuh, WIDTH and VALUE_WIDTH (a head's channels before padding),
// and READS_VALUES.
#include "attention.cuh"
#include "tensor.cuh"

#include "generated.cuh"

DEVICE f32 half_of(u32 pair, u32 d) { return d % 2 ? high_bf16(pair) : low_bf16(pair); }

// Where `rotate` stores a channel of a query or key.
DEVICE u32 rotated_channel(const SparseLayer& layer, u32 channel) {
    // A channel of the lead wraps around.
    u32 within = channel - layer.lead;
    if (within >= 2 * layer.pairs) return channel;
    u32 is_high = within >= layer.pairs, pair = within - is_high * layer.pairs;
    return layer.lead + pair / 4 * 8 + is_high * 4 + pair % 4;
}

// The stored values `index` and `index + 1` of a token's key, or of a part of its value.
template <u32 DIM> DEVICE u32 stored_pair(const u8* page, u32 token, u32 index) {
#if KV_FP8
    return fp8_pair_to_bf16(fresh<u16>(page + token * DIM + index), fresh<u32>(page + scale_offset<DIM>(token)));
#else
    return fresh<u32>(page + head_offset<DIM>(token, index / 8) + index % 8 * 2);
#endif
}

// The first of the pair that holds this lane's channel `d`. Lanes past the head's end repeat its last.
DEVICE u32 own_pair(u32 d, u32 width = WIDTH) { return min(first_channel() + d / 8 * 8, width - 8) + d % 8 / 2 * 2; }

DEVICE u16* fields_at(const SparseLayer& layer, u32 page, u32 head) {
    return (u16*)layer.fields + ((u64)page * layer.kv.heads + head) * STORED_VALUES;
}

struct FullPage {
    static constexpr u32 PAIRS = LANE_VALUES / 2;

    u32 keys[PAGE_TOKENS][PAIRS], values[PAGE_TOKENS][PAIRS];
    u16* fields;
    bool live;

    DEVICE FullPage(const SparseLayer& layer, u32 page, u32 head, bool live) : live(live) {
        const u8* from = keys_at(layer.kv, page, head);
        UNROLL for (u32 i = 0; i < PAGE_TOKENS * PAIRS; i++) {
            const u32 token = i / PAIRS, pair = i % PAIRS;
            keys[token][pair] = stored_pair<KEY_DIM>(from, token, key_index(rotated_channel(layer, own_pair(2 * pair))));
            if (!READS_VALUES) continue;
            const u32 channel = own_pair(2 * pair, VALUE_WIDTH), index = stored_channel(channel);
            values[token][pair] = LATENT ? stored_pair<KEY_DIM>(from, token, key_index(channel))
                                         : stored_pair<PART_DIM>(from + values_offset(index / PART_DIM), token, index % PART_DIM);
        }
        fields = fields_at(layer, page, head);
    }

    DEVICE f32 key(u32 t, u32 d) const { return half_of(keys[t][d / 2], d); }
    DEVICE f32 value(u32 t, u32 d) const { return half_of(values[t][d / 2], d); }

    template <u32 TOKENS, u32 CHANNELS, u32 START, class X> DEVICE void store(const X& x) const {
        if (!live || first_channel() >= max(CHANNELS, 1)) return;
        UNROLL for (u32 t = 0; t < TOKENS; t++) {
            auto pair = [&](u32 d) { return pack_bf16(x.at(0, t, d), x.at(0, t, d + 1)); };
            u16* row = fields + START + t * round_up(CHANNELS, 8) + first_channel();
            if (CHANNELS == 0) fields[START + t] = pair(0);
            UNROLL for (u32 d = 0; d < LANE_VALUES; d += 8) {
                if ((int)(first_channel() + d) < (int)CHANNELS) *(uint4*)(row + d) = {pair(d), pair(d + 2), pair(d + 4), pair(d + 6)};
            }
        }
    }
};

KERNEL __launch_bounds__(128) summarize(const __grid_constant__ SummarizeArgs a) {
    constexpr u32 IN_WARP = 32 / DIM_LANES;
    start_next_kernel();
    const SparseLayer layer = a.layers[blockIdx.y];
    u32 units = fresh<u32>(&a.counts->filled) * layer.kv.heads, warp = blockIdx.x * 4 + threadIdx.x / 32;
    await_inputs(a.stamp);
    for (u32 first = warp * IN_WARP; first < units; first += gridDim.x * 4 * IN_WARP) {
        u32 wanted = first + lane_id() / DIM_LANES, unit = min(wanted, units - 1);
        u32 slot = layer.tokens[a.filled[unit / layer.kv.heads]].slot;
        FullPage page(layer, slot / PAGE_TOKENS, unit % layer.kv.heads, wanted < units);
        UNROLL for (u32 index = 0; index < POLICIES; index++) with_policy(index, [&](auto p) { p.summarize(page); });
    }
}

// One sparse token and KV head.
struct Query {
    const SparseArgs& a;
    const SparseToken token;
    u32 index, head;

    DEVICE Query(const SparseArgs& a, u32 index, u32 head) : a(a), token(a.tokens[index]), index(index), head(head) {}

    DEVICE const u32* pages() const { return a.page_tables + (u64)token.row * a.table_stride; }
    DEVICE const u8* q(u32 h) const { return a.q + ((token.token * a.layer.kv.heads + head) * GROUP + h) * KEY_DIM * 2; }
    DEVICE f32 query(u32 h, u32 d) const {
        return half_of(fresh<u32>(q(h) + rotated_channel(a.layer, own_pair(d)) * 2), d);
    }

    // Each of these has a number for every page.
    DEVICE f32* measure(u32 i) const {
        return a.measures + ((u64)(index * a.layer.kv.heads + head) * a.measure_count + i) * a.table_stride;
    }
    DEVICE f32* state(u32 i) const {
        return a.states + ((u64)(token.row * a.layer.kv.heads + head) * a.state_count + i) * a.table_stride;
    }
};

// The ranks of a block's pages, as `sortable` makes them.
extern __shared__ u32 ranks[];

// A page of a query. Of the lanes that share it, the one that `writes` does so.
struct Page {
    const Query& query;
    u32 place, id;
    bool live, writes;

    template <u32 TOKENS, u32 CHANNELS, u32 START> DEVICE auto field() const {
        const u16* from = fields_at(query.a.layer, id, query.head) + START;
        if constexpr (CHANNELS == 0) {
            return EACH(1, TOKENS, 1, low_bf16(fresh<u16>(from + t)));
        } else {
            uint4 rows[LANE_VALUES / 8][TOKENS];
            UNROLL for (u32 d = 0; d < LANE_VALUES; d += 8) {
                const u16* first = from + min(first_channel() + d, (CHANNELS - 1) / 8 * 8);
                UNROLL for (u32 t = 0; t < TOKENS; t++) rows[d / 8][t] = fresh<uint4>(first + t * round_up(CHANNELS, 8));
            }
            auto pair = [](uint4 row, u32 d) { return d < 2 ? row.x : d < 4 ? row.y : d < 6 ? row.z : row.w; };
            return EACH(1, TOKENS, LANE_VALUES, half_of(pair(rows[d / 8][t], d % 8), d));
        }
    }

    template <u32 H, u32 T> DEVICE void keep(u32 first, const Tensor<H, T, 1>& x) const {
        UNROLL for (u32 i = 0; i < H * T; i++) {
            if (writes) query.measure(first + i)[place] = x.at(i / T, i % T, 0);
        }
    }
    DEVICE f32 kept(u32 i) const { return fresh<f32>(query.measure(i) + place); }

    DEVICE f32 state(u32 i, f32 initial) const {
        return place < query.token.with_state ? fresh<f32>(query.state(i) + place) : initial;
    }
    DEVICE void set_state(u32 i, f32 value) const {
        __syncwarp();
        if (writes) query.state(i)[place] = value;
    }
    DEVICE void score(f32 value) const {
        if (writes) ranks[place] = sortable(fmaxf(value, -INFINITY));
    }
};

// How far ahead of a warp its fields are asked for. Further hides more latency, and crowds L2.
constexpr u32 PAGES_AHEAD = 4;

// A warp's run of pages. Each lane has the id of one.
struct Measuring : Query {
    u32 first, id, first_value, end_value;

    DEVICE Measuring(const SparseArgs& a, u32 index, u32 head, u32 run) : Query(a, index, head) {
        first = (run - token.first_run) * RUN_PAGES;
        id = pages()[min(first + lane_id(), token.pages - 1)];
    }

    // Asks memory for the fields of a page of the run, with the lanes that will read them.
    DEVICE void fetch(u32 own) const {
        const u16* fields = fields_at(a.layer, __shfl_sync(FULL_WARP, id, own), head);
        UNROLL for (u32 start = first_value; start < end_value; start += 32 * DIM_LANES) {
            u32 value = start + lane_id() % DIM_LANES * 32;
            if (own < RUN_PAGES && value < end_value) asm volatile("prefetch.global.L2 [%0];" ::"l"(fields + value));
        }
    }

    template <class F> DEVICE void each_page(F f) const {
        u32 count = min(RUN_PAGES, token.pages - first);
        _Pragma("unroll 2") for (u32 done = 0; done < count; done += 32 / DIM_LANES) {
            u32 own = done + lane_id() / DIM_LANES;
            fetch(own + PAGES_AHEAD);
            f(Page{*this, first + own, __shfl_sync(FULL_WARP, id, own), true, own < count && first_channel() == 0});
        }
    }
};

KERNEL __launch_bounds__(128, 3) measure(const __grid_constant__ SparseArgs a) {
    start_next_kernel();
    u32 tokens = constant<u32>(&a.counts->sparse), heads = a.layer.kv.heads;
    u32 units = fresh<u32>(&a.counts->runs) * heads;
    // Block 0 waits even if no token is sparse after all, to keep the kernels in order.
    if (units == 0 && blockIdx.x == 0) await_inputs(a.stamp);
    for (u32 unit = blockIdx.x * 4 + threadIdx.x / 32; unit < units; unit += gridDim.x * 4) {
        // The last token whose runs start at or before this one.
        u32 run = unit / heads, index = 0;
        for (u32 stride = 1 << (31 - __clz(tokens)); stride > 0; stride /= 2) {
            if (index + stride < tokens && a.tokens[index + stride].first_run <= run) index += stride;
        }
        Measuring step(a, index, unit % heads, run);
        with_policy(step.token.policy, [&](auto policy) {
            step.first_value = policy.FIRST_VALUE, step.end_value = policy.END_VALUE;
            UNROLL for (u32 i = 0; i < PAGES_AHEAD; i += 32 / DIM_LANES) step.fetch(i + lane_id() / DIM_LANES);
            await_inputs();
            if (unit == 0) stamp_time(a.stamp);
            policy.measure(step);
        });
    }
}

// A block's passes over all the pages of a query, LANES threads to a page.
struct Ranking : Query {
    using Query::Query;

    // Threads past the last page repeat it, so that warps stay whole.
    template <u32 LANES, class F> DEVICE void each_page(F f) const {
        UNROLL_4 for (u32 first = 0; first < token.pages; first += CHOOSE_THREADS / LANES) {
            u32 wanted = first + threadIdx.x / LANES, place = min(wanted, token.pages - 1);
            f(Page{*this, place, pages()[place], wanted == place, wanted == place && threadIdx.x % LANES == 0});
        }
    }

    template <u32 LANES, u32 H, u32 TOKENS, u32 D, class Op, class F>
    DEVICE Tensor<H, TOKENS, D> across_pages(Op op, f32 neutral, F f) const {
        auto own = EACH(H, TOKENS, D, neutral);
        each_page<LANES>([&](Page page) {
            auto x = f(page);
            own = EACH(H, TOKENS, D, op(own.at(h, t, d), page.live ? x.at(h, t, d) : neutral));
        });
        return EACH(H, TOKENS, D, across_threads<LANES>(own.at(h, t, d), op));
    }

    // Combines the threads that have the same channels.
    template <u32 LANES, class Op> DEVICE static f32 across_threads(f32 value, Op op) {
        __shared__ f32 of_warp[CHOOSE_THREADS / 32][LANES];
        UNROLL for (u32 distance = LANES; distance < 32; distance *= 2) {
            value = op(value, __shfl_xor_sync(FULL_WARP, value, distance));
        }
        __syncthreads();
        if (lane_id() < LANES) of_warp[threadIdx.x / 32][lane_id()] = value;
        __syncthreads();
        return fold<CHOOSE_THREADS / 32>(op, [&](u32 warp) { return of_warp[warp][lane_id() % LANES]; });
    }
};

// The `wanted`-th highest of `count` ranks, found a byte at a time.
DEVICE u32 lowest_kept(u32 count, u32 wanted) {
    __shared__ u32 bins[4][256];
    for (u32 i = threadIdx.x; i < 4 * 256; i += CHOOSE_THREADS) bins[i / 256][i % 256] = 0;
    __syncthreads();
    u32 prefix = 0;
    ROLLED for (u32 byte = 0; byte < 4; byte++) {
        u32 shift = 24 - 8 * byte;
        for (u32 place = threadIdx.x; place < count; place += CHOOSE_THREADS) {
            u32 leading = ranks[place] >> shift;
            if (leading >> 8 == prefix) atomicAdd(&bins[byte][255 - leading % 256], 1);
        }
        __syncthreads();
        // Every warp finds the bin for itself, 8 bins to a lane.
        u32 own[8], sum = 0, bin = 0;
        UNROLL for (u32 i = 0; i < 8; i++) sum += own[i] = bins[byte][8 * lane_id() + i];
        u32 through = running_sum(sum), before = through - sum, seen = before;
        UNROLL for (u32 i = 0; i < 8; i++) {
            seen += own[i];
            if (seen < wanted) bin++, before = seen;
        }
        u32 finder = __ffs(__ballot_sync(FULL_WARP, through >= wanted)) - 1;
        prefix = prefix << 8 | 255 - __shfl_sync(FULL_WARP, 8 * lane_id() + bin, finder);
        wanted -= __shfl_sync(FULL_WARP, before, finder);
    }
    return prefix;
}

// Writes the best pages in order, and leaves 1 as their rank and 0 as that of the others.
DEVICE void keep_best(const Query& query, u32* report) {
    const SparseToken& token = query.token;
    u32 count = token.pages + 1, each = div_ceil(count, CHOOSE_THREADS);
    for (u32 i = threadIdx.x; i < token.first + token.last; i += CHOOSE_THREADS) {
        ranks[i < token.first ? i : count - 1 - (i - token.first)] = NONE;
    }
    u32 lowest = lowest_kept(count, token.kept), start = min(count, threadIdx.x * each), end = min(count, start + each);
    // Pages above the lowest rank are counted in the low half of a word, and those at it in the high half.
    u32 own = 0, all;
    for (u32 place = start; place < end; place++) own += (ranks[place] > lowest) + ((ranks[place] == lowest) << 16);
    u32 before = sum_before(own, all), ties = before >> 16, dropped_ties = (all & 0xffff) + (all >> 16) - token.kept;
    u32 next = (before & 0xffff) + ties - min(ties, dropped_ties);
    u32* table = query.a.page_tables + (u64)(token.table + query.head) * query.a.table_stride;
    for (u32 place = start; place < end; place++) {
        ranks[place] = ranks[place] > lowest || ranks[place] == lowest && ties++ >= dropped_ties;
        if (ranks[place] && report) report[1 + next] = place;
        if (ranks[place]) table[next++] = query.pages()[place];
    }
}

// The share of dense attention's weight in the kept pages, as a mean over the group. Its speed does not matter.
DEVICE f32 kept_mass(const Query& query) {
    f32 mean = 0;
    ROLLED for (u32 h = 0; h < GROUP; h++) {
        f32 top = NO_SCORE, all = 0, kept = 0;
        ROLLED for (u32 key = threadIdx.x; key <= query.token.position; key += CHOOSE_THREADS) {
            const u8* page = keys_at(query.a.layer.kv, query.pages()[key / PAGE_TOKENS], query.head);
            f32 score = 0;
            UNROLL_4 for (u32 i = 0; i < WIDTH; i += 2) {
                u32 q = fresh<u32>(query.q(h) + 2 * i), k = stored_pair<KEY_DIM>(page, key % PAGE_TOKENS, key_index(i));
                score += low_bf16(q) * low_bf16(k) + high_bf16(q) * high_bf16(k);
            }
            f32 new_top = fmaxf(top, score * query.a.scale_log2), shrink = power_of_2(top - new_top);
            f32 weight = power_of_2(score * query.a.scale_log2 - new_top);
            top = new_top, all = all * shrink + weight, kept = kept * shrink + weight * ranks[key / PAGE_TOKENS];
        }
        f32 shrink = power_of_2(top - from_sortable(across_block(sortable(top), Max())));
        mean += across_block(kept * shrink, Sum()) / across_block(all * shrink, Sum()) / GROUP;
    }
    return mean;
}

KERNEL __launch_bounds__(CHOOSE_THREADS) choose(const __grid_constant__ SparseArgs a) {
    start_next_kernel();
    u32 heads = a.layer.kv.heads, units = constant<u32>(&a.counts->sparse) * heads;
    if (blockIdx.x < units) {
        Query first(a, blockIdx.x / heads, 0);
        for (u32 place = threadIdx.x * 8; place <= first.token.pages; place += CHOOSE_THREADS * 8) {
            prefetch(first.pages() + place);
        }
    }
    await_inputs(a.stamp);
    for (u32 unit = blockIdx.x; unit < units; unit += gridDim.x) {
        u32 first = unit / heads, end = first + a.tokens[first].chain;
        for (u32 index = first; index < end; index++) {
            Ranking step(a, index, unit % heads);
            if (step.token.kept == 0) continue;
            with_policy(step.token.policy, [&](auto policy) { policy.rank(step); });
            __syncthreads();
            u32* report = step.token.report;
            if (report) report += (a.layer_index * heads + step.head) * (1 + step.token.kept);
            keep_best(step, report);
            __syncthreads();
            if (!report) continue;
            f32 mass = kept_mass(step);
            if (threadIdx.x == 0) report[0] = __float_as_uint(mass);
        }
    }
}
