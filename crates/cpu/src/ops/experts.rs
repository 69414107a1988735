//! Mixture of experts. A step's (token, expert) choices are grouped by expert, so each expert's weights are read once
//! for all its tokens. Each token's results are then summed in rank order.

use tokmill_program::ExpertActivation;

use super::adapters::Updates;
use super::linear::{Linear, Projection, project};
use super::math::{pairwise, sigmoid};
use super::rowwise::activate;
use super::workers::Workers;
use crate::host::disjoint::Disjoint;
use crate::layout::matrix::{Matrix, stride};

pub struct Experts {
    /// Any gate, then up and down, of each expert.
    pub linears: Vec<Vec<Linear>>,
    /// The width of an expert's hidden layer.
    pub hidden: usize,
    pub activation: ExpertActivation,
}

impl Experts {
    /// The scratch that `run` needs, as the width of each buffer. They have one row for each choice.
    pub fn scratch(&self, width: usize) -> [usize; 4] {
        [self.hidden, self.hidden, self.hidden, width]
    }

    /// `buffers` are the output and then the scratch.
    pub fn run(
        &self,
        workers: &mut Workers,
        memory: &[u8],
        x: Matrix,
        route: Matrix,
        updates: Updates,
        buffers: [&mut [f32]; 5],
    ) {
        let [out, gate, up, active, down] = buffers;
        let top_k = route.width / 2;
        let expert = |choice: usize| route.row(choice / top_k)[choice % top_k * 2] as usize;
        let mut choices: Vec<usize> = (0..x.rows() * top_k).collect();
        choices.sort_by_cached_key(|&choice| expert(choice));
        let tokens: Vec<usize> = choices.iter().map(|choice| choice / top_k).collect();
        let own_rows: Vec<usize> = (0..choices.len()).collect();
        let groups: Vec<_> =
            choices.chunk_by(|&a, &b| expert(a) == expert(b)).map(|group| (expert(group[0]), group.len())).collect();

        // One of the matrices of every chosen expert, each applied to its own run of rows.
        let apply = |workers: &mut Workers, matrix: usize, x: Matrix, sources: &[usize], results: &mut [f32]| {
            let out_stride = results.len() / sources.len();
            let (mut rows, mut out) = (sources, &mut *results);
            let project_group = |&(expert, len): &(usize, usize)| Projection {
                x,
                gather: rows.split_off(..len),
                weight: &self.linears[expert][matrix].weight,
                bias: self.linears[expert][matrix].bias.as_deref(),
                out: Disjoint::new(out.split_off_mut(..len * out_stride).expect("a row for each choice")),
                out_stride,
            };
            project(workers, memory, &groups.iter().map(project_group).collect::<Vec<_>>());
            let first = &self.linears[0];
            let place = |row: usize| [tokens[row], expert(choices[row]) * first.len() + matrix, sources[row]];
            updates.add(workers, x, (results, first[matrix].weight.outputs), place);
        };
        let gates = usize::from(self.activation.is_gated());
        if gates > 0 {
            apply(workers, 0, x, &tokens, gate);
        }
        apply(workers, gates, x, &tokens, up);
        let hidden = |values| Matrix { values, width: self.hidden };
        self.activate(workers, hidden(gate), hidden(up), active);
        apply(workers, gates + 1, hidden(active), &own_rows, down);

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

    fn activate(&self, workers: &mut Workers, gate: Matrix, up: Matrix, out: &mut [f32]) {
        workers.fill_rows(
            out,
            self.hidden,
            #[inline(always)]
            |row, out| match self.activation {
                ExpertActivation::Gated(function) => {
                    activate(function, gate.row(row), out);
                    out.iter_mut().zip(up.row(row)).for_each(|(out, up)| *out *= up);
                }
                ExpertActivation::Ungated(function) => activate(function, up.row(row), out),
                ExpertActivation::Clamped { alpha, limit } => pairwise(gate.row(row), up.row(row), out, |gate, up| {
                    // Unlike `min` and `max`, these keep a NaN.
                    let [gate, up] = [gate, up].map(|x| if x > limit { limit } else { x });
                    gate * sigmoid(alpha * gate) * (if up < -limit { -limit } else { up } + 1.0)
                }),
            },
        );
    }
}
