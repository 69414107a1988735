//! Programs that keep nothing from one pass to the next: encoders, denoisers and the like.
//!
//! A pass takes a batch of items. An item has a tensor for each input op, and its result has the same bits in any batch.

use std::sync::Arc;

use anyhow::Result;
use tokmill_program::{Extent, Grid};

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
        like.with(items.into_iter().map(|inputs| inputs.iter().map(|input| input.grid).collect()))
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
}
