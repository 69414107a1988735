//! A token's logprob, its rank and its alternatives.
//!
//! Scoring a prompt does this for every position, so each pass over the vocabulary is a loop that the compiler vectorises.

use tokmill_program::TokenId;

use crate::{Logprobs, exp};

/// Sums and maxima are kept in this many lanes, so their order is the same on every processor.
const LANES: usize = 8;
/// The search for alternatives skips a run of this many scores if its largest is too small.
const RUN: usize = 256;

/// `scores` are finite, or minus infinity where a token is ruled out.
pub fn logprobs(scores: &[f32], token: TokenId, alternatives: usize) -> Logprobs {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let largest = |run: &[f32]| fold_lanes(run, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger);
    let run_maxima: Vec<f32> = scores.chunks(RUN).map(largest).collect();
    let max = largest(&run_maxima);
    let masses = fold_lanes(scores, 0.0, |mass, score| mass + f64::from(exp(score - max)));
    let log_sum = masses.iter().sum::<f64>().ln() as f32;

    let mut top = likeliest(scores, &run_maxima, alternatives);
    top.iter_mut().for_each(|entry| entry.1 = entry.1 - max - log_sum);
    let score = scores[token as usize];
    let rank = scores.iter().fold(1, |rank: u32, &other| rank.wrapping_add(u32::from(other > score)));
    Logprobs { logprob: score - max - log_sum, rank, top, kept: None }
}

fn fold_lanes<T: Copy>(scores: &[f32], start: T, fold: impl Fn(T, f32) -> T) -> [T; LANES] {
    let (vectors, rest) = scores.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for vector in vectors {
        for (lane, &score) in lanes.iter_mut().zip(vector) {
            *lane = fold(*lane, score);
        }
    }
    for (lane, &score) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, score);
    }
    lanes
}

/// The best `count` tokens that are not ruled out, with their scores. Ties go by id.
fn likeliest(scores: &[f32], run_maxima: &[f32], count: usize) -> Vec<(TokenId, f32)> {
    let mut top: Vec<(TokenId, f32)> = Vec::with_capacity(count);
    // What a score must beat to get in.
    let mut floor = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (index, run) in scores.chunks(RUN).enumerate() {
        if run_maxima[index] <= floor {
            continue;
        }
        for (id, &score) in ((index * RUN) as TokenId..).zip(run) {
            if score > floor {
                top.truncate(count - 1);
                top.insert(top.partition_point(|entry| entry.1 >= score), (id, score));
                floor = top.get(count - 1).map_or(floor, |last| last.1);
            }
        }
    }
    top
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampler::noise_key;

    #[test]
    fn logprobs_are_those_of_a_sort_and_an_exact_softmax() {
        for (seed, vocab) in (0..).zip([1, 7, 9, 255, 257, 1000, 3001]) {
            // There are many ties, and some tokens are ruled out. The first never is.
            let score = |id| match noise_key(seed, id) % 400 {
                0..40 if id > 0 => f32::NEG_INFINITY,
                level => level as f32 / 4.0,
            };
            let scores: Vec<f32> = (0..vocab).map(score).collect();
            let log_sum = scores.iter().map(|&score| f64::from(score).exp()).sum::<f64>().ln();
            let mut sorted: Vec<_> = (0..).zip(scores.iter().copied()).filter(|entry| entry.1.is_finite()).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
            for count in [0, 1, 20] {
                let got = logprobs(&scores, 0, count);
                let expected = || sorted.iter().take(count);
                assert!(got.top.iter().map(|entry| entry.0).eq(expected().map(|entry| entry.0)), "{vocab}, {count}");
                assert_eq!(got.rank as usize, 1 + scores.iter().filter(|&&score| score > scores[0]).count());
                for &(id, logprob) in got.top.iter().chain(&[(0, got.logprob)]) {
                    let exact = f64::from(scores[id as usize]) - log_sum;
                    assert!((f64::from(logprob) - exact).abs() <= 2e-7 * exact.abs().max(1.0), "{logprob}, {exact}");
                }
            }
        }
    }
}
