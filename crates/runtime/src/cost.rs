//! An estimate of a step's time, for weighing drafts and short steps against what they cost.

use tokmill_program::{Expert, Op, Program, Weight};

/// A step reads each weight that it needs once, and multiplies by it for every token. Time is counted in weights read.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// The weights that every token needs.
    pub common: f32,
    /// Those of all experts, and the share of them that one token needs.
    pub experts: f32,
    pub routed: f32,
    /// See [`crate::Device::break_even`].
    pub break_even: f32,
}

impl Cost {
    pub fn new(program: &Program, break_even: f32) -> Self {
        let size = |weight: &Weight| (weight.rows * weight.cols) as f32;
        let mut cost = Self { common: 0.0, experts: 0.0, routed: 0.0, break_even };
        for op in program.ops() {
            match op {
                Op::Linear { weight, .. } => cost.common += size(weight),
                Op::HeadLinear { matrices, .. } => cost.common += matrices.iter().map(size).sum::<f32>(),
                Op::Experts { route, experts, .. } => {
                    cost.experts += experts.iter().flat_map(Expert::matrices).map(size).sum::<f32>();
                    cost.routed = (program.width(*route) / 2) as f32 / experts.len() as f32;
                }
                _ => {}
            }
        }
        cost
    }

    /// The weights that one token is multiplied by.
    pub fn per_token(&self) -> f32 {
        self.common + self.experts * self.routed
    }

    pub fn of(&self, tokens: usize) -> f32 {
        let read = self.common + self.experts * (1.0 - (1.0 - self.routed).powi(tokens as i32));
        read + self.per_token() * tokens as f32 / self.break_even
    }
}
