//! A mixture of experts, in each layout that checkpoints have.

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use tokmill_program::{Activation, Expert, ExpertActivation, ExpertGroups, Op, Router, Scoring, Value, Weight};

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
    pub sigmoid: Option<SigmoidRouting>,
    /// The tensor that multiplies each expert's share.
    pub scales: Option<&'static str>,
}

/// DeepSeek's routing, whose choice has a bias.
#[derive(Clone, Copy)]
pub struct SigmoidRouting {
    groups: Option<ExpertGroups>,
    scale: f32,
}

/// The names under which a checkpoint may keep a mixture.
pub struct Layout {
    pub router: &'static str,
    pub experts: Experts,
}

/// Where gates have a name of their own, experts without one do not use it.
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
        let experts = json.optional_size("num_experts")?.or(json.optional_size("n_routed_experts")?);
        let experts = experts.map_or_else(|| json.size("num_local_experts"), Ok)?;
        let top_k = json.size("num_experts_per_tok")?;
        ensure!(top_k <= experts, "{} is {top_k}, but there are {experts} experts", json.name("num_experts_per_tok"));
        let activation = ExpertActivation::Gated(config.activation);
        Ok(Self {
            experts,
            top_k,
            width: json.size(width)?,
            normalize,
            activation,
            has_biases: false,
            sigmoid: None,
            scales: None,
        })
    }

    /// With DeepSeek's routing, under its keys.
    pub fn with_sigmoid(config: &Config) -> Result<Self> {
        let json = &config.json;
        json.expect("scoring_func", "sigmoid")?;
        json.expect("topk_method", "noaux_tc")?;
        let moe = Self::new(config, "moe_intermediate_size", json.flag("norm_topk_prob")?)?;
        let groups @ ExpertGroups { count, kept } =
            ExpertGroups { count: json.size("n_group")?, kept: json.size("topk_group")? };
        let groups = (kept != count).then_some(groups);
        ensure!(
            groups.is_none_or(|groups| groups.allow(moe.experts, moe.top_k)),
            "{} is {count} and topk_group is {kept}, but so a token cannot choose {} of {} experts",
            json.name("n_group"),
            moe.top_k,
            moe.experts
        );
        Ok(Self {
            sigmoid: Some(SigmoidRouting { groups, scale: json.positive("routed_scaling_factor")? as f32 }),
            ..moe
        })
    }

    fn router(&self, b: &Builder, name: &str) -> Result<Router> {
        let Some(SigmoidRouting { groups, scale }) = self.sigmoid else {
            let scales = self.scales.map(|name| b.weight(name, &[self.experts])).transpose()?;
            return Ok(Router { scales, ..Router::default() });
        };
        let bias = Some(b.weight(&format!("{name}.e_score_correction_bias"), &[self.experts])?);
        let scales = (scale != 1.0).then(|| Weight::filled(self.experts, scale));
        Ok(Router { scoring: Scoring::Sigmoid, bias, groups, scales })
    }

    /// Reads the layout that the checkpoint has. If it has none, the error names a tensor of the first.
    pub fn emit(&self, b: &mut Builder, x: Value, layouts: &[Layout]) -> Result<Value> {
        self.emit_routed_by(b, x, x, layouts)
    }

    /// The same with an input of its own for the router.
    pub fn emit_routed_by(&self, b: &mut Builder, x: Value, by: Value, layouts: &[Layout]) -> Result<Value> {
        let present = |layout: &&Layout| match layout.experts {
            Experts::Separate { prefix, names: [_, up, _] } => b.has(&format!("{prefix}.0.{up}.weight")),
            Experts::Fused { gate_up: first, .. }
            | Experts::Interleaved { gate_up: first, .. }
            | Experts::Stacked([_, first, _]) => b.has(first),
        };
        let layouts = if b.is_gguf() { &GGUF } else { layouts };
        let layout = layouts.iter().find(present).unwrap_or(&layouts[0]);
        let logits = b.linear(by, layout.router, self.experts, self.has_biases)?;
        let router = self.router(b, layout.router)?;
        let route = b.push(Op::Route { logits, top_k: self.top_k, normalize: self.normalize, router });
        let mut experts = self.read(b, &layout.experts, b.program.width(x))?;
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

    /// `hidden` is the width of their input and their result.
    fn read(&self, b: &Builder, experts: &Experts, hidden: usize) -> Result<Vec<Expert>> {
        let Self { experts: count, width, .. } = *self;
        let shapes = [[width, hidden], [width, hidden], [hidden, width]];
        let each_part = |read: &dyn Fn(usize) -> Result<Vec<Weight>>| {
            let gates = if self.activation.is_gated() { read(0)? } else { Vec::new() };
            anyhow::Ok([gates, read(1)?, read(2)?])
        };
        let [gates, ups, downs] = match *experts {
            Experts::Separate { prefix, names } => each_part(&|part| {
                (0..count)
                    .map(|index| b.weight(&format!("{prefix}.{index}.{}.weight", names[part]), &shapes[part]))
                    .collect()
            })?,
            Experts::Stacked(names) => each_part(&|part| {
                let [rows, cols] = shapes[part];
                b.slices(names[part], &[count, rows, cols], &[rows])
            })?,
            Experts::Fused { gate_up, down } => {
                ensure!(
                    self.activation.is_gated(),
                    "the tensor {gate_up} has gates, but this family's experts have none"
                );
                let halves = stack(b, gate_up, [count, 2 * width, hidden], &[width; 2])?;
                let [gates, ups] = [0, 1].map(|half| halves.iter().skip(half).step_by(2).cloned().collect());
                [gates, ups, stack(b, down, [count, hidden, width], &[hidden])?]
            }
            Experts::Interleaved { gate_up, down } => {
                let read = |name, rows, cols| match b.is_packed(name) {
                    true => b.slices(name, &[count, rows, cols], &[rows]),
                    false => transposed_stack(b, name, [count, rows, cols], &[rows]),
                };
                let [gates, ups] = alternate(&read(gate_up, 2 * width, hidden)?, width);
                [gates, ups, read(down, hidden, width)?]
            }
        };
        let mut gates = gates.into_iter();
        Ok(ups
            .into_iter()
            .zip(downs)
            .map(|(up, down)| Expert { gate: gates.next(), up, down, biases: Vec::new() })
            .collect())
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
