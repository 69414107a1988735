//! Emits the frame of a text model: its embedding, its stack of layers and its head.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use tokmill_program::{Op, Program, Rope, TokenId, Value, Weight};

use super::emitter::Emitter;
use super::targets::Role;
use crate::config::{Config, TensorNames};
use crate::tensors::Tensors;

/// Whose logits a program yields.
#[derive(Clone, PartialEq)]
pub enum Logits {
    All,
    /// These tokens' alone, as a reranker's "yes" and "no".
    Of(Vec<TokenId>),
    /// The checkpoint need not have a head: only [`Builder::hidden_states`] is wanted.
    None,
}

/// Tensor names are relative to the current layer, while there is one.
pub struct Builder<'a> {
    pub config: &'a Config,
    emitter: Emitter<'a>,
    /// Those of the config's names that the checkpoint has.
    pub root: &'static str,
    head_name: &'static str,
    /// In an encoder, the input that takes the place of the rope.
    pub cos_sin: Option<Value>,
    /// Gives the head a weight of its own even if it equals the embedding, to replace a model whose head did not.
    pub keeps_head_apart: bool,
    /// The tensors whose one value is a setting of an op and no weight, so that new weights cannot change it.
    pub constants: Vec<(String, f32)>,
    pub wanted_logits: Logits,
    /// The result of the final norm, once that has been emitted.
    pub hidden_states: Option<Value>,
    /// Set by a family whose config makes attention see both ways. Its ops stay causal until they become an encoder's.
    pub attends_both_ways: bool,
    /// The residual stream as it enters each layer, and as it leaves the last.
    pub streams: Vec<Value>,
    /// Set to the decoder's embedding and output head, it has a family emit its MTP layer in place of the decoder.
    pub mtp_shares: Option<[Weight; 2]>,
    /// Found with the embedding, which it may be.
    head: Option<Weight>,
    is_tied: bool,
}

impl<'a> Builder<'a> {
    pub fn new(config: &'a Config, tensors: &'a Tensors) -> Self {
        let TensorNames { roots, heads, norm, .. } = config.tensors;
        Self {
            config,
            emitter: Emitter::new(tensors, config.eps),
            root: roots.iter().find(|root| tensors.has(&format!("{root}{norm}.weight"))).unwrap_or(&roots[0]),
            head_name: heads.iter().find(|head| tensors.has(head)).unwrap_or(&heads[0]),
            cos_sin: None,
            keeps_head_apart: false,
            constants: Vec::new(),
            wanted_logits: Logits::All,
            hidden_states: None,
            attends_both_ways: false,
            streams: Vec::new(),
            mtp_shares: None,
            head: None,
            is_tied: false,
        }
    }

    pub fn finish(self) -> Program {
        self.emitter.program
    }

    /// Whether the head and the embedding have turned out to be one weight.
    pub fn is_tied(&self) -> bool {
        self.is_tied
    }

    fn table_name(&self) -> String {
        format!("{}{}.weight", self.root, self.config.tensors.table)
    }

    pub fn table(&self) -> Result<Weight> {
        self.weight(&self.table_name(), &[self.config.vocab, self.config.hidden])
    }

    /// As in transformers, `tie_word_embeddings` lets either stand in for the other, and two that differ stay apart.
    fn table_and_head(&self) -> Result<[Weight; 2]> {
        let Config { vocab, hidden, tied, .. } = *self.config;
        let head_name = self.head_name;
        let head = self.has(head_name).then(|| self.weight(head_name, &[vocab, hidden])).transpose()?;
        ensure!(
            tied || head.is_some(),
            "config.json does not set tie_word_embeddings, but the tensor {head_name} is missing"
        );
        let shared = match head {
            None => self.table()?,
            Some(head) if tied && !self.has(&self.table_name()) => head,
            Some(head) => {
                let table = self.table()?;
                if !tied || !have_same_values(&table, &head) {
                    return Ok([table, head]);
                }
                table
            }
        };
        let mut both = [shared.clone(), shared];
        if self.keeps_head_apart {
            both[0].name = self.table_name().into();
            both[1].name = head_name.into();
        }
        Ok(both)
    }

    pub fn embed(&mut self) -> Result<Value> {
        if self.wanted_logits == Logits::None {
            let table = self.table()?;
            return Ok(self.push(Op::Embed { table }));
        }
        let [table, mut head] = self.table_and_head()?;
        self.is_tied = table.name == head.name;
        if let Logits::Of(tokens) = &self.wanted_logits {
            let past = tokens.iter().find(|&&token| token as usize >= head.rows);
            ensure!(past.is_none(), "the tokens that give the score, {tokens:?}, must be below {}", head.rows);
            let rows = tokens.iter().flat_map(|&token| head.row(token as usize));
            head = Weight::from_values(&format!("{}{tokens:?}", head.name), [tokens.len(), head.cols], rows);
        }
        self.head = Some(head);
        let name = self.table_name();
        Ok(self.push_target(Op::Embed { table }, &name, Role::Table))
    }

