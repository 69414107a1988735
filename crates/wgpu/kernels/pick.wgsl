// Draws or scores a token from its scores, as the runtime crate's sampler defines it.
//
// A draw has a workgroup. Thread i has every 256th quad of tokens from the i-th on, and sums them from left to right;
// the threads' sums meet as reduce.wgsl says. A cut is a distance below the best score. It is found by a search over
// the bits of that distance, four candidates at a time, so nothing is sorted.

@group(0) @binding(0) var<storage, read> draws: array<Draw>;
@group(0) @binding(1) var<storage, read> settings: array<Settings>;
@group(0) @binding(2) var<storage, read> logits: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> picked: array<Picked>;

// The tokens that are in play: those at most `reach` below the best.
struct Field {
    start: u32,
    best: f32,
    temperature: f32,
    reach: f32,
}

const NOBODY = Entry(LOWEST, NONE);

// Tokens that are not in play score LOWEST.
fn scores_at(field: Field, quad: u32) -> vec4f {
    let scores = logits[field.start + min(quad, (args.vocab - 1) / 4)];
    let in_reach = select(vec4(LOWEST), scores, field.best - scores <= vec4(field.reach));
    return select(vec4(LOWEST), in_reach, 4 * quad + IOTA < vec4(args.vocab));
}

// A thread's next AHEAD quads, which are requested together.
fn scores_from(field: Field, quad: u32) -> array<vec4f, AHEAD> {
    var scores: array<vec4f, AHEAD>;
    @unroll for (var a = 0u; a < AHEAD; a++) {
        scores[a] = scores_at(field, quad + a * THREADS);
    }
    return scores;
}

fn tempered(field: Field, scores: vec4f) -> vec4f {
    return select(vec4(LOWEST), (scores - field.best) / field.temperature, scores > vec4(LOWEST));
}

fn masses(field: Field, scores: vec4f) -> vec4f {
    return select(vec4f(), exp(tempered(field, scores)), scores > vec4(LOWEST));
}

// The first of `so_far` and a later quad.
fn first_with(so_far: Entry, scores: vec4f, quad: u32) -> Entry {
    var first = so_far;
    @unroll for (var i = 0u; i < 4; i++) {
        if scores[i] > first.score {
            first = Entry(scores[i], 4 * quad + i);
        }
    }
    return first;
}

// The first of a thread's own tokens that come after `last`.
fn own_next(id: u32, field: Field, last: Entry) -> Entry {
    var next = NOBODY;
    for (var first = id; 4 * first < args.vocab; first += AHEAD * THREADS) {
        let scores = scores_from(field, first);
        @unroll for (var a = 0u; a < AHEAD; a++) {
            let quad = first + a * THREADS;
            let is_later = 4 * quad + IOTA > vec4(last.index);
            let follows = select(scores[a] < vec4(last.score), scores[a] <= vec4(last.score), is_later);
            next = first_with(next, select(vec4(LOWEST), scores[a], follows), quad);
        }
    }
    return next;
}

fn best_from(id: u32, start: u32) -> Entry {
    return first_of_all(id, own_next(id, Field(start, 0, 1, HIGHEST), Entry(3.4e38f, 0)));
}

// The mass, or the number, of the tokens within each of four distances.
fn weigh(id: u32, field: Field, by_mass: bool, distances: vec4u) -> vec4f {
    var sums = vec4f();
    for (var first = id; 4 * first < args.vocab; first += AHEAD * THREADS) {
        let scores = scores_from(field, first);
        @unroll for (var a = 0u; a < AHEAD; a++) {
            if any(scores[a] > vec4(LOWEST)) {
                let weights = select(vec4f(scores[a] > vec4(LOWEST)), masses(field, scores[a]), by_mass);
                let own = bitcast<vec4u>(abs(field.best - scores[a]));
                @unroll for (var i = 0u; i < 4; i++) {
                    sums += select(vec4f(), vec4(weights[i]), vec4(own[i]) <= distances);
                }
            }
        }
    }
    return sum_of_all(id, sums);
}

