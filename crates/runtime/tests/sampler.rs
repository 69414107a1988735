//! The reference sampler draws from the distribution that it should, and each setting means what it does in vLLM.

use tokmill_program::TokenId;
use tokmill_runtime::sampler::{gumbel, noise_key, pick};
use tokmill_runtime::{Logprobs, MAX_TOP_LOGPROBS, Pick, RowState, Sampling};

const SHARES: [f32; 5] = [0.1, 0.4, 0.05, 0.25, 0.2];

fn logits() -> Vec<f32> {
    SHARES.iter().map(|share| share.ln() + 3.0).collect()
}

/// Draws the token after a prompt and what has been generated.
fn draw(logits: &[f32], prompt: &[TokenId], generated: &[TokenId], sampling: Sampling, mask: Option<&[u32]>) -> Pick {
    let row =
        RowState { tokens: [prompt, generated].concat(), prompt_len: prompt.len(), sampling, ..RowState::default() };
    pick(logits, &row, row.tokens.len(), mask)
}

fn processed() -> Sampling {
    Sampling { logprobs: Some(MAX_TOP_LOGPROBS), processed_logprobs: true, ..Sampling::default() }
}

/// Asserts that a pick reports probabilities in proportion to `weights`, and no token whose weight is zero.
#[track_caller]
fn assert_reports(pick: Pick, weights: &[f32]) {
    let top = pick.logprobs.unwrap().top;
    assert_eq!(top.len(), weights.iter().filter(|&&weight| weight > 0.0).count(), "{top:?}");
    for &(id, logprob) in &top {
        let expected = (weights[id as usize] / weights.iter().sum::<f32>()).ln();
        assert!((logprob - expected).abs() < 1e-5, "token {id} should have {expected}: {top:?}");
    }
}

#[track_caller]
fn assert_keeps(sampling: Sampling, weights: [f32; 5]) {
    assert_reports(draw(&logits(), &[0], &[], sampling, None), &weights);
}

/// Pearson's test, which a fair sample fails about once in a hundred thousand (by Wilson and Hilferty's cube root).
#[track_caller]
fn assert_follows(draws: impl Iterator<Item = TokenId>, weights: &[f32]) {
    let mut counts = vec![0.0; weights.len()];
    draws.for_each(|id| counts[id as usize] += 1.0);
    let scale = counts.iter().sum::<f32>() / weights.iter().sum::<f32>();
    let cells = counts.iter().zip(weights).filter(|(count, weight)| **count + **weight > 0.0);
    let terms: Vec<f32> = cells.map(|(count, weight)| (count - weight * scale).powi(2) / (weight * scale)).collect();
    let freedom = terms.len() as f32 - 1.0;
    let variance = 2.0 / (9.0 * freedom);
    let deviations = ((terms.iter().sum::<f32>() / freedom).cbrt() - 1.0 + variance) / variance.sqrt();
    assert!(deviations < 4.3, "{counts:?} is {deviations} standard deviations from {weights:?}");
}

fn drawn_at(logits: &[f32], seed: u64, position: usize) -> TokenId {
    pick(
        logits,
        &RowState { sampling: Sampling { seed, ..Sampling::default() }, ..RowState::default() },
        position,
        None,
    )
    .token
}

#[test]
fn draws_follow_the_softmax_over_seeds_and_over_positions() {
    assert_follows((0..100_000).map(|seed| drawn_at(&logits(), seed, 7)), &SHARES);
    assert_follows((0..100_000).map(|position| drawn_at(&logits(), 0, position)), &SHARES);
}

#[test]
fn a_long_tail_gets_its_share() {
    let weights: Vec<f32> = (1..=500).map(|rank| 1.0 / rank as f32).collect();
    let logits: Vec<f32> = weights.iter().map(|weight| weight.ln()).collect();
    assert_follows((0..30_000).map(|seed| drawn_at(&logits, seed, 1)), &weights);
}

#[test]
fn neighbouring_seeds_and_positions_draw_independently() {
    let joint: Vec<f32> = SHARES.iter().flat_map(|a| SHARES.map(|b| a * b)).collect();
    for (seed_step, position) in [(1, 8), (0, 9), (1, 7), (1 << 32, 8)] {
        let pair = |seed| 5 * drawn_at(&logits(), seed, 8) + drawn_at(&logits(), seed + seed_step, position);
        assert_follows((0..40_000).map(|seed| pair(2 * seed)), &joint);
    }
}

