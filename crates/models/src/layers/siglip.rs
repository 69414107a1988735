//! SigLIP's vision transformer, which takes squares of one size.

use anyhow::{Result, ensure};
use tokmill_program::{Activation, Attention, Op, Value};

use super::emitter::Emitter;
use crate::files::Json;

/// From a square's patches to a normed vector for each. `root` is what its tensors' names start with.
pub fn siglip(b: &mut Emitter, config: &Json, root: &str) -> Result<Value> {
    config.expect("hidden_act", "gelu_pytorch_tanh")?;
    let (width, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
    let patch = config.size("patch_size")?;
    let side = config.size("image_size")? / patch;
    ensure!(width.is_multiple_of(heads), "{} does not divide hidden_size", config.name("num_attention_heads"));
    let shape = Attention { causal: false, ..Attention::new(heads, heads, width / heads) };
    let hidden = config.size("intermediate_size")?;

    b.scope = format!("{root}embeddings.");
    let weight = b.flat("patch_embedding.weight", &[width, 3, patch, patch])?;
    let bias = b.weight("patch_embedding.bias", &[width])?;
    let x = b.push(Op::Input { width: weight.cols });
    let x = b.push(Op::Linear { x, weight, bias: Some(bias) });
    let mut x = b.positions(x, "position_embedding", side * side)?;
    for layer in 0..config.size("num_hidden_layers")? {
        b.scope = format!("{root}encoder.layers.{layer}.");
        x = b.pre_normed(x, "layer_norm1", |b, x| b.attention(x, x, "self_attn", shape))?;
        x = b.pre_normed(x, "layer_norm2", |b, x| b.mlp(x, "mlp.", hidden, Activation::GeluTanh))?;
    }
    b.scope = root.into();
    b.layer_norm(x, "post_layernorm")
}
