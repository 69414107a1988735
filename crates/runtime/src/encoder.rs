//! Programs that keep nothing from one pass to the next: encoders, denoisers and the like.
//!
//! A pass takes a batch of items. An item has a tensor for each input op, and its result has the same bits in any batch.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokmill_program::{Extent, Grid, Program};

#[derive(Clone, Debug)]
pub struct Tensor {
    pub grid: Grid,
    /// Row after row.
    pub values: Arc<Vec<f32>>,
}

impl Tensor {
    pub fn new(grid: Grid, values: Vec<f32>) -> Self {
        Self { grid, values: values.into() }
    }

    /// The extent of a batch, given that of any other batch of the same program.
    pub fn extent<'a>(items: impl IntoIterator<Item = &'a Vec<Self>>, like: &Extent) -> Extent {
        like.with(items.into_iter().map(|inputs| Self::grids(inputs)))
    }

    /// Those of one item's inputs.
    pub fn grids(inputs: &[Self]) -> Vec<Grid> {
        inputs.iter().map(|input| input.grid).collect()
    }
}

pub trait Encoder: Send {
    /// Each item's result. The extent that it was compiled for must [hold](Extent::holds) the batch.
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>>;

    /// Gives the device's memory back, and keeps the weights on the host.
    fn park(&mut self) -> Result<()> {
        Ok(())
    }

    /// Undoes that, if it was done.
    fn wake(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether it can load the weights of `program`, whose ops and shapes are those that it was compiled for.
    fn check_weights(&mut self, _program: &Program) -> Result<()> {
        Ok(())
    }

    /// While it is awake, replaces the weights with ones that it has checked. If this fails, it may have written some of them.
    fn load_weights(&mut self, _program: &Program) -> Result<()> {
        bail!("this platform cannot change an encoder's weights")
    }
}
