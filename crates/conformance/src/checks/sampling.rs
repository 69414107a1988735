//! A platform's picks against [`tokmill_runtime::sampler`], on logits that are known exactly.

use anyhow::{Result, bail, ensure};
use tokmill_program::TokenId;
use tokmill_runtime::sampler::{self, GREEDY_BELOW, gumbel, noise_key};
use tokmill_runtime::{Feature, MAX_BIASES, MAX_TOP_LOGPROBS, Pick, Platform, Precision, RowState, Sampling};

use crate::driver::{Driver, RequestId, Seen, Work, options};
use crate::programs::lookup::Lookup;
use crate::random::Random;

/// What a device's `exp` and `log`, and the order of a softmax's sum, may change a logprob or a share of mass by.
const LAST_BITS: f32 = 2e-5;

/// What a check varies between its requests. Seeds and reporting always vary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    Greedy,
    Temperature,
    TopK,
    TopP,
    MinP,
    Penalties,
    Bias,
    MinTokens,
    Masks,
    /// Prompt tokens are scored too.
    Scoring,
    /// Only decoders with a source use it.
    Pooled,
    /// Picks carry the program's output.
    Logits,
}

use Setting::*;

pub const EVERYTHING: &[Setting] = &[Temperature, TopK, TopP, MinP, Penalties, Bias, MinTokens, Masks, Scoring];

pub fn small(platform: &dyn Platform, settings: &[Setting]) -> Result<String> {
    check(platform, &Lookup::new(1001, 1031), settings, 70, 6)
}

pub fn brief(platform: &dyn Platform) -> Result<String> {
    check(platform, &Lookup::new(1001, 1031), EVERYTHING, 12, 1)
}

/// Qwen's vocabulary.
pub fn large(platform: &dyn Platform) -> Result<String> {
    check(platform, &Lookup::new(151_669, 151_936), EVERYTHING, 14, 1)
}

fn check(platform: &dyn Platform, model: &Lookup, settings: &[Setting], rows: usize, decodes: usize) -> Result<String> {
    if settings.contains(&Logits) {
        Feature::Pooling.require(platform)?;
    }
    let mut options = options(model.vocab, Precision::Auto, Precision::Auto);
    options.embeddings = settings.contains(&Pooled);
    let mut driver = Driver::new(platform, &model.program(), &options)?;
    let mut cases = Cases { model, settings, random: Random::new(5) };
    let mut picks = Vec::new();
    // The second wave takes over the rows of the first, and must inherit nothing from it.
    for _ in 0..2 {
        let ids: Vec<_> = (0..rows).map(|_| driver.add(&cases.prompt(), cases.sampling())).collect();
        driver.step(ids.iter().map(|id| id.work(2, 0)).collect())?;
        for round in 0..2 * (1 + decodes) {
            if round == 1 + decodes {
                picks.extend(driver.finish()?);
                for &id in ids.iter().step_by(2) {
                    driver.release(id);
                }
            }
            // A re-admitted request may be too long to share a step with all the others.
            for some in ids.chunks(if round == 1 + decodes { 25 } else { rows }) {
                driver.step(some.iter().map(|&id| cases.work(id, driver.remaining(id))).collect())?;
            }
        }
        ids.iter().take(3).try_for_each(|&id| driver.step(vec![cases.work(id, 1)]))?;
        for id in ids {
            driver.release(id);
        }
    }
    picks.extend(driver.finish()?);

    let verdicts: Vec<_> = picks.iter().map(|seen| judge(model, &driver, seen)).collect();
    let faults: Vec<_> = verdicts.iter().filter_map(|verdict| verdict.as_ref().err()).collect();
    let shown: Vec<_> = faults.iter().take(4).map(|fault| fault.to_string()).collect();
    let vocab = model.vocab;
    let count = picks.len();
    ensure!(
        faults.is_empty(),
        "{} of {count} picks differ with {vocab} ids; first:\n{}",
        faults.len(),
        shown.join("\n")
    );
    let close = verdicts.iter().flatten().filter(|exact| !**exact).count();
    Ok(format!("{count} picks agree, {close} of them decided by last bits"))
}

