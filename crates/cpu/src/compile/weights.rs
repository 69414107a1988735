//! Chooses each matrix's format and place, and then copies them all out of the checkpoint.

use std::collections::HashMap;

use anyhow::Result;
use memmap2::MmapMut;
use tokmill_program::quant::RUN;
use tokmill_program::{Format, Op, Program, Quant, Value, Weight};
use tokmill_runtime::Precision;

use crate::host::disjoint::Disjoint;
use crate::host::memory::reserve;
use crate::host::threads::ThreadPool;
use crate::kernels::paths::Kernels;
use crate::layout::blocks::BlockLayout;
use crate::layout::element::Element;
use crate::layout::matrix::LANES;
use crate::layout::packed::{PLANES, Packed, Panel, STRIP};
use crate::layout::segments::Segments;

/// About this much of a matrix is copied before the checkpoint's pages are released. More keeps more threads busy;
/// less lowers the peak of memory.
const COPIED_BYTES: usize = 16 << 20;

/// The matrices and tables of a program. One that several ops use is held once.
pub struct Weights {
    kernels: Kernels,
    precision: Precision,
    /// Whether f32 and f16 are multiplied as integers. That is twice as fast, and too fine to turn a pooled vector.
    takes_integers: bool,
    /// Those that keep their stored format, whatever the precision.
    exempt: Vec<Weight>,
    /// The output head of a drafter, which is rounded to 8-bit integers whatever the precision.
    coarse: Option<Weight>,
    /// A table that the target holds.
    borrowed: Option<Weight>,
    /// By the address of their stored bytes.
    placed: HashMap<usize, usize>,
    matrices: Vec<(Weight, Packed)>,
    pub bytes: usize,
}

impl Weights {
    pub fn new(program: &Program, precision: Precision, kernels: Kernels) -> Self {
        let exempt = exempt_from(precision, program);
        let takes_integers = kernels.has_integer_pairs() && program.is_pooled(program.output());
        let (placed, matrices) = (HashMap::new(), Vec::new());
        Self { kernels, precision, takes_integers, exempt, coarse: None, borrowed: None, placed, matrices, bytes: 0 }
    }

    /// For the decoder of a draft head. Its output head is most of what a draft reads, and no reply depends on its rounding.
    pub fn serve_drafts(&mut self, decoder: &Program, target: &Program) {
        self.coarse = matrix_behind(decoder, decoder.output());
        self.borrowed = target.table().cloned();
    }

    pub fn is_borrowed(&self, table: &Weight) -> bool {
        self.borrowed.as_ref().is_some_and(|borrowed| borrowed.is_same(table))
    }

    pub fn place(&mut self, weight: &Weight) -> Packed {
        let address = weight.bytes().as_ptr().addr();
        if let Some(&index) = self.placed.get(&address)
            && self.matrices[index].0.is_same(weight)
        {
            return self.matrices[index].1;
        }
        let packed = Packed::new(weight, self.panel(weight), self.bytes);
        self.bytes = packed.range().end;
        self.placed.insert(address, self.matrices.len());
        self.matrices.push((weight.clone(), packed));
        packed
    }

    /// A weight that is stored quantised stays as it is.
    fn panel(&self, weight: &Weight) -> Panel {
        let is_exempt = self.exempt.iter().any(|exempt| exempt.is_same(weight));
        let precision = match &self.coarse {
            Some(coarse) if coarse.is_same(weight) => Precision::Int8,
            _ if is_exempt => Precision::Auto,
            _ => self.precision,
        };
        let floats = |element| Panel::Floats(Segments::new(weight, element));
        let paired = if self.kernels.has_tiles() { RUN } else { 2 };
        match (&weight.format, precision) {
            (Format::Blocks(quant), _) => Panel::Blocks(BlockLayout(quant.scheme())),
            (Format::Groups(groups), _) => Panel::Blocks(BlockLayout(groups.scheme)),
            (Format::Fp8(_), _) | (_, Precision::Fp8) => floats(Element::Fp8),
            (_, Precision::Int8) => Panel::Blocks(BlockLayout(Quant::Q8_0.scheme())),
            (Format::F32 | Format::F16, _) if self.takes_integers && !is_exempt && weight.cols.is_multiple_of(2) => {
                floats(Element::IntegerPair)
            }
            (Format::F32, _) => floats(Element::F32),
            (Format::F16, _) => floats(Element::F16),
            (Format::Bf16, _) if self.kernels.has_pairs() && weight.cols.is_multiple_of(paired) => {
                floats(Element::Bf16Pair)
            }
            (Format::Bf16, _) => floats(Element::Bf16),
        }
    }

    /// Returns the memory that every [`Packed`] refers to. Nothing refers to the checkpoint after this.
    pub fn load(self, threads: &mut ThreadPool) -> Result<MmapMut> {
        let mut memory = reserve(self.bytes, "the weights")?;
        for (weight, packed) in &self.matrices {
            copy(threads, weight, packed, &mut memory[packed.range()]);
        }
        Ok(memory)
    }
}

fn copy(threads: &mut ThreadPool, weight: &Weight, packed: &Packed, matrix: &mut [u8]) {
    packed.pack_order(weight, matrix);
    let matrix = Disjoint::new(matrix);
    let strips_at_once = COPIED_BYTES.div_ceil(STRIP * weight.format.bytes(weight.cols)).max(threads.threads());
    for first in (0..packed.strips()).step_by(strips_at_once) {
        let strips = strips_at_once.min(packed.strips() - first);
        threads.run(PLANES * strips, &|task| {
            let plane = task / strips;
            let strip = first + task % strips;
            // SAFETY: this task alone has this panel.
            let panel = unsafe { matrix.part(packed.panels(strip)[plane], packed.panel_bytes()) };
            packed.pack(weight, strip * STRIP + plane * LANES, panel);
        });
        weight.evict_rows(first * STRIP..weight.rows.min((first + strips) * STRIP));
    }
}

/// The weights that are not rounded to a lower precision.
///
/// Rounding changes decisions directly in the matrix behind each choice of experts, and in FP8, which is the coarser, in
/// the one behind the logits. A table is not multiplied, so rounding it would gain no speed, unless it is also a head.
fn exempt_from(precision: Precision, program: &Program) -> Vec<Weight> {
    let is_multiplied = |table: &Weight| {
        program.ops().iter().any(|op| matches!(op, Op::Linear { weight, .. } if weight.is_same(table)))
    };
    let mut exempt = Vec::new();
    for op in program.ops() {
        match op {
            Op::Route { logits, .. } => exempt.extend(matrix_behind(program, *logits)),
            Op::Embed { table } | Op::Positions { table, .. } | Op::Gather { table, .. } if !is_multiplied(table) => {
                exempt.push(table.clone())
            }
            _ => {}
        }
    }
    if precision == Precision::Fp8 {
        exempt.extend(matrix_behind(program, program.output()));
    }
    exempt
}

/// That of the `Linear` that gives these logits, perhaps through a scale or a soft cap.
fn matrix_behind(program: &Program, logits: Value) -> Option<Weight> {
    match &program[logits] {
        Op::Linear { weight, .. } => Some(weight.clone()),
        Op::Scale { x, .. } | Op::Activate { x, .. } | Op::Select { x } | Op::AllGather { x, .. } => {
            matrix_behind(program, *x)
        }
        _ => None,
    }
}
