//! Chooses each token's experts.

use tokmill_program::interpreter::best_first;
use tokmill_program::{ExpertGroups, Router, Scoring};

use super::math::{exp, sigmoid};
use super::workers::Workers;
use crate::layout::matrix::Matrix;

pub struct Route {
    normalize: bool,
    scoring: Scoring,
    /// `None` if experts are ranked by their logits.
    bias: Option<Vec<f32>>,
    groups: Option<ExpertGroups>,
    scales: Vec<f32>,
}

impl Route {
    pub fn new(router: &Router, experts: usize, normalize: bool) -> Self {
        let bias = router.bias.as_ref().map_or(vec![0.0; experts], |bias| bias.row(0));
        let scales = router.scales.as_ref().map_or(vec![1.0; experts], |scales| scales.row(0));
        let bias = (!router.ranks_by_logits()).then_some(bias);
        Self { normalize, scoring: router.scoring, bias, groups: router.groups, scales }
    }

    pub fn run(&self, workers: &mut Workers, logits: Matrix, out: &mut [f32], width: usize) {
        workers.fill_rows(out, width, |row, out| self.choose(logits.row(row), out.as_chunks_mut().0));
    }

    fn choose(&self, logits: &[f32], chosen: &mut [[f32; 2]]) {
        let mut ranked = best_first(logits);
        // A score is its expert's weight, divided by `whole`.
        let weights: Vec<f32> = match self.scoring {
            Scoring::Softmax => logits.iter().map(|logit| exp(logit - logits[ranked[0]])).collect(),
            Scoring::Sigmoid => logits.iter().map(|&logit| sigmoid(logit)).collect(),
        };
        let sum = |experts: &[usize]| experts.iter().map(|&expert| weights[expert]).sum::<f32>();
        let whole = if self.scoring == Scoring::Softmax { sum(&ranked) } else { 1.0 };
        if let Some(bias) = &self.bias {
            ranked = self.rank(weights.iter().zip(bias).map(|(weight, bias)| weight / whole + bias).collect());
        }
        let total = if self.normalize { sum(&ranked[..chosen.len()]) + 1e-20 } else { whole };
        // NaN may sort last, where it would go unnoticed.
        let total = if logits.iter().any(|logit| logit.is_nan()) { f32::NAN } else { total };
        for (pair, &expert) in chosen.iter_mut().zip(&ranked) {
            *pair = [expert as f32, weights[expert] / total * self.scales[expert]];
        }
    }

    /// The experts of the groups that are kept, by their biased scores.
    fn rank(&self, scores: Vec<f32>) -> Vec<usize> {
        let mut ranked = best_first(&scores);
        if let Some(ExpertGroups { count, kept }) = self.groups {
            let size = scores.len() / count;
            let best_two = |group| ranked.iter().filter(|&it| it / size == group).take(2).map(|&it| scores[it]).sum();
            let groups = best_first(&Vec::from_iter((0..count).map(best_two)));
            ranked.retain(|expert| groups[..kept].contains(&(expert / size)));
        }
        ranked
    }
}
