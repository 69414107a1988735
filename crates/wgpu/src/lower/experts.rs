//! Lowers a mixture of experts: choosing each token's experts, and running them.

use anyhow::{Result, ensure};
use tokmill_program::{Expert, Value};

use super::builder::Builder;
use super::matmul::{Inputs, Matmul, SHAPES};
use crate::kernels::{GROUP, REDUCING_THREADS, ROUTE, args};
use crate::plan::{Content, Grid, Launch};

/// Their scores and counts must fit in workgroup memory.
const MAX_EXPERTS: usize = 2048;

impl Builder<'_> {
    pub fn route(&mut self, value: Value, logits: Value, top_k: usize, normalize: bool) -> Result<()> {
        let experts = self.program.width(logits);
        ensure!(experts <= MAX_EXPERTS, "the wgpu platform takes up to {MAX_EXPERTS} experts, and not {experts}");
        let logits = self.held[&logits];
        let routes = self.result(value, logits.rows);
        self.launches.push(Launch {
            name: "route",
            kernel: ROUTE,
            constants: vec![("EXPERTS", experts), ("EACH", experts.div_ceil(REDUCING_THREADS))],
            args: args![stride: logits.stride, column: logits.column, top_k, normalize],
            buffers: vec![logits.buffer, routes.buffer],
            grid: Grid::Rows(routes.rows, 1),
        });
        Ok(())
    }

    /// The results of a token's experts stay apart, for a row-wise kernel to add up.
    pub fn experts(&mut self, value: Value, x: Value, route: Value, experts: &[Expert]) -> Result<()> {
        let top_k = self.program.width(route) / 2;
        let rows = self.rows_of(value).choices(top_k);
        let routes = self.held[&route].buffer;

        // Each expert's last group may be nearly empty.
        let largest_group = SHAPES[SHAPES.len() - 1].rows;
        let order = self.scratch::<u32>(self.capacity(rows) + experts.len() * largest_group);
        for shape in SHAPES.iter().filter(|shape| shape.rows > 1) {
            self.launches.push(Launch {
                name: "group",
                kernel: GROUP,
                constants: vec![("EXPERTS", experts.len())],
                args: args![top_k, rows: shape.rows],
                buffers: vec![routes, order],
                grid: Grid::AnyGroups(shape.groups(rows, experts.len())),
            });
        }

        let gates_and_ups: Vec<_> =
            experts.iter().map(|expert| Vec::from_iter(expert.matrices().take(2).cloned())).collect();
        let downs: Vec<_> = experts.iter().map(|expert| vec![expert.down.clone()]).collect();
        let both = self.stack(&gates_and_ups)?;
        let down = self.stack(&downs)?;
        let bias = self.plan.constant(Content::Floats(vec![0.0; both.width().max(down.width())]));
        let [both, down] =
            [both, down].map(|stack| Matmul { stack, bias, factor: 1.0, inputs: Inputs::Routed { routes, order } });

        let wide = self.matmul("gate and up", &both, self.held[&x], rows);
        let inner = self.swiglu(wide, both.stack.starts[1], experts[0].up.rows);
        let out = self.matmul("down", &down, inner, rows);
        self.choices.insert(value, out);
        Ok(())
    }
}
