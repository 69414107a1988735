//! Works out which tokens a choice may draw next, from its grammar, allowed ids, bad words and rule.

use std::ops::Range;
use std::sync::Arc;

use tokmill_program::TokenId;
use tokmill_text::Tokenizer;

use super::compiles::Compiled;
use crate::error::Error;
use crate::request::{Request, Rule};
use crate::settings::Info;

/// What the choices of a request have in common.
struct Rules {
    vocab: usize,
    /// `allowed_token_ids`, as a mask.
    allowed: Option<Vec<u32>>,
    bad_words: Vec<Vec<TokenId>>,
    own: Option<Arc<dyn Rule>>,
    min_tokens: usize,
    /// Held back until `min_tokens`.
    stops: Vec<TokenId>,
    /// Held back for as long as the grammar lasts.
    ignored_eos: Vec<TokenId>,
}

#[derive(Clone)]
pub(crate) struct Guide {
    rules: Arc<Rules>,
    pub grammar: Option<Compiled>,
    drawn: Vec<TokenId>,
    /// How many of them the matcher has seen.
    matched: usize,
    /// Set if the latest masks end with one that has nothing but tokens that end the choice: how many it then has.
    ends_at: Option<usize>,
}

impl Guide {
    /// The guide of a request, but for its grammar.
    pub fn new(request: &Request, info: &Info, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let allowed = request.allowed_token_ids.as_ref().map(|ids| {
            let mut mask = vec![0; info.vocab.div_ceil(32)];
            for &id in ids {
                mask[id as usize / 32] |= 1 << (id % 32);
            }
            mask
        });
        let spellings = request.bad_words.iter().flat_map(|word| match word.trim_start() {
            "" => vec![word.clone()],
            bare => vec![bare.to_owned(), format!(" {bare}")],
        });
        let bad_words = spellings.map(|word| tokenizer.encode(&word, false)).collect::<anyhow::Result<_>>();
        let rules = Rules {
            vocab: info.vocab,
            allowed,
            bad_words: bad_words.map_err(|error| Error::invalid("bad_words", format!("{error:#}")))?,
            own: request.rule.clone(),
            min_tokens: request.min_tokens,
            stops: request.stops_and(&info.eos),
            ignored_eos: if request.ignore_eos { info.eos.clone() } else { Vec::new() },
        };
        Ok(Self { rules: Arc::new(rules), grammar: None, drawn: Vec::new(), matched: 0, ends_at: None })
    }

    /// Notes a drawn token. Returns whether it must be the last.
    pub fn push(&mut self, token: TokenId) -> bool {
        self.drawn.push(token);
        self.ends_at == Some(self.drawn.len())
    }

    /// Of its latest masks, only the first will be used.
    pub fn forget_drafts(&mut self) {
        self.ends_at = self.ends_at.filter(|&length| length == self.drawn.len() + 1);
    }

    /// The mask of the next token, and of the one after each draft, for as long as the drafts are allowed.
    pub fn masks(&mut self, drafts: &[TokenId]) -> Result<Vec<Vec<u32>>, Error> {
        self.ends_at = None;
        let mut masks = vec![self.mask()?];
        let mut ahead = None;
        for &draft in drafts {
            let allowed = masks[masks.len() - 1][draft as usize / 32] >> (draft % 32) & 1 == 1;
            if !allowed || self.ends_at.is_some() {
                break;
            }
            // A copy, so that a draft that is not accepted leaves no trace, not even on the grammar's work limit.
            let ahead: &mut Self = ahead.get_or_insert_with(|| self.clone());
            ahead.drawn.push(draft);
            let Ok(mask) = ahead.mask() else { break };
            masks.push(mask);
            self.ends_at = ahead.ends_at;
        }
        Ok(masks)
    }

