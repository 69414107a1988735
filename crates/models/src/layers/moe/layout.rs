//! Reads experts, in each layout that checkpoints have.

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use tokmill_program::{Expert, Value, Weight};

use crate::layers::builder::Builder;
use crate::layers::targets::{Part, Role};
use crate::tensors::{select_channels, transposed};

/// The names under which a checkpoint may keep a mixture.
pub struct Layout {
    pub router: &'static str,
    pub experts: Experts,
}

/// Where gates have a name of their own, experts without one do not use it.
pub enum Experts {
    /// `{prefix}.{expert}.{name}.weight`, for the names of gate, up and down.
    Separate { prefix: &'static str, names: [&'static str; 3] },
    /// Two stacks with a matrix for each expert. The rows of the gate come before those of up.
    Fused { gate_up: &'static str, down: &'static str },
    /// Two stacks in which the gate and up take turns. Unless they are packed, their matrices are transposed.
    Interleaved { gate_up: &'static str, down: &'static str },
    /// Three stacks: gate, up and down.
    Stacked([&'static str; 3]),
}

/// As a GGUF file has the experts of every family.
const GGUF: [Layout; 2] = [
    Layout {
        router: "ffn_gate_inp",
        experts: Experts::Stacked(["ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"]),
    },
    Layout {
        router: "ffn_gate_inp",
        experts: Experts::Fused { gate_up: "ffn_gate_up_exps.weight", down: "ffn_down_exps.weight" },
    },
];

/// As transformers holds most mixtures in memory, and so as trainers often save them.
pub const FUSED: Layout = Layout {
    router: "mlp.gate",
    experts: Experts::Fused { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" },
};

impl Layout {
    /// The one that the checkpoint has. If it has none, the first, so that the error names a tensor of that.
    pub(super) fn find<'a>(b: &Builder, layouts: &'a [Self]) -> &'a Self {
        let present = |layout: &&Layout| match layout.experts {
            Experts::Separate { prefix, names: [_, up, _] } => b.has(&format!("{prefix}.0.{up}.weight")),
            Experts::Fused { gate_up: first, .. }
            | Experts::Interleaved { gate_up: first, .. }
            | Experts::Stacked([_, first, _]) => b.has(first),
        };
        let layouts = if b.is_gguf() { &GGUF } else { layouts };
        layouts.iter().find(present).unwrap_or(&layouts[0])
    }
}

/// What a config says of a layer's experts.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub count: usize,
    /// The width of their input and their result, and their inner width.
    pub hidden: usize,
    pub width: usize,
    pub is_gated: bool,
    pub has_biases: bool,
}

impl Shape {
    pub fn read(&self, b: &Builder, layout: &Experts) -> Result<Vec<Expert>> {
        let mut experts = self.matrices(b, layout)?;
        if self.has_biases {
            for stack in self.biases(b, layout)? {
                experts.iter_mut().zip(stack).for_each(|(expert, bias)| expert.biases.push(bias));
            }
        }
        Ok(experts)
    }

    /// Notes the parameters that the experts of `op` have in a layout.
    pub fn add_targets(&self, b: &mut Builder, layout: &Experts, op: Value) {
        let Self { count, hidden, width, .. } = *self;
        let gates = usize::from(self.is_gated);
        let role = Role::Experts { count, matrices: gates + 2 };
        let mut add = |name: &str, shape, parts| b.add_target(name, shape, role, parts);
        let (names, gate_up) = match *layout {
            Experts::Separate { prefix, names } => (names.map(|name| format!("{prefix}.*.{name}.weight")), None),
            Experts::Stacked(names) => (names.map(String::from), None),
            Experts::Fused { gate_up, down } => {
                let halves = [0, 1].map(|half| Part::new(op, half, half * width..(half + 1) * width));
                (["", gate_up, down].map(String::from), Some(halves))
            }
            Experts::Interleaved { gate_up, down } => {
                let halves = [0, 1].map(|half| Part::new(op, half, (half..2 * width).step_by(2)));
                (["", gate_up, down].map(String::from), Some(halves))
            }
        };
        match gate_up {
            Some(halves) => add(&names[1], [2 * width, hidden], halves.into()),
            None => {
                for (matrix, name) in names[1 - gates..2].iter().enumerate() {
                    add(name, [width, hidden], vec![Part::whole(op, matrix)]);
                }
            }
        }
        add(&names[2], [hidden, width], vec![Part::whole(op, gates + 1)]);
    }

