//! The text of a prompt, in which some spellings of special tokens are only text.

use tokmill_program::TokenId;

/// A rendered conversation. Where a client's text spells a marker, one character of it is masked, so that nothing
/// that reads [`Self::text`] takes it for the marker. The tokenizer puts the characters back.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) text: String,
    pub(crate) mask: Option<Mask>,
}

#[derive(Clone, Debug)]
pub struct Mask {
    /// Stands in the text for each masked character, and for nothing else.
    pub stand_in: char,
    /// In the order of the text.
    pub characters: Vec<char>,
    /// The tokens that were spelled, sorted.
    pub markers: Vec<TokenId>,
}

/// A raw prompt, in which every marker counts.
impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self { text, mask: None }
    }
}

impl Prompt {
    /// Every marker in this text is the template's or the assistant's own.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Rewrites markers, as the expansion of pictures does. `rewrite` must keep the text around them.
    pub fn try_map<E>(self, rewrite: impl FnOnce(&str) -> Result<String, E>) -> Result<Self, E> {
        Ok(Self { text: rewrite(&self.text)?, mask: self.mask })
    }
}
