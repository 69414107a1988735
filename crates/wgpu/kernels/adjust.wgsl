// Turns logits into scores: applies the mask, suppression, bias and penalties, as the runtime crate's sampler defines
// them. A token that is ruled out scores LOWEST, and one whose logit is not finite HIGHEST. Scores follow the logits in
// their buffer. A workgroup has CHUNK tokens of one draw, and a thread four of them.

@group(0) @binding(0) var<storage, read> spans: array<RowSpan>;
@group(0) @binding(1) var<storage, read> draws: array<Draw>;
@group(0) @binding(2) var<storage, read> settings: array<Settings>;
// For each row, its biases and then its suppressed tokens.
@group(0) @binding(3) var<storage, read> biases: array<Entry>;
@group(0) @binding(4) var<storage, read> history: array<u32>;
@group(0) @binding(5) var<storage, read> masks: array<u32>;
@group(0) @binding(6) var<storage, read_write> logits: array<vec4f>;

const THREADS = CHUNK / 4;
const IN_PROMPT = 1u << 31;
const SUPPRESSED = 1u << 30;

var<workgroup> added: array<f32, CHUNK>;
// The two flags above, and how often the token was generated.
var<workgroup> marks: array<atomic<u32>, CHUNK>;

// A GPU's division may be a few bits off, which would part scores that should tie.
fn divide(a: f32, b: f32) -> f32 {
    let rough = a / b;
    return fma(fma(-rough, b, a), 1 / b, rough);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {
    let group = in_launch(dispatched);
    let draw = draws[args.first_pick + group.x];
    let s = settings[draw.row];
    let span = spans[draw.span];
    let first = group.y * CHUNK;
    for (var i = 4 * id; i < 4 * id + 4; i++) {
        added[i] = 0.0;
        atomicStore(&marks[i], 0u);
    }
    workgroupBarrier();
    for (var i = id; i < s.biases + select(0, s.suppressed, draw.position < s.suppress_until); i += THREADS) {
        let bias = biases[draw.row * 2 * MAX_BIASES + i];
        if bias.index - first < CHUNK && i < s.biases {
            added[bias.index - first] = bias.score;
        } else if bias.index - first < CHUNK {
            atomicOr(&marks[bias.index - first], SUPPRESSED);
        }
    }
    let is_penalised = s.repetition != 1 || s.presence != 0 || s.frequency != 0;
    for (var position = id; position < draw.position && is_penalised; position += THREADS) {
        let i = history[draw.row * args.history_stride + 1 + position] - first;
        if i < CHUNK && position < s.prompt_len {
            atomicOr(&marks[i], IN_PROMPT);
        } else if i < CHUNK {
            atomicAdd(&marks[i], 1u);
        }
    }
    workgroupBarrier();
    let token = first + 4 * id;
    if token >= args.vocab {
        return;
    }

    let at = (group.x * args.stride + token) / 4;
    var scores = logits[at];
    let is_sound = is_finite(scores);
    if draw.given == NONE {
        var allowed = 15u;
        if draw.ahead < span.masks {
            allowed = masks[(span.first_mask + draw.ahead) * args.mask_words + token / 32] >> (token % 32);
        }
        for (var i = 0u; i < 4; i++) {
            let mark = atomicLoad(&marks[4 * id + i]);
            var score = scores[i] + added[4 * id + i];
            if mark != 0 {
                score = select(score * s.repetition, divide(score, s.repetition), score > 0);
            }
            if mark % SUPPRESSED > 0 {
                score -= s.frequency * f32(mark % SUPPRESSED) + s.presence;
            }
            // What has overflowed upwards spoils the draw.
            score = select(select(HIGHEST, LOWEST, score < 0), score, is_finite(vec4(score)).x);
            scores[i] = select(LOWEST, score, (allowed >> i & 1) > 0 && (mark & SUPPRESSED) == 0);
        }
    }
    logits[args.scores / 4 + at] = select(vec4(HIGHEST), scores, is_sound);
}
