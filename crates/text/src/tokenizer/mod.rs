//! Text to token ids, and back.

mod cuts;
mod encode;
mod folder;
mod frame;
mod gguf;
mod merges;
mod pipeline;
mod prompt;
mod vocabulary;

use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use tokenizers::AddedToken;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokmill_program::TokenId;

use crate::config::{self, Class, Config, VocabularyFile};
use cuts::Cuts;
pub use frame::{Frame, Slot};
pub use prompt::{Mask, Prompt};
use vocabulary::Vocabulary;
pub use vocabulary::byte_alphabet;

pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    /// Worked out when the first long text comes.
    cuts: OnceLock<Cuts>,
    bos: Option<TokenId>,
    eos: Option<TokenId>,
    pad: Option<TokenId>,
    /// What else a GGUF file ends a sequence with.
    other_ends: Vec<TokenId>,
    max_length: Option<usize>,
    truncates_left: bool,
    /// Whether a model is told its tokens' types. Otherwise they are all 0.
    gives_types: bool,
}

impl Tokenizer {
    /// Reads the tokenizer in a folder or a GGUF file.
    pub fn load(model: &Path) -> Result<Self> {
        if model.is_file() {
            return config::gguf::read(model, |header| {
                let (encoder, ends) = gguf::encoder(header)?;
                Self::new(encoder, &Config::of_gguf(header)?, ends)
            });
        }
        let config = Config::load(model)?;
        let file = VocabularyFile::find(model).with_context(|| {
            let folder = model.display();
            format!(
                "{folder} has no tokenizer.json, tekken.json, tokenizer.model, vocab.txt, or vocab.json with merges.txt"
            )
        })?;
        let tokenizer = folder::encoder(model, file, &config).and_then(|encoder| Self::new(encoder, &config, vec![]));
        tokenizer.with_context(|| format!("cannot use {}", model.join(file.name()).display()))
    }

    fn new(mut encoder: tokenizers::Tokenizer, config: &Config, other_ends: Vec<TokenId>) -> Result<Self> {
        encoder.set_encode_special_tokens(config.flag("split_special_tokens") == Some(true));
        // The model's cache of words would take up to 80 MB for each thread. Only a copy can turn it off.
        let mut model = encoder.get_model().clone();
        model.resize_cache(0);
        encoder.with_model(model);
        let id = |role| encoder.token_to_id(config.token(role)?);
        let bos = id("bos_token");
        let eos = id("eos_token");
        let pad = id("pad_token");
        // Without a limit, transformers writes 10^30.
        let max_length = config.get("model_max_length").and_then(|length| length.as_f64());
        let max_length = max_length.filter(|&length| length >= 1.0).map(|length| length as usize);
        let truncates_left = config.get("truncation_side").is_some_and(|side| side == "left");
        let inputs = config.get("model_input_names").and_then(|names| names.as_array());
        let gives_types = inputs.map_or(config.class == Class::Bert, |names| names.contains(&"token_type_ids".into()));
        let (vocabulary, cuts) = (Vocabulary::new(&encoder)?, OnceLock::new());
        Ok(Self { vocabulary, cuts, bos, eos, pad, other_ends, max_length, truncates_left, gives_types, encoder })
    }

    /// Makes it put every text in lower case, but for the special tokens in it.
    pub fn lowercasing(mut self) -> Result<Self> {
        let steps = [Lowercase.into()].into_iter().chain(self.encoder.get_normalizer().cloned()).collect();
        self.encoder.with_normalizer(Some(Sequence::new(steps))).map_err(|error| anyhow!(error))?;
        Ok(Self { cuts: OnceLock::new(), ..self })
    }

    /// `model_max_length`, in tokens.
    pub fn max_length(&self) -> Option<usize> {
        self.max_length
    }

    /// Whether its settings say that a text which is too long loses its start.
    pub fn truncates_left(&self) -> bool {
        self.truncates_left
    }

    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[TokenId], skip_special_tokens: bool) -> String {
        let shown = tokens.iter().filter(|&&token| !(skip_special_tokens && self.is_special(token)));
        let bytes: Vec<u8> = shown.flat_map(|&token| self.token_bytes(token)).copied().collect();
        let start = usize::from(self.drops_leading_space() && bytes.starts_with(b" "));
        String::from_utf8_lossy(&bytes[start..]).into_owned()
    }

    /// What a token adds to a text, which may be part of a character. Empty if no token has this id.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.tokens.get(token as usize).map_or(&[], |token| &token.bytes)
    }

    pub fn is_special(&self, token: TokenId) -> bool {
        self.vocabulary.tokens.get(token as usize).is_some_and(|token| token.special)
    }

    /// The id of a token as the vocabulary spells it, such as `<|im_end|>`.
    pub fn token_id(&self, token: &str) -> Option<TokenId> {
        self.encoder.token_to_id(token)
    }

    /// The other way round.
    pub fn token_name(&self, token: TokenId) -> Option<String> {
        self.encoder.id_to_token(token)
    }

    /// One more than the largest id. A model may pad its own vocabulary past this.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.tokens.len()
    }

    pub fn bos(&self) -> Option<TokenId> {
        self.bos
    }

    pub fn pad(&self) -> Option<TokenId> {
        self.pad
    }

    pub fn eos(&self) -> Option<TokenId> {
        self.eos
    }

    /// The tokens that end a sequence, as far as the tokenizer knows.
    pub(crate) fn ends(&self) -> impl Iterator<Item = TokenId> {
        self.eos.into_iter().chain(self.other_ends.iter().copied())
    }

    /// The tokens that are matched whole, before a text is split into words.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (TokenId, &AddedToken)> {
        self.encoder.get_added_vocabulary().get_added_tokens_decoder().iter().map(|(&id, token)| (id, token))
    }

    /// Whether this is a special token, or an added one in the shape of a tag. Other added tokens are words or runs of
    /// spaces.
    pub(crate) fn is_markup(&self, token: TokenId) -> bool {
        let added = self.encoder.get_added_vocabulary().get_added_tokens_decoder().get(&token);
        added.is_some_and(|added| {
            let starts_with_sign =
                added.content.starts_with(|c: char| !c.is_alphanumeric() && !c.is_whitespace() && c != '▁');
            added.special || starts_with_sign && added.content.contains(char::is_alphabetic)
        })
    }

    pub(crate) fn drops_leading_space(&self) -> bool {
        self.vocabulary.drops_leading_space
    }
}
