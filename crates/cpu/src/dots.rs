//! The matrix kernel for quantised weights: integer dot products of their codes with [rounded](crate::rounded) rows.
//!
//! It walks a strip of 64 output channels from run to run. A run's codes are unpacked into registers once, and every row
//! then passes them, so there are no tiles: one row and many take the same code. A lane is an output channel. A run's dot
//! product is exact. Runs that share a scale, and then those sums, are added in order in f32, so every path and every batch gives the
//! same bits.

use tokmill_program::Quant;

use crate::blocks::{Field, Layout, QUADS, VECTOR_BYTES};
use crate::rounded::Run;
use crate::simd::{CACHE_LINE, LANES, Register, prefetch};
use crate::weights::{PLANES, STRIP};

/// How far ahead of a run its panel is prefetched. Further hides more latency; nearer wastes less at the end of a task.
const AHEAD: usize = 32 * CACHE_LINE;

/// `sums[row] += x[row] * panels^T`.
pub struct Dots<'a> {
    /// By run, and then by row.
    pub x: &'a [Run],
    pub quant: Quant,
    pub panels: [&'a [u8]; PLANES],
    pub sums: &'a mut [Sums],
    /// As many zeros. They hold the sums of runs that share a scale, until that is applied.
    pub open: &'a mut [Sums],
}

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Sums(pub [f32; STRIP]);

/// One run of as many output channels as a register has lanes. A weight is `steps[part] * code - floors[part]`, where
/// the part is the whole run, or in Q6_K a half.
#[derive(Clone, Copy)]
struct Column<R> {
    codes: [R; QUADS],
    steps: [R; 2],
    floors: [R; 2],
}

// Everything here is inlined into a function that has a path's instructions enabled. A closure would not be.
#[allow(clippy::needless_range_loop)]
impl Dots<'_> {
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
                other => unimplemented!("the CPU has no kernel for {other:?}"),
            }
        }
    }

    #[inline(always)]
    unsafe fn walk<R: Register, const C: usize>(&mut self, quant: Quant) {
        let (layout, runs) = (Layout(quant), self.x.len() / self.sums.len());
        assert!(self.panels.iter().all(|panel| layout.places(runs - 1).1 + layout.run_bytes() <= panel.len()));
        let panels = self.panels.map(<[u8]>::as_ptr);
        for (run, x) in self.x.chunks_exact(self.sums.len()).enumerate() {
            let (scales_at, run_at) = layout.places(run);
            for first in (0..STRIP).step_by(C * R::LANES) {
                // SAFETY: the caller has the instructions, the run was checked to lie within each panel, and the
                // columns lie within a strip.
                unsafe {
                    let zero = R::splat(0);
                    let mut columns = [Column { codes: [zero; QUADS], steps: [zero; 2], floors: [zero; 2] }; C];
                    for c in 0..C {
                        let channel = first + c * R::LANES;
                        let (panel, lane) = (panels[channel / LANES], channel % LANES);
                        for line in 0..if lane == 0 { layout.run_bytes() / CACHE_LINE + 1 } else { 0 } {
                            prefetch(panel.wrapping_add(run_at + AHEAD + line * CACHE_LINE));
                        }
                        columns[c].unpack(layout, panel.add(scales_at), panel.add(run_at), lane);
                    }
                    let sums = if layout.scale_runs() == 1 { &mut *self.sums } else { &mut *self.open };
                    for (x, sums) in x.iter().zip(sums) {
                        add_run(quant, &columns, x, sums.0.as_mut_ptr().add(first));
                    }
                }
            }
            if layout.scale_runs() > 1 && (run + 1).is_multiple_of(layout.scale_runs()) {
                for ((x, sums), open) in x.iter().zip(&mut *self.sums).zip(&mut *self.open) {
                    for first in (0..STRIP).step_by(R::LANES) {
                        // SAFETY: the caller has the instructions, and the lanes lie within a strip.
                        unsafe {
                            let (sums, open) = (sums.0.as_mut_ptr().add(first), open.0.as_mut_ptr().add(first));
                            R::load(open.cast()).mul_add(R::splat(x.scale.to_bits()), R::load(sums.cast())).store(sums);
                            R::splat(0).store(open);
                        }
                    }
                }
            }
        }
    }
}

