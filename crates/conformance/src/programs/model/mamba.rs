//! A model's Mamba-2 layer.

use tokmill_program::{Activation, DeltaRule, Op, Value};

use super::{Builder, EPS, Recurrent};
use crate::programs::weights::Storage;

impl Builder {
    /// The first head remembers hundreds of tokens, and the last a few.
    pub(super) fn mamba(&mut self, x: Value, Recurrent { shape, taps, .. }: Recurrent, gain: f32) -> Value {
        let (heads, width) = (shape.value_heads, shape.value_width());
        let channels = 2 * shape.key_width() + width;
        let [qkv, gate, step] = [channels, width, heads].map(|width| self.projection(x, width, 1.0, false, |_| 1.0));
        let [weight, bias] = [self.values(channels * taps, 0.8 / (taps as f32).sqrt()), self.values(channels, 0.3)];
        let (weight, bias) = (self.plain(taps, &weight), Some(self.plain(channels, &bias)));
        let qkv = self.program.push(Op::CausalConv { x: qkv, weight, bias });
        let qkv = self.program.push(Op::Activate { x: qkv, function: Activation::Silu });

        // The steps are small, so that what a head recalls is about as large as what skips it.
        let rates = (0..heads).map(|head| 0.1 * 100f32.powf(head as f32 / heads as f32)).collect();
        let [biases, skips] = [[-4.0, -2.0], [0.5, 1.5]]
            .map(|[least, most]| (0..heads).map(|_| self.random.between(least, most)).collect());
        let [rate, decay_bias, skip] =
            [rates, biases, skips].map(|values: Vec<f32>| self.store(Storage::F32, heads, &values));
        let mixed = self.program.push(Op::Mamba { qkv, step, rule: DeltaRule { shape, rate, decay_bias }, skip });

        let gated = self.program.push(Op::SwiGlu { gate, up: mixed });
        let gains: Vec<f32> = (0..width).map(|_| self.random.between(0.6, 1.4)).collect();
        let gains = self.store(Storage::F32, width / shape.key_heads, &gains);
        let normed = self.program.push(Op::Norm { x: gated, gain: gains, eps: EPS });
        let weight = self.output_matrix(width, gain, |_| 1.0);
        self.program.push(Op::Linear { x: normed, weight, bias: None })
    }
}
