//! Emits single ops with random settings, and with weights that keep every value near a size of one.

use std::sync::Arc;

use half::bf16;
use tokmill_program::interpreter::Matrix;
use tokmill_program::{Activation, Affine, Grid, Op, Program, Quant, Rope, Value, Weight};
use tokmill_runtime::{Feature, Tensor};

use super::probe::{Probe, rms};
use crate::programs::model::{EPS, PADDED_VOCAB, POISON};
use crate::programs::texts::Text;
use crate::programs::weights::Storage;
use crate::random::Random;

/// The most tokens that a row holds, its source included.
pub const CONTEXT: usize = 144;

/// Which rows a value has.
#[derive(Clone, Debug, PartialEq)]
pub enum Rows {
    Tokens,
    Selected,
    Source,
    /// An encoder's, with each item's grid.
    Grids(Vec<Grid>),
}

pub struct Builder<'a> {
    pub program: Program,
    pub random: Random,
    pub features: &'a [Feature],
    /// A decoder's texts. An encoder has none.
    pub texts: Vec<Text>,
    /// For each text or item: its result of each op, and its tensor for each `Input` or `Source`.
    pub probes: Vec<Probe>,
    pub given: Vec<Vec<Tensor>>,
    /// The few widths that this program's values have, where nothing else decides them.
    widths: Vec<usize>,
    /// Whether weights come in several formats.
    mixes_formats: bool,
    /// Whether ops may have their rarer settings, such as sinks.
    pub is_varied: bool,
    /// Every `Route` of a program keeps as many experts.
    pub top_k: usize,
    rows: Vec<Rows>,
    weights: usize,
}

