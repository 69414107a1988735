//! Lowers the ops that take each row by itself to lines of a chain, over the functions of `kernels/rowwise.cu`.

use anyhow::{Result, ensure};
use tokmill_program::{Activation, Affine, Op, Reduction, Rope, Slice, Value, Weight};

use super::activation::OutputActivation;
use super::buffer::{BufferId, Form};
use super::builder::Builder;
use super::chain::{Cut, MOST_READS, Source};
use super::parts::{Linear, alone};
use super::steps::{GroupStatistics, Step};
use crate::abi::{Ptr, SLICES};

impl Builder<'_> {
    pub fn norm(&mut self, value: Value, x: Value, gain: &Weight, eps: f32) {
        self.open_chain(value, Some(gain.cols), &[]);
        let x = self.read(x);
        let gain = if gain.rows == 1 {
            self.weight(gain, "RUN_WEIGHT", "0")
        } else {
            let whole_row = gain.values(0..gain.rows).repeat(self.program.width(value) / (gain.rows * gain.cols));
            let table = self.placer.vector(whole_row);
            self.chain().load(Source::Weight(table), "WEIGHT", "0")
        };
        let expression = format!("rms_norm({x}, {gain}, {eps:e}f)");
        self.define(value, expression);
    }

    pub fn layer_norm(&mut self, value: Value, x: Value, affine: &Affine) {
        self.open_chain(value, Some(affine.gain.cols), &[]);
        let [gain, bias] = [&affine.gain, &affine.bias].map(|vector| self.weight(vector, "RUN_WEIGHT", "0"));
        let expression = format!("layer_norm({}, {gain}, {bias}, {:e}f)", self.read(x), affine.eps);
        self.define(value, expression);
    }

    /// An op that is a `formula` of its inputs' channels.
    pub fn elementwise(&mut self, value: Value, formula: impl Fn(&[String]) -> String) {
        self.open_chain(value, None, &[]);
        let inputs = self.program[value].inputs();
        let channels: Vec<String> = inputs.into_iter().map(|input| format!("{}.at[i]", self.read(input))).collect();
        self.define(value, format!("ROW({})", formula(&channels)));
    }

    pub fn activate(&mut self, value: Value, function: Activation) {
        let function = OutputActivation::of(function).function;
        self.elementwise(value, |x| format!("activate<{function}>({})", x[0]));
    }

    pub fn concat(&mut self, value: Value, slices: &[Slice], heads: usize) -> Result<()> {
        let count = slices.len();
        ensure!(count <= MOST_READS, "a concatenation has {count} slices; the cuda platform takes up to {MOST_READS}");
        let stored: Vec<_> = slices.iter().map(|slice| self.as_stored(slice.x)).collect();
        self.open_chain(value, None, &Vec::from_iter(stored.iter().map(|(buffer, _)| *buffer)));
        let (head, mut at, mut terms) = (self.program.width(value) / heads, 0, Vec::new());
        for (Slice { x, channels }, from) in slices.iter().zip(stored) {
            let cut = Cut { head, at, from_head: self.program.width(*x) / heads, channels: channels.clone() };
            terms.push(format!("{}.at[i]", self.chain().load_slice(from, cut)));
            at += channels.len();
        }
        self.define(value, format!("ROW({})", terms.join(" + ")));
        Ok(())
    }

    pub fn clamp(&mut self, value: Value, x: Value, bounds: &Weight) {
        self.open_chain(value, None, &[]);
        let bounds = self.placer.table(bounds);
        let bounds = self.chain().operand(Source::Weight(bounds));
        let expression = format!("clamp({}, constant<float2>({bounds}.plain))", self.read(x));
        self.define(value, expression);
    }

    pub fn positions(&mut self, value: Value, x: Value, table: &Weight) {
        self.open_chain(value, None, &[]);
        let expression = format!("ROW({}.at[i] + {}.at[i])", self.read(x), self.weight(table, "WEIGHT", "position"));
        self.define(value, expression);
    }

    pub fn modulate(&mut self, value: Value, x: Value, by: Value) {
        let (factors, form) = self.as_stored(by);
        self.open_chain(value, None, &[factors]);
        let factors = self.chain().load(Source::Buffer(factors), form.name(), "item");
        let expression = format!("ROW({}.at[i] * {factors}.at[i])", self.read(x));
        self.define(value, expression);
    }

    pub fn scale_rows(&mut self, value: Value, x: Value, by: Value) {
        let (factors, form) = self.as_stored(by);
        self.open_chain(value, None, &[factors]);
        let factors = self.chain().operand(Source::Buffer(factors));
        let expression = format!("scaled({}, scalar<{}>({factors}, row))", self.read(x), form.name());
        self.define(value, expression);
    }

    pub fn rope(&mut self, value: Value) {
        let Op::Rope { x, rope } = &self.program[value] else { unreachable!("the op is a rope") };
        self.open_chain(value, Some(rope.head_dim), &[]);
        let tables = [self.placer.vector(rope.frequencies.clone()), self.axes(&[rope])];
        let [frequencies, axes] = tables.map(|table| self.chain().operand(Source::Weight(table)));
        let (pairs, scale, x) = (rope.frequencies.len(), rope.scale, self.read(*x));
        let expression =
            format!("rope<{pairs}>({x}, {frequencies}.plain, {axes}.plain, {scale:e}f, a.given, row, position)");
        self.define(value, expression);
    }

    /// The axis of each pair of these ropes, as `rope_position` in `given.cuh` takes them.
    pub fn axes(&mut self, ropes: &[&Rope]) -> Ptr<f32> {
        const NO_AXIS: f32 = 3.0;
        if ropes.iter().all(|rope| rope.axes.is_empty()) {
            return Ptr::default();
        }
        let mut axes = Vec::new();
        for rope in ropes {
            let axis = |pair| rope.axes.get(pair).map_or(NO_AXIS, |&axis| f32::from(axis as u8));
            axes.extend((0..rope.frequencies.len()).map(axis));
        }
        self.placer.vector(axes)
    }

    pub fn add_embedding(&mut self, value: Value, x: Value, part: usize) {
        self.open_chain(value, None, &[]);
        let expression = format!("add_embedding({}, a.given, {part}, row)", self.read(x));
        self.define(value, expression);
    }

    pub fn rotate(&mut self, value: Value, x: Value, cos_sin: Value) {
        let head_dim = self.program.width(cos_sin);
        let cos_sin = self.in_form(cos_sin, Form::Plain);
        self.open_chain(value, Some(head_dim), &[cos_sin]);
        let cos_sin = self.chain().operand(Source::Buffer(cos_sin));
        let expression = format!("rotate_by<{}>({}, {cos_sin}, row)", head_dim / 2, self.read(x));
        self.define(value, expression);
    }

    pub fn select(&mut self, value: Value, x: Value) {
        let (from, form) = self.as_stored(x);
        self.open_chain(value, None, &[]);
        let selected = self.chain().load(Source::Buffer(from), form.name(), "selected");
        self.define(value, selected);
    }

    pub fn join(&mut self, value: Value, parts: [Value; 2]) {
        let parts = parts.map(|part| self.as_stored(part));
        self.open_chain(value, None, &[]);
        let [a, b] = parts.map(|(buffer, _)| self.chain().operand(Source::Buffer(buffer)));
        self.define(value, format!("join<{}, {}>({a}, {b}, item, position)", parts[0].1.name(), parts[1].1.name()));
    }

    pub fn gather(&mut self, value: Value, ids: Value, channel: usize, table: &Weight) {
        let ids = self.in_form(ids, Form::Plain);
        let matrix = self.placer.bf16(vec![alone(Linear::unbiased(table))]);
        self.open_chain(value, None, &[]);
        let [ids, entries] = [Source::Buffer(ids), Source::Table(matrix.values)].map(|it| self.chain().operand(it));
        let last = table.rows - 1;
        self.define(value, format!("table_entry({entries}, min(whole_number({ids}, row, {channel}), {last}u))"));
    }

    pub fn pool(&mut self, value: Value, ranges: Value, x: Value, reduction: Reduction) {
        let ranges = self.in_form(ranges, Form::Plain);
        let (x, form) = self.as_stored(x);
        self.open_chain(value, None, &[x]);
        let [x, ranges] = [x, ranges].map(|buffer| self.chain().operand(Source::Buffer(buffer)));
        self.define(value, format!("pool<{}, Reduction::{reduction:?}>({x}, {ranges}, item, row)", form.name()));
    }

    pub fn group_norm(&mut self, value: Value, x: Value, groups: usize, affine: &Affine, items: usize) {
        let (stored, _) = self.as_stored(x);
        let (rows, width) = (self.rows_of(value), affine.gain.cols);
        let mut scratch = |count: usize| -> BufferId { self.buffer_of(Form::Plain, rows, width, count) };
        let (sums, slopes, shifts) = (scratch(2 * items * SLICES as usize), scratch(items), scratch(items));
        let [gain, bias] = [&affine.gain, &affine.bias].map(|weight| self.placer.table(weight));
        let statistics = GroupStatistics { x: stored, groups, gain, bias, eps: affine.eps, sums, slopes, shifts };
        self.push(value, Step::GroupStatistics(statistics));

        self.open_chain(value, None, &[]);
        let [slope, shift] = [slopes, shifts].map(|buffer| self.chain().load(Source::Buffer(buffer), "PLAIN", "item"));
        let expression = format!("ROW(fmaf({}.at[i], {slope}.at[i], {shift}.at[i]))", self.read(x));
        self.define(value, expression);
    }

    /// The open chain's variable for row `index` of a weight.
    fn weight(&mut self, weight: &Weight, form: &str, index: &str) -> String {
        let table = self.placer.table(weight);
        self.chain().load(Source::Weight(table), form, index)
    }
}
