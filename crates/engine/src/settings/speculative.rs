//! Which drafter an engine has.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokmill_program::Program;
use tokmill_runtime::drafts::{Drafter, Lookup, MAX_DRAFTS, MAX_LOOKUP};
use tokmill_runtime::{Cost, Device, Feature, Platform};
use tokmill_scheduler::Speculation;
use tokmill_text::Tokenizer;

const TOKENS: usize = 8;
const LOOKUP: Lookup = Lookup::new(2, 16);

/// The fields of vLLM's `--speculative-config`. Without a model, drafts come from a lookup, if the platform has one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpeculativeConfig {
    /// The most drafts for a request in one step. 0 turns drafting off.
    pub num_speculative_tokens: Option<usize>,
    pub prompt_lookup_min: Option<usize>,
    pub prompt_lookup_max: Option<usize>,
    /// The draft model's folder or GGUF file.
    pub model: Option<PathBuf>,
}

impl SpeculativeConfig {
    pub(crate) fn tokens(&self) -> usize {
        self.num_speculative_tokens.unwrap_or(TOKENS)
    }

    /// `vocab` is how many of the target's tokens can be drawn.
    pub(crate) fn drafter(
        &self,
        tokenizer: &Tokenizer,
        vocab: usize,
        platform: &dyn Platform,
    ) -> Result<Option<Drafter>> {
        let tokens = self.tokens();
        ensure!(tokens <= MAX_DRAFTS, "num_speculative_tokens is {tokens}; it must be at most {MAX_DRAFTS}");
        if tokens == 0 || *self == Self::default() && Feature::Lookup.require(platform).is_err() {
            return Ok(None);
        }
        if let Some(path) = &self.model {
            return load(path, tokenizer, vocab).map(Some).context("the draft model cannot be used");
        }
        let shortest =
            self.prompt_lookup_min.unwrap_or(self.prompt_lookup_max.unwrap_or(usize::MAX).min(LOOKUP.shortest));
        let longest = self.prompt_lookup_max.unwrap_or(LOOKUP.longest.max(shortest));
        ensure!(
            1 <= shortest && shortest <= longest && longest <= MAX_LOOKUP,
            "prompt_lookup_min is {shortest} and prompt_lookup_max is {longest}; they must be in that order, from 1 to {MAX_LOOKUP}"
        );
        Ok(Some(Drafter::Lookup(Lookup::new(shortest, longest))))
    }

    pub(crate) fn speculation(&self, drafter: &Drafter, target: &Program, device: &Device) -> Speculation {
        let cost = |program| Cost::new(program, device.break_even);
        Speculation { most: self.tokens(), target: cost(target), model: drafter.model().map(cost) }
    }
}

fn load(path: &Path, tokenizer: &Tokenizer, vocab: usize) -> Result<Drafter> {
    let model = tokmill_models::load(path)?;
    let own = Tokenizer::load(path)?;
    ensure!(!model.program.is_recurrent(), "it has recurrent layers; choose one with attention layers alone");
    let remedy = "choose one with the same tokenizer";
    ensure!(model.vocab >= vocab, "it has {} tokens, and the model {vocab}; {remedy}", model.vocab);
    // Special tokens are left out: base and chat models of one family name theirs differently.
    let differs = |&id: &u32| own.token_bytes(id) != tokenizer.token_bytes(id) && !tokenizer.is_special(id);
    if let Some(id) = (0..vocab.min(own.vocab_size()) as u32).find(differs) {
        let [own, wanted] = [&own, tokenizer].map(|tokenizer| tokenizer.decode(&[id], false));
        anyhow::bail!("its token {id} is {own:?}, and the model's is {wanted:?}; {remedy}");
    }
    Ok(Drafter::Model(model.program))
}