    /// Those of all gates, of all ups, and of all downs.
    fn biases(&self, b: &Builder, experts: &Experts) -> Result<[Vec<Weight>; 3]> {
        let Self { count, hidden, width, .. } = *self;
        let rows = |name: String, len| b.slices(&name, &[count, len], &vec![1; count]);
        match *experts {
            Experts::Interleaved { gate_up, down } => {
                let [gates, ups] = alternate(&rows(format!("{gate_up}_bias"), 2 * width)?, width);
                Ok([gates, ups, rows(format!("{down}_bias"), hidden)?])
            }
            Experts::Stacked(names) => {
                let [gate, up, down] = names.map(|name| name.replace(".weight", ".bias"));
                Ok([rows(gate, width)?, rows(up, width)?, rows(down, hidden)?])
            }
            _ => bail!("experts with biases are not supported in this checkpoint's layout"),
        }
    }

    fn matrices(&self, b: &Builder, experts: &Experts) -> Result<Vec<Expert>> {
        let Self { count, hidden, width, .. } = *self;
        let shapes = [[width, hidden], [width, hidden], [hidden, width]];
        let each_part = |read: &dyn Fn(usize) -> Result<Vec<Weight>>| {
            let gates = if self.is_gated { read(0)? } else { Vec::new() };
            anyhow::Ok([gates, read(1)?, read(2)?])
        };
        let [gates, ups, downs] = match *experts {
            Experts::Separate { prefix, names } => each_part(&|part| {
                (0..count)
                    .map(|index| b.weight(&format!("{prefix}.{index}.{}.weight", names[part]), &shapes[part]))
                    .collect()
            })?,
            Experts::Stacked(names) => each_part(&|part| {
                let [rows, cols] = shapes[part];
                b.slices(names[part], &[count, rows, cols], &[rows])
            })?,
            Experts::Fused { gate_up, down } => {
                ensure!(self.is_gated, "the tensor {gate_up} has gates, but this family's experts have none");
                let halves = stack(b, gate_up, [count, 2 * width, hidden], &[width; 2])?;
                let [gates, ups] = [0, 1].map(|half| halves.iter().skip(half).step_by(2).cloned().collect());
                [gates, ups, stack(b, down, [count, hidden, width], &[hidden])?]
            }
            Experts::Interleaved { gate_up, down } => {
                let read = |name, rows, cols| match b.is_packed(name) {
                    true => b.slices(name, &[count, rows, cols], &[rows]),
                    false => transposed_stack(b, name, [count, rows, cols], &[rows]),
                };
                let [gates, ups] = alternate(&read(gate_up, 2 * width, hidden)?, width);
                [gates, ups, read(down, hidden, width)?]
            }
        };
        let mut gates = gates.into_iter();
        Ok(ups
            .into_iter()
            .zip(downs)
            .map(|(up, down)| Expert { gate: gates.next(), up, down, biases: Vec::new() })
            .collect())
    }
}

/// Each matrix of a stack, cut into runs of rows. Qwen3-VL publishes them transposed, which only their shape tells.
fn stack(b: &Builder, name: &str, [count, rows, cols]: [usize; 3], runs: &[usize]) -> Result<Vec<Weight>> {
    if rows == cols || !b.has_shape(name, &[count, cols, rows]) {
        return b.slices(name, &[count, rows, cols], runs);
    }
    transposed_stack(b, name, [count, rows, cols], runs)
}

/// The same for a stack that is known to be stored transposed.
fn transposed_stack(b: &Builder, name: &str, [count, rows, cols]: [usize; 3], runs: &[usize]) -> Result<Vec<Weight>> {
    let matrices = b.slices(name, &[count, cols, rows], &[cols])?;
    Ok(matrices.par_iter().flat_map_iter(|matrix| transposed(matrix, runs)).collect())
}

/// The `width` even channels of each matrix or vector, and then the odd ones.
fn alternate(weights: &[Weight], width: usize) -> [Vec<Weight>; 2] {
    [0, 1].map(|first| {
        let channels: Vec<_> = (first..2 * width).step_by(2).collect();
        weights
            .par_iter()
            .map(|whole| select_channels(whole, &format!("{}[{first}::2]", whole.name), &channels))
            .collect()
    })
}
