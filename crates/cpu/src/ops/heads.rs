//! The ops that take each head of a row by itself.

use std::ops::Range;

use super::adapters::Updates;
use super::linear::{Projection, project};
use super::workers::Workers;
use crate::host::disjoint::Disjoint;
use crate::layout::matrix::{Matrix, stride};
use crate::layout::packed::Packed;

/// Each head's inputs are copied to rows of their own, so that all heads are one job of ordinary projections.
///
/// `buffers` are the output, and then scratch for the heads' inputs and results, as `[head][token]`.
pub fn head_linear(
    workers: &mut Workers,
    memory: &[u8],
    matrices: &[Packed],
    x: Matrix,
    updates: Updates,
    buffers: [&mut [f32]; 3],
) {
    let [out, inputs, results] = buffers;
    let (tokens, width, outputs) = (x.rows(), x.width / matrices.len(), matrices[0].outputs);
    workers
        .fill_rows(inputs, width, |row, to| to.copy_from_slice(&x.row(row % tokens)[row / tokens * width..][..width]));

    let rows: Vec<usize> = (0..matrices.len() * tokens).collect();
    let heads = matrices.iter().zip(rows.chunks(tokens)).zip(results.chunks_mut(tokens * stride(outputs)));
    let projections = heads.map(|((weight, rows), out)| Projection {
        x: Matrix { values: inputs, width },
        gather: Some(rows),
        weight,
        bias: None,
        out: Disjoint::new(out),
        out_stride: stride(outputs),
    });
    project(workers, memory, &projections.collect::<Vec<_>>());
    updates.add(workers, Matrix { values: inputs, width }, (results, outputs), |row| [row % tokens, row / tokens, row]);

    let results = Matrix { values: results, width: outputs };
    workers.fill_rows(out, matrices.len() * outputs, |token, out| {
        for (head, out) in out.chunks_mut(outputs).enumerate() {
            out.copy_from_slice(results.row(head * tokens + token));
        }
    });
}

/// `channels` has those of each input's heads that are taken.
pub fn concat(workers: &mut Workers, inputs: &[Matrix], channels: &[Range<usize>], heads: usize, out: &mut [f32]) {
    let head_width: usize = channels.iter().map(Range::len).sum();
    workers.fill_rows(out, heads * head_width, |row, out| {
        let mut at = 0;
        for head in 0..heads {
            for (input, channels) in inputs.iter().zip(channels) {
                out[at..][..channels.len()]
                    .copy_from_slice(&input.row(row)[head * input.width / heads..][channels.clone()]);
                at += channels.len();
            }
        }
    });
}