#[allow(clippy::needless_range_loop)]
impl<R: Register> Column<R> {
    #[inline(always)]
    unsafe fn unpack(&mut self, layout: Layout, scales: *const u8, run: *const u8, lane: usize) {
        // SAFETY: the contract of `Register`; `blocks` says what lies at these addresses.
        unsafe {
            let (scales, factors) = (scales.add(2 * lane), run.add(lane));
            let scale = R::from_f16(scales);
            self.steps = match layout.factors_bytes() {
                0 => [scale; 2],
                _ => [scale.mul(R::from_i8(factors)), scale.mul(R::from_i8(factors.add(LANES)))],
            };
            for part in 0..2 {
                self.floors[part] = match layout.0.zero() {
                    Some(zero) => self.steps[part].mul(R::splat(f32::from(zero).to_bits())),
                    None => R::from_f16(scales.add(2 * LANES)).mul(R::from_i8(factors.add(LANES))),
                };
            }
            let vectors = run.add(layout.factors_bytes() + 4 * lane);
            for quad in 0..QUADS {
                let [low, high] = layout.fields(quad);
                self.codes[quad] = extract(vectors, low);
                if high.bits > 0 {
                    self.codes[quad] = self.codes[quad].or(extract(vectors, high));
                }
            }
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

/// Adds one run of one row to the sums of `C` columns, scaled if its scale is its own.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_run<R: Register, const C: usize>(quant: Quant, columns: &[Column<R>; C], x: &Run, sums: *mut f32) {
    // A part's dot product fits 16 bits, but in Q8_0: see `in_runs`.
    let (parts, narrow) = (if quant == Quant::Q6K { 2 } else { 1 }, quant != Quant::Q8_0);
    // SAFETY: the contract of `Register`; the caller has `C` registers of sums.
    unsafe {
        let (is_scaled, mut totals) = (Layout(quant).scale_runs() == 1, [R::splat(0); C]);
        for c in 0..if is_scaled { 0 } else { C } {
            totals[c] = R::load(sums.add(c * R::LANES).cast());
        }
        for part in 0..parts {
            let mut dots = [R::splat(0); C];
            for quad in part * QUADS / parts..(part + 1) * QUADS / parts {
                let codes = R::splat(x.codes.as_ptr().cast::<u32>().add(quad).read());
                for c in 0..C {
                    dots[c] = dots[c].add_dot(columns[c].codes[quad], codes, narrow);
                }
            }
            let minus_sum = R::splat(x.minus_sums[if parts == 1 { 2 } else { part }].to_bits());
            for c in 0..C {
                let total = columns[c].floors[part].mul_add(minus_sum, totals[c]);
                totals[c] = dots[c].dot_as_float(narrow).mul_add(columns[c].steps[part], total);
            }
        }
        for c in 0..C {
            let sums = sums.add(c * R::LANES);
            if is_scaled {
                totals[c] = totals[c].mul_add(R::splat(x.scale.to_bits()), R::load(sums.cast()));
            }
            totals[c].store(sums);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use half::f16;
    use tokmill_program::quant::RUN;

    use super::*;
    use crate::rounded::in_runs;
    use crate::simd::Kernels;

    const INPUTS: usize = 512;

    /// Channels 0 and 1 have the largest and the smallest codes, to go with rows that have the largest sums.
    fn blocks(quant: Quant, channel: usize) -> Vec<Vec<u8>> {
        let block = |block: usize| {
            let scrambled = |at: usize| (((channel * 16 + block) * 256 + at + 7).pow(2) % 65_521) as u8;
            let byte =
                |at| *[if quant == Quant::Q8_0 { 0x7f } else { 0xff }, 0x80].get(channel).unwrap_or(&scrambled(at));
            let mut bytes: Vec<u8> = (0..quant.block().1).map(byte).collect();
            for &at in quant.scales_at() {
                bytes[at..at + 2].copy_from_slice(&f16::from_f32(f32::from(scrambled(at)) / 99.0 - 1.0).to_le_bytes());
            }
            bytes
        };
        (0..INPUTS / quant.block().0).map(block).collect()
    }

    #[test]
    fn every_format_gives_the_product_of_its_values_with_the_rounded_rows() {
        let rows: [fn(usize) -> f32; 4] = [|_| 1.0, |_| -3.0, |at| (at % 2) as f32, |at| (at * at % 97) as f32 - 40.0];
        for (quant, kernels) in
            Quant::ALL.into_iter().flat_map(|q| Kernels::available().into_iter().map(move |k| (q, k)))
        {
            let mut x = vec![Run::zeroed(); rows.len() * INPUTS / RUN];
            for (index, row) in rows.iter().enumerate() {
                let mut runs = x[index..].iter_mut().step_by(rows.len());
                std::array::from_fn::<_, INPUTS, _>(row)
                    .chunks(Layout(quant).scale_runs() * RUN)
                    .for_each(|x| in_runs(x, &mut runs));
            }
            let unpacked = |channel| blocks(quant, channel).into_iter().map(|bytes| quant.unpack(&bytes));
            let mut panels = [(); PLANES].map(|()| vec![0; Layout(quant).panel_bytes(INPUTS)]);
            (0..STRIP).for_each(|at| Layout(quant).pack(unpacked(at), at % LANES, &mut panels[at / LANES]));
            let mut sums = rows.map(|_| Sums([0.0; STRIP]));
            let (panels, open) = (panels.each_ref().map(Vec::as_slice), &mut sums.clone());
            kernels.dots(&mut Dots { x: &x, quant, panels, sums: &mut sums, open });
            for (row, channel) in (0..rows.len()).flat_map(|row| (0..STRIP).map(move |channel| (row, channel))) {
                let inputs =
                    x[row..].iter().step_by(rows.len()).flat_map(|x| x.codes.map(|code| f32::from(code) * x.scale));
                let weights = unpacked(channel).flat_map(|block| block.values());
                let terms: Vec<f64> = inputs.zip(weights).map(|(x, weight)| f64::from(x) * f64::from(weight)).collect();
                let (wanted, size) = (terms.iter().sum::<f64>(), terms.iter().map(|term| term.abs()).sum::<f64>());
                let got = f64::from(sums[row].0[channel]);
                assert!(
                    (got - wanted).abs() <= 1e-6 * size,
                    "{quant:?} {kernels:?} {row} {channel}: {got}, not {wanted}"
                );
            }
        }
    }
}