struct Cases<'a> {
    model: &'a Lookup,
    settings: &'a [Setting],
    random: Random,
}

impl Cases<'_> {
    /// Some requests leave each setting alone, so steps mix rows that need a stage with rows that do not.
    fn varies(&mut self, setting: Setting) -> bool {
        let odds = if self.settings.len() > 3 { 2 } else { 5 };
        self.settings.contains(&setting) && self.random.within(0..odds) > 0
    }

    fn token(&mut self) -> TokenId {
        let any = self.random.within(0..self.model.vocab) as TokenId;
        if self.random.within(0..2) == 0 { any } else { self.random.choose(&self.model.favourites) }
    }

    fn prompt(&mut self) -> Vec<TokenId> {
        (0..self.random.within(3..14)).map(|_| self.token()).collect()
    }

    /// A few distinct tokens, or as many as a request may name, but never all.
    fn distinct_tokens(&mut self) -> Vec<TokenId> {
        let count = self.random.choose(&[1, 8, 20, MAX_BIASES.min(self.model.vocab - 100)]);
        let mut tokens = Vec::new();
        while tokens.len() < count {
            tokens.extend(Some(self.token()).filter(|token| !tokens.contains(token)));
        }
        tokens
    }

    /// Penalties and biases are short binary fractions, so fusing a multiply with an add changes nothing.
    fn sampling(&mut self) -> Sampling {
        let mut sampling = Sampling {
            seed: self.random.bits() >> self.random.choose(&[0, 0, 32, 63]),
            logprobs: self.random.choose(&[None, Some(0), Some(1), Some(5), Some(MAX_TOP_LOGPROBS)]),
            processed_logprobs: self.random.choose(&[false, true]),
            ..Sampling::default()
        };
        if self.varies(Greedy) {
            sampling.temperature = self.random.choose(&[0.0, 0.0, 1e-30, GREEDY_BELOW / 2.0]);
        }
        if self.varies(Temperature) {
            sampling.temperature = self.random.choose(&[0.0, GREEDY_BELOW, 0.05, 0.6, 0.7, 1.3, 2.0, 100.0]);
        }
        if self.varies(TopK) {
            let vocab = self.model.vocab;
            sampling.top_k = self.random.choose(&[1, 2, 7, 20, 50, 300, vocab - 1, vocab, vocab + 5]);
        }
        if self.varies(TopP) {
            sampling.top_p = self.random.choose(&[1e-6, 0.1, 0.5, 0.8, 0.9, 0.95, 0.999]);
        }
        if self.varies(MinP) {
            sampling.min_p = self.random.choose(&[1e-4, 0.02, 0.1, 0.5, 1.0]);
        }
        if self.varies(Penalties) {
            sampling.repetition_penalty = self.random.choose(&[1.0, 0.5, 1.25, 2.0]);
            sampling.presence_penalty = self.random.choose(&[0.0, -1.5, 0.5, 2.0]);
            sampling.frequency_penalty = self.random.choose(&[0.0, -2.0, 0.25, 1.0]);
        }
        if self.varies(Bias) {
            let biases = [-100.0, -2.5, 0.375, 1.0, 4.0, self.random.choose(&[6.0, 6.0, 100.0])];
            sampling.bias = self.distinct_tokens().into_iter().map(|id| (id, self.random.choose(&biases))).collect();
        }
        if self.varies(MinTokens) {
            sampling.suppress = self.distinct_tokens();
            sampling.min_tokens = self.random.within(0..12);
        }
        if self.varies(Pooled) {
            sampling.pooled_from = Some(self.random.choose(&[1, 300, 512, 700, 900, 990]));
        }
        sampling.logits = self.varies(Logits);
        sampling
    }

    fn work(&mut self, id: RequestId, len: usize) -> Work {
        let picks = if self.varies(Scoring) { len.min(4) } else { 1 };
        Work { mask: self.varies(Masks).then(|| self.mask()), ..id.work(len, picks) }
    }

    /// Full (padding ids too), half, sparse, short, of one token, or empty in either way.
    fn mask(&mut self) -> Vec<u32> {
        let words = self.model.vocab.div_ceil(32);
        let token = self.token() as usize;
        let kind = self.random.within(0..12);
        let mut half = |words| (0..words).map(|_| self.random.bits() as u32).collect::<Vec<_>>();
        match kind {
            0 => Vec::new(),
            1 => vec![0; words],
            2 | 3 => vec![u32::MAX; words],
            4 | 5 => [vec![0; token / 32], vec![1 << (token % 32)]].concat(),
            6 | 7 => half(token / 32 + 1),
            8 => half(words).into_iter().map(|word| if word % 8 == 0 { 1 << (word >> 27) } else { 0 }).collect(),
            _ => half(words),
        }
    }
}

