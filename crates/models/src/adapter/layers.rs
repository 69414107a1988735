//! Finds the layer that each of an adapter's tensors is for. None is passed over unless it changes nothing.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokmill_program::Weight;

use super::base::BaseModel;
use super::config::AdapterConfig;
use crate::files::folder::ADAPTER_CONFIG;
use crate::layers::{Role, Target};
use crate::tensors::Tensors;

/// What PEFT puts before the names of the model that it wraps.
const WRAPPER: &str = "base_model.model.";
/// What it puts after a module's name, once for each further wrapper around it.
const INNER: &str = ".base_layer";
/// How the names of A and B end, for a linear layer and for a table.
const LINEAR: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const TABLE: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];

/// An update as PEFT stores it: `a` has a row for each unit of rank, and `b` a column.
pub struct Stored<'a> {
    /// That of `a`.
    pub name: &'a str,
    pub target: &'a Target,
    /// Those that it has an update for, or `0..1` if the target is one matrix. In `a` they follow each other, and in `b`
    /// their columns take turns.
    pub experts: Range<usize>,
    pub a: Weight,
    pub b: Weight,
    pub scale: f32,
}

pub fn find<'a>(tensors: &'a Tensors, config: &AdapterConfig, base: &'a BaseModel) -> Result<Vec<Stored<'a>>> {
    let mut found = Vec::new();
    for name in tensors.names() {
        let read = match [LINEAR, TABLE].into_iter().find(|ends| ends.iter().any(|end| name.ends_with(end))) {
            Some(ends @ [a, _]) if name.ends_with(a) => {
                update(tensors, config, base, name, ends).map(|update| found.extend(update))
            }
            Some([a, b]) if tensors.has(&name.replace(b, a)) => Ok(()),
            Some([a, b]) => Err(anyhow!("the tensor {} is missing", name.replace(b, a))),
            None => check_copy(tensors, base, name),
        };
        read.with_context(|| format!("cannot apply the tensor {}", name.escape_debug()))?;
    }
    ensure!(!found.is_empty(), "it updates none of the model's layers");
    Ok(found)
}

/// The module's own name, and how many wrappers are around the one that has this tensor.
fn module(stem: &str) -> (&str, usize) {
    let wrapped = stem.strip_prefix(WRAPPER).unwrap_or(stem);
    let module = wrapped.trim_end_matches(INNER);
    (module, (wrapped.len() - module.len()) / INNER.len())
}

fn matrix(tensors: &Tensors, name: &str) -> Result<Weight> {
    let shape = tensors.shape(name).with_context(|| format!("the tensor {name} is missing"))?;
    ensure!(shape.len() == 2 && !shape.contains(&0), "the tensor {name} has shape {shape:?}, and is no matrix");
    tensors.flat(name, shape)
}

fn update<'a>(
    tensors: &Tensors,
    config: &AdapterConfig,
    base: &'a BaseModel,
    name: &'a str,
    ends: [&str; 2],
) -> Result<Option<Stored<'a>>> {
    let stem = &name[..name.len() - ends[0].len()];
    let (module, depth) = module(stem);
    let (parameters, expert) = base.parameters(module);
    let name_of_b = format!("{stem}{}", ends[1]);
    // B starts as zeros, and stays so in a part that training never ran, such as a vision tower that saw no picture.
    if parameters.is_empty() && is_zero(tensors, &name_of_b) {
        return Ok(None);
    }

    // PEFT wraps a module once for each parameter that is targeted as such, the first one innermost.
    let full_name = |target: &Target| format!("{module}.{}", target.name.rsplit('.').next().unwrap_or_default());
    let mut targeted: Vec<_> = parameters.iter().map(|target| (target, full_name(target))).collect();
    targeted.retain(|(_, name)| config.targets_parameter(name));
    let is_of_module = targeted.is_empty();
    if is_of_module {
        let weight = parameters.iter().find(|target| target.name.ends_with(".weight"));
        targeted.extend(weight.map(|target| (target, module.into())));
    }
    let Some((target, key)) = targeted.into_iter().nth_back(depth) else {
        ensure!(parameters.is_empty(), "target_parameters does not say which parameter of {module} it updates");
        bail!(
            "{} is no layer of the served text model that an adapter can update; check that this is the adapter's \
             base model, in safetensors, or merge the adapter into the checkpoint",
            module.escape_debug()
        );
    };
    ensure!((target.role == Role::Table) == (ends == TABLE), "{module} is another kind of layer in the served model");
    if is_of_module && let Some(key) = config.selection.left_out_by(module, &base.aliases(module), target.role)? {
        ensure!(
            is_zero(tensors, &name_of_b),
            "{key} in {ADAPTER_CONFIG} leaves out {module}, so PEFT would ignore this tensor; correct that key, or \
             remove the tensor"
        );
        return Ok(None);
    }

    let count = if let Role::Experts { count, .. } = target.role { count } else { 1 };
    ensure!(expert.is_none_or(|expert| expert < count), "the served model has {count} experts");
    let experts = expert.map_or(0..count, |expert| expert..expert + 1);
    let (rank, scale) = config.rank_and_scale(&key);
    ensure!(scale.is_finite(), "its lora_alpha is too large");
    let (a, b) = (matrix(tensors, name)?, matrix(tensors, &name_of_b)?);
    let [rows, cols] = target.shape;
    let [outputs, inputs] = if target.role == Role::Table { [cols, rows] } else { [rows, cols] };
    let shapes = [[a.rows, a.cols], [b.rows, b.cols]];
    let expected = [[experts.len() * rank, inputs], [outputs, experts.len() * rank]];
    ensure!(
        shapes == expected,
        "A and B have the shapes {shapes:?}, but the served model and a rank of {rank} imply {expected:?}; check that \
         this is the adapter's base model, with the same vocabulary"
    );
    Ok(Some(Stored { name, target, experts, a, b, scale }))
}

fn is_zero(tensors: &Tensors, name: &str) -> bool {
    let shape = tensors.shape(name).filter(|shape| !shape.is_empty() && !shape.contains(&0));
    let weight = shape.and_then(|shape| tensors.flat(name, shape).ok());
    weight.is_some_and(|weight| weight.values(0..weight.rows).iter().all(|&value| value == 0.0))
}

/// PEFT saves the embedding and the head beside their updates. Those must be the served ones.
fn check_copy(tensors: &Tensors, base: &BaseModel, name: &str) -> Result<()> {
    let parameters = name.strip_suffix(".weight").map(|stem| base.parameters(module(stem).0).0);
    let Some([target @ Target { role: Role::Table | Role::Head, .. }]) = parameters else {
        bail!(
            "it is no LoRA factor, but a whole tensor such as modules_to_save and bias give; merge the adapter into \
             the checkpoint"
        );
    };
    let copy = matrix(tensors, name)?;
    ensure!(
        [copy.rows, copy.cols] == target.shape && base.has_values(target, &copy),
        "it differs from the served model's {}; merge the adapter into the checkpoint if that was trained or resized, \
         and otherwise save the adapter with save_embedding_layers=False",
        target.name
    );
    Ok(())
}
