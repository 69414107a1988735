//! Seeded random programs: legal ops in any order and size, among the patterns that fusion rules look for.
//!
//! A seed is dealt a few [`moves`] from a fixed deck, so that the first seeds cover every move and head width between
//! them. All else is drawn at random. A program that magnifies rounding errors is thrown away and drawn again, which
//! keeps every tolerance tight.

mod blocks;
mod builder;
mod moves;
mod probe;

use tokmill_program::interpreter::softmax;
use tokmill_program::{Grid, Op, Program, Value};
use tokmill_runtime::{Feature, Tensor};

use self::blocks::HeadDims;
pub use self::builder::CONTEXT;
use self::builder::{Builder, Rows};
use self::moves::{FOR_ENCODERS, Move, ON_ANY_ROWS, WITH_POSITIONS};
use self::probe::rms;
use crate::programs::edit::reordered;
use crate::programs::encoders::EncoderCase;
use crate::programs::model::{PADDED_VOCAB, VOCAB};
use crate::programs::texts::{Text, texts};
use crate::random::Random;

/// A platform may round in more places than once for each op, as where it rounds attention's weights, or folds a gain
/// into a matrix. Independent errors add up as squares, so this allows four times as many roundings.
const HEADROOM: f32 = 2.0;
/// The least relative error that is reckoned with, however short a program is: four roundings to bf16.
const LEAST_NOISE: f32 = 0.0017 * 2.0;
/// A program whose result rounding changes by more than this is drawn again.
const MOST_NOISE: f32 = 0.012;

/// Widths that tiles divide, multiples of 8, and odd ones.
const WIDTHS: [&[usize]; 3] = [&[64, 128, 192, 256], &[40, 72, 136, 200], &[33, 37, 75, 90, 130]];

#[rustfmt::skip]
const HEAD_DIMS: [HeadDims; 15] = [
    (64, 64), (576, 512), (128, 128), (24, 24), (192, 128), (256, 256), (80, 80), (64, 128),
    (8, 8), (96, 96), (72, 40), (32, 32), (512, 512), (16, 16), (160, 160),
];

const DELTA_DIMS: [HeadDims; 7] = [(128, 128), (16, 40), (64, 64), (8, 8), (72, 24), (32, 128), (128, 56)];

/// For the seeds whose ops have their rarer settings.
const VARIED: &[Move] =
    &[Move::HeadLinear, Move::LatentAttention((72, 40)), Move::Concat, Move::LatentAttention((64, 64))];

pub struct DecoderCase {
    pub program: Program,
    pub texts: Vec<Text>,
    /// For each text, the rows of the program's `Source`, if it has one.
    pub sources: Vec<Option<Tensor>>,
    /// On the mean error of a logprob.
    pub tolerance: f32,
}

/// It needs no more than these features.
pub fn decoder(seed: u64, features: &[Feature]) -> DecoderCase {
    for (random, most_noise) in attempts(seed) {
        let texts = texts(&[84, 2, 19, 41]);
        let widths = WIDTHS[seed as usize % WIDTHS.len()];
        let count = texts.len();
        let mut builder = Builder::new(random, features, widths, texts, count);
        let logits = grow_decoder(&mut builder, seed as usize);
        if relative_noise(&builder, logits) <= most_noise {
            return DecoderCase {
                tolerance: HEADROOM * logprob_noise(&builder, logits).max(LEAST_NOISE * builder.size(logits)),
                program: in_any_order(&mut builder),
                sources: builder.given.into_iter().map(|mut given| given.pop()).collect(),
                texts: builder.texts,
            };
        }
    }
    unreachable!("there is always another attempt")
}

pub fn encoder(seed: u64, features: &[Feature]) -> EncoderCase {
    for (random, most_noise) in attempts(seed) {
        let grids = [[7, 10], [2, 3], [1, 19]].map(|[height, width]| Grid { height, width });
        let widths = WIDTHS[seed as usize % WIDTHS.len()];
        let mut builder = Builder::new(random, features, widths, Vec::new(), grids.len());
        let result = grow_encoder(&mut builder, seed as usize, grids.into());
        let noise = relative_noise(&builder, result);
        if noise <= most_noise {
            let program = in_any_order(&mut builder);
            let tolerance = HEADROOM * noise.max(LEAST_NOISE);
            return EncoderCase { program, items: builder.given, together: true, tolerance };
        }
    }
    unreachable!("there is always another attempt")
}

