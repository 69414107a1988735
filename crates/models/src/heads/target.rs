//! What a head takes from its target, and the checks that it fits.

use anyhow::{Context, Result, ensure};
use tokmill_program::{Op, Program, TokenId, Value, Vocabulary, Weight};

use crate::config::Config;
use crate::files::Json;
use crate::layers::Builder;

const REMEDY: &str = "choose a head that was trained for this model";

/// Where configs name the layers that a head reads. The number is 1 if it reads what leaves them, and 0 if what enters.
const TAP_KEYS: [(&str, i64); 5] = [
    ("eagle_aux_hidden_state_layer_ids", 0),
    ("aux_hidden_state_layer_ids", 0),
    ("dspark_target_layer_ids", 1),
    ("target_layer_ids", 1),
    ("layer_ids", 0),
];

pub struct TargetModel<'a> {
    pub config: &'a Config,
    pub program: &'a Program,
    /// The residual stream as it enters each layer, and as it leaves the last.
    pub streams: &'a [Value],
}

impl TargetModel<'_> {
    /// Refuses a size in a head's config that is not the target's. `key` may be absent.
    pub fn expect(&self, json: &Json, key: &str, size: usize) -> Result<()> {
        let own = json.optional_size(key)?.unwrap_or(size);
        ensure!(own == size, "{} is {own}, but the model's is {size}; {REMEDY}", json.name(key));
        Ok(())
    }

    /// The checks that every head with layers of its own has.
    pub fn check(&self, head: &Config) -> Result<()> {
        let has_own_width = head.json.optional_size("target_hidden_size")?.is_some();
        self.expect(&head.json, if has_own_width { "target_hidden_size" } else { "hidden_size" }, self.config.hidden)?;
        self.expect(&head.json, "vocab_size", self.config.vocab)?;
        self.expect(&head.json, "num_target_layers", self.config.layers)
    }

    /// The streams that a head's config names, or else those that enter the `usual` layers.
    pub fn taps(&self, json: &Json, usual: Vec<i64>) -> Result<Vec<Value>> {
        let mut named = (usual, "the usual choice of layers".to_owned());
        for (key, offset) in TAP_KEYS {
            if let Some(layers) = json.get::<Vec<i32>>(key)?.filter(|layers| !layers.is_empty()) {
                named = (layers.into_iter().map(|layer| i64::from(layer) + offset).collect(), json.name(key));
                break;
            }
        }
        let (layers, source) = named;
        let stream = |layer: i64| self.streams.get(usize::try_from(layer).ok()?).copied();
        let streams: Option<Vec<_>> = layers.into_iter().map(stream).collect();
        streams.with_context(|| format!("{source} names a layer past the model's {}; {REMEDY}", self.config.layers))
    }

    pub fn table(&self) -> Result<Weight> {
        self.program.table().cloned().context("the model has no embedding")
    }

    /// The matrix behind its logits.
    pub fn output(&self) -> Result<Weight> {
        let matrix = |op: &Op| if let Op::Linear { weight, .. } = op { Some(weight.clone()) } else { None };
        self.program.ops().iter().rev().find_map(matrix).context("the model has no output head")
    }

    /// The tap and the projection of a head whose state is the target's after its final norm.
    pub fn final_state(&self) -> Result<(Vec<Value>, Program)> {
        let norm = |ops: &[Op]| match ops {
            [Op::Select { x }, Op::Norm { gain, eps, .. }] => Some((*x, gain.clone(), *eps)),
            _ => None,
        };
        let (tap, gain, eps) = self.program.ops().windows(2).find_map(norm).context("the model has no final norm")?;
        let mut projection = Program::default();
        let x = projection.push(Op::Input { width: self.program.width(tap) });
        projection.push(Op::Norm { x, gain, eps });
        Ok((vec![tap], projection))
    }

    /// A head's own matrix of this name and so many rows, or else the target's.
    fn own_or(&self, b: &Builder, name: &str, rows: usize, shared: Weight) -> Result<Weight> {
        let shape = [rows, b.config.hidden];
        if !b.has(name) && [shared.rows, shared.cols] == shape { Ok(shared) } else { b.weight(name, &shape) }
    }

    pub fn embed(&self, b: &mut Builder) -> Result<Value> {
        let table = self.own_or(b, "embed_tokens.weight", b.config.vocab, self.table()?)?;
        Ok(b.push(Op::Embed { table }))
    }

    /// A head's logits, which may be those of only some tokens: logit `i` is then that of token `i + d2t[i]`.
    pub fn logits(&self, b: &mut Builder, x: Value) -> Result<Vocabulary> {
        let vocab = b.config.vocab;
        let count = b.config.json.optional_size("draft_vocab_size")?.unwrap_or(vocab);
        let weight = self.own_or(b, "lm_head.weight", count, self.output()?)?;
        b.push(Op::Linear { x, weight, bias: None });
        if count == vocab && !b.has("d2t") {
            return Ok(Vocabulary::All);
        }
        let tokens = b.integers("d2t", count)?.into_iter().zip(0..).map(|(offset, index)| offset.saturating_add(index));
        Ok(Vocabulary::Some(self.tokens(tokens, "d2t")?.into()))
    }

    /// The ids that a head's tensor gives.
    pub fn tokens(&self, ids: impl IntoIterator<Item = i64>, tensor: &str) -> Result<Vec<TokenId>> {
        let vocab = self.config.vocab;
        let token = |id: i64| {
            let token = TokenId::try_from(id).ok().filter(|&token| (token as usize) < vocab);
            token.with_context(|| {
                format!("the tensor {tensor} gives the token {id}, but the model has {vocab}; {REMEDY}")
            })
        };
        ids.into_iter().map(token).collect()
    }
}
