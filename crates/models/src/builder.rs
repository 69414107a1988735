//! Emits the frame of a text model: its embedding, its stack of layers and its head.

use std::ops::{Deref, DerefMut};

use anyhow::{Result, ensure};
use tokmill_program::{Op, Program, Value, Weight};

use crate::config::Config;
use crate::emitter::Emitter;
use crate::tensors::Tensors;

/// Tensor names are relative to the current layer, while there is one.
pub struct Builder<'a> {
    pub config: &'a Config,
    emitter: Emitter<'a>,
    /// In an encoder, the input that takes the place of the rope.
    pub turns: Option<Value>,
}

impl<'a> Builder<'a> {
    pub fn new(config: &'a Config, tensors: &'a Tensors) -> Self {
        Self { config, emitter: Emitter::new(tensors, config.eps), turns: None }
    }

    pub fn finish(self) -> Program {
        self.emitter.program
    }

    pub fn table(&self) -> Result<Weight> {
        self.weight(&format!("{}embed_tokens.weight", self.config.root), &[self.config.vocab, self.config.hidden])
    }

    pub fn embed(&mut self) -> Result<Value> {
        let table = self.table()?;
        Ok(self.push(Op::Embed { table }))
    }

    pub fn rope(&mut self, x: Value) -> Value {
        let op = self
            .turns
            .map_or_else(|| Op::Rope { x, rope: self.config.rope.clone() }, |turns| Op::Rotate { x, cos_sin: turns });
        self.push(op)
    }

    /// The stack of layers. Each adds `attention` of the normed stream to it, then `mlp`; both get the layer's index.
    pub fn layers(
        &mut self,
        mut x: Value,
        attention: impl Fn(&mut Self, Value, usize) -> Result<Value>,
        mlp: impl Fn(&mut Self, Value, usize) -> Result<Value>,
    ) -> Result<Value> {
        for layer in 0..self.config.layers {
            self.scope = format!("{}layers.{layer}.", self.config.root);
            x = self.residual(x, "input_layernorm", |b, h| attention(b, h, layer))?;
            x = self.residual(x, "post_attention_layernorm", |b, h| mlp(b, h, layer))?;
        }
        self.scope.clear();
        Ok(x)
    }

    fn residual(&mut self, x: Value, norm: &str, branch: impl Fn(&mut Self, Value) -> Result<Value>) -> Result<Value> {
        let normed = self.emitter.norm(x, norm, self.config.hidden)?;
        let branch = branch(self, normed)?;
        Ok(self.push(Op::Add { a: x, b: branch }))
    }

    /// The final norm and the head, for the tokens whose logits a step asks for.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        const HEAD: &str = "lm_head.weight";
        let Config { vocab, hidden, tied, root, .. } = *self.config;
        let x = self.push(Op::Select { x });
        let x = self.norm(x, &format!("{root}norm"), hidden)?;
        ensure!(
            tied || self.has(HEAD),
            "config.json does not set tie_word_embeddings, but the tensor {HEAD} is missing"
        );
        let weight = if tied { self.table()? } else { self.weight(HEAD, &[vocab, hidden])? };
        Ok(self.push(Op::Linear { x, weight, bias: None }))
    }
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
