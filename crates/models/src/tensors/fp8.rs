//! The layouts of the scales in published FP8 checkpoints.

use std::ops::Range;

use anyhow::{Context, Result};
use tokmill_program::{BlockScales, gcd};

/// What follows a tensor's name in the name of its scales. Despite `_inv`, both multiply the stored values.
pub const SCALE_SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];

/// The scales of a matrix, or of a stack of matrices.
pub struct Scales {
    values: Vec<f32>,
    block: [usize; 2],
    /// Blocks down and across one matrix.
    grid: [usize; 2],
}

impl Scales {
    /// Tells the layout from the shape of the scales. `stack` is the tensor's count of matrices, rows and columns.
    pub fn new(values: Vec<f32>, shape: &[usize], stack: [usize; 3], block: Option<[usize; 2]>) -> Result<Self> {
        let [count, rows, cols] = stack;
        let significant = |shape: &[usize]| -> Vec<usize> { shape.iter().copied().filter(|&len| len != 1).collect() };
        let values = if let [only] = values[..] { vec![only; count] } else { values };
        let shape = if values.len() == count { &[count] } else { shape };
        let (block, grid) = (block.into_iter().chain([[rows, cols], [1, cols]]))
            .map(|block| (block, [rows.div_ceil(block[0]), cols.div_ceil(block[1])]))
            .find(|(_, [down, across])| significant(shape) == significant(&[count, *down, *across]))
            .with_context(|| {
                format!(
                    "its shape {shape:?} is not one scale per tensor, per channel or per block of the config's size"
                )
            })?;
        Ok(Self { values, block, grid })
    }

    /// The scales of a run of one matrix's rows.
    pub fn of(&self, matrix: usize, rows: Range<usize>) -> BlockScales {
        let [block_rows, cols] = self.block;
        let [down, across] = self.grid;
        // A cut through a block leaves lower blocks, which repeat its scale.
        let step = if down == 1 { block_rows } else { gcd(block_rows, rows.start) };
        let lines = rows.step_by(step).map(|row| matrix * down + row / block_rows);
        let values = lines.flat_map(|line| &self.values[line * across..][..across]).copied().collect();
        BlockScales::new([step, cols], values)
    }
}
