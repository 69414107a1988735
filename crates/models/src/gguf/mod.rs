//! A GGUF file, seen as the checkpoint that it was converted from.

pub mod choice;
mod config;
pub mod layout;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_gguf::Header;
use tokmill_program::TokenId;

use crate::Generation;
use crate::config::Config;
use crate::tensors::Tensors;

pub use config::config;

/// What Llama 3's rope divides each frequency by.
const ROPE_FACTORS: &str = "rope_freqs.weight";

/// A file has one key for each kind of end, where a checkpoint has a list, so these control tokens end a sequence too.
const ENDS: [&str; 6] = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "</s>"];
const CONTROL: f64 = 3.0;

pub fn open(path: &Path) -> Result<(Config, Tensors, Header)> {
    let mut parts = tokmill_gguf::open(path)?;
    let has = |name: &str| parts.iter().flat_map(|part| &part.header.tensors).any(|tensor| tensor.name == name);
    let (mut config, layout) = config(&parts[0].header, has)?;
    let tensors = Tensors::of_gguf(&parts, layout)?;
    if has(ROPE_FACTORS) {
        let frequencies = &mut Arc::make_mut(&mut config.rope).frequencies;
        let factors = tensors.weight(ROPE_FACTORS, &[frequencies.len()])?.row(0);
        ensure!(factors.iter().all(|&factor| factor > 0.0), "the tensor {ROPE_FACTORS} is not all positive");
        frequencies.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
    }
    Ok((config, tensors, parts.swap_remove(0).header))
}

pub fn eos(header: &Header) -> Result<Vec<TokenId>> {
    let tokens = header.texts("tokenizer.ggml.tokens")?.iter().zip(header.numbers("tokenizer.ggml.token_type")?);
    let named = (0..).zip(tokens).filter(|(_, (text, kind))| **kind == CONTROL && ENDS.contains(&text.as_str()));
    let mut ids: Vec<_> = named.map(|(id, _)| id).collect();
    for end in ["eos", "eot", "eom"] {
        ids.extend(header.get::<TokenId>(&format!("tokenizer.ggml.{end}_token_id"))?);
    }
    Ok(ids)
}

pub fn generation(header: &Header) -> Result<Generation> {
    Ok(Generation {
        temperature: header.get("general.sampling.temp")?,
        top_k: header.get::<isize>("general.sampling.top_k")?.map(|top_k| top_k.max(0).unsigned_abs()),
        top_p: header.get("general.sampling.top_p")?,
        min_p: header.get("general.sampling.min_p")?,
        repetition_penalty: header.get("general.sampling.penalty_repeat")?,
        max_new_tokens: None,
    })
}
