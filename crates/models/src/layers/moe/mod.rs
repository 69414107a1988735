//! A mixture of experts, with its router.

mod layout;

use anyhow::{Result, ensure};
use tokmill_program::{Activation, ExpertActivation, ExpertGroups, Op, Router, Scoring, Value, Weight};

use self::layout::Shape;
pub use self::layout::{Experts, FUSED, Layout};
use super::builder::Builder;
use super::mlp::GatedMlp;
use super::targets::{Part, Role};
use crate::config::Config;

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

    /// Reads the one of these layouts that the checkpoint has.
    pub fn emit(&self, b: &mut Builder, x: Value, layouts: &[Layout]) -> Result<Value> {
        self.emit_routed_by(b, x, x, layouts)
    }

    /// The same with an input of its own for the router.
    pub fn emit_routed_by(&self, b: &mut Builder, x: Value, by: Value, layouts: &[Layout]) -> Result<Value> {
        let layout = Layout::find(b, layouts);
        let logits = b.linear(by, layout.router, self.experts, self.has_biases)?;
        let router = self.router(b, layout.router)?;
        let route = b.push(Op::Route { logits, top_k: self.top_k, normalize: self.normalize, router });
        let Self { experts: count, width, has_biases, .. } = *self;
        let shape =
            Shape { count, hidden: b.program.width(x), width, is_gated: self.activation.is_gated(), has_biases };
        let experts = shape.read(b, &layout.experts)?;
        let mixed = b.push(Op::Experts { x, route, experts, activation: self.activation });
        // An adapter's names depend on the version of transformers that trained it, and not on the checkpoint.
        for Layout { router, experts } in layouts {
            let shape_of_router = [count, b.program.width(by)];
            b.add_target(&format!("{router}.weight"), shape_of_router, Role::Linear, vec![Part::whole(logits, 0)]);
            shape.add_targets(b, experts, mixed);
        }
        Ok(mixed)
    }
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
