//! What a decoder's step and an encoder's pass share: writing their inputs and tiles, and encoding their launches.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use anyhow::{Result, ensure};
use tokmill_program::Value;
use wgpu::ComputePass;

use super::load::{Bound, Loaded};
use crate::kernels::abi::{Place, Size};
use crate::plan::{Buffer, Grid, Queries, padded};

/// The size of a pass, for each kind of launch.
#[derive(Default)]
pub struct Sizes {
    /// Without the fields for attention.
    pub whole: Size,
    /// The rows of each origin that is not a step's tokens or picks.
    pub rows: BTreeMap<Value, usize>,
    /// With the fields for attention, for each of the plan's tilings.
    tiled: Vec<Size>,
}

impl Sizes {
    pub fn new(whole: Size) -> Self {
        Self { whole, ..Self::default() }
    }

    fn of(&self, grid: &Grid) -> Size {
        match (grid.tiling(), grid.origin()) {
            (Some(tiling), _) => self.tiled[tiling],
            (None, Some(origin)) => Size { tokens: self.rows[&origin] as u32, ..self.whole },
            (None, None) => self.whole,
        }
    }

    /// Whether the pass gives a launch any workgroups.
    pub fn needs(&self, launch: &Bound) -> bool {
        launch.grid.workgroups(&self.of(&launch.grid))[0] > 0
    }
}

impl Loaded {
    /// Writes the tiles of each tiling, and adds their sizes. `queries` has each one's spans or items.
    pub fn write_tiles(&self, queries: &[Vec<Queries>], sizes: &mut Sizes) {
        for (index, (tiling, spans)) in self.plan.tilings.iter().zip(queries).enumerate() {
            let (tiles, size) = tiling.cut(spans, sizes.whole);
            self.write(Buffer::Tiles(index), 0, &tiles);
            sizes.tiled.push(size);
            if !tiling.pairing.causal {
                let last_key =
                    |span: &Queries| Place { row: span.row, position: span.keys.saturating_sub(1), ..Place::default() };
                let places: Vec<Place> =
                    spans.iter().flat_map(|span| repeat_n(last_key(span), span.len as usize)).collect();
                self.write(Buffer::LastKeys(index), 0, &places);
            }
        }
    }

    /// Writes the first rows of one of the plan's inputs, with their padding. `None` is a row of zeros.
    pub fn write_rows<'a>(&self, buffer: Buffer, rows: impl Iterator<Item = Option<&'a [f32]>>) -> Result<()> {
        let width = self.plan.inputs[&buffer];
        let mut values = Vec::new();
        for (index, row) in rows.enumerate() {
            if let Some(row) = row {
                ensure!(row.len() == width, "a vector has {} channels, and the model takes {width}", row.len());
                values.extend_from_slice(row);
            }
            values.resize((index + 1) * padded(width), 0.0);
        }
        self.write(buffer, 0, &values);
        Ok(())
    }

    pub fn dispatch(&self, pass: &mut ComputePass, launch: &Bound, sizes: &Sizes) {
        let size = sizes.of(&launch.grid);
        let [x, y, z] = launch.grid.workgroups(&size);
        let most = self.plan.most_workgroups;
        pass.set_pipeline(&launch.pipeline);
        pass.set_bind_group(0, &launch.group, &[]);
        pass.set_immediates(0, bytemuck::bytes_of(&launch.args));
        for first in (0..x).step_by(most) {
            pass.set_immediates(0, bytemuck::bytes_of(&Size { first_workgroup: first as u32, ..size }));
            pass.dispatch_workgroups(most.min(x - first) as u32, y as u32, z as u32);
        }
    }
}
