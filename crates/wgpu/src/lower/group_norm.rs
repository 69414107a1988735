//! Lowers the sums of a group norm, which run over all of an item's rows. The rest of the op is row-wise.

use tokmill_program::Value;

use super::builder::Builder;
use crate::kernels::{MOMENTS, args};
use crate::plan::{Grid, Index, Launch};

impl Builder<'_> {
    pub fn moments(&mut self, value: Value, x: Value, groups: usize, eps: f32) {
        let held = self.held[&x];
        let items = self.largest(held.rows).spans as usize;
        let starts = self.index::<u32>(Index::Starts(self.origin(x)), items + 1);
        let moments = self.scratch::<[f32; 2]>(items * groups);
        self.launches.push(Launch {
            name: "moments",
            kernel: MOMENTS,
            constants: Vec::new(),
            args: args![stride: held.stride, column: held.column, groups, channels: self.program.width(x) / groups, eps],
            buffers: vec![starts, held.buffer, moments],
            grid: Grid::Items(groups),
        });
        self.moments.insert(value, moments);
    }
}
