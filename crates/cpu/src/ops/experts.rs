//! Mixture of experts. A step's (token, expert) choices are grouped by expert, so each expert's weights are read once
//! for all its tokens. Each token's results are then summed in rank order.

use super::linear::{Projection, project};
use super::rowwise::Rowwise;
use super::workers::Workers;
use crate::host::disjoint::Disjoint;
use crate::layout::matrix::{Matrix, stride};
use crate::layout::packed::Packed;

pub struct Experts {
    /// The gate, up and down matrices of each expert.
    pub matrices: Vec<[Packed; 3]>,
    /// The width of an expert's hidden layer.
    pub hidden: usize,
}

impl Experts {
    /// The scratch that `run` needs, as the width of each buffer. They have one row for each choice.
    pub fn scratch(&self, width: usize) -> [usize; 4] {
        [self.hidden, self.hidden, self.hidden, width]
    }

    /// `buffers` are the output and then the scratch.
    pub fn run(&self, workers: &mut Workers, memory: &[u8], x: Matrix, route: Matrix, buffers: [&mut [f32]; 5]) {
        let [out, gate, up, active, down] = buffers;
        let top_k = route.width / 2;
        let expert = |choice: usize| route.row(choice / top_k)[choice % top_k * 2] as usize;
        let mut choices: Vec<usize> = (0..x.rows() * top_k).collect();
        choices.sort_by_cached_key(|&choice| expert(choice));
        let tokens: Vec<usize> = choices.iter().map(|choice| choice / top_k).collect();
        let own_rows: Vec<usize> = (0..choices.len()).collect();
        let groups: Vec<_> =
            choices.chunk_by(|&a, &b| expert(a) == expert(b)).map(|group| (expert(group[0]), group.len())).collect();

        // One of the three matrices of every chosen expert, each applied to its own run of rows.
        let apply = |workers: &mut Workers, matrix: usize, x: Matrix, mut rows: &[usize], mut out: &mut [f32]| {
            let out_stride = out.len() / rows.len();
            let project_group = |&(expert, len): &(usize, usize)| Projection {
                x,
                gather: rows.split_off(..len),
                weight: &self.matrices[expert][matrix],
                bias: None,
                out: Disjoint::new(out.split_off_mut(..len * out_stride).expect("a row for each choice")),
                out_stride,
            };
            project(workers, memory, &groups.iter().map(project_group).collect::<Vec<_>>());
        };
        apply(workers, 0, x, &tokens, gate);
        apply(workers, 1, x, &tokens, up);
        let hidden = |values| Matrix { values, width: self.hidden };
        Rowwise::SwiGlu.run(workers, &[hidden(gate), hidden(up)], active, self.hidden);
        apply(workers, 2, hidden(active), &own_rows, down);

        let mut row_of_choice = own_rows;
        for (row, &choice) in choices.iter().enumerate() {
            row_of_choice[choice] = row;
        }
        workers.fill_rows(
            out,
            x.width,
            #[inline(always)]
            |token, out| {
                out.fill(0.0);
                for ([_, share], row) in route.row(token).as_chunks().0.iter().zip(&row_of_choice[token * top_k..]) {
                    for (out, result) in out.iter_mut().zip(&down[row * stride(x.width)..]) {
                        *out += share * result;
                    }
                }
            },
        );
    }
}
