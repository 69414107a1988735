//! Emits a program's ops, and checks each tensor that they name against the config.

use anyhow::{Result, ensure};
use tokmill_program::{Op, Program, Value, Weight};

use crate::config::Config;
use crate::tensors::Tensors;

const EMBEDDING: &str = "model.embed_tokens.weight";

/// Tensor names are relative to the current layer, while there is one.
pub struct Builder<'a> {
    pub config: &'a Config,
    tensors: &'a Tensors,
    program: Program,
    scope: String,
}

impl<'a> Builder<'a> {
    pub fn new(config: &'a Config, tensors: &'a Tensors) -> Self {
        Self { config, tensors, program: Program::default(), scope: String::new() }
    }

    pub fn finish(self) -> Program {
        self.program
    }

    pub fn push(&mut self, op: Op) -> Value {
        self.program.push(op)
    }

    pub fn is_gguf(&self) -> bool {
        self.tensors.is_gguf()
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.has(&format!("{}{name}", self.scope))
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        self.tensors.weight(&format!("{}{name}", self.scope), shape)
    }

    /// Each matrix of a stack, cut into `runs` equal runs of rows.
    pub fn slices(&self, name: &str, shape: [usize; 3], runs: usize) -> Result<Vec<Weight>> {
        self.tensors.slices(&format!("{}{name}", self.scope), &shape, runs)
    }

    pub fn embed(&mut self) -> Result<Value> {
        let table = self.weight(EMBEDDING, &[self.config.vocab, self.config.hidden])?;
        Ok(self.push(Op::Embed { table }))
    }

    /// The stack of layers. Each adds `attention` of the normed stream to it, then `mlp`; both get the layer's index.
    pub fn layers(
        &mut self,
        mut x: Value,
        attention: impl Fn(&mut Self, Value, usize) -> Result<Value>,
        mlp: impl Fn(&mut Self, Value, usize) -> Result<Value>,
    ) -> Result<Value> {
        for layer in 0..self.config.layers {
            self.scope = format!("model.layers.{layer}.");
            x = self.residual(x, "input_layernorm", |b, h| attention(b, h, layer))?;
            x = self.residual(x, "post_attention_layernorm", |b, h| mlp(b, h, layer))?;
        }
        self.scope.clear();
        Ok(x)
    }

    fn residual(&mut self, x: Value, norm: &str, branch: impl Fn(&mut Self, Value) -> Result<Value>) -> Result<Value> {
        let normed = self.norm(x, norm, self.config.hidden)?;
        let branch = branch(self, normed)?;
        Ok(self.push(Op::Add { a: x, b: branch }))
    }

    /// The final norm and the head, for the tokens whose logits a step asks for.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        let Config { vocab, hidden, tied, .. } = *self.config;
        let x = self.push(Op::Select { x });
        let x = self.norm(x, "model.norm", hidden)?;
        let head = if tied { EMBEDDING } else { "lm_head.weight" };
        ensure!(self.has(head), "config.json does not set tie_word_embeddings, but the tensor {head} is missing");
        let weight = self.weight(head, &[vocab, hidden])?;
        Ok(self.push(Op::Linear { x, weight, bias: None }))
    }

    /// Norms each run of `width` channels.
    pub fn norm(&mut self, x: Value, name: &str, width: usize) -> Result<Value> {
        let gain = self.weight(&format!("{name}.weight"), &[width])?;
        Ok(self.push(Op::Norm { x, gain, eps: self.config.eps }))
    }

    pub fn linear(&mut self, x: Value, name: &str, width: usize, bias: bool) -> Result<Value> {
        let weight = self.weight(&format!("{name}.weight"), &[width, self.program.width(x)])?;
        let bias = bias.then(|| self.weight(&format!("{name}.bias"), &[width])).transpose()?;
        Ok(self.push(Op::Linear { x, weight, bias }))
    }

    pub fn scale(&mut self, x: Value, factor: f64) -> Value {
        if factor == 1.0 { x } else { self.push(Op::Scale { x, factor: factor as f32 }) }
    }
}
