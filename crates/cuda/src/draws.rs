//! Translates sampling between the engine's types and the kernels'.

use anyhow::Result;
use tokmill_program::sampler::{GREEDY_BELOW, noise_key};
use tokmill_program::{Admission, Logprobs, MAX_BIASES, Mask, Pick, Row};

use crate::abi::{Bias, Draw, NONE, Picked, SampleArgs, Settings};
use crate::patches::Writer;

/// What the host keeps of a row's sampling.
#[derive(Clone, Copy, Default)]
pub struct Drawer {
    seed: u64,
    /// Tokens that came with the admission.
    given: usize,
    suppressed: u32,
    suppress_until: usize,
    pub wants_logprobs: bool,
}

impl Drawer {
    pub fn admit(new: &Admission, tables: &SampleArgs, writer: &mut Writer) -> Result<Self> {
        let (row, sampling) = (new.row.0 as usize, &new.sampling);
        let settings = Settings {
            temperature: if sampling.temperature < GREEDY_BELOW { 0.0 } else { sampling.temperature },
            top_k: if sampling.top_k < tables.vocab as usize { sampling.top_k as u32 } else { 0 },
            top_p: sampling.top_p,
            log_min_p: sampling.min_p.ln(),
            repetition: sampling.repetition_penalty,
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            prompt_len: new.prompt_len as u32,
            biases: sampling.bias.len() as u32,
            logprobs: sampling.logprobs.map_or(NONE, |count| count as u32),
            processed: sampling.processed_logprobs.into(),
        };
        assert!(sampling.bias.len().max(sampling.suppress.len()) <= MAX_BIASES);
        let biases: Vec<Bias> = sampling.bias.iter().map(|&(token, value)| Bias { token, value }).collect();
        writer.write(tables.settings.at(row), &[settings])?;
        writer.write(tables.biases.at(row * MAX_BIASES), &biases)?;
        writer.write(tables.suppress.at(row * MAX_BIASES), &sampling.suppress)?;
        Ok(Self {
            seed: sampling.seed,
            given: new.tokens.len(),
            suppressed: sampling.suppress.len() as u32,
            suppress_until: new.prompt_len.saturating_add(sampling.min_tokens),
            wants_logprobs: sampling.logprobs.is_some(),
        })
    }

    /// The pick of the token at `position`, from the logits of the step's token `token`.
    pub fn draw(&self, row: Row, position: usize, token: usize) -> Draw {
        let key = noise_key(self.seed, position);
        Draw {
            token: token as u32,
            row: row.0,
            position: position as u32,
            given: u32::from(position < self.given),
            masked: 0,
            suppressed: if position < self.suppress_until { self.suppressed } else { 0 },
            key: [key as u32, (key >> 32) as u32],
        }
    }
}

pub fn write_masks(masks: Vec<Mask>, draws: &mut [Draw], tables: &SampleArgs, writer: &mut Writer) -> Result<()> {
    let words = tables.stride as usize / 32;
    for Mask { row, mut allowed } in masks {
        allowed.resize(words, 0);
        writer.write(tables.masks.at(row.0 as usize * words), &allowed)?;
        draws.iter_mut().filter(|draw| draw.row == row.0).for_each(|draw| draw.masked = 1);
    }
    writer.write(tables.draws, draws)
}

pub fn pick(picked: &Picked, wants_logprobs: bool) -> Pick {
    let corrupted = picked.corrupted != 0;
    let logprobs = (wants_logprobs && !corrupted).then(|| Logprobs {
        logprob: picked.logprob,
        rank: picked.rank,
        top: picked.top[..picked.top_count as usize].iter().map(|other| (other.token, other.logprob)).collect(),
        kept: None,
    });
    Pick { token: picked.token, logprobs, corrupted }
}
