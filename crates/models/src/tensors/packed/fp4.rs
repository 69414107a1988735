//! NVFP4 and MXFP4. In each of their layouts, a byte has two neighbouring codes of a row.

use anyhow::{Result, ensure};
use safetensors::Dtype;
use tokmill_program::quant::{Groups, Packing, RUN, Scheme};

use super::parts::Parts;

/// The codes that share an E4M3 factor.
const NVFP4_GROUP: usize = RUN / 2;
const E8M0: [Dtype; 2] = [Dtype::U8, Dtype::F8_E8M0];

/// `weight_packed` and `weight_scale`. NVFP4 also has `weight_global_scale`, which divides.
pub fn compressed_tensors(parts: &Parts) -> Result<Groups> {
    let scales = format!("{}_scale", parts.name);
    if E8M0.contains(&parts.require(&scales)?.dtype()) {
        mxfp4(parts, &scales, &[parts.cols() / 2])
    } else {
        nvfp4(parts, &format!("{}_global_scale", parts.name), f32::recip)
    }
}

/// NVFP4 in `weight`, `weight_scale` and `weight_scale_2`, which multiplies.
pub fn modelopt(parts: &Parts) -> Result<Groups> {
    nvfp4(parts, &format!("{}_scale_2", parts.name), |scale| scale)
}

/// MXFP4 in `_blocks` and `_scales`, as transformers stores stacks of experts.
pub fn blocks(parts: &Parts) -> Result<Groups> {
    mxfp4(parts, &format!("{}_scales", parts.name), &[parts.cols() / RUN, RUN / 2])
}

fn mxfp4(parts: &Parts, scales: &str, row_shape: &[usize]) -> Result<Groups> {
    parts.expect_multiple(parts.cols(), "inputs", RUN)?;
    parts.take(parts.codes_name, &[Dtype::U8], &parts.shape_with(row_shape))?;
    let (scales, _) = parts.scales(scales, &E8M0, &parts.shape_with(&[parts.cols() / RUN]))?;
    Ok(groups(Scheme::MXFP4, scales, Vec::new()))
}

fn nvfp4(parts: &Parts, global: &str, as_factor: fn(f32) -> f32) -> Result<Groups> {
    let cols = parts.cols();
    parts.expect_multiple(cols, "inputs", NVFP4_GROUP)?;
    parts.take(parts.codes_name, &[Dtype::U8], &parts.shape_with(&[cols / 2]))?;
    let shape = parts.shape_with(&[cols / NVFP4_GROUP]);
    let (factors, _) = parts.scales(&format!("{}_scale", parts.name), &[Dtype::F8_E4M3], &shape)?;
    // One number, with any count of axes.
    let (stored, number) = parts.scales(global, &[Dtype::F32], &vec![1; parts.require(global)?.shape.len()])?;
    let scale = as_factor(number.decode(number.read(&stored)));
    ensure!(scale.is_finite(), "the tensor {global} is too near to 0 to divide by");
    let blocks = parts.rows() * cols.div_ceil(Scheme::NVFP4.block);
    Ok(groups(Scheme::NVFP4, scale.to_le_bytes().repeat(blocks), factors))
}

fn groups(scheme: Scheme, scales: Vec<u8>, factors: Vec<u8>) -> Groups {
    Groups { scheme, packing: Packing::Rows, scales, zero_points: Vec::new(), factors, order: None }
}
