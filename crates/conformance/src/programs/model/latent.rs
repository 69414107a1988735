//! A model's latent attention.

use std::sync::Arc;

use tokmill_program::{Attention, Kv, Op, Rope, Slice, Value};

use super::{Builder, Model};

impl Builder {
    /// The model's `value_dim` is the latent vector's width, and the rest of its `head_dim` is rotated.
    pub(super) fn latent_attention(&mut self, x: Value, rope: &Rope, [plain, value]: [usize; 2], gain: f32) -> Value {
        let model @ Model { heads, head_dim, .. } = self.model;
        let rank = model.value_dim.expect("latent attention has values of their own width");
        let rotated = head_dim - rank;
        let rope = Arc::new(Rope { head_dim: rotated, ..rope.clone() });
        let [q, q_rotated, latent, k_rotated] =
            [heads * plain, heads * rotated, rank, rotated].map(|width| self.projection(x, width, 1.0, false, |_| 1.0));
        let latent = self.norm(latent, rank, 1.0);
        let matrices = (0..heads).map(|_| self.matrix(rank, plain, (plain as f32 / rank as f32).sqrt())).collect();
        let q = self.program.push(Op::HeadLinear { x: q, matrices });
        let [q, k] = [(q, q_rotated, heads), (latent, k_rotated, 1)].map(|(x, other, heads)| {
            let other = self.program.push(Op::Rope { x: other, rope: rope.clone() });
            let slices = vec![Slice { x, channels: 0..rank }, Slice { x: other, channels: 0..rotated }];
            self.program.push(Op::Concat { slices, heads })
        });
        let scale = model.sharpness() / ((plain + rotated) as f32).sqrt();
        let shape = Attention { value_dim: rank, scale, is_latent: true, ..Attention::new(heads, 1, head_dim) };
        let mixed = self.program.push(Op::Attention { q, kv: Kv::Latent { k }, shape, sinks: None });
        let matrices = (0..heads).map(|_| self.matrix(value, rank, 1.0)).collect();
        let mixed = self.program.push(Op::HeadLinear { x: mixed, matrices });
        let weight = self.output_matrix(heads * value, gain, |_| 1.0);
        self.program.push(Op::Linear { x: mixed, weight, bias: None })
    }
}
