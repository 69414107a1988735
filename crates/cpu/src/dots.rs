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
                    let mut columns = [Column::<R>::empty(); C];
                    for c in 0..C {
                        let channel = first + c * R::LANES;
                        let (panel, lane) = (panels[channel / LANES], channel % LANES);
                        for line in 0..if lane == 0 { layout.run_bytes() / CACHE_LINE + 1 } else { 0 } {
                            prefetch(panel.wrapping_add(run_at + AHEAD + line * CACHE_LINE));
                        }
                        columns[c] = Column::unpack(layout, panel.add(scales_at), panel.add(run_at), lane);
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
    unsafe fn empty() -> Self {
        // SAFETY: the contract of `Register`.
        let zero = unsafe { R::splat(0) };
        Self { codes: [zero; QUADS], steps: [zero; 2], floors: [zero; 2] }
    }

    #[inline(always)]
    pub unsafe fn unpack(layout: Layout, scales: *const u8, run: *const u8, lane: usize) -> Self {
        // SAFETY: the contract of `Register`; `blocks` says what lies at these addresses.
        unsafe {
            let mut column = Self::empty();
            let (scales, factors) = (scales.add(2 * lane), run.add(lane));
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

/// Adds one run of one row to the sums of `C` columns, scaled if its scale is its own.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_run<R: Register, const C: usize>(quant: Quant, columns: &[Column<R>; C], x: &Run, sums: *mut f32) {
    // A part's dot product fits 16 bits, but in Q8_0: see `in_runs`.
    let (parts, narrow) = (parts(quant), quant != Quant::Q8_0);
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
            for c in 0..C {
                totals[c] = columns[c].add_part(quant, part, dots[c].dot_as_float(narrow), x, totals[c]);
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
    use std::array::from_fn;

    use bytemuck::Zeroable;
    use half::f16;
    use tokmill_program::quant::{Block, RUN};

    use super::*;
    use crate::rounded::in_runs;
    use crate::simd::{BAND, Kernels};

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

    /// Four kinds of row, over and over.
    fn rounded_rows(quant: Quant, rows: usize) -> Vec<Run> {
        let kinds: [fn(usize) -> f32; 4] = [|_| 1.0, |_| -3.0, |at| (at % 2) as f32, |at| (at * at % 97) as f32 - 40.0];
        let mut x = vec![Run::zeroed(); rows * INPUTS / RUN];
        for row in 0..rows {
            let mut runs = x[row..].iter_mut().step_by(rows);
            let values: [f32; INPUTS] = from_fn(|at| kinds[row % 4](at + row / 4) * (1 + row / 4) as f32);
            values.chunks(Layout(quant).scale_runs() * RUN).for_each(|x| in_runs(x, &mut runs));
        }
        x
    }

    fn unpacked(quant: Quant, channel: usize) -> impl Iterator<Item = Block> {
        blocks(quant, channel).into_iter().map(move |bytes| quant.unpack(&bytes))
    }

    fn product(kernels: Kernels, quant: Quant, rows: usize) -> Vec<[f32; STRIP]> {
        let mut panels = [(); PLANES].map(|()| vec![0; Layout(quant).panel_bytes(INPUTS)]);
        (0..STRIP).for_each(|at| Layout(quant).pack(unpacked(quant, at), at % LANES, &mut panels[at / LANES]));
        let mut sums = vec![Sums([0.0; STRIP]); rows];
        let (panels, open) = (panels.each_ref().map(Vec::as_slice), &mut sums.clone());
        kernels.dots(&mut Dots { x: &rounded_rows(quant, rows), quant, panels, sums: &mut sums, open });
        sums.into_iter().map(|sums| sums.0).collect()
    }

    fn formats_and_paths() -> impl Iterator<Item = (Quant, Kernels)> {
        Quant::ALL.into_iter().flat_map(|quant| Kernels::available().into_iter().map(move |path| (quant, path)))
    }

    #[test]
    fn every_format_gives_the_product_of_its_values_with_the_rounded_rows() {
        const ROWS: usize = 4;
        for (quant, kernels) in formats_and_paths() {
            let (x, sums) = (rounded_rows(quant, ROWS), product(kernels, quant, ROWS));
            for (row, channel) in (0..ROWS).flat_map(|row| (0..STRIP).map(move |channel| (row, channel))) {
                let inputs = x[row..].iter().step_by(ROWS).flat_map(|x| x.codes.map(|code| f32::from(code) * x.scale));
                let weights = unpacked(quant, channel).flat_map(|block| block.values());
                let terms: Vec<f64> = inputs.zip(weights).map(|(x, weight)| f64::from(x) * f64::from(weight)).collect();
                let (wanted, size) = (terms.iter().sum::<f64>(), terms.iter().map(|term| term.abs()).sum::<f64>());
                let got = f64::from(sums[row][channel]);
                assert!(
                    (got - wanted).abs() <= 1e-6 * size,
                    "{quant:?} {kernels:?} {row} {channel}: {got}, not {wanted}"
                );
            }
        }
    }

    /// A matrix unit takes the first, and vectors the second.
    #[test]
    fn whole_bands_have_the_bits_of_any_other_number_of_rows() {
        for (quant, kernels) in formats_and_paths() {
            let [bands, more] = [2 * BAND, 2 * BAND + 1].map(|rows| product(kernels, quant, rows));
            for (row, (a, b)) in bands.iter().zip(more).enumerate() {
                assert_eq!(a.map(f32::to_bits), b.map(f32::to_bits), "{quant:?} {kernels:?} {row}");
            }
        }
    }
}
