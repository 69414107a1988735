//! A mixture of experts, in each layout that checkpoints have.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use tokmill_program::{Activation, Expert, Op, Value, Weight};

use super::builder::Builder;
use super::mlp::GatedMlp;
use crate::config::Config;
use crate::tensors::transposed;

/// A router and its experts.
pub struct Moe {
    experts: usize,
    top_k: usize,
    width: usize,
    normalize: bool,
}

/// The names under which a checkpoint may keep a mixture.
pub struct Layout {
    pub router: &'static str,
    pub experts: Experts,
}

pub enum Experts {
    /// `{prefix}.{expert}.{name}.weight`, for the names of gate, up and down.
    Separate { prefix: &'static str, names: [&'static str; 3] },
    /// Two stacks with a matrix for each expert. The rows of the gate come before those of up.
    Fused { gate_up: &'static str, down: &'static str },
    /// Three such stacks: gate, up and down.
    Stacked([&'static str; 3]),
}

/// As a GGUF file has the experts of every family.
const GGUF: [Layout; 2] = [
    Layout {
        router: "ffn_gate_inp",
        experts: Experts::Stacked(["ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"]),
    },
    Layout {
        router: "ffn_gate_inp",
        experts: Experts::Fused { gate_up: "ffn_gate_up_exps.weight", down: "ffn_down_exps.weight" },
    },
];

/// As transformers holds most mixtures in memory, and so as trainers often save them.
pub const FUSED: Layout = Layout {
    router: "mlp.gate",
    experts: Experts::Fused { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" },
};

impl Moe {
    /// `width` is the config's key for an expert's inner width.
    pub fn new(config: &Config, width: &str, normalize: bool) -> Result<Self> {
        let json = &config.json;
        ensure!(
            config.activation == Activation::Silu,
            "{} must be silu in a model with experts",
            json.name("hidden_act")
        );
        let experts = json.optional_size("num_experts")?.map_or_else(|| json.size("num_local_experts"), Ok)?;
        let top_k = json.size("num_experts_per_tok")?;
        ensure!(top_k <= experts, "{} is {top_k}, but there are {experts} experts", json.name("num_experts_per_tok"));
        Ok(Self { experts, top_k, width: json.size(width)?, normalize })
    }

    /// Reads the layout that the checkpoint has. If it has none, the error names a tensor of the first.
    pub fn emit(&self, b: &mut Builder, x: Value, layouts: &[Layout]) -> Result<Value> {
        let present = |layout: &&Layout| match layout.experts {
            Experts::Separate { prefix, names: [gate, ..] } => b.has(&format!("{prefix}.0.{gate}.weight")),
            Experts::Fused { gate_up: first, .. } | Experts::Stacked([first, ..]) => b.has(first),
        };
        let layouts = if b.is_gguf() { &GGUF } else { layouts };
        let layout = layouts.iter().find(present).unwrap_or(&layouts[0]);
        let logits = b.linear(x, layout.router, self.experts, false)?;
        let route = b.push(Op::Route { logits, top_k: self.top_k, normalize: self.normalize });
        let experts = self.read(b, &layout.experts)?;
        Ok(b.push(Op::Experts { x, route, experts }))
    }

    fn read(&self, b: &Builder, experts: &Experts) -> Result<Vec<Expert>> {
        let (hidden, width) = (b.config.hidden, self.width);
        match *experts {
            Experts::Separate { prefix, names: [gate, up, down] } => {
                let expert = |index| {
                    let weight = |name, shape: [usize; 2]| b.weight(&format!("{prefix}.{index}.{name}.weight"), &shape);
                    let (gate, up) = (weight(gate, [width, hidden])?, weight(up, [width, hidden])?);
                    Ok(Expert::new(gate, up, weight(down, [hidden, width])?))
                };
                (0..self.experts).map(expert).collect()
            }
            Experts::Fused { gate_up, down } => {
                let halves = stack(b, gate_up, [self.experts, 2 * width, hidden], &[width; 2])?;
                let downs = stack(b, down, [self.experts, hidden, width], &[hidden])?;
                let pairs = halves.as_chunks().0.iter().cloned();
                Ok(pairs.zip(downs).map(|([gate, up], down)| Expert::new(gate, up, down)).collect())
            }
            Experts::Stacked([gate, up, down]) => {
                let [gates, ups] = [gate, up].map(|name| b.slices(name, &[self.experts, width, hidden], &[width]));
                let pairs = gates?.into_iter().zip(ups?);
                let downs = b.slices(down, &[self.experts, hidden, width], &[hidden])?;
                Ok(pairs.zip(downs).map(|((gate, up), down)| Expert::new(gate, up, down)).collect())
            }
        }
    }
}

/// Each matrix of a stack, cut into runs of rows. Qwen3-VL publishes them transposed, which only their shape tells.
fn stack(b: &Builder, name: &str, [count, rows, cols]: [usize; 3], runs: &[usize]) -> Result<Vec<Weight>> {
    if rows == cols || !b.has_shape(name, &[count, cols, rows]) {
        return b.slices(name, &[count, rows, cols], runs);
    }
    let matrices = b.slices(name, &[count, cols, rows], &[cols])?;
    Ok(matrices.par_iter().flat_map_iter(|matrix| transposed(matrix, runs)).collect())
}

/// Adds to what the routed experts made of `x` an expert that every token goes to, times the sigmoid of its own gate.
pub fn add_shared_expert(b: &mut Builder, x: Value, routed: Value) -> Result<Value> {
    let mlp = GatedMlp { prefix: "mlp.shared_expert", width: "shared_expert_intermediate_size", ..GatedMlp::PLAIN };
    let shared = mlp.emit(b, x)?;
    let gate = b.linear(x, "mlp.shared_expert_gate", 1, false)?;
    let by = b.activate(gate, Activation::Sigmoid);
    let shared = b.push(Op::ScaleRows { x: shared, by });
    Ok(b.push(Op::Add { a: routed, b: shared }))
}
