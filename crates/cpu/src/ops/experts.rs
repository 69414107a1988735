//! Mixture of experts. A step's (token, expert) choices are grouped by expert, so each expert's weights are read once
//! for all its tokens. Each token's results are then summed in rank order.

use std::ops::Range;

use anyhow::Result;
use tokmill_program::ExpertActivation;
use tokmill_program::shard::Spread;

use super::adapters::Updates;
use super::collectives::{all_gather, gather_rows};
use super::linear::{Linear, Projection, project};
use super::math::{pairwise, sigmoid};
use super::rowwise::activate;
use super::workers::Workers;
use crate::host::disjoint::Disjoint;
use crate::layout::matrix::{Matrix, stride};

pub struct Experts {
    /// Any gate, then up and down, of each expert that is here.
    pub linears: Vec<Vec<Linear>>,
    /// The numbers that a route has for those.
    pub own: Range<usize>,
    /// The width of an expert's hidden layer, or of this rank's piece of it.
    pub hidden: usize,
    pub activation: ExpertActivation,
    /// In a shard.
    pub spread: Option<Spread>,
}

impl Experts {
    /// The scratch that `run` needs, as the width of each buffer. They have one row for each choice.
    pub fn scratch(&self, width: usize) -> [usize; 5] {
        let gathered = match &self.spread {
            None => 0,
            Some(Spread::Channels(inner)) => inner.width(),
            Some(Spread::Experts(_)) => width,
        };
        [self.hidden, self.hidden, self.hidden, width, gathered]
    }

    /// `buffers` are the output and then the scratch.
    pub fn run(
        &self,
        workers: &mut Workers,
        memory: &[u8],
        x: Matrix,
        route: Matrix,
        updates: Updates,
        buffers: [&mut [f32]; 6],
    ) -> Result<()> {
        let [out, gate, up, active, down, gathered] = buffers;
        let top_k = route.width / 2;
        let expert = |choice: usize| route.row(choice / top_k)[choice % top_k * 2] as usize;
        let mut all_choices: Vec<usize> = (0..x.rows() * top_k).collect();
        all_choices.sort_by_cached_key(|&choice| expert(choice));
        let choices: Vec<usize> = all_choices.iter().copied().filter(|&it| self.own.contains(&expert(it))).collect();
        let expert = |choice: usize| expert(choice) - self.own.start;
        let tokens: Vec<usize> = choices.iter().map(|choice| choice / top_k).collect();
        let own_rows: Vec<usize> = (0..choices.len()).collect();
        let groups: Vec<_> =
            choices.chunk_by(|&a, &b| expert(a) == expert(b)).map(|group| (expert(group[0]), group.len())).collect();

        // One of the matrices of every chosen expert, each applied to its own run of rows.
        let first = &self.linears[0];
        let apply = |workers: &mut Workers, matrix: usize, x: Matrix, sources: &[usize], results: &mut [f32]| {
            let out_stride = stride(first[matrix].weight.outputs);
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
            let place = |row: usize| [tokens[row], expert(choices[row]) * first.len() + matrix, sources[row]];
            updates.add(workers, x, (results, first[matrix].weight.outputs), place);
        };
        let gates = usize::from(self.activation.is_gated());
        let width = first[gates + 1].weight.outputs;
        let [gate, up, active] = [gate, up, active].map(|rows| &mut rows[..choices.len() * stride(self.hidden)]);
        let down = &mut down[..choices.len() * stride(width)];
        if gates > 0 {
            apply(workers, 0, x, &tokens, gate);
        }
        apply(workers, gates, x, &tokens, up);
        let hidden = |values| Matrix { values, width: self.hidden };
        self.activate(workers, hidden(gate), hidden(up), active);
        let mut active = hidden(active);
        if let Some(Spread::Channels(inner)) = &self.spread {
            all_gather(workers, active, inner, gathered)?;
            active = Matrix { values: gathered, width: inner.width() };
        }
        apply(workers, gates + 1, active, &own_rows, down);
        let mut results = Matrix { values: down, width };
        if let Some(Spread::Experts(_)) = self.spread {
            // The ranks have the experts in order, so their rows follow on.
            gather_rows(workers, results, gathered)?;
            results.values = gathered;
        }

        let mut row_of_choice = vec![0; all_choices.len()];
        for (row, &choice) in all_choices.iter().enumerate() {
            row_of_choice[choice] = row;
        }
        workers.fill_rows(
            out,
            width,
            #[inline(always)]
            |token, out| {
                out.fill(0.0);
                for ([_, share], &row) in route.row(token).as_chunks().0.iter().zip(&row_of_choice[token * top_k..]) {
                    for (out, result) in out.iter_mut().zip(results.row(row)) {
                        *out += share * result;
                    }
                }
            },
        );
        Ok(())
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
