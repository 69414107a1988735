//! The matmul for quantised weights: integer dot products of their codes with [rounded](crate::layout::rounded) rows.
//!
//! It walks a strip of 64 output channels from run to run. A run's codes are unpacked into registers once, and every row
//! then passes them, so there are no tiles: one row and many take the same code. A lane is an output channel. A run's dot
//! product is exact. The runs are scaled and added in order in f32, so every path and every batch gives the same bits.

use tokmill_program::quant::Scheme;

use super::column::{Column, is_narrow, specialize};
use super::vector::{CACHE_LINE, Register, prefetch};
use crate::layout::blocks::{BlockLayout, QUADS};
use crate::layout::matrix::LANES;
use crate::layout::packed::{PLANES, STRIP};
use crate::layout::rounded::Run;

/// How far ahead of a run its panel is prefetched. Further hides more latency; nearer wastes less at the end of a task.
const AHEAD: usize = 32 * CACHE_LINE;

/// `sums[row] += x[row] * panels^T`.
pub struct QuantMatmul<'a> {
    /// By run, and then by row.
    pub x: &'a [Run],
    pub scheme: Scheme,
    pub panels: [&'a [u8]; PLANES],
    pub sums: &'a mut [Sums],
}

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Sums(pub [f32; STRIP]);

// Everything here is inlined into a function that has a path's instructions enabled. A closure would not be.
#[allow(clippy::needless_range_loop)]
impl QuantMatmul<'_> {
    /// `C` columns are held in registers at a time.
    ///
    /// # Safety
    /// The processor must have `R`'s instructions.
    #[inline(always)]
    pub unsafe fn compute<R: Register, const C: usize>(&mut self) {
        let scheme = self.scheme;
        // SAFETY: the caller's contract.
        unsafe { specialize!(scheme => self.walk::<R, C>(scheme)) }
    }

    #[inline(always)]
    unsafe fn walk<R: Register, const C: usize>(&mut self, scheme: Scheme) {
        let layout = BlockLayout(scheme);
        let runs = self.x.len() / self.sums.len();
        assert!(self.panels.iter().all(|panel| layout.places(runs - 1).1 + layout.run_bytes() <= panel.len()));
        let panels = self.panels.map(<[u8]>::as_ptr);
        for (run, x) in self.x.chunks_exact(self.sums.len()).enumerate() {
            let (block_at, run_at) = layout.places(run);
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
                        columns[c] = Column::unpack(layout, panel.add(block_at), panel.add(run_at), lane);
                    }
                    for (x, sums) in x.iter().zip(&mut *self.sums) {
                        add_run(scheme, &columns, x, sums.0.as_mut_ptr().add(first));
                    }
                }
            }
        }
    }
}

/// Adds one run of one row to the sums of `C` columns.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_run<R: Register, const C: usize>(scheme: Scheme, columns: &[Column<R>; C], x: &Run, sums: *mut f32) {
    let parts = scheme.run_parts();
    let narrow = is_narrow(scheme);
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
                totals[c] = columns[c].add_part(scheme, part, dots[c].dot_as_float(narrow), x, totals[c]);
            }
        }
        for c in 0..C {
            let sums = sums.add(c * R::LANES);
            totals[c].mul_add(R::splat(x.scale.to_bits()), R::load(sums.cast())).store(sums);
        }
    }
}
