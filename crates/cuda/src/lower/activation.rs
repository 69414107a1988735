//! The activation that a kernel applies to its results. `kernels/activations.cuh` has the functions.

use tokmill_program::{Activation, ExpertActivation};

use crate::abi::*;

/// The default changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutputActivation {
    pub function: u32,
    /// The results are gates and ups, and each pair of them gives one value.
    pub is_gated: bool,
    pub clamp: Clamp,
}

impl OutputActivation {
    pub fn of(function: Activation) -> Self {
        let function = match function {
            Activation::Gelu => GELU,
            Activation::GeluTanh => GELU_TANH,
            Activation::Sigmoid => SIGMOID,
            Activation::Silu => SILU,
            Activation::SquaredRelu => SQUARED_RELU,
            Activation::Tanh => TANH,
        };
        Self { function, ..Self::default() }
    }

    pub fn gated(function: Activation) -> Self {
        Self { is_gated: true, ..Self::of(function) }
    }
}

impl From<ExpertActivation> for OutputActivation {
    fn from(activation: ExpertActivation) -> Self {
        match activation {
            ExpertActivation::Gated(function) => Self::gated(function),
            ExpertActivation::Ungated(function) => Self::of(function),
            ExpertActivation::Clamped { alpha, limit } => {
                Self { function: CLAMPED_SWIGLU, is_gated: true, clamp: Clamp { alpha, limit } }
            }
        }
    }
}