/// Each attempt's randomness, and the most noise that its program may have. A seed can be dealt moves that always
/// magnify errors, so after many attempts that limit rises.
fn attempts(seed: u64) -> impl Iterator<Item = (Random, f32)> {
    const STRICT_ATTEMPTS: i32 = 100;
    let mut seeds = Random::new(seed);
    (0..).map(move |attempt: i32| {
        let slack = 1.02f32.powi((attempt - STRICT_ATTEMPTS).max(0));
        (Random::new(seeds.bits()), MOST_NOISE * slack)
    })
}

/// The `count` cards of a deck that follow those of the seed before.
fn deal<T: Copy>(deck: &[T], seed: usize, count: usize) -> impl Iterator<Item = T> {
    deck.iter().copied().cycle().skip(seed * count % deck.len()).take(count)
}

/// One in eight seeds gets no attention at all.
fn attention_moves(builder: &mut Builder, seed: usize, attends_across: bool) -> Vec<Move> {
    if seed % 8 == 7 {
        return Vec::new();
    }
    let dims: Vec<HeadDims> = deal(&HEAD_DIMS, seed, 2).collect();
    let mut moves = vec![Move::AttentionBlock(dims[0])];
    moves.push(if seed.is_multiple_of(2) { Move::Attention(dims[1]) } else { Move::AttentionBlock(dims[1]) });
    if attends_across {
        moves.push(Move::CrossAttentionBlock(builder.random.choose(&[(64, 64), dims[0], dims[1]])));
    }
    moves
}

/// Those of models that have recurrent layers.
fn hybrid_moves(seed: usize) -> [Move; 3] {
    let dims: Vec<HeadDims> = deal(&DELTA_DIMS, seed, 2).collect();
    if seed.is_multiple_of(2) {
        [Move::GatedDeltaBlock(dims[0]), Move::CausalConv, Move::SharedExpertBlock]
    } else {
        [Move::GatedDeltaBlock(dims[0]), Move::GatedDelta(dims[1]), Move::ScaleRows]
    }
}

fn play(builder: &mut Builder, mut x: Value, moves: Vec<Move>) -> Value {
    for next in builder.random.shuffled(moves) {
        x = next.apply(builder, x);
        if !(0.3..3.0).contains(&builder.size(x)) {
            x = builder.scale(x);
        }
    }
    x
}

fn grow_decoder(builder: &mut Builder, seed: usize) -> Value {
    let is_hybrid = (16..24).contains(&(seed % 28));
    builder.is_varied = seed % 28 >= 24;
    let has_source =
        seed % 28 < 16 && seed % 4 == 2 && builder.has(Feature::CrossAttention) && builder.has(Feature::Embeddings);
    if has_source {
        let len = builder.random.choose(&[5, 32, 38]);
        let source = builder.source(len);
        let moves = deal(ON_ANY_ROWS, seed, 1).collect();
        play(builder, source, moves);
    }

    // A table that is also the head has no row of NaN.
    let width = builder.any_width();
    let tied_table = builder.random.one_in(4).then(|| builder.weight([PADDED_VOCAB, width], 0.0, 1.0));
    let x = match &tied_table {
        Some(table) => builder.embed(table.clone()),
        None => builder.fresh(Rows::Tokens, width),
    };
    let mut moves = attention_moves(builder, seed, has_source);
    if is_hybrid {
        moves.truncate(1);
        moves.extend(deal(ON_ANY_ROWS, seed, 1).chain(hybrid_moves(seed)));
    } else if builder.is_varied {
        moves.truncate(1);
        moves.extend(deal(VARIED, seed, 2).chain([Move::ExpertsBlock]));
        moves.extend(deal(&DELTA_DIMS, seed, 1).map(Move::Mamba).filter(|_| seed % 4 >= 2));
    } else {
        moves.extend(deal(ON_ANY_ROWS, seed, 3).chain(deal(WITH_POSITIONS, seed, 2)));
        moves.push(Move::MlpBlock);
    }
    let mut x = play(builder, x, moves);
    if builder.is_varied {
        x = play(builder, x, vec![Move::SharedAttention]);
    }

    if seed % 16 == 9 {
        let logits = builder.linear(x, PADDED_VOCAB);
        return builder.push(Op::Select { x: logits });
    }
    let mut selected = builder.push(Op::Select { x });
    if seed % 4 == 1 {
        let other = builder.operand(x, builder.width(x));
        let other = builder.push(Op::Select { x: other });
        selected = builder.add(selected, other);
    }
    let moves = deal(ON_ANY_ROWS, seed + 5, 1).collect();
    let mut x = play(builder, selected, moves);
    if !builder.random.one_in(3) {
        x = builder.any_norm(x);
    }

    let logits = match tied_table {
        Some(weight) => {
            let x = builder.linear_of_size(x, width, (width as f32).powf(-0.5));
            builder.push(Op::Linear { x, weight, bias: None })
        }
        None => builder.linear(x, PADDED_VOCAB),
    };
    match seed % 5 {
        0 => builder.soft_cap(logits),
        1 => builder.scale(logits),
        _ => logits,
    }
}

