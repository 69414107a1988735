// How one warp chooses a token's experts, and works out their shares. `Op::Route` defines both.
//
// Defined per variant: EXPERTS, TOP_K, SIGMOID_SCORES (or else a softmax), BY_LOGITS (the best logits win), and GROUPS and
// KEPT_GROUPS, which are 1 if experts have no groups.
#pragma once
#include "activations.cuh"

// A lane has every 32nd expert.
constexpr u32 EACH = (EXPERTS + 31) / 32;
static_assert(GROUPS <= 32);

DEVICE u32 own_expert(u32 i) { return 32 * i + lane_id(); }

// What experts are ranked by, as `sortable` makes it. It is zero once they are taken, so that even NaNs choose distinct ones.
struct Ranks {
    u32 keys[EACH];

    DEVICE u32 best() const {
        u32 own = 0;
        UNROLL for (u32 key : keys) own = max(own, key);
        return __reduce_max_sync(FULL_WARP, own);
    }

    // Takes the lowest expert with this key.
    DEVICE u32 take(u32 key) {
        u32 lowest = EXPERTS;
        UNROLL for (u32 i = 0; i < EACH; i++) lowest = keys[i] == key ? min(lowest, own_expert(i)) : lowest;
        lowest = __reduce_min_sync(FULL_WARP, lowest);
        UNROLL for (u32 i = 0; i < EACH; i++) keys[i] = own_expert(i) == lowest ? 0 : keys[i];
        return lowest;
    }

    // Takes the experts of all but the best groups.
    DEVICE void drop_groups() {
        constexpr u32 SIZE = EXPERTS / GROUPS;
        // Lane g has that of group g.
        u32 merit = 0, better = 0;
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            Ranks members;
            UNROLL for (u32 i = 0; i < EACH; i++) members.keys[i] = own_expert(i) / SIZE == group ? keys[i] : 0;
            u32 first = members.best();
            members.take(first);
            u32 sum = sortable(from_sortable(first) + from_sortable(members.best()));
            if (lane_id() == group) merit = sum;
        }
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            u32 other = __shfl_sync(FULL_WARP, merit, group);
            better += other > merit || other == merit && group < lane_id();
        }
        u32 kept = __ballot_sync(FULL_WARP, better < KEPT_GROUPS);
        UNROLL for (u32 i = 0; i < EACH; i++) keys[i] = kept >> own_expert(i) / SIZE % 32 & 1 ? keys[i] : 0;
    }
};

struct Router {
    const RouteArgs& a;
    f32 biases[EACH], scales[EACH], scores[EACH];

    // It reads only weights.
    DEVICE Router(const RouteArgs& a) : a(a) {
        UNROLL for (u32 i = 0; i < EACH; i++) {
            biases[i] = !BY_LOGITS && a.bias ? constant<f32>(a.bias + own_expert(i)) : 0;
            scales[i] = a.scales ? constant<f32>(a.scales + own_expert(i)) : 1;
        }
    }

    // Lane r gets the expert of rank r, and the lanes after those get EXPERTS.
    DEVICE u32 choose(const f32* from) {
        f32 logits[EACH];
        Ranks ranks;
        auto rank_by = [&](u32 i, f32 merit) { ranks.keys[i] = own_expert(i) < EXPERTS ? max(sortable(merit), 1) : 0; };
        UNROLL for (u32 i = 0; i < EACH; i++) {
            logits[i] = own_expert(i) < EXPERTS ? fresh<f32>(from + own_expert(i)) : -INFINITY;
            rank_by(i, logits[i]);
        }
        score(logits, from_sortable(ranks.best()));
        if constexpr (!BY_LOGITS) {
            UNROLL for (u32 i = 0; i < EACH; i++) rank_by(i, scores[i] + biases[i]);
        }
        if constexpr (GROUPS > 1) ranks.drop_groups();
        u32 expert = EXPERTS;
        UNROLL for (u32 rank = 0; rank < TOP_K; rank++) {
            u32 taken = ranks.take(ranks.best());
            if (lane_id() == rank) expert = taken;
        }
        return expert;
    }

    DEVICE void score(const f32 (&logits)[EACH], f32 top) {
        f32 sum = 0;
        UNROLL for (u32 i = 0; i < EACH; i++) sum += scores[i] = SIGMOID_SCORES ? sigmoid(logits[i]) : __expf(logits[i] - top);
        // A softmax's divisor cancels out if the shares are normalised.
        if (SIGMOID_SCORES || BY_LOGITS && a.normalize) return;
        f32 inverse = 1 / across_lanes(sum, Sum());
        UNROLL for (f32& score : scores) score *= inverse;
    }

    // Every lane calls it with what `choose` gave it.
    DEVICE f32 share(u32 expert) const {
        auto of_expert = [&](const f32 (&values)[EACH]) {
            f32 found = 0;
            UNROLL for (u32 i = 0; i < EACH; i++) {
                f32 value = __shfl_sync(FULL_WARP, values[i], expert % 32);
                if (expert / 32 == i && expert < EXPERTS) found = value;
            }
            return found;
        };
        f32 share = of_expert(scores);
        if (a.normalize) share /= across_lanes(share, Sum()) + 1e-20f;
        return a.scales ? share * of_expert(scales) : share;
    }
};