    /// The value of a tensor that training leaves as it is.
    pub fn constant(&mut self, name: &str) -> Result<f32> {
        let stored = self.weight(name, &[1])?;
        let value = stored.row(0)[0];
        self.constants.push((stored.name.to_string(), value));
        Ok(value)
    }

    pub fn rope(&mut self, x: Value, rope: &Arc<Rope>) -> Value {
        match self.cos_sin {
            Some(cos_sin) => self.push(Op::Rotate { x, cos_sin }),
            None => self.push(Op::Rope { x, rope: rope.clone() }),
        }
    }

    /// Those of PyTorch's depthwise `Conv1d`. `taps` is the config's key for their count.
    pub fn causal_conv_weights(
        &self,
        name: &str,
        channels: usize,
        taps: &str,
        bias: bool,
    ) -> Result<(Weight, Option<Weight>)> {
        let count = self.config.json.size(taps)?;
        ensure!(count > 1, "{} must be at least 2", self.config.json.name(taps));
        let weight = self.flat(&format!("{name}.weight"), &[channels, 1, count])?;
        Ok((weight, bias.then(|| self.weight(&format!("{name}.bias"), &[channels])).transpose()?))
    }

    /// The stack of layers. `layer` gets the residual stream and the layer's index, and returns the stream.
    pub fn each_layer(
        &mut self,
        mut x: Value,
        mut layer: impl FnMut(&mut Self, Value, usize) -> Result<Value>,
    ) -> Result<Value> {
        for index in 0..self.config.layers {
            self.scope = format!("{}layers.{index}.", self.root);
            self.streams.push(x);
            x = layer(self, x, index)?;
            if index < self.config.deepstack_layers {
                x = self.push(Op::AddEmbedding { x, part: index + 1 });
            }
        }
        self.streams.push(x);
        self.scope.clear();
        Ok(x)
    }

    /// Llama's stack of layers. Each adds `attention` of the normed stream to it, then `mlp`; both get the layer's index.
    pub fn layers(
        &mut self,
        x: Value,
        attention: impl Fn(&mut Self, Value, usize) -> Result<Value>,
        mlp: impl Fn(&mut Self, Value, usize) -> Result<Value>,
    ) -> Result<Value> {
        self.each_layer(x, |b, x, layer| {
            let x = b.residual(x, "input_layernorm", |b, h| attention(b, h, layer))?;
            b.residual(x, "post_attention_layernorm", |b, h| mlp(b, h, layer))
        })
    }

    /// `x + branch(norm(x))`.
    pub fn residual(
        &mut self,
        x: Value,
        norm: &str,
        branch: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = self.emitter.norm(x, norm, self.config.hidden)?;
        let branch = branch(self, normed)?;
        Ok(self.push(Op::Add { a: x, b: branch }))
    }

    /// The final norm and the head, for the tokens whose logits a step asks for.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        let x = self.push(Op::Select { x });
        let x = self.emitter.norm(x, &format!("{}{}", self.root, self.config.tensors.norm), self.config.hidden)?;
        self.hidden_states = Some(x);
        if self.wanted_logits == Logits::None { Ok(x) } else { self.head(x) }
    }

    pub fn head(&mut self, x: Value) -> Result<Value> {
        let weight = self.head.take().context("a family must embed its tokens before it asks for their logits")?;
        let name = self.head_name;
        Ok(self.push_target(Op::Linear { x, weight, bias: None }, name, Role::Head))
    }
}

fn have_same_values(a: &Weight, b: &Weight) -> bool {
    // A trainer's tied tensors are one, which is not worth copying from its device.
    let are_one = a.device_address().is_some() && a.device_address() == b.device_address();
    let has_same_bytes = a.format == b.format && (are_one || a.bytes() == b.bytes());
    let are_same = has_same_bytes || (0..a.rows).into_par_iter().all(|row| a.row(row) == b.row(row));
    a.evict();
    b.evict();
    are_same
}

impl<'a> Deref for Builder<'a> {
    type Target = Emitter<'a>;

    fn deref(&self) -> &Self::Target {
        &self.emitter
    }
}

impl DerefMut for Builder<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.emitter
    }
}
