//! The interpreter's encoders. Each item is computed by itself.

use anyhow::Result;

use super::math::{Matrix, attend, group_norm, linear, row_by_row};
use crate::{Encoder, Extent, Op, Program, Tensor, Value};

pub struct Encoding(pub Program);

impl Encoder for Encoding {
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        Ok(items.iter().map(|item| self.encode(item)).collect())
    }
}

impl Encoding {
    fn encode(&self, item: &[Tensor]) -> Vec<f32> {
        let extent = Extent::new(&self.0, [item.iter().map(|input| input.grid).collect()]);
        let (mut inputs, mut values) = (item.iter(), Vec::<Matrix>::new());
        for op in self.0.ops() {
            let value = match op {
                Op::Input { width } => {
                    inputs.next().iter().flat_map(|it| it.values.chunks(*width)).map(Vec::from).collect()
                }
                Op::Join { a, b } => [&values[a.0][..], &values[b.0]].concat(),
                Op::GroupNorm { x, groups, affine } => group_norm(&values[x.0], *groups, affine),
                Op::Conv { x, weight, bias, window } => {
                    let (grid, zeros) = (extent.grid(0, *x), vec![0.0; self.0.width(*x)]);
                    let row = |row: Option<usize>| row.map_or(&zeros, |row| &values[x.0][row]);
                    let covered = |place| window.covers(grid, place).flat_map(row).copied().collect();
                    linear(
                        &(0..extent.rows(Value(values.len()))).map(covered).collect::<Matrix>(),
                        weight,
                        bias.as_ref(),
                    )
                }
                Op::Attention { q, k, v, shape } => {
                    let all: Vec<_> = values[k.0].iter().zip(&values[v.0]).map(|(k, v)| [&k[..], v]).collect();
                    let token = |(row, q): (usize, &Vec<f32>)| {
                        let groups = q.chunks(q.len() / shape.kv_heads).enumerate();
                        groups
                            .flat_map(|(head, group)| attend(group, head, &all[shape.sees(row, all.len())], shape))
                            .collect()
                    };
                    values[q.0].iter().enumerate().map(token).collect()
                }
                _ => row_by_row(op, &values, |row| row),
            };
            values.push(value);
        }
        values.pop().expect("a program has ops").concat()
    }
}
