//! A mixture of experts, in each layout that checkpoints have.

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use tokmill_program::{Activation, Expert, ExpertActivation, Op, Value, Weight};

use super::builder::Builder;
use super::mlp::GatedMlp;
use crate::config::Config;
use crate::tensors::{select_channels, transposed};

/// A router and its experts.
pub struct Moe {
    pub experts: usize,
    pub top_k: usize,
    /// An expert's inner width.
    pub width: usize,
    pub normalize: bool,
    pub activation: ExpertActivation,
    /// On the router, and on each of the experts' matrices.
    pub has_biases: bool,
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
    /// Two stacks in which the gate and up take turns. Unless they are packed, their matrices are transposed.
    Interleaved { gate_up: &'static str, down: &'static str },
    /// Three stacks: gate, up and down.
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
        let experts = json.optional_size("num_experts")?.map_or_else(|| json.size("num_local_experts"), Ok)?;
        let top_k = json.size("num_experts_per_tok")?;
        ensure!(top_k <= experts, "{} is {top_k}, but there are {experts} experts", json.name("num_experts_per_tok"));
        let activation = ExpertActivation::Gated(config.activation);
        Ok(Self { experts, top_k, width: json.size(width)?, normalize, activation, has_biases: false })
    }

    /// Reads the layout that the checkpoint has. If it has none, the error names a tensor of the first.
    pub fn emit(&self, b: &mut Builder, x: Value, layouts: &[Layout]) -> Result<Value> {
        let present = |layout: &&Layout| match layout.experts {
            Experts::Separate { prefix, names: [gate, ..] } => b.has(&format!("{prefix}.0.{gate}.weight")),
            Experts::Fused { gate_up: first, .. }
            | Experts::Interleaved { gate_up: first, .. }
            | Experts::Stacked([first, ..]) => b.has(first),
        };
        let layouts = if b.is_gguf() { &GGUF } else { layouts };
        let layout = layouts.iter().find(present).unwrap_or(&layouts[0]);
        let logits = b.linear(x, layout.router, self.experts, self.has_biases)?;
        let route = b.push(Op::Route { logits, top_k: self.top_k, normalize: self.normalize });
        let mut experts = self.read(b, &layout.experts)?;
        if self.has_biases {
            for stack in self.biases(b, &layout.experts)? {
                experts.iter_mut().zip(stack).for_each(|(expert, bias)| expert.biases.push(bias));
            }
        }
        Ok(b.push(Op::Experts { x, route, experts, activation: self.activation }))
    }

    /// Those of all gates, of all ups, and of all downs.
    fn biases(&self, b: &Builder, experts: &Experts) -> Result<[Vec<Weight>; 3]> {
        let (hidden, width) = (b.config.hidden, self.width);
        let rows = |name: String, len| b.slices(&name, &[self.experts, len], &vec![1; self.experts]);
        match *experts {
            Experts::Interleaved { gate_up, down } => {
                let [gates, ups] = alternate(&rows(format!("{gate_up}_bias"), 2 * width)?, width);
                Ok([gates, ups, rows(format!("{down}_bias"), hidden)?])
            }
            Experts::Stacked(names) => {
                let [gate, up, down] = names.map(|name| name.replace(".weight", ".bias"));
                Ok([rows(gate, width)?, rows(up, width)?, rows(down, hidden)?])
            }
            _ => bail!("experts with biases are not supported in this checkpoint's layout"),
        }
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
            Experts::Interleaved { gate_up, down } => {
                let read = |name, rows, cols| match b.is_packed(name) {
                    true => b.slices(name, &[self.experts, rows, cols], &[rows]),
                    false => transposed_stack(b, name, [self.experts, rows, cols], &[rows]),
                };
                let [gates, ups] = alternate(&read(gate_up, 2 * width, hidden)?, width);
                let pairs = gates.into_iter().zip(ups);
                Ok(pairs
                    .zip(read(down, hidden, width)?)
                    .map(|((gate, up), down)| Expert::new(gate, up, down))
                    .collect())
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
    transposed_stack(b, name, [count, rows, cols], runs)
}

/// The same for a stack that is known to be stored transposed.
fn transposed_stack(b: &Builder, name: &str, [count, rows, cols]: [usize; 3], runs: &[usize]) -> Result<Vec<Weight>> {
    let matrices = b.slices(name, &[count, cols, rows], &[cols])?;
    Ok(matrices.par_iter().flat_map_iter(|matrix| transposed(matrix, runs)).collect())
}

/// The `width` even channels of each matrix or vector, and then the odd ones.
fn alternate(weights: &[Weight], width: usize) -> [Vec<Weight>; 2] {
    [0, 1].map(|first| {
        let channels: Vec<_> = (first..2 * width).step_by(2).collect();
        weights
            .par_iter()
            .map(|whole| select_channels(whole, &format!("{}[{first}::2]", whole.name), &channels))
            .collect()
    })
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
