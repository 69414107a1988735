//! What a tokenizer puts around one text, or around a pair.

use anyhow::{Result, anyhow, ensure};
use tokenizers::{Encoding, Token};
use tokmill_program::TokenId;

use super::Tokenizer;

/// Tokens in order, each with its type: in BERT, 1 for a pair's second text and the separator after it.
#[derive(Clone, Debug)]
pub struct Frame(pub Vec<(Slot, u32)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Token(TokenId),
    /// All the tokens of the first or the second text.
    Text(usize),
}

impl Frame {
    /// Around nothing.
    pub fn bare(texts: usize) -> Self {
        Self((0..texts).map(|text| (Slot::Text(text), 0)).collect())
    }
}

impl Tokenizer {
    /// For one text, or for two.
    pub fn frame_for(&self, texts: usize) -> Result<Frame> {
        let stand_in = |text: u32| {
            let mut encoding =
                Encoding::from_tokens(vec![Token::new(TokenId::MAX - text, String::new(), (0, 0))], text);
            encoding.set_sequence_id(text as usize);
            encoding
        };
        let framed = self.encoder.post_process(stand_in(0), (texts == 2).then(|| stand_in(1)), true);
        let framed = framed.map_err(|error| anyhow!("the tokenizer's post-processor fails: {error}"))?;
        let slot = |id: TokenId| match TokenId::MAX - id {
            text @ (0 | 1) => Slot::Text(text as usize),
            _ => Slot::Token(id),
        };
        let types = framed.get_type_ids().iter().map(|&kind| if self.gives_types { kind } else { 0 });
        let slots: Vec<_> = framed.get_ids().iter().map(|&id| slot(id)).zip(types).collect();
        let found = slots.iter().map(|(slot, _)| *slot).filter(|slot| matches!(slot, Slot::Text(_)));
        ensure!(found.eq((0..texts).map(Slot::Text)), "the tokenizer's post-processor does not frame {texts} texts");
        Ok(Frame(slots))
    }
}
