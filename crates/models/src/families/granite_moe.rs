//! Granite MoE: Granite with a mixture of experts in every layer.

use anyhow::Result;
use tokmill_program::Value;

use super::family::Family;
use super::granite;
use crate::config::Config;
use crate::layers::Builder;
use crate::layers::moe::{Experts, Layout, Moe};

pub const FAMILY: Family = Family::new("granitemoe", granite::FAMILY.defaults, build);

const PUBLISHED: Layout = Layout {
    router: "block_sparse_moe.router.layer",
    experts: Experts::Fused {
        gate_up: "block_sparse_moe.input_linear.weight",
        down: "block_sparse_moe.output_linear.weight",
    },
};

/// The same tensors, under the names that transformers gives them in memory.
const RENAMED: Layout = Layout {
    router: "block_sparse_moe.router",
    experts: Experts::Fused {
        gate_up: "block_sparse_moe.experts.gate_up_proj",
        down: "block_sparse_moe.experts.down_proj",
    },
};

pub const LAYOUTS: [Layout; 2] = [PUBLISHED, RENAMED];

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let moe = Moe::new(config, "intermediate_size", true)?;
    granite::with_branches(config, b, |b, h, _, attention| attention.emit(b, h), |b, h| moe.emit(b, h, &LAYOUTS))
}
