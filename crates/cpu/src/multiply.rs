//! The one matrix kernel, behind linear layers, experts and both halves of attention.
//!
//! It multiplies f32 rows by *panels*. A panel is 16 output channels wide and stored depth first, so one vector load
//! gives one input channel's weight for all 16. Each output is one lane's chain of multiply-adds, in the order of the
//! input channels. Tiles of up to 6 rows by up to 4 panels only decide which chains run side by side, so one row and a
//! thousand give the same bits.

use crate::element::Element;
use crate::simd::{LANES, Vector};

/// The most rows in a tile.
pub const TILE_ROWS: usize = 6;

/// `out[row][panel] (+)= scales[panel] * sum over run and k of x[row][run * depth + k] * weights[run + panel][k]`.
///
/// # Safety
/// To compute it, all the values named there must be readable, and nothing else may be using those of `out`.
pub struct Product<'a> {
    pub x: *const f32,
    /// Where each row starts in `x`.
    pub rows: &'a [usize],
    pub weights: *const u8,
    pub element: Element,
    /// The byte offset of each panel.
    pub panels: &'a [usize],
    /// A panel may lie in several pieces of `depth` vectors. This is the byte offset of each piece.
    pub runs: &'a [usize],
    pub depth: usize,
    /// One for each output channel.
    pub scales: Option<*const f32>,
    pub out: *mut f32,
    pub out_stride: usize,
    /// Add to `out` in place of overwriting it.
    pub accumulate: bool,
    /// What the next product will read. As many bytes as this one reads are fetched from here, evenly over its time.
    pub upcoming: Option<*const u8>,
}

/// Where the next prefetch goes, and how far each one moves it.
struct Prefetch {
    address: *const u8,
    step: usize,
}

// Everything here is inlined into a function that has a path's instructions enabled. A closure would not be.
#[allow(clippy::needless_range_loop)]
impl Product<'_> {
    #[inline(always)]
    pub unsafe fn compute<V: Vector>(&self) {
        // SAFETY: the caller's contract. Naming each element makes it a constant in the inner loop.
        unsafe {
            match self.element {
                Element::F32 => self.cover::<V>(Element::F32),
                Element::F16 => self.cover::<V>(Element::F16),
                Element::Bf16 => self.cover::<V>(Element::Bf16),
                Element::Fp8 => self.cover::<V>(Element::Fp8),
            }
        }
    }

    /// Splits the rows evenly, since a tile with few rows keeps fewer multipliers busy.
    #[inline(always)]
    unsafe fn cover<V: Vector>(&self, element: Element) {
        let tiles = self.rows.len().div_ceil(TILE_ROWS);
        let ahead = &mut match self.upcoming {
            Some(address) => Prefetch { address, step: (LANES * element.size()).div_ceil(tiles) },
            None => Prefetch { address: self.x.cast(), step: 0 },
        };
        let mut row = 0;
        for tiles_left in (1..=tiles).rev() {
            let rows = (self.rows.len() - row).div_ceil(tiles_left);
            // SAFETY: the caller's contract; these rows exist.
            unsafe {
                match (rows, V::MANY_REGISTERS) {
                    (1, _) => self.band::<V, 1, 4>(element, row, ahead),
                    (2, false) => self.band::<V, 2, 2>(element, row, ahead),
                    (3, false) => self.band::<V, 3, 1>(element, row, ahead),
                    (4, false) => self.band::<V, 4, 1>(element, row, ahead),
                    (5, false) => self.band::<V, 5, 1>(element, row, ahead),
                    (_, false) => self.band::<V, 6, 1>(element, row, ahead),
                    (2, true) => self.band::<V, 2, 4>(element, row, ahead),
                    (3, true) => self.band::<V, 3, 4>(element, row, ahead),
                    (4, true) => self.band::<V, 4, 4>(element, row, ahead),
                    (5, true) => self.band::<V, 5, 4>(element, row, ahead),
                    (_, true) => self.band::<V, 6, 4>(element, row, ahead),
                }
            }
            row += rows;
        }
    }

    /// `R` rows by all the panels, `P` at a time.
    #[inline(always)]
    unsafe fn band<V: Vector, const R: usize, const P: usize>(
        &self,
        element: Element,
        row: usize,
        ahead: &mut Prefetch,
    ) {
        let whole = self.panels.len() / P;
        // SAFETY: the caller's contract; these panels exist.
        unsafe {
            for tile in 0..whole {
                self.tile::<V, R, P>(element, row, tile * P, ahead);
            }
            for panel in whole * P..self.panels.len() {
                self.tile::<V, R, 1>(element, row, panel, ahead);
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, const R: usize, const P: usize>(
        &self,
        element: Element,
        row: usize,
        panel: usize,
        ahead: &mut Prefetch,
    ) {
        // SAFETY: every address is one that the contract of `Product` names.
        unsafe {
            let zero = V::splat(0.0);
            let mut sums = [[zero; P]; R];
            let mut x = [self.x; R];
            for r in 0..R {
                x[r] = self.x.add(self.rows[row + r]);
            }
            for &run in self.runs {
                let mut weights = [self.weights; P];
                for p in 0..P {
                    weights[p] = self.weights.add(run + self.panels[panel + p]);
                }
                for k in 0..self.depth {
                    let mut w = [zero; P];
                    for p in 0..P {
                        w[p] = V::load(weights[p].add(k * LANES * element.size()), element);
                        if (p * LANES * element.size()).is_multiple_of(64) {
                            V::prefetch(ahead.address);
                        }
                        ahead.address = ahead.address.wrapping_add(ahead.step);
                    }
                    for r in 0..R {
                        let x = V::splat(*x[r].add(k));
                        for p in 0..P {
                            sums[r][p] = x.mul_add(w[p], sums[r][p]);
                        }
                    }
                }
                for r in 0..R {
                    x[r] = x[r].add(self.depth);
                }
            }
            for p in 0..P {
                let channel = (panel + p) * LANES;
                let scale = match self.scales {
                    Some(scales) => V::load(scales.add(channel).cast(), Element::F32),
                    None => V::splat(1.0),
                };
                for r in 0..R {
                    let out = self.out.add((row + r) * self.out_stride + channel);
                    let before = if self.accumulate { V::load(out.cast(), Element::F32) } else { zero };
                    sums[r][p].mul_add(scale, before).store(out);
                }
            }
        }
    }
}