    fn mask(&mut self) -> Result<Vec<u32>, Error> {
        let grammar = self.grammar_mask()?;
        let rules = &self.rules;
        let mut mask = grammar.unwrap_or_else(|| vec![u32::MAX; rules.vocab.div_ceil(32)]);
        mask.truncate(rules.vocab.div_ceil(32));
        clear_run(&mut mask, rules.vocab as TokenId..TokenId::MAX);
        for (word, allowed) in mask.iter_mut().zip(rules.allowed.iter().flatten()) {
            *word &= allowed;
        }
        let begun = rules.bad_words.iter().filter_map(|word| word.split_last());
        clear(&mut mask, begun.filter(|(_, start)| self.drawn.ends_with(start)).map(|(last, _)| *last));
        for ids in rules.own.iter().flat_map(|rule| rule.forbidden(&self.drawn)) {
            clear_run(&mut mask, ids);
        }
        if is_empty(&mask) {
            let field = match (&rules.allowed, &rules.bad_words[..]) {
                (Some(_), _) => "allowed_token_ids",
                (None, [_, ..]) => "bad_words",
                (None, []) => "structured_outputs",
            };
            let message = format!("after {} tokens, {field} leaves no token to draw; loosen it", self.drawn.len());
            return Err(Error::invalid(field, message));
        }
        let held_back = match self.grammar {
            _ if self.drawn.len() < rules.min_tokens => &rules.stops,
            Some(_) if !rules.ignored_eos.is_empty() => &rules.ignored_eos,
            _ => return Ok(mask),
        };
        let mut rest = mask.clone();
        clear(&mut rest, held_back.iter().copied());
        self.ends_at = is_empty(&rest).then_some(self.drawn.len() + 1);
        Ok(if self.ends_at.is_some() { mask } else { rest })
    }

    fn grammar_mask(&mut self) -> Result<Option<Vec<u32>>, Error> {
        let Some(grammar) = &mut self.grammar else { return Ok(None) };
        let matcher = Arc::make_mut(&mut grammar.matcher);
        self.drawn[self.matched..].iter().try_for_each(|&token| matcher.advance(token)).map_err(Error::grammar)?;
        self.matched = self.drawn.len();
        if matcher.is_free() {
            self.grammar = None;
            return Ok(None);
        }
        let mask = matcher.mask().map_err(Error::grammar)?;
        grammar.growth.count_mask(matcher.grown_bytes())?;
        Ok(Some(mask))
    }

    /// Whether it will never rule out a token again.
    pub fn is_spent(&self) -> bool {
        let Rules { allowed, bad_words, own, min_tokens, .. } = &*self.rules;
        self.grammar.is_none()
            && allowed.is_none()
            && bad_words.is_empty()
            && own.is_none()
            && self.drawn.len() >= *min_tokens
    }
}

fn clear(mask: &mut [u32], ids: impl Iterator<Item = TokenId>) {
    for id in ids {
        if let Some(word) = mask.get_mut(id as usize / 32) {
            *word &= !(1 << (id % 32));
        }
    }
}

fn clear_run(mask: &mut [u32], ids: Range<TokenId>) {
    let words = mask.iter_mut().zip((0..).step_by(32)).skip(ids.start as usize / 32);
    for (word, first) in words.take_while(|(_, first)| *first < ids.end) {
        let below = |id: TokenId| (1u64 << id.saturating_sub(first).min(32)) - 1;
        *word &= !(below(ids.end) & !below(ids.start)) as u32;
    }
}

fn is_empty(mask: &[u32]) -> bool {
    mask.iter().all(|&word| word == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_clears_its_own_bits_and_no_others() {
        for ids in [0..0, 0..1, 5..32, 31..33, 32..96, 40..70, 90..TokenId::MAX, 200..300] {
            let (mut by_run, mut by_id) = ([u32::MAX; 3], [u32::MAX; 3]);
            clear_run(&mut by_run, ids.clone());
            clear(&mut by_id, ids.take(100));
            assert_eq!(by_run, by_id);
        }
    }
}
