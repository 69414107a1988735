//! [`QuantMatmul`] on tiles, with the same bits: only the integer dot products move there, and they are exact.
//!
//! It unpacks a *chunk* of runs of the strip. For each band of 16 rows and each panel, the tiles then store the chunk's dot
//! products, and vectors scale and add them as they do on other paths. The two units hardly overlap, so they take turns.

use std::array::from_fn;
use std::mem::MaybeUninit;

use tokmill_program::quant::{RUN, Scheme};

use super::tiles::Tiles;
use crate::kernels::avx512::Zmm;
use crate::kernels::column::{Column, specialize};
use crate::kernels::quant_matmul::{QuantMatmul, Sums};
use crate::kernels::vector::{BAND, CACHE_LINE, Register, prefetch};
use crate::layout::blocks::{BlockLayout, QUADS};
use crate::layout::matrix::LANES;
use crate::layout::packed::PLANES;
use crate::layout::rounded::Run;

type Vector = Zmm<true>;

/// The runs that are unpacked at a time: a whole number of blocks in every scheme.
const CHUNK: usize = 8;

/// The rows must be whole bands, and a run of the scheme must have one part.
///
/// # Safety
/// [`is_usable`](super::is_usable) must have said so, and the processor must have AVX-512.
#[target_feature(enable = "avx512f,avx512bw")]
pub unsafe fn quant_matmul(matmul: &mut QuantMatmul) {
    let scheme = matmul.scheme;
    // SAFETY: the caller's contract.
    unsafe { specialize!(scheme => walk(matmul, scheme)) }
}

/// A band of rows over a chunk.
#[derive(Clone, Copy)]
struct Band<'a> {
    /// From the band's first row in the chunk's first run.
    x: &'a [Run],
    /// The distance from one run to the next.
    rows: usize,
}

// Everything here is inlined into a function that has the instructions enabled. A closure would not be.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn walk(matmul: &mut QuantMatmul, scheme: Scheme) {
    assert!(scheme.run_parts() == 1, "tiles have no kernel for half runs");
    let layout = BlockLayout(scheme);
    let rows = matmul.sums.len();
    let runs = matmul.x.len() / matmul.sums.len();
    assert!(
        rows.is_multiple_of(BAND) && matmul.panels.iter().all(|panel| layout.panel_bytes(RUN * runs) <= panel.len())
    );
    let panels = matmul.panels.map(<[u8]>::as_ptr);
    let lines = layout.places(CHUNK).0.div_ceil(CACHE_LINE * rows / BAND);
    let mut columns = [[MaybeUninit::<Column<Vector>>::uninit(); CHUNK]; PLANES];
    let mut products = [MaybeUninit::<[Vector; BAND]>::uninit(); CHUNK];
    // SAFETY: the caller has the instructions, and the panels were checked above. Columns and products are read only for
    // the runs that they were just written for.
    unsafe {
        let tiles = Tiles::new(BAND, QUADS);
        for first in (0..runs).step_by(CHUNK) {
            let len = CHUNK.min(runs - first);
            for run in 0..len {
                let (block_at, run_at) = layout.places(first + run);
                for (columns, panel) in columns.iter_mut().zip(panels) {
                    columns[run].write(Column::unpack(layout, panel.add(block_at), panel.add(run_at), 0));
                }
            }
            for (index, sums) in matmul.sums.as_chunks_mut().0.iter_mut().enumerate() {
                let band = Band { x: &matmul.x[first * rows + index * BAND..], rows };
                for plane in 0..PLANES {
                    // Each band fetches its share of the next chunk.
                    for line in index * lines..(index + 1) * lines {
                        prefetch(panels[plane].wrapping_add(layout.places(first + len).0 + line * CACHE_LINE));
                    }
                    let columns = columns[plane][..len].assume_init_ref();
                    band.multiply(&tiles, columns, &mut products);
                    band.add(scheme, columns, products[..len].assume_init_ref(), sums, plane * LANES);
                }
            }
        }
    }
}

#[allow(clippy::needless_range_loop)]
impl<'a> Band<'a> {
    #[inline(always)]
    fn run(self, run: usize) -> &'a [Run] {
        &self.x[run * self.rows..][..BAND]
    }

    /// Stores the dot products of each run's codes, four runs at a time so that they overlap.
    #[inline(always)]
    unsafe fn multiply(
        self,
        tiles: &Tiles,
        columns: &[Column<Vector>],
        products: &mut [MaybeUninit<[Vector; BAND]>; CHUNK],
    ) {
        for ((index, columns), out) in columns.chunks(4).enumerate().zip(products.as_chunks_mut::<4>().0) {
            // SAFETY: a tile has a band's rows, or a run's quads.
            unsafe {
                for (at, column) in columns.iter().enumerate() {
                    let x = self.run(4 * index + at).as_ptr();
                    let codes = column.codes.as_ptr();
                    match at {
                        0 => tiles.multiply_bytes::<0, 4, 6>(x, codes),
                        1 => tiles.multiply_bytes::<1, 5, 7>(x, codes),
                        2 => tiles.multiply_bytes::<2, 4, 6>(x, codes),
                        _ => tiles.multiply_bytes::<3, 5, 7>(x, codes),
                    }
                }
                tiles.store_sums::<Vector>(from_fn(|at| out[at].as_mut_ptr().cast()));
            }
        }
    }

    /// Adds the runs to the sums of 16 output channels, from `channel`.
    #[inline(always)]
    unsafe fn add(
        self,
        scheme: Scheme,
        columns: &[Column<Vector>],
        products: &[[Vector; BAND]],
        sums: &mut [Sums; BAND],
        channel: usize,
    ) {
        // SAFETY: the caller has the instructions, and the channels lie within a strip.
        unsafe {
            let zero = Vector::splat(0);
            let mut totals = [zero; BAND];
            for row in 0..BAND {
                totals[row] = Vector::load(sums[row].0.as_ptr().add(channel).cast());
            }
            for (run, (column, dots)) in columns.iter().zip(products).enumerate() {
                let x = self.run(run);
                for row in 0..BAND {
                    let dot = dots[row].dot_as_float(false);
                    let scale = Vector::splat(x[row].scale.to_bits());
                    totals[row] = column.add_part(scheme, 0, dot, &x[row], zero).mul_add(scale, totals[row]);
                }
            }
            for row in 0..BAND {
                totals[row].store(sums[row].0.as_mut_ptr().add(channel));
            }
        }
    }
}