/// Whether a pick is the reference's own. `false` is one that last bits explain, and any other is an error.
fn judge(model: &Lookup, driver: &Driver, seen: &Seen) -> Result<bool> {
    let request = driver.request(seen.request);
    let got = &seen.pick;
    let sampling = &request.sampling;
    let tokens = &request.tokens[..seen.position + usize::from(!seen.drawn)];
    ensure!(tokens.iter().all(|&id| (id as usize) < model.vocab), "a padding id was drawn in {tokens:?}: {seen}");
    let logits = model.logits_after(tokens[seen.position - 1]);
    let reference = |sampling: Sampling| {
        let row = RowState { tokens: tokens.to_vec(), prompt_len: request.prompt_len, sampling, ..RowState::default() };
        sampler::pick(logits, &row, seen.position, seen.mask())
    };
    let expected = reference(sampling.clone());
    if agree(got, &expected) {
        return Ok(true);
    }

    // A cut that falls on a token's very edge may go either way. So may a draw that two tokens all but tie in.
    let nudged = |factor: f32| {
        let nudge = |share: f32| if share < 1.0 { share * factor } else { share };
        reference(Sampling { top_p: nudge(sampling.top_p), min_p: nudge(sampling.min_p), ..sampling.clone() })
    };
    let key = noise_key(sampling.seed, seen.position);
    let lead = (logits[got.token as usize] - logits[expected.token as usize]) / sampling.temperature;
    let margin = lead + gumbel(key, got.token) - gumbel(key, expected.token);
    let near_tie = got.token != expected.token && sampling.temperature >= GREEDY_BELOW && margin.abs() < LAST_BITS;
    if near_tie || [1.0 - LAST_BITS, 1.0 + LAST_BITS].into_iter().any(|factor| agree(got, &nudged(factor))) {
        return Ok(false);
    }

    let biases = sampling.bias.len();
    let suppressed = sampling.suppress.len();
    let mut shown = sampling.clone();
    shown.bias.truncate(4);
    shown.suppress.truncate(4);
    let mask = seen.mask().map(|words| (words.len(), words.iter().map(|word| word.count_ones()).sum::<u32>()));
    bail!(
        "{} from the {seen}\n    got      {got:?}\n    expected {expected:?}\n    their logits: {} and {}\n    \
         {shown:?}\n    {biases} biases, {suppressed} suppressed, mask (words, bits) {mask:?}, \
         a prompt of {} in {tokens:?}",
        if seen.drawn { "drawn" } else { "scored" },
        logits[got.token as usize],
        logits[expected.token as usize],
        request.prompt_len,
    )
}

fn agree(got: &Pick, expected: &Pick) -> bool {
    let close = |a: f32, b: f32| (a - b).abs() <= LAST_BITS + 4.0 * f32::EPSILON * b.abs();
    let logprobs_agree = match (&got.logprobs, &expected.logprobs) {
        (Some(a), Some(b)) => {
            let tops_agree = a.top.iter().zip(&b.top).all(|(a, b)| a.0 == b.0 && close(a.1, b.1));
            (a.rank, a.top.len()) == (b.rank, b.top.len()) && close(a.logprob, b.logprob) && tops_agree
        }
        (a, b) => a == b,
    };
    (got.token, got.corrupted, &got.logits) == (expected.token, expected.corrupted, &expected.logits) && logprobs_agree
}