// The least reach that keeps `wanted` tokens, or that share of the mass.
fn cut(id: u32, whole: Field, by_mass: bool, wanted: f32) -> f32 {
    var field = whole;
    var low = 0u;
    var high = bitcast<u32>(field.reach);
    var weight = wanted;
    if by_mass {
        weight *= weigh(id, field, true, vec4(high)).x;
    }
    while low < high {
        let distances = min(low + (high - low) / 5 * (IOTA + 1) + IOTA, vec4(high));
        let sums = weigh(id, field, by_mass, distances);
        @unroll for (var i = 0u; i < 4; i++) {
            if sums[i] >= weight {
                high = min(high, distances[i]);
            } else {
                low = distances[i] + 1;
            }
        }
        field.reach = bitcast<f32>(high);
    }
    return field.reach;
}

fn draw_from(id: u32, field: Field, key: vec2u) -> u32 {
    var winner = NOBODY;
    for (var first = id; 4 * first < args.vocab; first += AHEAD * THREADS) {
        let scores = scores_from(field, first);
        @unroll for (var a = 0u; a < AHEAD; a++) {
            let quad = first + a * THREADS;
            if any(scores[a] > vec4(LOWEST)) {
                winner = first_with(winner, tempered(field, scores[a]) + gumbel(key, 4 * quad + IOTA), quad);
            }
        }
    }
    return first_of_all(id, winner).index;
}

fn report(id: u32, field: Field, token: u32, alternatives: u32, pick: u32) {
    let own = logits[field.start + token / 4][token % 4];
    var sums = vec2f();
    for (var first = id; 4 * first < args.vocab; first += AHEAD * THREADS) {
        let scores = scores_from(field, first);
        @unroll for (var a = 0u; a < AHEAD; a++) {
            sums += vec2(dot(masses(field, scores[a]), vec4(1.0)), dot(vec4f(scores[a] > vec4(own)), vec4(1.0)));
        }
    }
    let totals = sum_of_all(id, vec4(sums, 0, 0));
    var next = Entry(3.4e38f, 0);
    var last = next;
    var count = 0u;
    for (; count < alternatives; count++) {
        if next.index == last.index {
            next = own_next(id, field, last);
        }
        last = first_of_all(id, next);
        if last.index == NONE {
            break;
        }
        if id == 0 {
            picked[pick].top[count] = Entry(tempered(field, vec4(last.score)).x - log(totals.x), last.index);
        }
    }
    if id == 0 {
        picked[pick].logprob = tempered(field, vec4(own)).x - log(totals.x);
        picked[pick].rank = u32(totals.y) + 1;
        picked[pick].top_count = count;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let pick = args.first_pick + group.x;
    let draw = draws[pick];
    let s = settings[draw.row];
    let raw = group.x * args.stride / 4;
    let best = best_from(id, args.scores / 4 + raw);
    var field = Field(args.scores / 4 + raw, best.score, 1, HIGHEST);
    let is_corrupted = abs(best.score) >= HIGHEST;
    var token = select(draw.given, select(best.index, 0, is_corrupted), draw.given == NONE);
    if draw.given == NONE && !is_corrupted && s.temperature > 0 {
        field.temperature = s.temperature;
        field.reach = s.reach;
        if s.top_k > 0 {
            field.reach = cut(id, field, false, f32(s.top_k));
        }
        if s.top_p < 1 {
            field.reach = cut(id, field, true, s.top_p);
        }
        token = draw_from(id, field, noise_key(vec2(s.seed_low, s.seed_high), draw.position));
    }
    if id == 0 {
        picked[pick].token = token;
        picked[pick].is_corrupted = u32(is_corrupted);
        picked[pick].rank = 0;
    }
    if s.logprobs != NONE && !is_corrupted {
        if draw.given == NONE && s.is_processed == 0 {
            field = Field(raw, best_from(id, raw).score, 1, HIGHEST);
        }
        report(id, field, token, s.logprobs, pick);
    }
}
