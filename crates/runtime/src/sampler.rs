//! The definition of sampling, which device samplers follow.
//!
//! Logits pass through, in order: mask, suppression, bias, penalties, pooling, temperature, min-p, top-k and top-p. Each
//! cut is a threshold, so tokens that tie stay or go together. The token drawn is the largest after adding Gumbel noise that
//! depends on the seed, the position and the token id alone.

use std::collections::BTreeMap;

use tokmill_program::TokenId;

use crate::logprobs::logprobs;
use crate::{Pick, RowState, Sampling};

/// Temperatures below this are greedy; dividing by them could overflow.
pub const GREEDY_BELOW: f32 = 1e-5;

impl Sampling {
    /// The temperature, or 0 if the row is greedy.
    pub fn temperature_or_zero(&self) -> f32 {
        if self.temperature < GREEDY_BELOW { 0.0 } else { self.temperature }
    }

    /// `top_k`, or 0 if that keeps the whole vocabulary.
    pub fn top_k_or_zero(&self, vocab: usize) -> usize {
        if self.top_k < vocab { self.top_k } else { 0 }
    }
}

const RULED_OUT: f32 = f32::NEG_INFINITY;

/// Scores the row's token at `position` if it is known, and draws it otherwise. `logits` excludes padding ids.
pub fn pick(logits: &[f32], row: &RowState, position: usize, allowed: Option<&[u32]>) -> Pick {
    let sampling = &row.sampling;
    let given = row.tokens[..row.known()].get(position).copied();
    let corrupted = Pick { token: given.unwrap_or(0), corrupted: true, ..Pick::default() };
    let report = |token: TokenId, scores: &[f32]| Pick {
        token,
        logprobs: sampling.logprobs.map(|count| logprobs(scores, token, count)),
        logits: if sampling.logits { logits.to_vec() } else { Vec::new() },
        ..Pick::default()
    };
    if !logits.iter().all(|logit| logit.is_finite()) {
        return corrupted;
    }
    if let Some(token) = given {
        return report(token, logits);
    }
    let mut scores = logits.to_vec();
    adjust(&mut scores, row, &row.tokens[..position.min(row.tokens.len())], allowed);
    sampling.pooled_from.into_iter().for_each(|first| pool(&mut scores, first));
    let mut token = argmax(scores.iter().copied());
    let best = scores[token as usize];
    if !best.is_finite() {
        return corrupted;
    }
    if sampling.temperature >= GREEDY_BELOW {
        scores.iter_mut().for_each(|score| *score = (*score - best) / sampling.temperature);
        truncate(&mut scores, sampling);
        token = draw(&scores, noise_key(sampling.seed, position));
    }
    report(token, if sampling.processed_logprobs { &scores } else { logits })
}

/// Applies the mask, suppression, bias and penalties.
fn adjust(scores: &mut [f32], row: &RowState, before: &[TokenId], allowed: Option<&[u32]>) {
    let sampling = &row.sampling;
    if let Some(words) = allowed {
        for (id, score) in scores.iter_mut().enumerate() {
            if words.get(id / 32).is_none_or(|word| word >> (id % 32) & 1 == 0) {
                *score = RULED_OUT;
            }
        }
    }
    if before.len() - row.prompt_len < sampling.min_tokens {
        sampling.suppress.iter().for_each(|&id| scores[id as usize] = RULED_OUT);
    }
    sampling.bias.iter().for_each(|&(id, bias)| scores[id as usize] += bias);
    if (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) == (1.0, 0.0, 0.0) {
        return;
    }
    // The repetition penalty sees the prompt too; the other two count generated tokens alone.
    let mut generated = BTreeMap::<TokenId, u32>::new();
    for (position, &id) in before.iter().enumerate() {
        *generated.entry(id).or_default() += u32::from(position >= row.prompt_len);
    }
    for (id, count) in generated {
        let score = &mut scores[id as usize];
        *score = if *score > 0.0 { *score / sampling.repetition_penalty } else { *score * sampling.repetition_penalty };
        if count > 0 {
            *score -= sampling.frequency_penalty * count as f32 + sampling.presence_penalty;
        }
    }
}

fn pool(scores: &mut [f32], first: TokenId) {
    let (others, pooled) = scores.split_at_mut(first as usize);
    if mass(pooled, others.iter().copied().fold(f32::MIN, f32::max)) > 1.0 {
        others.fill(RULED_OUT);
    }
}

/// Applies min-p, top-k and top-p to scores whose maximum is zero.
fn truncate(scores: &mut [f32], sampling: &Sampling) {
    let mut floor = sampling.min_p.ln();
    if sampling.top_k > 0 || sampling.top_p < 1.0 {
        let mut kept: Vec<f32> = scores.iter().copied().filter(|&score| score >= floor).collect();
        if (1..kept.len()).contains(&sampling.top_k) {
            floor = *kept.select_nth_unstable_by(sampling.top_k - 1, |a, b| b.total_cmp(a)).1;
            kept.retain(|&score| score >= floor);
        }
        if sampling.top_p < 1.0 {
            let wanted = f64::from(sampling.top_p) * mass(&kept, 0.0);
            floor = nucleus_floor(&mut kept, wanted);
        }
    }
    scores.iter_mut().filter(|score| **score < floor).for_each(|score| *score = RULED_OUT);
}

/// The highest score such that it and all above it have the wanted mass. Bisects, so that nothing is sorted.
fn nucleus_floor(mut scores: &mut [f32], mut wanted: f64) -> f32 {
    while scores.len() > 1 {
        let half = scores.len() / 2;
        scores.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (upper, lower) = scores.split_at_mut(half);
        let upper_mass = mass(upper, 0.0);
        (scores, wanted) = if upper_mass >= wanted { (upper, wanted) } else { (lower, wanted - upper_mass) };
    }
    scores[0]
}

fn mass(scores: &[f32], max: f32) -> f64 {
    scores.iter().map(|score| f64::from((score - max).exp())).sum()
}

/// The index of the largest value; the lowest such index on a tie.
fn argmax(values: impl Iterator<Item = f32>) -> TokenId {
    (0..).zip(values).fold((0, RULED_OUT), |best, next| if next.1 > best.1 { next } else { best }).0
}

/// The largest score after adding noise; the lowest id on a tie. Noise is below `-ln(uniform)`, which the leading zeros
/// of its bits bound, so nearly every token loses before any logarithm is taken.
fn draw(scores: &[f32], key: u64) -> TokenId {
    let mut best = (0, RULED_OUT);
    for (id, &score) in (0..).zip(scores) {
        if score + (noise_bits(key, id).leading_zeros() + 2) as f32 * std::f32::consts::LN_2 > best.1 {
            let noisy = score + gumbel(key, id);
            best = if noisy > best.1 { (id, noisy) } else { best };
        }
    }
    best.0
}

/// Mixes a seed and a position into the key of that position's noise.
pub fn noise_key(seed: u64, position: usize) -> u64 {
    let mix = |mut x: u64| {
        x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    mix(mix(seed).wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn noise_bits(key: u64, id: TokenId) -> u32 {
    let mix = |mut x: u32| {
        x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
        x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
        x ^ x >> 16
    };
    mix(mix(id ^ key as u32).wrapping_add((key >> 32) as u32))
}

/// Standard Gumbel noise. Small uniforms give the large values, so the winning tail has all 32 bits of resolution.
pub fn gumbel(key: u64, id: TokenId) -> f32 {
    let uniform = ((noise_bits(key, id) as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON / 2.0);
    -(-(-uniform).ln_1p()).ln()
}
