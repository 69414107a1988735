//! Qwen3.5-MoE: Qwen3.5 with routed experts and a shared one in every layer.

use anyhow::Result;
use tokmill_program::Value;

use super::family::{Family, Multimodal};
use super::{qwen3_5, qwen3_moe};
use crate::config::Config;
use crate::layers::moe::{Moe, add_shared_expert};
use crate::layers::{Builder, Projections};

pub const FAMILY: Family = Family { name: "qwen3_5_moe_text", build, ..qwen3_5::FAMILY };

pub const MULTIMODAL: Multimodal = Multimodal { name: "qwen3_5_moe", ..qwen3_5::MULTIMODAL };

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let moe = Moe::new(config, "moe_intermediate_size", true)?;
    qwen3_5::hybrid(config, b, Projections::Separate, |b, h, _| {
        let routed = moe.emit(b, h, &qwen3_moe::LAYOUTS)?;
        add_shared_expert(b, h, routed)
    })
}
