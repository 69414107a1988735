//! The matmul for quantised weights: integer dot products of their codes with [rounded](crate::layout::rounded) rows.
//!
//! It walks a strip of 64 output channels from run to run. A run's codes are unpacked into registers once, and every row
//! then passes them, so there are no tiles: one row and many take the same code. A lane is an output channel. A run's dot
//! product is exact. The runs are scaled and added in order in f32, so every path and every batch gives the same bits.

use tokmill_program::Quant;

use super::vector::{CACHE_LINE, Register, prefetch};
use crate::layout::blocks::{BlockLayout, Field, QUADS, VECTOR_BYTES};
use crate::layout::matrix::LANES;
use crate::layout::packed::{PLANES, STRIP};
use crate::layout::rounded::Run;

/// How far ahead of a run its panel is prefetched. Further hides more latency; nearer wastes less at the end of a task.
const AHEAD: usize = 32 * CACHE_LINE;

/// `sums[row] += x[row] * panels^T`.
pub struct QuantMatmul<'a> {
    /// By run, and then by row.
    pub x: &'a [Run],
    pub quant: Quant,
    pub panels: [&'a [u8]; PLANES],
    pub sums: &'a mut [Sums],
}

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Sums(pub [f32; STRIP]);

/// One run of as many output channels as a register has lanes. A weight is `steps[part] * code - floors[part]`, where
/// the part is the whole run, or in Q6_K a half.
#[derive(Clone, Copy)]
pub struct Column<R> {
    pub codes: [R; QUADS],
    steps: [R; 2],
    floors: [R; 2],
}

/// The parts of a [`Column`].
#[inline(always)]
pub fn parts(quant: Quant) -> usize {
    if quant == Quant::Q6K { 2 } else { 1 }
}

// Everything here is inlined into a function that has a path's instructions enabled. A closure would not be.
#[allow(clippy::needless_range_loop)]
impl QuantMatmul<'_> {
    /// `C` columns are held in registers at a time.
    ///
    /// # Safety
    /// The processor must have `R`'s instructions.
    #[inline(always)]
    pub unsafe fn compute<R: Register, const C: usize>(&mut self) {
        // SAFETY: the caller's contract. Naming each format makes it a constant in the loops.
        unsafe {
            match self.quant {
                Quant::Q8_0 => self.walk::<R, C>(Quant::Q8_0),
                Quant::Q4_0 => self.walk::<R, C>(Quant::Q4_0),
                Quant::Q5_0 => self.walk::<R, C>(Quant::Q5_0),
                Quant::Q4K => self.walk::<R, C>(Quant::Q4K),
                Quant::Q5K => self.walk::<R, C>(Quant::Q5K),
                Quant::Q6K => self.walk::<R, C>(Quant::Q6K),
            }
        }
    }

    #[inline(always)]
    unsafe fn walk<R: Register, const C: usize>(&mut self, quant: Quant) {
        let layout = BlockLayout(quant);
        let runs = self.x.len() / self.sums.len();
        assert!(self.panels.iter().all(|panel| layout.places(runs - 1).1 + layout.run_bytes() <= panel.len()));
        let panels = self.panels.map(<[u8]>::as_ptr);
        for (run, x) in self.x.chunks_exact(self.sums.len()).enumerate() {
            let (scales_at, run_at) = layout.places(run);
            for first in (0..STRIP).step_by(C * R::LANES) {
                // SAFETY: the caller has the instructions, the run was checked to lie within each panel, and the
                // columns lie within a strip.
                unsafe {
                    let mut columns = [Column::<R>::empty(); C];
                    for c in 0..C {
                        let channel = first + c * R::LANES;
                        let panel = panels[channel / LANES];
                        let lane = channel % LANES;
                        for line in 0..if lane == 0 { layout.run_bytes() / CACHE_LINE + 1 } else { 0 } {
                            prefetch(panel.wrapping_add(run_at + AHEAD + line * CACHE_LINE));
                        }
                        columns[c] = Column::unpack(layout, panel.add(scales_at), panel.add(run_at), lane);
                    }
                    for (x, sums) in x.iter().zip(&mut *self.sums) {
                        add_run(quant, &columns, x, sums.0.as_mut_ptr().add(first));
                    }
                }
            }
        }
    }
}

