//! Makes a sequence fit. Only its texts are cut, and never a special token, a prompt or a template's own words.

use std::ops::Range;

use tokmill_engine::TokenId;
use tokmill_stages::Sequence;

use super::query::PoolingFields;
use crate::error::{Result, require};
use crate::query::Side;

#[derive(Clone, Copy)]
pub struct Truncation {
    /// The model's limit.
    pub context: usize,
    /// What a sequence is cut to, if that was asked for.
    kept: Option<usize>,
    pub side: Side,
}

/// Tokens that may be cut, down to `most` at least.
pub struct Text {
    pub tokens: Range<usize>,
    pub most: Option<usize>,
}

/// An input, for messages.
#[derive(Clone, Copy)]
pub struct Place {
    pub field: &'static str,
    pub index: usize,
    /// Only a part of its text was tokenized.
    pub is_clipped: bool,
}

impl Truncation {
    pub fn new(fields: &PoolingFields, context: usize, usual_side: Side) -> Result<Self> {
        // Cohere's clients have no other way to ask for a cut, and their usual cap is longer than many contexts.
        let is_capped = fields.max_tokens_per_query.max(fields.max_tokens_per_doc) > Some(0);
        let asked = fields.truncate_prompt_tokens.or(is_capped.then_some(-1));
        if let Some(count) = asked {
            require!(
                count == -1 || count > 0,
                "truncate_prompt_tokens",
                "truncate_prompt_tokens is {count}; it must be -1, or at least 1"
            );
        }
        let kept = asked.map(|count| usize::try_from(count).unwrap_or(context).min(context));
        Ok(Self { context, kept, side: fields.truncation_side.unwrap_or(usual_side) })
    }

    /// It cuts nothing, and refuses only what is longer than `context`.
    pub fn none(context: usize) -> Self {
        Self { context, kept: None, side: Side::Right }
    }

    /// Whether a sequence of this length is to be cut.
    pub fn cuts(&self, len: usize) -> bool {
        self.kept.is_some_and(|kept| len > kept)
    }

    /// `texts` are one or two, in order.
    pub fn fit(&self, mut sequence: Sequence, texts: &[Text], place: Place) -> Result<Sequence> {
        let Place { field, index, is_clipped } = place;
        let fixed = sequence.ids.len() - texts.iter().map(|text| text.tokens.len()).sum::<usize>();
        let mut lengths: Vec<usize> =
            texts.iter().map(|it| it.tokens.len().min(it.most.unwrap_or(usize::MAX))).collect();
        let len = fixed + lengths.iter().sum::<usize>();
        if let Some(kept) = self.kept.filter(|&kept| len > kept) {
            require!(
                kept >= fixed + texts.len(),
                "truncate_prompt_tokens",
                "{kept} tokens leave no room for the text of {field}[{index}], beside {fixed} special tokens and those \
                 of its prompt"
            );
            shorten_longest(&mut lengths, kept - fixed);
        } else {
            let (context, at_least) = (self.context, if is_clipped { "at least " } else { "" });
            // Clients match the first sentence.
            require!(
                len <= context,
                field,
                "This model's maximum context length is {context} tokens. With {field}[{index}] it gets {at_least}{len}; \
                 shorten that, or set truncate_prompt_tokens to -1 to have it cut"
            );
        }
        for (Text { tokens, .. }, kept) in texts.iter().zip(lengths).rev() {
            let cut = match self.side {
                Side::Left => tokens.start..tokens.end - kept,
                Side::Right => tokens.start + kept..tokens.end,
            };
            if !sequence.types.is_empty() {
                sequence.types.drain(cut.clone());
            }
            sequence.ids.drain(cut);
        }
        require!(!sequence.ids.is_empty(), field, "{field}[{index}] is empty; it needs at least one token");
        sequence.ids.shrink_to_fit();
        Ok(sequence)
    }
}

/// transformers' `longest_first`: the shorter text keeps up to half of the room, and the longer gets the rest.
fn shorten_longest(lengths: &mut [usize], room: usize) {
    match lengths {
        [first, second] => {
            let (shorter, longer) = if *first > *second { (second, first) } else { (first, second) };
            *shorter = (room / 2).min(*shorter);
            *longer = room - *shorter;
        }
        _ => lengths.fill(room),
    }
}

/// The tokens of `ids` that are not the start or the end of `other` too.
pub fn difference(ids: &[TokenId], other: &[TokenId]) -> Range<usize> {
    let start = ids.iter().zip(other).take_while(|(a, b)| a == b).count();
    let shared_end = ids[start..].iter().rev().zip(other[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    start..ids.len() - shared_end
}
