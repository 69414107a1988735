//! Emits a program's ops, and checks the shape of each tensor that they name.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_program::{Activation, Affine, Attention, Format, Op, Program, Value, Weight, Window};

use super::targets::{Part, Role, Target};
use crate::tensors::{Tensors, select_channels};

pub struct Emitter<'a> {
    tensors: &'a Tensors,
    pub program: Program,
    /// What tensor names start with.
    pub scope: String,
    /// Of the norms from here on.
    pub eps: f32,
    /// The checkpoint stores each RMS norm's gain less one.
    pub adds_one_to_gains: bool,
    /// What an adapter may update, so far.
    pub targets: Vec<Target>,
}

impl<'a> Emitter<'a> {
    pub fn new(tensors: &'a Tensors, eps: f32) -> Self {
        let (program, targets) = (Program::default(), Vec::new());
        Self { tensors, program, scope: String::new(), eps, adds_one_to_gains: false, targets }
    }

    /// One that goes on with a program.
    pub fn after(program: Program, tensors: &'a Tensors, eps: f32) -> Self {
        Self { program, ..Self::new(tensors, eps) }
    }

    pub fn push(&mut self, op: Op) -> Value {
        self.program.push(op)
    }

    /// Pushes an op whose one matrix is all of the parameter with this name.
    pub fn push_target(&mut self, op: Op, name: &str, role: Role) -> Value {
        let value = self.push(op);
        let weight = self.program[value].matrices()[0];
        self.targets.push(Target::whole(format!("{}{name}", self.scope), role, weight, value));
        value
    }

    /// Notes which matrices have been made of a parameter.
    pub fn add_target(&mut self, name: &str, shape: [usize; 2], role: Role, parts: Vec<Part>) {
        self.targets.push(Target { name: format!("{}{name}", self.scope), shape, role, parts });
    }

    pub fn is_gguf(&self) -> bool {
        self.tensors.is_gguf()
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.has(&format!("{}{name}", self.scope))
    }

    pub fn is_packed(&self, name: &str) -> bool {
        self.tensors.is_packed(&format!("{}{name}", self.scope))
    }

