//! A classifier's labels, and what turns its logits into scores.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use tokmill_program::Activation;

use super::modules::torch_activation;
use crate::files::Json;

#[derive(Clone, Debug)]
pub struct Classes {
    pub labels: Vec<String>,
    /// For one text, as transformers' `problem_type` implies.
    pub of_text: Squash,
    /// For a pair, as sentence-transformers' `CrossEncoder` has it.
    pub of_pair: Squash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Squash {
    None,
    Each(Activation),
    Softmax,
}

impl Classes {
    /// `activation` is the class that sentence-transformers' own file names. Older models name it in `config`.
    pub fn new(config: &Json, count: usize, activation: Option<&str>) -> Result<Self> {
        let mut named = activation.map(String::from);
        named = named.or(config.object("sentence_transformers")?.unwrap_or_default().get("activation_fn")?);
        named = named.or(config.get("sbert_ce_default_activation_function")?);
        let named = named.as_deref().map(torch_activation).transpose().context("the cross-encoder's activation")?;
        let named = named.map(|function| function.map_or(Squash::None, Squash::Each));

        let sigmoid = Squash::Each(Activation::Sigmoid);
        let implied = match config.get::<String>("problem_type")?.as_deref() {
            Some("regression") => Squash::None,
            Some("multi_label_classification") => sigmoid,
            None | Some("single_label_classification") if count == 1 => sigmoid,
            None | Some("single_label_classification") => Squash::Softmax,
            Some(other) => bail!("{} is `{other}`, which transformers does not have", config.name("problem_type")),
        };
        let names = label_names(config)?;
        let label = |index: usize| names.get(&index.to_string()).cloned().unwrap_or_else(|| format!("LABEL_{index}"));
        Ok(Self {
            labels: (0..count).map(label).collect(),
            of_text: named.unwrap_or(implied),
            of_pair: named.unwrap_or(sigmoid),
        })
    }

    /// How many a `...ForSequenceClassification` has.
    pub fn count(config: &Json) -> Result<usize> {
        match label_names(config)?.len() {
            0 => Ok(config.optional_size("num_labels")?.unwrap_or(2)),
            count => Ok(count),
        }
    }
}

fn label_names(config: &Json) -> Result<BTreeMap<String, String>> {
    Ok(config.get("id2label")?.unwrap_or_default())
}
