//! A checkpoint's own layer for multi-token prediction (MTP), which is one more of the family's layers.

use anyhow::Result;
use tokmill_program::{Op, Value, Weight};

use super::builder::Builder;

/// What a family calls its tensors.
#[derive(Clone, Copy)]
pub struct MtpNames {
    /// What they all start with, given the decoder's root and its count of layers.
    pub scope: fn(&str, usize) -> String,
    pub embedding_norm: &'static str,
    pub state_norm: &'static str,
    /// The matrix that takes the two, end to end.
    pub join: &'static str,
    /// What the names of its attention, its MLP and their norms go on with.
    pub layer: &'static str,
    pub norm: &'static str,
}

impl MtpNames {
    /// A tensor that tells whether a checkpoint has the layer.
    pub fn marker(&self, b: &Builder) -> String {
        format!("{}{}.weight", (self.scope)(b.root, b.config.layers), self.embedding_norm)
    }

    /// Emits the decoder of a chain, with the target's embedding and output head. [`Builder::hidden_states`] is its state.
    pub fn emit(
        &self,
        b: &mut Builder,
        [table, output]: [Weight; 2],
        attention: impl FnOnce(&mut Builder, Value) -> Result<Value>,
        mlp: impl FnOnce(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Value> {
        let (hidden, scope) = (b.config.hidden, (self.scope)(b.root, b.config.layers));
        b.scope = scope.clone();
        let embedding = b.push(Op::Embed { table });
        let embedding = b.norm(embedding, self.embedding_norm, hidden)?;
        let state = b.push(Op::Input { width: hidden });
        let state = b.norm(state, self.state_norm, hidden)?;
        let x = b.side_by_side(&[embedding, state]);
        let x = b.linear(x, self.join, hidden, false)?;

        b.scope += self.layer;
        let x = b.residual(x, "input_layernorm", attention)?;
        let x = b.residual(x, "post_attention_layernorm", mlp)?;

        b.scope = scope;
        let x = b.push(Op::Select { x });
        let x = b.norm(x, self.norm, hidden)?;
        b.hidden_states = Some(x);
        Ok(b.push(Op::Linear { x, weight: output, bias: None }))
    }
}