#[test]
fn noise_is_finite_and_has_the_gumbel_mean() {
    let noise = (0..1_000_000).map(|id| f64::from(gumbel(noise_key(1, 2), id)));
    // Euler's constant, within four standard errors.
    assert!((noise.sum::<f64>() / 1e6 - 0.5772).abs() < 0.005);
    // With this key, the hash of id 0 is zero: the smallest uniform, and the largest noise.
    assert!((22.8..22.9).contains(&gumbel(0, 0)));
}

#[test]
fn draws_follow_the_processed_distribution() {
    let sampling = |seed| Sampling { seed, temperature: 0.5, top_k: 3, ..Sampling::default() };
    let draws = (0..50_000).map(|seed| draw(&logits(), &[0], &[], sampling(seed), None).token);
    assert_follows(draws, &[0.0, 0.16, 0.0, 0.0625, 0.04]);
}

#[test]
fn a_tiny_temperature_is_greedy_and_ties_go_to_the_lowest_id() {
    for (seed, temperature) in (0..).zip([0.0, 1e-30, 9e-6].repeat(10)) {
        let sampling = Sampling { seed, temperature, ..Sampling::default() };
        assert_eq!(draw(&[1.0, 3.0, 3.0, 2.0], &[0], &[], sampling, None).token, 1);
    }
}

#[test]
fn temperature_divides_the_logits() {
    assert_keeps(Sampling { temperature: 2.0, ..processed() }, SHARES.map(f32::sqrt));
}

#[test]
fn top_k_keeps_the_likeliest_and_those_that_tie_with_the_last() {
    assert_keeps(Sampling { top_k: 2, ..processed() }, [0.0, 0.4, 0.0, 0.25, 0.0]);
    assert_keeps(Sampling { top_k: 9, ..processed() }, SHARES);
    let tied = draw(&[0.0, 1.0, 0.0, -1.0], &[0], &[], Sampling { top_k: 2, ..processed() }, None);
    assert_reports(tied, &[1.0, 1f32.exp(), 1.0, 0.0]);
}

#[test]
fn top_p_keeps_the_token_that_crosses_it() {
    assert_keeps(Sampling { top_p: 1e-9, ..processed() }, [0.0, 0.4, 0.0, 0.0, 0.0]);
    assert_keeps(Sampling { top_p: 0.64, ..processed() }, [0.0, 0.4, 0.0, 0.25, 0.0]);
    assert_keeps(Sampling { top_p: 0.66, ..processed() }, [0.0, 0.4, 0.0, 0.25, 0.2]);
    assert_keeps(Sampling { top_p: 0.99, ..processed() }, SHARES);
}

#[test]
fn top_p_agrees_with_sorting() {
    for seed in 0..300 {
        let logits: Vec<f32> = (0..20).map(|id| gumbel(noise_key(seed, 0), id)).collect();
        let top_p = (seed as f32 + 0.5) / 300.0;
        let weights: Vec<f32> = logits.iter().map(|logit| logit.exp()).collect();
        let above = |weight: f32| weights.iter().filter(|&&other| other > weight).sum::<f32>();
        let kept: Vec<f32> = weights.iter().map(|&w| if above(w) < top_p * above(0.0) { w } else { 0.0 }).collect();
        assert_reports(draw(&logits, &[0], &[], Sampling { top_p, ..processed() }, None), &kept);
    }
}

#[test]
fn min_p_is_a_share_of_the_likeliest_after_temperature() {
    assert_keeps(Sampling { min_p: 0.3, ..processed() }, [0.0, 0.4, 0.0, 0.25, 0.2]);
    assert_keeps(Sampling { min_p: 0.3, temperature: 0.5, ..processed() }, [0.0, 0.16, 0.0, 0.0625, 0.0]);
    assert_keeps(Sampling { min_p: 1.0, ..processed() }, [0.0, 0.4, 0.0, 0.0, 0.0]);
}

#[test]
fn top_p_is_a_share_of_what_top_k_and_min_p_leave() {
    assert_keeps(Sampling { top_k: 3, top_p: 0.75, ..processed() }, [0.0, 0.4, 0.0, 0.25, 0.0]);
    assert_keeps(Sampling { min_p: 0.3, top_p: 0.75, ..processed() }, [0.0, 0.4, 0.0, 0.25, 0.0]);
}

