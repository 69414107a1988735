//! A whole encoder, for one item.

use super::math::{Matrix, attend, group_norm, keys_and_values, linear, row_by_row};
use crate::{Attention, Extent, Grid, Op, Program, Weight};

/// `inputs` has the grid and the values of each [`Op::Input`]. Returns the output, row after row.
pub fn encode(program: &Program, inputs: &[(Grid, &[f32])]) -> Vec<f32> {
    let extent = Extent::new(program, [inputs.iter().map(|input| input.0).collect()]);
    let mut inputs = inputs.iter();
    let mut values = Vec::<Matrix>::new();
    for value in program.values() {
        let result = match &program[value] {
            Op::Input { width } => {
                let (_, given) = inputs.next().expect("an item has every input");
                given.chunks(*width).map(Vec::from).collect()
            }
            Op::Join { a, b } => [&values[a.0][..], &values[b.0]].concat(),
            Op::GroupNorm { x, groups, affine } => group_norm(&values[x.0], *groups, affine),
            Op::Conv { x, weight, bias, window } => {
                let zeros = vec![0.0; program.width(*x)];
                let row = |row: Option<usize>| row.map_or(&zeros, |row| &values[x.0][row]);
                let covered = |place| window.covers(extent.grid(0, *x), place).flat_map(row).copied().collect();
                let windows: Matrix = (0..extent.rows(value)).map(covered).collect();
                linear(&windows, weight, bias.as_ref())
            }
            Op::Attention { q, kv, shape, sinks } => {
                attention(&values[q.0], &keys_and_values(*kv, shape, &values), shape, sinks.as_ref())
            }
            Op::Gather { ids, channel, table } => {
                values[ids.0].iter().map(|ids| table.row((ids[*channel] as usize).min(table.rows - 1))).collect()
            }
            Op::Pool { ranges, x, reduction } => {
                let pooled = |range: &Vec<f32>| {
                    let mut out = vec![0.0; program.width(*x)];
                    reduction.fold(reduction.rows(range, values[x.0].len()), |row| &values[x.0][row], &mut out);
                    out
                };
                values[ranges.0].iter().map(pooled).collect()
            }
            op => row_by_row(op, &values, |row| row),
        };
        values.push(result);
    }
    values.pop().expect("a program has ops").concat()
}

fn attention(queries: &Matrix, all: &[[&[f32]; 2]], shape: &Attention, sinks: Option<&Weight>) -> Matrix {
    let of_row = |(row, query): (usize, &Vec<f32>)| {
        let seen = &all[shape.sees(row, all.len())];
        let groups = query.chunks(query.len() / shape.kv_heads).enumerate();
        groups.flat_map(|(kv_head, group)| attend(group, kv_head, seen, shape, sinks)).collect()
    };
    queries.iter().enumerate().map(of_row).collect()
}
