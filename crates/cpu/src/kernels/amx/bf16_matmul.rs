//! The matmul for bf16 weights on tiles: a band of 16 rows by a strip's four panels, a run of 32 input channels at a time.
//!
//! A panel of [pairs](crate::layout::element::Element::Bf16Pair) already lies as a tile of weights must. A sum takes its runs in order
//! and no other row has a part in it, so one row and a thousand give the same bits.

use super::tiles::Tiles;
use crate::kernels::quant_matmul::Sums;
use crate::kernels::vector::{BAND, prefetch};
use crate::layout::matrix::LANES;
use crate::layout::packed::PLANES;
use crate::layout::rounded::PairRun;

/// A cache line, and a row of a tile of weights: two input channels of 16 output channels.
type Line = [u32; LANES];
const RUN_LINES: usize = 16;

/// The runs that all the bands pass before any goes on. More loads and stores sums less often; fewer keeps the weights in a
/// nearer cache.
const CHUNK: usize = 16;
/// How many runs ahead a lone band prefetches. Further hides more latency; nearer wastes less at the end of a task.
const NEAR: usize = 2;

/// `sums[row] += x[row] * panels^T`. `x` is by run and then by row. The rows are one band or less, or whole bands.
///
/// # Safety
/// [`is_usable`](super::is_usable) must have said so.
pub unsafe fn bf16_matmul(x: &[PairRun], panels: [&[u8]; PLANES], sums: &mut [Sums]) {
    let rows = sums.len();
    let runs = x.len() / sums.len();
    let height = rows.min(BAND);
    let bands = rows.div_ceil(BAND);
    assert!(rows == height * bands && panels.iter().all(|panel| panel.len() >= runs * RUN_LINES * size_of::<Line>()));
    // SAFETY: the caller's contract. Each band's rows, and each run of a panel, were checked above to exist.
    unsafe {
        let tiles = Tiles::new(height, RUN_LINES);
        for first in (0..runs).step_by(CHUNK) {
            let chunk = first..runs.min(first + CHUNK);
            for (band, sums) in sums.chunks_mut(height).enumerate() {
                // Only the first band would wait for memory, so each fetches its share of the next chunk.
                let ahead = RUN_LINES * if bands == 1 { NEAR } else { chunk.len() };
                let share = ahead + band * RUN_LINES / bands..ahead + (band + 1) * RUN_LINES / bands;
                let sums = sums.as_mut_ptr();
                let out = [0, 1, 2, 3].map(|plane| sums.byte_add(plane * size_of::<Line>()));
                tiles.load::<0, _>(out[0]);
                tiles.load::<1, _>(out[1]);
                tiles.load::<2, _>(out[2]);
                tiles.load::<3, _>(out[3]);
                for run in chunk.clone() {
                    let weights = panels.map(|panel| panel.as_ptr().cast::<Line>().add(run * RUN_LINES));
                    for line in share.clone() {
                        for weights in weights.iter() {
                            prefetch(weights.wrapping_add(line).cast());
                        }
                    }
                    tiles.load::<4, _>(x.as_ptr().add(run * rows + band * height));
                    tiles.load::<6, _>(weights[0]);
                    tiles.add_pairs::<0, 4, 6>();
                    tiles.load::<7, _>(weights[1]);
                    tiles.add_pairs::<1, 4, 7>();
                    tiles.load::<6, _>(weights[2]);
                    tiles.add_pairs::<2, 4, 6>();
                    tiles.load::<7, _>(weights[3]);
                    tiles.add_pairs::<3, 4, 7>();
                }
                tiles.store_sums(out);
            }
        }
    }
}