    pub fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.tensors.shape(&format!("{}{name}", self.scope)) == Some(shape)
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        self.tensors.weight(&format!("{}{name}", self.scope), shape)
    }

    /// Lets the checkpoint have tensors of this module, which no answer depends on.
    pub fn pass_over(&self, module: &str) {
        self.tensors.pass_over(&format!("{}{module}", self.scope));
    }

    /// Each matrix of a stack, cut into runs of so many rows.
    pub fn slices(&self, name: &str, shape: &[usize], runs: &[usize]) -> Result<Vec<Weight>> {
        self.tensors.slices(&format!("{}{name}", self.scope), shape, runs)
    }

    /// A tensor of any rank, with a row for each index of its first axis.
    pub fn flat(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        self.tensors.flat(&format!("{}{name}", self.scope), shape)
    }

    /// Norms each run of `width` channels.
    pub fn norm(&mut self, x: Value, name: &str, width: usize) -> Result<Value> {
        let mut gain = self.weight(&format!("{name}.weight"), &[width])?;
        // llama.cpp's converter has added it already.
        if self.adds_one_to_gains && !self.is_gguf() {
            gain = Weight::from_values(&gain.name, [1, width], gain.row(0).iter().map(|stored| 1.0 + stored));
        }
        Ok(self.push(Op::Norm { x, gain, eps: self.eps }))
    }

    pub fn linear(&mut self, x: Value, name: &str, width: usize, bias: bool) -> Result<Value> {
        let weight = self.weight(&format!("{name}.weight"), &[width, self.program.width(x)])?;
        let bias = bias.then(|| self.weight(&format!("{name}.bias"), &[width])).transpose()?;
        Ok(self.push_target(Op::Linear { x, weight, bias }, &format!("{name}.weight"), Role::Linear))
    }

    /// Projections without biases, whose rows are stored one after another in one tensor.
    pub fn fused_linears<const N: usize>(&mut self, x: Value, name: &str, widths: [usize; N]) -> Result<[Value; N]> {
        let shape = [widths.iter().sum(), self.program.width(x)];
        let weights = self.slices(&format!("{name}.weight"), &shape, &widths)?;
        let results =
            std::array::from_fn(|part| self.push(Op::Linear { x, weight: weights[part].clone(), bias: None }));
        let start = |part| widths[..part].iter().sum::<usize>();
        let parts = (0..N).map(|part| Part::new(results[part], 0, start(part)..start(part + 1))).collect();
        self.add_target(&format!("{name}.weight"), shape, Role::Linear, parts);
        Ok(results)
    }

    /// Projections whose rows are mixed in one tensor. It has `groups` equal groups of rows, and each of those has runs of
    /// the lengths in `runs`. A result has the runs that its entry of `parts` lists, each from all groups in turn.
    pub fn grouped_linears<const N: usize>(
        &mut self,
        x: Value,
        name: &str,
        bias: bool,
        (groups, runs): (usize, &[usize]),
        parts: [&[usize]; N],
    ) -> Result<[Value; N]> {
        let group_rows: usize = runs.iter().sum();
        let rows = groups.saturating_mul(group_rows);
        let channels_of = |&run: &usize| {
            let start: usize = runs[..run].iter().sum();
            (0..groups).flat_map(move |group| group * group_rows + start..group * group_rows + start + runs[run])
        };
        self.selected_linears(x, name, bias, rows, |part| parts[part].iter().flat_map(channels_of).collect())
    }

    /// Projections that each have some of one tensor's `rows`. `channels` lists those of a result, by its index.
    pub fn selected_linears<const N: usize>(
        &mut self,
        x: Value,
        name: &str,
        bias: bool,
        rows: usize,
        channels: impl Fn(usize) -> Vec<usize>,
    ) -> Result<[Value; N]> {
        let weight = self.weight(&format!("{name}.weight"), &[rows, self.program.width(x)])?;
        let bias = bias.then(|| self.weight(&format!("{name}.bias"), &[rows])).transpose()?;
        let mut parts = Vec::new();
        let results = std::array::from_fn(|part| {
            let channels = channels(part);
            let select = |whole: &Weight| select_channels(whole, &format!("{}[{part}]", whole.name), &channels);
            let result = self.push(Op::Linear { x, weight: select(&weight), bias: bias.as_ref().map(select) });
            parts.push(Part::new(result, 0, channels));
            result
        });
        self.add_target(&format!("{name}.weight"), [rows, weight.cols], Role::Linear, parts);
        Ok(results)
    }

    /// `cap * tanh(x / cap)`.
    pub fn soft_cap(&mut self, x: Value, cap: f64) -> Value {
        let x = self.scale(x, 1.0 / cap);
        let x = self.activate(x, Activation::Tanh);
        self.scale(x, cap)
    }

    pub fn scale(&mut self, x: Value, factor: f64) -> Value {
        if factor == 1.0 { x } else { self.push(Op::Scale { x, factor: factor as f32 }) }
    }

    pub fn activate(&mut self, x: Value, function: Activation) -> Value {
        self.push(Op::Activate { x, function })
    }

    pub fn affine(&self, x: Value, name: &str) -> Result<Affine> {
        let [gain, bias] =
            ["weight", "bias"].map(|part| self.weight(&format!("{name}.{part}"), &[self.program.width(x)]));
        Ok(Affine { gain: gain?, bias: bias?, eps: self.eps })
    }

    pub fn layer_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let affine = self.affine(x, name)?;
        Ok(self.push(Op::LayerNorm { x, affine }))
    }

    pub fn positions(&mut self, x: Value, name: &str, count: usize) -> Result<Value> {
        let table = self.weight(&format!("{name}.weight"), &[count, self.program.width(x)])?;
        Ok(self.push(Op::Positions { x, table }))
    }

    /// PyTorch's `Conv1d` if the window is flatter than it is wide, and otherwise its `Conv2d`.
    pub fn conv(&mut self, x: Value, name: &str, width: usize, window: Window) -> Result<Value> {
        let (inputs, taps, size) =
            (self.program.width(x), window.taps(), &window.size[usize::from(window.size[0] < window.size[1])..]);
        let stored = self.flat(&format!("{name}.weight"), &[&[width, inputs], size].concat())?;
        let by_tap = |row: Vec<f32>| (0..taps * inputs).map(move |at| row[at % inputs * taps + at / inputs]);
        let weight = Weight::from_values(
            &stored.name,
            [width, taps * inputs],
            (0..width).flat_map(|row| by_tap(stored.row(row))),
        );
        let bias = Some(self.weight(&format!("{name}.bias"), &[width])?);
        Ok(self.push(if taps == 1 { Op::Linear { x, weight, bias } } else { Op::Conv { x, weight, bias, window } }))
    }

    /// The sum of each square of `side` by `side` rows, times a gain for each channel. It is a convolution by diagonal
    /// matrices, which costs under 1% of a vision tower's work.
    pub fn sum_pool(&mut self, x: Value, side: usize, gains: &[f32], bias: Option<Weight>) -> Value {
        let (window, width) = (Window::blocks(side), gains.len());
        let cols = window.taps() * width;
        let mut bytes = vec![0; Format::F32.bytes(width * cols)];
        for (channel, row) in bytes.as_chunks_mut().0.chunks_mut(cols).enumerate() {
            row[channel..].iter_mut().step_by(width).for_each(|value| *value = gains[channel].to_le_bytes());
        }
        let weight = Weight::new("pooling", [width, cols], Format::F32, Arc::new(bytes), 0);
        self.push(Op::Conv { x, weight, bias, window })
    }

    /// Limits `x` to the range that the tensors `{name}_min` and `{name}_max` give.
    pub fn clamp(&mut self, x: Value, name: &str) -> Result<Value> {
        let name = format!("{}{name}", self.scope);
        let [low, high] = [self.tensors.bound(&format!("{name}_min"))?, self.tensors.bound(&format!("{name}_max"))?];
        ensure!(low <= high, "the tensor {name}_min is {low}, but must be at most {name}_max, which is {high}");
        Ok(self.push(Op::Clamp { x, bounds: Weight::from_values(&name, [1, 2], [low, high]) }))
    }

    /// `x + branch(layer_norm(x))`.
    pub fn pre_normed(
        &mut self,
        x: Value,
        norm: &str,
        branch: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = self.layer_norm(x, norm)?;
        let b = branch(self, normed)?;
        Ok(self.push(Op::Add { a: x, b }))
    }

    /// From `x` to `from`, as Whisper and SigLIP have it.
    pub fn attention(&mut self, x: Value, from: Value, name: &str, shape: Attention) -> Result<Value> {
        let width = self.program.width(x);
        // A bias on the keys adds the same to all of a query's scores, so it is checked and then left out.
        let key_bias = format!("{name}.k_proj.bias");
        if self.has(&key_bias) {
            self.weight(&key_bias, &[width])?;
        }
        let [q, k, v] = [(x, "q", true), (from, "k", false), (from, "v", true)]
            .map(|(x, part, bias)| self.linear(x, &format!("{name}.{part}_proj"), width, bias));
        let mixed = self.push(Op::attention([q?, k?, v?], shape));
        self.linear(mixed, &format!("{name}.out_proj"), width, true)
    }

    /// `fc2(function(fc1(x)))`.
    pub fn mlp(&mut self, x: Value, prefix: &str, hidden: usize, function: Activation) -> Result<Value> {
        let hidden = self.linear(x, &format!("{prefix}fc1"), hidden, true)?;
        let hidden = self.activate(hidden, function);
        self.linear(hidden, &format!("{prefix}fc2"), self.program.width(x), true)
    }
}
