//! The bytes that each token stands for.

use std::collections::HashMap;

use anyhow::{Result, bail};
use tokenizers::Model;
use tokenizers::decoders::DecoderWrapper;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokmill_program::TokenId;

pub struct Vocabulary {
    /// Indexed by id. An id that no token has is empty.
    pub tokens: Vec<Token>,
    /// SentencePiece puts a space before a text, and drops it again when decoding.
    pub drops_leading_space: bool,
}

#[derive(Default)]
pub struct Token {
    pub bytes: Vec<u8>,
    pub special: bool,
}

impl Vocabulary {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        let mut spelling = Spelling::default();
        if let Some(decoder) = tokenizer.get_decoder() {
            spelling.learn(decoder)?;
        }
        if spelling.alphabet.is_none() && !spelling.sentencepiece && spelling.continuation.is_none() {
            bail!("its decoder is neither byte-level, SentencePiece nor WordPiece");
        }

        let mut tokens = Vec::new();
        let mut set = |id: TokenId, token| {
            tokens.resize_with(tokens.len().max(id as usize + 1), Token::default);
            tokens[id as usize] = token;
        };
        let words = tokenizer.get_model().get_vocab();
        // Real vocabularies leave few ids out, and a stray one would size every table by its value.
        if let Some((word, id)) = words.iter().find(|&(_, &id)| id as usize > 2 * words.len() + 65_536) {
            bail!("the token {word:?} has the id {id}, but there are only {} tokens", words.len());
        }
        for (word, id) in words {
            set(id, Token { bytes: spelling.bytes(&word), special: false });
        }
        for (id, added) in tokenizer.get_added_tokens_decoder() {
            let bytes = if spelling.sentencepiece { spelling.bytes(&added.content) } else { added.content.into() };
            set(id, Token { bytes, special: added.special });
        }
        Ok(Self { tokens, drops_leading_space: spelling.drops_leading_space })
    }
}

/// How a vocabulary writes bytes as text.
#[derive(Default)]
struct Spelling {
    /// Byte-level vocabularies write each byte as one printable character.
    alphabet: Option<HashMap<char, u8>>,
    /// `▁` is a space.
    sentencepiece: bool,
    /// `<0x0A>` is one byte.
    byte_fallback: bool,
    /// In WordPiece, a token that starts with this goes on with a word, and any other starts one.
    continuation: Option<String>,
    drops_leading_space: bool,
}

impl Spelling {
    fn learn(&mut self, decoder: &DecoderWrapper) -> Result<()> {
        match decoder {
            DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().try_for_each(|step| self.learn(step))?,
            DecoderWrapper::ByteLevel(_) => self.alphabet = Some(byte_alphabet().zip(0..=u8::MAX).collect()),
            DecoderWrapper::Metaspace(metaspace) => {
                self.sentencepiece = true;
                self.drops_leading_space = metaspace.get_prepend_scheme() != PrependScheme::Never;
            }
            DecoderWrapper::Replace(replace) if replace.content == " " => self.sentencepiece = true,
            DecoderWrapper::ByteFallback(_) => self.byte_fallback = true,
            DecoderWrapper::Strip(strip) if strip.content == ' ' => self.drops_leading_space = strip.start > 0,
            DecoderWrapper::WordPiece(pieces) => {
                self.continuation = Some(pieces.prefix.clone());
                self.drops_leading_space = true;
            }
            DecoderWrapper::Fuse(_) => {}
            other => bail!("its decoder {} is not supported", serde_json::to_value(other)?["type"]),
        }
        Ok(())
    }

    fn bytes(&self, word: &str) -> Vec<u8> {
        if let Some(alphabet) = &self.alphabet {
            let bytes: Option<Vec<u8>> = word.chars().map(|c| alphabet.get(&c).copied()).collect();
            return bytes.unwrap_or_else(|| word.into());
        }
        if let Some(prefix) = &self.continuation {
            return word.strip_prefix(prefix).map_or_else(|| format!(" {word}"), String::from).into();
        }
        let hex = word.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) if self.byte_fallback => vec![byte],
            _ => word.replace('▁', " ").into(),
        }
    }
}

/// The character for each byte in turn: a printable Latin-1 byte is itself, and the others count up from U+0100.
pub fn byte_alphabet() -> impl Iterator<Item = char> {
    let mut spare = '\u{100}'..;
    (0..=u8::MAX).filter_map(move |byte| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => Some(char::from(byte)),
        _ => spare.next(),
    })
}