#[allow(clippy::needless_range_loop)]
impl<R: Register> Column<R> {
    #[inline(always)]
    unsafe fn empty() -> Self {
        // SAFETY: the contract of `Register`.
        let zero = unsafe { R::splat(0) };
        Self { codes: [zero; QUADS], steps: [zero; 2], floors: [zero; 2] }
    }

    #[inline(always)]
    pub unsafe fn unpack(layout: BlockLayout, scales: *const u8, run: *const u8, lane: usize) -> Self {
        // SAFETY: the contract of `Register`; `blocks` says what lies at these addresses.
        unsafe {
            let mut column = Self::empty();
            let scales = scales.add(2 * lane);
            let factors = run.add(lane);
            let scale = R::from_f16(scales);
            column.steps = match layout.factors_bytes() {
                0 => [scale; 2],
                _ => [scale.mul(R::from_i8(factors)), scale.mul(R::from_i8(factors.add(LANES)))],
            };
            for part in 0..2 {
                column.floors[part] = match layout.0.zero() {
                    Some(zero) => column.steps[part].mul(R::splat(f32::from(zero).to_bits())),
                    None => R::from_f16(scales.add(2 * LANES)).mul(R::from_i8(factors.add(LANES))),
                };
            }
            let vectors = run.add(layout.factors_bytes() + 4 * lane);
            for quad in 0..QUADS {
                let [low, high] = layout.fields(quad);
                column.codes[quad] = extract(vectors, low);
                if high.bits > 0 {
                    column.codes[quad] = column.codes[quad].or(extract(vectors, high));
                }
            }
            column
        }
    }

    /// Adds to `total` the product of a part with `x`'s codes, given `dot`, that of the codes alone.
    #[inline(always)]
    pub unsafe fn add_part(&self, quant: Quant, part: usize, dot: R, x: &Run, total: R) -> R {
        // SAFETY: the contract of `Register`.
        unsafe {
            let minus_sum = R::splat(x.minus_sums[if parts(quant) == 1 { 2 } else { part }].to_bits());
            dot.mul_add(self.steps[part], self.floors[part].mul_add(minus_sum, total))
        }
    }
}

#[inline(always)]
unsafe fn extract<R: Register>(vectors: *const u8, field: Field) -> R {
    // SAFETY: the contract of `Register`; the field's vector is part of the run.
    unsafe {
        let stored = R::load(vectors.add(field.vector * VECTOR_BYTES));
        stored.shift(field.to as i32 - field.from as i32).and(R::splat(field.mask() << field.to))
    }
}

/// Adds one run of one row to the sums of `C` columns.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_run<R: Register, const C: usize>(quant: Quant, columns: &[Column<R>; C], x: &Run, sums: *mut f32) {
    // A part's dot product fits 16 bits, but in Q8_0: see `Run::fill`.
    let parts = parts(quant);
    let narrow = quant != Quant::Q8_0;
    // SAFETY: the contract of `Register`; the caller has `C` registers of sums.
    unsafe {
        let mut totals = [R::splat(0); C];
        for part in 0..parts {
            let mut dots = [R::splat(0); C];
            for quad in part * QUADS / parts..(part + 1) * QUADS / parts {
                let codes = R::splat(x.codes.as_ptr().cast::<u32>().add(quad).read());
                for c in 0..C {
                    dots[c] = dots[c].add_dot(columns[c].codes[quad], codes, narrow);
                }
            }
            for c in 0..C {
                totals[c] = columns[c].add_part(quant, part, dots[c].dot_as_float(narrow), x, totals[c]);
            }
        }
        for c in 0..C {
            let sums = sums.add(c * R::LANES);
            totals[c].mul_add(R::splat(x.scale.to_bits()), R::load(sums.cast())).store(sums);
        }
    }
}
