//! Which drafter an engine has.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokmill_models::{HeadMethod, Model};
use tokmill_program::{Head, Program};
use tokmill_runtime::drafts::{Drafter, Lookup, MAX_DRAFTS, MAX_LOOKUP};
use tokmill_runtime::{Cost, Device, Feature, Platform};
use tokmill_scheduler::Speculation;
use tokmill_text::Tokenizer;

const TOKENS: usize = 8;
const LOOKUP: Lookup = Lookup::new(2, 16);

/// The `method` of vLLM's `--speculative-config`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The lookup alone.
    Lookup,
    Head(HeadMethod),
}

/// The fields of vLLM's `--speculative-config`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpeculativeConfig {
    /// Unset, it follows from `model`. Without that either, drafts come from the checkpoint's own head and from a lookup,
    /// as far as there are those and the platform has them.
    pub method: Option<Method>,
    /// The most drafts for a request in one step. 0 turns drafting off.
    pub num_speculative_tokens: Option<usize>,
    pub prompt_lookup_min: Option<usize>,
    pub prompt_lookup_max: Option<usize>,
    /// The folder of a head, or that or the GGUF file of a draft model.
    pub model: Option<PathBuf>,
}

impl SpeculativeConfig {
    /// The most drafts in a span.
    pub(crate) fn tokens(&self, drafter: &Drafter) -> usize {
        let in_block = drafter.head().and_then(Head::block).map_or(0, |block| block.most_drafts());
        self.num_speculative_tokens.unwrap_or(in_block.clamp(TOKENS, MAX_DRAFTS))
    }

    /// `vocab` is how many of the target's tokens can be drawn.
    pub(crate) fn drafter(
        &self,
        target: &Model,
        tokenizer: &Tokenizer,
        vocab: usize,
        platform: &dyn Platform,
    ) -> Result<Option<Drafter>> {
        let tokens = self.num_speculative_tokens.unwrap_or(TOKENS);
        ensure!(tokens <= MAX_DRAFTS, "num_speculative_tokens is {tokens}; it must be at most {MAX_DRAFTS}");
        let is_unasked = *self == Self { method: self.method.filter(|&it| it == Method::Lookup), ..Self::default() };
        if tokens == 0 || is_unasked && Feature::Lookup.require(platform).is_err() {
            return Ok(None);
        }
        let head = match (self.method, &self.model) {
            (Some(Method::Lookup), _) => None,
            // Drafts change no reply, so a command line of vLLM's still starts.
            (Some(Method::Head(_)), _) if Feature::DraftHead.require(platform).is_err() => {
                tracing::warn!("the {} platform has no draft heads, so ngram drafts instead", platform.name());
                None
            }
            (None, None) => own_head(target, platform),
            (None, Some(path)) if !tokmill_models::is_head(path) => {
                return load(path, tokenizer, vocab).map(Some).context("the draft model cannot be used");
            }
            _ => {
                Feature::DraftHead.require(platform)?;
                Some(self.asked_head(target).context("the draft head cannot be used")?)
            }
        };
        let lookup = self.lookup()?;
        Ok(Some(head.map_or(Drafter::Lookup(lookup), |head| Drafter::Head(Box::new(head), lookup))))
    }

    fn asked_head(&self, Model { checkpoint, program, .. }: &Model) -> Result<Head> {
        let method = if let Some(Method::Head(method)) = self.method { Some(method) } else { None };
        match (&self.model, method) {
            // vLLM lets `model` name the checkpoint itself.
            (Some(folder), _) if folder != checkpoint.path() => checkpoint.head(program, folder, method),
            (_, Some(HeadMethod::Mtp)) => checkpoint.mtp(program),
            _ => anyhow::bail!("its method needs a model other than the served one"),
        }
    }

    /// Whether it names no drafter, so that a head is there only by default.
    pub(crate) fn is_unnamed(&self) -> bool {
        self.method.is_none() && self.model.is_none()
    }

    /// Whether a head of this config is the checkpoint's own, which new weights may replace.
    pub(crate) fn is_own_head(&self, target: &Model) -> bool {
        self.model.as_deref().is_none_or(|folder| folder == target.checkpoint.path())
    }

    fn lookup(&self) -> Result<Lookup> {
        let shortest =
            self.prompt_lookup_min.unwrap_or(self.prompt_lookup_max.unwrap_or(usize::MAX).min(LOOKUP.shortest));
        let longest = self.prompt_lookup_max.unwrap_or(LOOKUP.longest.max(shortest));
        ensure!(
            1 <= shortest && shortest <= longest && longest <= MAX_LOOKUP,
            "prompt_lookup_min is {shortest} and prompt_lookup_max is {longest}; they must be in that order, from 1 to {MAX_LOOKUP}"
        );
        Ok(Lookup::new(shortest, longest))
    }

    pub(crate) fn speculation(&self, drafter: &Drafter, target: &Program, device: &Device) -> Speculation {
        let cost = |program: &Program| Cost::new(program, device.break_even);
        Speculation::new(self.tokens(drafter), cost(target), drafter, cost)
    }
}

/// No one has asked for it, so one that cannot be used stops nothing.
fn own_head(Model { checkpoint, program, .. }: &Model, platform: &dyn Platform) -> Option<Head> {
    if !checkpoint.has_mtp() || Feature::DraftHead.require(platform).is_err() {
        return None;
    }
    let head = checkpoint.mtp(program);
    head.inspect_err(|error| tracing::warn!("the checkpoint's MTP layer is left unused: {error:#}")).ok()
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
