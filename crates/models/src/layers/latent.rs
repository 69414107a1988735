//! DeepSeek's multi-head latent attention, in the form that attends to the cached vectors themselves.
//!
//! A head's key is its own matrix times the latent vector, and then a rotated part that all heads share. Here that matrix
//! goes to the query instead, and the one that makes values goes to the result. Prefill and decode are alike in this.

use anyhow::Result;
use rayon::prelude::*;
use tokmill_program::{Attention, Kv, Op, Slice, Value, Weight};

use super::builder::Builder;
use super::targets::{Part, Role};
use crate::config::{Config, yarn_score_factor};
use crate::tensors::transposed_as_floats;

/// transformers has this in the two inner norms, whatever the config says.
const INNER_EPS: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct LatentAttention {
    /// Its values are the latent vectors.
    shape: Attention,
    query_rank: Option<usize>,
    /// A head's channels: those of its query that are not rotated, those that are, and those of its result.
    plain: usize,
    rotated: usize,
    value: usize,
    /// The channels that rotate together are stored side by side.
    is_interleaved: bool,
    bias: bool,
}

impl LatentAttention {
    /// The config's `head_dim` is that of the rotated part.
    pub fn new(config: &Config) -> Result<Self> {
        let json = &config.json;
        let Attention { heads, head_dim: rotated, .. } = config.attention;
        let (rank, plain) = (json.size("kv_lora_rank")?, json.size("qk_nope_head_dim")?);
        let scale = (((plain + rotated) as f64).powf(-0.5) * yarn_score_factor(json)?) as f32;
        Ok(Self {
            shape: Attention { value_dim: rank, scale, is_latent: true, ..Attention::new(heads, 1, rank + rotated) },
            query_rank: json.optional_size("q_lora_rank")?,
            plain,
            rotated,
            value: json.size("v_head_dim")?,
            is_interleaved: json.flag("rope_interleave")?,
            bias: json.flag("attention_bias")?,
        })
    }

    pub fn emit(self, b: &mut Builder, x: Value) -> Result<Value> {
        let Attention { heads, value_dim: rank, .. } = self.shape;
        let [q, q_rotated] = match self.query_rank {
            Some(query_rank) => {
                let low = b.linear(x, "self_attn.q_a_proj", query_rank, self.bias)?;
                let low = inner_norm(b, low, "self_attn.q_a_layernorm")?;
                self.project(b, low, "self_attn.q_b_proj", false, heads, self.plain)?
            }
            None => self.project(b, x, "self_attn.q_proj", false, heads, self.plain)?,
        };
        let [latent, k_rotated] = self.project(b, x, "self_attn.kv_a_proj_with_mqa", self.bias, 1, rank)?;
        let latent = inner_norm(b, latent, "self_attn.kv_a_layernorm")?;
        let [of_keys, of_values] = self.up_projections(b)?;
        let absorbed = b.push(Op::HeadLinear { x: q, matrices: of_keys });
        let [q, k] = [(absorbed, q_rotated, heads), (latent, k_rotated, 1)].map(|(x, rotated, heads)| {
            let rotated = b.rope(rotated, &b.config.rope.clone());
            let slices = vec![Slice { x, channels: 0..rank }, Slice { x: rotated, channels: 0..self.rotated }];
            b.push(Op::Concat { slices, heads })
        });
        let mixed = b.push(Op::Attention { q, kv: Kv::Latent { k }, shape: self.shape, sinks: None });
        let mixed = b.push(Op::HeadLinear { x: mixed, matrices: of_values });
        self.add_target(b, absorbed, mixed);
        let hidden = b.config.hidden;
        b.linear(mixed, "self_attn.o_proj", hidden, self.bias)
    }

    /// Parts a projection whose heads have `plain` channels, and then those to rotate. These come to be paired by halves.
    fn project(
        self,
        b: &mut Builder,
        x: Value,
        name: &str,
        bias: bool,
        heads: usize,
        plain: usize,
    ) -> Result<[Value; 2]> {
        let (head_rows, pairs) = (plain + self.rotated, self.rotated / 2);
        let stored = |channel: usize| if self.is_interleaved { channel % pairs * 2 + channel / pairs } else { channel };
        b.selected_linears(x, name, bias, heads.saturating_mul(head_rows), |part| {
            let own: Vec<_> =
                if part == 0 { (0..plain).collect() } else { (0..self.rotated).map(|it| plain + stored(it)).collect() };
            (0..heads).flat_map(|head| own.iter().map(move |channel| head * head_rows + channel)).collect()
        })
    }

    /// `kv_b_proj` has gone into these two ops.
    fn add_target(self, b: &mut Builder, of_keys: Value, of_values: Value) {
        let Attention { heads, value_dim: rank, .. } = self.shape;
        let head_rows = self.plain + self.value;
        let parts = (0..heads).flat_map(|head| {
            let [start, middle, end] = [0, self.plain, head_rows].map(|row| head * head_rows + row);
            let keys = Part { is_transposed: true, ..Part::new(of_keys, head, start..middle) };
            [keys, Part::new(of_values, head, middle..end)]
        });
        b.add_target("self_attn.kv_b_proj.weight", [heads * head_rows, rank], Role::Linear, parts.collect());
    }

    /// Each head's matrix from its query to the latent vector's channels, and the one from those to its result.
    fn up_projections(self, b: &Builder) -> Result<[Vec<Weight>; 2]> {
        let Attention { heads, value_dim: rank, .. } = self.shape;
        // llama.cpp's converter has parted and transposed them, in all but its oldest files.
        if b.has("self_attn.k_b_proj.weight") {
            let of_keys = b.slices("self_attn.k_b_proj.weight", &[heads, rank, self.plain], &[rank])?;
            return Ok([of_keys, b.slices("self_attn.v_b_proj.weight", &[heads, self.value, rank], &[self.value])?]);
        }
        let shape = [heads.saturating_mul(self.plain + self.value), rank];
        let both = b.slices("self_attn.kv_b_proj.weight", &shape, &[self.plain, self.value].repeat(heads))?;
        let of_keys = both.par_iter().step_by(2).map(transposed_as_floats).collect();
        Ok([of_keys, both.into_iter().skip(1).step_by(2).collect()])
    }
}

fn inner_norm(b: &mut Builder, x: Value, name: &str) -> Result<Value> {
    let gain = b.weight(&format!("{name}.weight"), &[b.program.width(x)])?;
    Ok(b.push(Op::Norm { x, gain, eps: INNER_EPS }))
}
