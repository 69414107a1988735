//! Text to token ids, and back.

mod folder;
mod gguf;
mod merges;
mod pipeline;
mod prompt;
mod vocabulary;

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use tokenizers::{AddedToken, Encoding, Model, OffsetType, PreTokenizer, Token};
use tokmill_program::TokenId;

use crate::config::{self, Config, VocabularyFile};
pub use prompt::{Mask, Prompt};
use vocabulary::Vocabulary;
pub use vocabulary::byte_alphabet;

pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    bos: Option<TokenId>,
    eos: Option<TokenId>,
    /// What else a GGUF file ends a sequence with.
    other_ends: Vec<TokenId>,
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
            format!("{folder} has no tokenizer.json, tekken.json, tokenizer.model, or vocab.json with merges.txt")
        })?;
        let tokenizer = folder::encoder(model, file, &config).and_then(|encoder| Self::new(encoder, &config, vec![]));
        tokenizer.with_context(|| format!("cannot use {}", model.join(file.name()).display()))
    }

    fn new(mut encoder: tokenizers::Tokenizer, config: &Config, other_ends: Vec<TokenId>) -> Result<Self> {
        encoder.set_encode_special_tokens(config.flag("split_special_tokens") == Some(true));
        let id = |role| encoder.token_to_id(config.token(role)?);
        let bos = id("bos_token");
        let eos = id("eos_token");
        Ok(Self { vocabulary: Vocabulary::new(&encoder)?, bos, eos, other_ends, encoder })
    }

    /// Special tokens in the text count as such. `add_special_tokens` adds what the tokenizer puts around a text, but
    /// no BOS to one that starts with its own.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        self.ids(self.encoder.encode_fast(text, add_special_tokens))
    }

    /// As [`Self::encode`], but markers that a client spelled become the tokens of plain text.
    pub fn encode_prompt(&self, prompt: &Prompt, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        match &prompt.mask {
            Some(mask) => self.ids(self.encode_masked(&prompt.text, mask, add_special_tokens)),
            None => self.encode(&prompt.text, add_special_tokens),
        }
    }

    /// The encoder's own steps, with the mask lifted once the added tokens have been found.
    fn encode_masked(&self, text: &str, mask: &Mask, add_special_tokens: bool) -> tokenizers::Result<Encoding> {
        let mut words = self.encoder.get_added_vocabulary().extract_and_normalize(self.encoder.get_normalizer(), text);
        let characters = RefCell::new(mask.characters.iter().copied());
        words.normalize(|stretch| {
            if stretch.get().contains(mask.stand_in) {
                stretch.map(|c| if c == mask.stand_in { characters.borrow_mut().next().unwrap_or(c) } else { c });
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = self.encoder.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| self.tokenize_without(word.get(), &mask.markers))?;
        self.encoder.post_process(words.into_encoding(None, 0, OffsetType::None)?, None, add_special_tokens)
    }

    /// Some vocabularies can merge a marker up from its letters. Then it is spelled out one character at a time.
    fn tokenize_without(&self, word: &str, markers: &[TokenId]) -> tokenizers::Result<Vec<Token>> {
        let model = self.encoder.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            if markers.binary_search(&token.id).is_err() {
                tokens.push(token);
                continue;
            }
            for c in token.value.chars() {
                tokens.extend(model.tokenize(c.encode_utf8(&mut [0; 4]))?);
            }
        }
        Ok(tokens)
    }

    fn ids(&self, encoding: tokenizers::Result<Encoding>) -> Result<Vec<TokenId>> {
        let encoding = encoding.map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        let ids = encoding.get_ids();
        let first_was_added = encoding.get_special_tokens_mask().first() == Some(&1);
        let doubled = first_was_added && self.bos.is_some_and(|bos| ids.starts_with(&[bos, bos]));
        Ok(ids[usize::from(doubled)..].to_vec())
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

    /// One more than the largest id. A model may pad its own vocabulary past this.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.tokens.len()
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
