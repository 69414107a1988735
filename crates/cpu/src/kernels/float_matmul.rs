//! The matmul for floats, behind linear layers, experts and both halves of attention.
//!
//! It multiplies f32 rows by *panels*. A panel is 16 output channels wide and stored depth first, so one vector load
//! gives one input channel's weight for all 16. Each output is one lane's chain of multiply-adds, in the order of the
//! input channels. Tiles of up to 6 rows by up to 4 panels only decide which chains run side by side, so one row and a
//! thousand give the same bits.
//!
//! Panels are stored in the order of use, so while a tile reads its panels it prefetches what follows each of them.

use super::vector::{CACHE_LINE, Vector, prefetch};
use crate::layout::element::{Element, SCALES_BYTES};
use crate::layout::matrix::LANES;

/// The most rows in a tile.
pub const TILE_ROWS: usize = 6;

/// With this few rows, a tile has several panels and waits on memory alone. It is fastest with a short prefetch.
const FEW_ROWS: usize = 2;
const NEAR: usize = 16 * CACHE_LINE;

/// Input channels in one round of the inner loop. More saves loop overhead, until the sums no longer stay in registers.
const UNROLL: usize = 2;

/// `out[row][panel] (+)= scales[panel] * sum over piece and k of x[row][piece * depth + k] * weights[piece + panel][k]`.
///
/// # Safety
/// To compute it, all the values named there must be readable, and nothing else may be using those of `out`.
pub struct FloatMatmul<'a> {
    pub x: *const f32,
    /// Where each row starts in `x`.
    pub rows: &'a [usize],
    pub weights: *const u8,
    pub element: Element,
    /// The byte offset of each panel.
    pub panels: &'a [usize],
    /// A panel may lie in several pieces of `depth` vectors. This is the byte offset of each piece.
    pub pieces: &'a [usize],
    pub depth: usize,
    /// Whether 16 scales, in f32, lie just before each panel's first piece.
    pub scaled: bool,
    pub out: *mut f32,
    pub out_stride: usize,
    /// Add to `out` in place of overwriting it.
    pub accumulate: bool,
}

/// Rows that cross all the panels together.
#[derive(Clone, Copy)]
struct Band {
    row: usize,
    element: Element,
    /// How far past a panel's start its first prefetch goes, and how far each one moves on.
    ahead: usize,
    step: usize,
}