impl<'a> Builder<'a> {
    /// `widths` are those to choose from.
    pub fn new(mut random: Random, features: &'a [Feature], widths: &[usize], texts: Vec<Text>, items: usize) -> Self {
        Self {
            program: Program::default(),
            features,
            texts,
            probes: (0..items).map(|_| Probe::default()).collect(),
            given: vec![Vec::new(); items],
            widths: (0..3).map(|_| random.choose(widths)).collect(),
            mixes_formats: random.one_in(3),
            is_varied: false,
            top_k: random.within(1..4),
            rows: Vec::new(),
            weights: 0,
            random,
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// Whether the next op is to have the rarer setting that needs this feature.
    pub fn varies(&mut self, feature: Feature) -> bool {
        self.is_varied && self.has(feature) && !self.random.one_in(4)
    }

    pub fn width(&self, value: Value) -> usize {
        self.program.width(value)
    }

    pub fn rows(&self, value: Value) -> Rows {
        self.rows[value.0].clone()
    }

    /// A value's root mean square.
    pub fn size(&self, value: Value) -> f32 {
        rms(self.probes.iter().flat_map(|probe| probe.exact[value.0].iter().flatten().copied()))
    }

    pub fn any_width(&mut self) -> usize {
        self.random.choose(&self.widths)
    }

    /// Appends an op that has inputs.
    pub fn push(&mut self, op: Op) -> Value {
        let value = self.program.push(op);
        for probe in &mut self.probes {
            probe.compute(&self.program);
        }
        let op = &self.program[value];
        self.rows.push(match op {
            Op::Select { .. } => Rows::Selected,
            Op::Join { .. } | Op::Conv { .. } => Rows::Grids(self.probes.iter().map(|it| it.grids[value.0]).collect()),
            _ => self.rows(op.inputs()[0]),
        });
        value
    }

    /// Appends an `Embed` of this table.
    pub fn embed(&mut self, table: Weight) -> Value {
        for (probe, text) in self.probes.iter_mut().zip(&self.texts) {
            probe.give(Grid::line(text.len()), text.iter().map(|&token| table.row(token as usize)).collect());
        }
        self.rows.push(Rows::Tokens);
        self.program.push(Op::Embed { table })
    }

    /// Appends an op without inputs, which has these rows: an `Embed`, a `Source` of `source_len` rows or an `Input`.
    /// `row` makes each of them.
    fn leaf(&mut self, rows: Rows, source_len: usize, mut row: impl FnMut(&mut Random) -> Vec<f32>) -> Value {
        let width = row(&mut self.random).len();
        let (op, grids) = match &rows {
            Rows::Tokens => {
                let mut table: Matrix = (0..PADDED_VOCAB).map(|_| row(&mut self.random)).collect();
                table[POISON as usize].fill(f32::NAN);
                let table = self.store(width, &table.concat());
                return self.embed(table);
            }
            Rows::Source => (Op::Source { width, len: source_len }, vec![Grid::line(source_len); self.probes.len()]),
            Rows::Grids(grids) => (Op::Input { width }, grids.clone()),
            Rows::Selected => unreachable!("only a Select has those rows"),
        };
        for ((probe, given), grid) in self.probes.iter_mut().zip(&mut self.given).zip(grids) {
            let values: Matrix = (0..grid.rows()).map(|_| row(&mut self.random)).collect();
            given.push(Tensor::new(grid, values.concat()));
            probe.give(grid, values);
        }
        self.rows.push(rows);
        self.program.push(op)
    }

    /// An `Embed` or an `Input` of random values.
    pub fn fresh(&mut self, rows: Rows, width: usize) -> Value {
        self.leaf(rows, 0, |random| (0..width).map(|_| random.centred(1.0)).collect())
    }

    pub fn source(&mut self, len: usize) -> Value {
        let width = self.any_width();
        self.leaf(Rows::Source, len, |random| (0..width).map(|_| random.centred(1.0)).collect())
    }

    /// An `Embed` or an `Input` of a router's logits. Rounding flips a near-tie between two experts, and a flip looks
    /// like a fault. So the best `top_k` are far ahead.
    pub fn clear_choices(&mut self, rows: Rows, experts: usize) -> Value {
        let top_k = self.top_k;
        self.leaf(rows, 0, |random| {
            let ranks = random.shuffled(0..experts);
            ranks.into_iter().map(|rank| random.between(1.0, 2.0) - if rank < top_k { 0.0 } else { 3.0 }).collect()
        })
    }

    /// The earlier values that any op may read, and whose rows pass a test.
    pub fn earlier(&self, has_rows: impl Fn(&Rows) -> bool) -> Vec<Value> {
        let is_readable = |value: &Value| !matches!(self.program[*value], Op::Route { .. }) && self.width(*value) >= 16;
        self.program.values().filter(|value| has_rows(&self.rows[value.0])).filter(is_readable).collect()
    }

    /// Any earlier value with the rows of `x`, perhaps `x` itself.
    pub fn any_like(&mut self, x: Value) -> Value {
        let mut candidates = self.earlier(|rows| *rows == self.rows[x.0]);
        candidates.push(x);
        self.random.choose(&candidates)
    }

    /// The same at a given width: an earlier value if there is one, or else a projection of one.
    pub fn operand(&mut self, x: Value, width: usize) -> Value {
        let mut candidates = self.earlier(|rows| *rows == self.rows[x.0]);
        candidates.retain(|&value| self.width(value) == width && (0.4..2.5).contains(&self.size(value)));
        if candidates.is_empty() || self.random.one_in(5) {
            let from = self.any_like(x);
            return self.linear(from, width);
        }
        self.random.choose(&candidates)
    }

    pub fn linear(&mut self, x: Value, width: usize) -> Value {
        self.linear_of_size(x, width, 1.0)
    }

    /// Sometimes it has a bias, and sometimes the matrix of an earlier `Linear`.
    pub fn linear_of_size(&mut self, x: Value, width: usize, size: f32) -> Value {
        let cols = self.width(x);
        let gain = size / self.size(x);
        let earlier = self.program.ops().iter().find_map(|op| match op {
            Op::Linear { weight, .. } if (weight.rows, weight.cols) == (width, cols) => Some(weight.clone()),
            _ => None,
        });
        let has_the_gain = |weight: &Weight| (0.7..1.4).contains(&(rms(weight.row(0)) * (cols as f32).sqrt() / gain));
        let weight = match earlier.filter(has_the_gain) {
            Some(weight) if self.random.one_in(8) => weight,
            _ if self.mixes_formats
                && self.has(Feature::Blocks)
                && cols.is_multiple_of(32)
                && self.random.one_in(6) =>
            {
                let values = self.values(width * cols, 0.0, gain / (cols as f32).sqrt());
                let quant = self.random.choose(&[Quant::Q8_0, Quant::Q4_0]);
                Storage::Quantised(quant).store(&self.next_name(), cols, &values)
            }
            _ => self.matrix(width, cols, gain),
        };
        let bias = self.random.one_in(3).then(|| self.weight([1, width], 0.1 * size, 0.3 * size));
        self.push(Op::Linear { x, weight, bias })
    }

    /// `x` itself if it is that wide.
    pub fn fitted(&mut self, x: Value, width: usize) -> Value {
        if self.width(x) == width { x } else { self.linear(x, width) }
    }

    /// Over each run of `width` channels.
    pub fn norm(&mut self, x: Value, width: usize) -> Value {
        let gain = self.weight([1, width], 1.0, 0.25);
        self.push(Op::Norm { x, gain, eps: EPS })
    }

    pub fn affine(&mut self, x: Value) -> Affine {
        let [gain, bias] = [1.0, 0.0].map(|middle| self.weight([1, self.width(x)], middle, 0.25));
        Affine { gain, bias, eps: EPS }
    }

    pub fn layer_norm(&mut self, x: Value) -> Value {
        let affine = self.affine(x);
        self.push(Op::LayerNorm { x, affine })
    }

    /// Over whole rows.
    pub fn any_norm(&mut self, x: Value) -> Value {
        if self.random.one_in(4) { self.layer_norm(x) } else { self.norm(x, self.width(x)) }
    }

    pub fn activate(&mut self, x: Value) -> Value {
        use Activation::*;
        let function = self.random.choose(&[Gelu, GeluTanh, Silu, Tanh]);
        self.push(Op::Activate { x, function })
    }

    /// Of a projection of `x`.
    pub fn sigmoid_gate(&mut self, x: Value, width: usize) -> Value {
        let x = self.linear_of_size(x, width, 1.5);
        self.push(Op::Activate { x, function: Activation::Sigmoid })
    }

    pub fn causal_conv(&mut self, x: Value) -> Value {
        let taps = self.random.choose(&[2, 3, 4, 4, 8]);
        let weight = self.matrix(self.width(x), taps, 1.3 / self.size(x));
        let bias = self.varies(Feature::ConvBias).then(|| self.weight([1, self.width(x)], 0.1, 0.3));
        self.push(Op::CausalConv { x, weight, bias })
    }

    /// To a size near one, perhaps with the other sign.
    pub fn scale(&mut self, x: Value) -> Value {
        let factor = self.random.choose(&[-1.2, 0.7, 1.4]) / self.size(x);
        self.push(Op::Scale { x, factor })
    }

    pub fn soft_cap(&mut self, x: Value) -> Value {
        let cap = 1.5 * self.size(x);
        let x = self.push(Op::Scale { x, factor: 1.0 / cap });
        let x = self.push(Op::Activate { x, function: Activation::Tanh });
        self.push(Op::Scale { x, factor: cap })
    }

    /// With its operands in either order.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        let (a, b) = if self.random.one_in(3) { (b, a) } else { (a, b) };
        self.push(Op::Add { a, b })
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        let (a, b) = if self.random.one_in(3) { (b, a) } else { (a, b) };
        self.push(Op::Mul { a, b })
    }

    /// Whole or partial. Heads of an odd width need [`Feature::PartialRope`].
    pub fn any_rope(&mut self, head_dim: usize) -> Arc<Rope> {
        let is_partial = self.has(Feature::PartialRope) && self.random.one_in(3);
        let pairs = if is_partial { self.random.choose(&[head_dim / 4, head_dim * 3 / 8]) } else { head_dim / 2 };
        let base: f32 = self.random.choose(&[30.0, 300.0, 1e4]);
        let frequencies = (0..pairs).map(|pair| base.powf(-(pair as f32) / pairs as f32)).collect();
        Arc::new(Rope { frequencies, scale: self.random.choose(&[1.0, 1.0, 1.2]), head_dim, axes: Vec::new() })
    }

    /// A matrix that multiplies its input's size by `gain`.
    pub fn matrix(&mut self, rows: usize, cols: usize, gain: f32) -> Weight {
        self.weight([rows, cols], 0.0, gain / (cols as f32).sqrt())
    }

    pub fn weight(&mut self, [rows, cols]: [usize; 2], middle: f32, rms: f32) -> Weight {
        let values = self.values(rows * cols, middle, rms);
        self.store(cols, &values)
    }

    pub fn values(&mut self, count: usize, middle: f32, rms: f32) -> Vec<f32> {
        (0..count).map(|_| middle + self.random.centred(rms)).collect()
    }

    /// In any format the values are those of bf16, so a platform that converts them adds no error.
    fn store(&mut self, cols: usize, values: &[f32]) -> Weight {
        use Storage::{Bf16, F16, F32};
        let storage = if self.mixes_formats { self.random.choose(&[Bf16, Bf16, F16, F32]) } else { Bf16 };
        let values: Vec<f32> = values.iter().map(|&value| bf16::from_f32(value).to_f32()).collect();
        storage.store(&self.next_name(), cols, &values)
    }

    pub fn next_name(&mut self) -> String {
        self.weights += 1;
        format!("weight{}", self.weights)
    }
}
