//! The ops that exchange values with the other ranks. They only copy, or add to -0, so they change no bit.

use anyhow::{Context, Result};
use tokmill_program::shard::Cut;

use super::workers::Workers;
use crate::layout::matrix::{Matrix, stride};

const VALUE_BYTES: usize = size_of::<f32>();

/// Each rank's rows, without their padding.
fn exchange(workers: &Workers, x: Matrix) -> Result<Vec<Vec<u8>>> {
    let rows: Vec<&[u8]> = (0..x.rows()).map(|row| bytemuck::cast_slice(x.row(row))).collect();
    workers.peers.as_ref().context("a shard needs its peers")?.all_gather(rows.concat())
}

/// Fills the front of `to`, and moves past those bytes of `from`.
fn take(from: &mut &[u8], to: &mut [f32]) {
    let bytes = from.split_off(..size_of_val(to)).expect("all ranks have the same rows");
    bytemuck::cast_slice_mut(to).copy_from_slice(bytes);
}

/// `x` is this rank's piece of each row.
pub fn all_gather(workers: &Workers, x: Matrix, cut: &Cut, out: &mut [f32]) -> Result<()> {
    for (rank, piece) in exchange(workers, x)?.iter().enumerate() {
        let mut piece = &piece[..];
        for row in out.chunks_mut(stride(cut.width())) {
            cut.piece(rank).iter().for_each(|run| take(&mut piece, &mut row[run.clone()]));
        }
    }
    Ok(())
}

/// `x` is this rank's rows, which may be none. `out` gets those of all ranks in turn.
pub fn gather_rows(workers: &Workers, x: Matrix, out: &mut [f32]) -> Result<()> {
    let all = exchange(workers, x)?;
    let rows = all.iter().flat_map(|rows| rows.chunks(x.width * VALUE_BYTES));
    for (mut row, out) in rows.zip(out.chunks_mut(x.stride())) {
        take(&mut row, &mut out[..x.width]);
    }
    Ok(())
}

pub fn all_reduce(workers: &Workers, x: Matrix, out: &mut [f32]) -> Result<()> {
    out.fill(-0.0);
    for terms in exchange(workers, x)? {
        for (out, terms) in out.chunks_mut(x.stride()).zip(terms.chunks(x.width * VALUE_BYTES)) {
            out.iter_mut().zip(terms.as_chunks().0).for_each(|(sum, term)| *sum += f32::from_ne_bytes(*term));
        }
    }
    Ok(())
}