// Everything here is inlined into a function that has a path's instructions enabled. A closure would not be.
#[allow(clippy::needless_range_loop)]
impl FloatMatmul<'_> {
    #[inline(always)]
    pub unsafe fn compute<V: Vector>(&self) {
        // SAFETY: the caller's contract. Naming each element makes it a constant in the inner loop.
        unsafe {
            match self.element {
                Element::F32 => self.cover::<V>(Element::F32),
                Element::F16 => self.cover::<V>(Element::F16),
                Element::Bf16 => self.cover::<V>(Element::Bf16),
                Element::Fp8 => self.cover::<V>(Element::Fp8),
                Element::Bf16Pair | Element::IntegerPair => unreachable!("a path that has pairs covers them itself"),
            }
        }
    }

    /// Splits the rows evenly, since a tile with few rows keeps fewer multipliers busy.
    #[inline(always)]
    pub unsafe fn cover<V: Vector>(&self, element: Element) {
        let bands = self.rows.len().div_ceil(TILE_ROWS);
        let panel_bytes = self.depth * LANES * element.size();
        let mut row = 0;
        for index in 0..bands {
            let rows = (self.rows.len() - row).div_ceil(bands - index);
            // Only the first band would wait for memory, so each fetches its share of the next panel.
            let ahead = if rows <= FEW_ROWS { NEAR } else { panel_bytes + panel_bytes * index / bands };
            let step = CACHE_LINE.min(UNROLL * LANES * element.size()).div_ceil(bands);
            let band = Band { row, element, ahead, step };
            // SAFETY: the caller's contract; these rows exist.
            unsafe {
                match (rows, V::MANY_REGISTERS) {
                    (1, _) => self.band::<V, 1, 4>(band),
                    (2, false) => self.band::<V, 2, 2>(band),
                    (3, false) => self.band::<V, 3, 1>(band),
                    (4, false) => self.band::<V, 4, 1>(band),
                    (5, false) => self.band::<V, 5, 1>(band),
                    (_, false) => self.band::<V, 6, 1>(band),
                    (2, true) => self.band::<V, 2, 4>(band),
                    (3, true) => self.band::<V, 3, 4>(band),
                    (4, true) => self.band::<V, 4, 4>(band),
                    (5, true) => self.band::<V, 5, 4>(band),
                    (_, true) => self.band::<V, 6, 4>(band),
                }
            }
            row += rows;
        }
    }

    /// `R` rows by all the panels, `P` at a time.
    #[inline(always)]
    unsafe fn band<V: Vector, const R: usize, const P: usize>(&self, band: Band) {
        let whole = self.panels.len() / P;
        // SAFETY: the caller's contract; these panels exist.
        unsafe {
            for tile in 0..whole {
                self.tile::<V, R, P>(band, tile * P);
            }
            for panel in whole * P..self.panels.len() {
                self.tile::<V, R, 1>(band, panel);
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, const R: usize, const P: usize>(&self, band: Band, panel: usize) {
        // SAFETY: every address is one that the contract of `FloatMatmul` names.
        unsafe {
            let zero = V::splat(0.0);
            let mut sums = [[zero; P]; R];
            let mut x = [self.x; R];
            let mut weights = [self.weights; P];
            for (index, &piece) in self.pieces.iter().enumerate() {
                for r in 0..R {
                    x[r] = self.x.add(self.rows[band.row + r] + index * self.depth);
                }
                for p in 0..P {
                    weights[p] = self.weights.add(piece + self.panels[panel + p]);
                }
                let rounds = self.depth / UNROLL;
                let mut ahead = band.ahead;
                for round in 0..rounds {
                    for _ in 0..(UNROLL * LANES * band.element.size()).div_ceil(CACHE_LINE) {
                        for p in 0..P {
                            prefetch(weights[p].wrapping_add(ahead));
                        }
                        ahead += band.step;
                    }
                    for k in 0..UNROLL {
                        add_channel(&mut sums, &x, &weights, round * UNROLL + k, band.element);
                    }
                }
                for k in rounds * UNROLL..self.depth {
                    add_channel(&mut sums, &x, &weights, k, band.element);
                }
            }
            for p in 0..P {
                let start = self.weights.add(self.pieces[0] + self.panels[panel + p]);
                let scale = if self.scaled { V::load(start.sub(SCALES_BYTES), Element::F32) } else { V::splat(1.0) };
                for r in 0..R {
                    let out = self.out.add((band.row + r) * self.out_stride + (panel + p) * LANES);
                    let before = if self.accumulate { V::load(out.cast(), Element::F32) } else { zero };
                    sums[r][p].total().mul_add(scale, before).store(out);
                }
            }
        }
    }
}

/// Adds input channel `k` to every sum of a tile.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_channel<V: Vector, const R: usize, const P: usize>(
    sums: &mut [[V; P]; R],
    x: &[*const f32; R],
    weights: &[*const u8; P],
    k: usize,
    element: Element,
) {
    // SAFETY: `k` is within the depth of a `FloatMatmul`.
    unsafe {
        let mut w = [V::splat(0.0); P];
        for p in 0..P {
            w[p] = V::load(weights[p].add(k * LANES * element.size()), element);
        }
        for r in 0..R {
            let x = V::splat(*x[r].add(k));
            for p in 0..P {
                sums[r][p] = x.add_product(w[p], sums[r][p]);
            }
        }
    }
}