#[test]
fn the_repetition_penalty_lowers_each_token_of_prompt_or_output_once() {
    let sampling = Sampling { repetition_penalty: 2.0, ..processed() };
    let pick = draw(&[2.0, -1.0, 3.0, 1.0], &[0, 1, 0], &[2, 2], sampling, None);
    assert_reports(pick, &[1.0, -2.0, 1.5, 1.0].map(f32::exp));
}

#[test]
fn presence_and_frequency_penalties_count_the_output_alone() {
    let sampling = Sampling { presence_penalty: 0.5, frequency_penalty: 0.25, ..processed() };
    let pick = draw(&[1.0; 4], &[0, 2], &[1, 2, 2, 2], sampling, None);
    assert_reports(pick, &[1.0, 0.25, -0.25, 1.0].map(f32::exp));
}

#[test]
fn bias_comes_before_penalties_and_temperature() {
    let sampling = Sampling { bias: vec![(0, 5.0)], repetition_penalty: 2.0, temperature: 2.0, ..processed() };
    assert_reports(draw(&[-1.0, 1.0], &[0], &[], sampling, None), &[1.0, 0.5].map(f32::exp));
}

#[test]
fn suppression_outranks_bias_and_ends_at_min_tokens() {
    let sampling = Sampling { suppress: vec![1], bias: vec![(1, 100.0)], min_tokens: 2, ..Sampling::default() };
    let token = |generated: &[TokenId]| draw(&[0.0; 2], &[0, 0, 0], generated, sampling.clone(), None).token;
    assert_eq!([token(&[]), token(&[0]), token(&[0, 0])], [0, 0, 1]);
}

#[test]
fn a_mask_comes_before_the_cuts_and_its_missing_words_are_zero() {
    let logits: Vec<f32> = (0..70).map(|id| id as f32).collect();
    let sampling = Sampling { top_k: 1, ..Sampling::default() };
    assert_eq!(draw(&logits, &[0], &[], sampling, Some(&[1 << 31, 0b110])).token, 34);
}

#[test]
fn cuts_keep_no_masked_token() {
    for top_p in [0.999_999_9, 1.0] {
        let pick = draw(&logits(), &[0], &[], Sampling { top_k: 4, top_p, ..processed() }, Some(&[0b101]));
        assert_reports(pick, &[0.1, 0.0, 0.05, 0.0, 0.0]);
    }
}

#[test]
fn logprobs_are_the_models_own_by_default() {
    let raw = Sampling { processed_logprobs: false, ..processed() };
    let pick = draw(&logits(), &[0], &[], Sampling { temperature: 0.3, top_k: 1, bias: vec![(2, 9.0)], ..raw }, None);
    assert_eq!((pick.token, pick.logprobs.as_ref().unwrap().rank), (2, 5));
    assert_reports(pick, &SHARES);
}

#[test]
fn a_given_token_is_scored_untouched_and_ties_list_by_id() {
    let sampling = Sampling { logprobs: Some(3), temperature: 0.5, top_k: 1, ..processed() };
    let row = RowState { tokens: vec![0, 3], prompt_len: 2, sampling, ..RowState::default() };
    let pick = pick(&[0.0, 0.0, 2f32.ln(), 0.0], &row, 1, Some(&[]));
    let Logprobs { logprob, rank, top, .. } = pick.logprobs.unwrap();
    assert_eq!((pick.token, rank, top.iter().map(|entry| entry.0).collect()), (3, 2, vec![2, 0, 1]));
    assert!((logprob - 0.2f32.ln()).abs() < 1e-6);
    // Evaluation harnesses compare the two for equality.
    assert_eq!(logprob, top[1].1);
}

#[test]
fn a_logit_that_is_not_finite_or_an_empty_mask_corrupts_the_pick() {
    let corrupted = Pick { corrupted: true, ..Pick::default() };
    for logit in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!(draw(&[1.0, logit], &[0], &[], processed(), None), corrupted);
    }
    assert_eq!(draw(&[1.0, 2.0], &[0], &[], processed(), Some(&[0b100])), corrupted);
}

#[test]
fn pooled_tokens_take_over_when_together_they_beat_every_other() {
    let pooled = |first| draw(&logits(), &[0], &[], Sampling { pooled_from: Some(first), ..processed() }, None);
    assert_reports(pooled(3), &[0.0, 0.0, 0.0, 0.25, 0.2]);
    assert_reports(pooled(4), &SHARES);
}