fn grow_encoder(builder: &mut Builder, seed: usize, grids: Vec<Grid>) -> Value {
    let width = builder.any_width();
    let x = builder.fresh(Rows::Grids(grids), width);
    let mut moves = attention_moves(builder, seed, seed % 4 == 2);
    moves.extend(deal(ON_ANY_ROWS, seed, 3).chain(deal(WITH_POSITIONS, seed, 1)).chain(deal(FOR_ENCODERS, seed, 2)));
    moves.push(if seed % 10 >= 8 { Move::ScaleRows } else { Move::MlpBlock });
    let mut x = play(builder, x, moves);
    if seed % 4 == 1 {
        x = Move::Clamp.apply(builder, x);
    }
    // The last move may have been a dead end, and a program's result is its last op's.
    if x == builder.program.output() { x } else { builder.activate(x) }
}

/// What rounding changes a value by, relative to its size, in the text or item where that is most.
fn relative_noise(builder: &Builder, value: Value) -> f32 {
    let noises = builder.probes.iter().map(|probe| {
        let [exact, rounded] = [&probe.exact, &probe.rounded].map(|values| values[value.0].concat());
        rms(exact.iter().zip(rounded).map(|(exact, rounded)| exact - rounded)) / rms(exact)
    });
    noises.max_by(f32::total_cmp).expect("there are probes").abs()
}

/// What rounding changes a logprob by, as a root mean square.
fn logprob_noise(builder: &Builder, logits: Value) -> f32 {
    let rows = builder.probes.iter().flat_map(|probe| probe.exact[logits.0].iter().zip(&probe.rounded[logits.0]));
    rms(rows.flat_map(|(exact, rounded)| {
        let [exact, rounded] = [exact, rounded].map(|logits| softmax(&logits[..VOCAB]));
        exact.into_iter().zip(rounded).map(|(exact, rounded)| (exact / rounded).ln())
    }))
}

/// In half of the programs, ops that do not depend on each other are shuffled. `Input`s keep their order, since that
/// says which tensor is whose.
fn in_any_order(builder: &mut Builder) -> Program {
    let program = &builder.program;
    if builder.random.one_in(2) {
        return program.clone();
    }
    let mut order: Vec<Value> = Vec::new();
    let mut left: Vec<Value> = program.values().filter(|&value| value != program.output()).collect();
    while !left.is_empty() {
        let is_input = |value: &Value| matches!(program[*value], Op::Input { .. });
        let next_input = left.iter().copied().find(is_input);
        let is_ready = |value: &Value| {
            let is_in_turn = !is_input(value) || Some(*value) == next_input;
            is_in_turn && program[*value].inputs().iter().all(|input| order.contains(input))
        };
        let ready: Vec<Value> = left.iter().copied().filter(is_ready).collect();
        let next = builder.random.choose(&ready);
        left.retain(|&value| value != next);
        order.push(next);
    }
    order.push(program.output());
    reordered(program, &order)
}

#[cfg(test)]
mod tests;
