//! Enforces `uniqueItems` on lists of strings or integers, which no grammar can.
//!
//! While a reply is inside a set, the tokens that would lead to an earlier item are taken out of the mask. An open item
//! can always be made longer, so there it is enough to mask the tokens that would end one.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use llguidance::toktrie::SimpleVob;
use tokmill_program::TokenId;

use super::keywords::SetItems;
use super::set_places::{MAX_OPENER_BYTES, Openers, openers};
use super::spec::Grammar;
use crate::tokenizer::Tokenizer;

/// Follows one reply.
#[derive(Clone)]
pub struct Sets {
    tokenizer: Arc<Tokenizer>,
    openers: Arc<Openers>,
    /// The end of the reply outside of sets, without whitespace.
    recent: Vec<u8>,
    open: Option<OpenSet>,
}

#[derive(Clone)]
struct OpenSet {
    items: Arc<SetItems>,
    earlier: HashSet<String>,
    reader: Reader,
}

impl Sets {
    /// `None` if the grammar has none.
    pub fn new(grammar: &Grammar, tokenizer: &Arc<Tokenizer>) -> Result<Option<Self>> {
        let openers = Some(openers(grammar)?).filter(|openers| !openers.is_empty()).map(Arc::new);
        Ok(openers.map(|openers| Self { tokenizer: tokenizer.clone(), openers, recent: Vec::new(), open: None }))
    }

    pub fn restrict(&self, mask: &mut SimpleVob) {
        let Some(set) = &self.open else { return };
        let mut repeats = Vec::new();
        mask.iter_set_entries(|token| {
            if set.leads_to_a_repeat(self.tokenizer.token_bytes(token as TokenId)) {
                repeats.push(token as TokenId);
            }
        });
        repeats.into_iter().for_each(|token| mask.disallow_token(token));
    }

    /// It fails if the token repeats an item. One that also opens the set could not be masked.
    pub fn advance(&mut self, token: TokenId) -> Result<()> {
        for &byte in self.tokenizer.token_bytes(token) {
            if let Some(set) = &mut self.open {
                let (item, goes_on) = set.reader.read(byte);
                let is_new = item.is_none_or(|item| set.earlier.insert(item));
                ensure!(is_new, "the constraint could not be followed: a list with uniqueItems repeats an item");
                if goes_on {
                    continue;
                }
            }
            self.open = if byte == b'[' { self.opened() } else { None };
            if !byte.is_ascii_whitespace() {
                self.recent.push(byte);
            }
        }
        self.recent.drain(..self.recent.len().saturating_sub(2 * MAX_OPENER_BYTES));
        Ok(())
    }

    /// The set whose opener ends the reply so far, and is not just the end of a longer name.
    fn opened(&self) -> Option<OpenSet> {
        let recent = &self.recent;
        let is_start = |at: usize| at == 0 || b"\"<".contains(&recent[at]) || b"({,".contains(&recent[at - 1]);
        let mut starts = (0..recent.len().max(1)).filter(|&at| is_start(at));
        let items = starts.find_map(|at| self.openers.get(&recent[at..]))?.clone();
        Some(OpenSet { items, earlier: HashSet::new(), reader: Reader::default() })
    }
}

impl OpenSet {
    fn leads_to_a_repeat(&self, bytes: &[u8]) -> bool {
        if matches!(*self.items, SetItems::Open) && self.reader.string().is_some() && !bytes.contains(&b'"') {
            return false;
        }
        let mut reader = self.reader.clone();
        let mut added = Vec::new();
        let is_new = |item: &String, added: &[String]| !self.earlier.contains(item) && !added.contains(item);
        for &byte in bytes {
            let (item, goes_on) = reader.read(byte);
            if item.as_ref().is_some_and(|item| !is_new(item, &added)) {
                return true;
            }
            if !goes_on {
                return false;
            }
            added.extend(item);
        }
        let (SetItems::Listed(members), Some(start)) = (&*self.items, reader.string()) else { return false };
        !members.iter().any(|member| member.as_bytes().starts_with(start) && is_new(member, &added))
    }
}

/// Reads the items of a JSON list of strings or of integers, from after its `[`.
#[derive(Clone, Default)]
struct Reader {
    /// The JSON text of the item under way.
    item: Vec<u8>,
    is_escaped: bool,
}

impl Reader {
    /// What follows the opening quote, if a string is under way.
    fn string(&self) -> Option<&[u8]> {
        self.item.strip_prefix(b"\"")
    }

    /// The value of the item that this byte ends, and whether the list goes on.
    fn read(&mut self, byte: u8) -> (Option<String>, bool) {
        if self.string().is_some() {
            self.item.push(byte);
            let is_end = byte == b'"' && !self.is_escaped;
            self.is_escaped = byte == b'\\' && !self.is_escaped;
            // No JSON string has a raw line end, so that was free text.
            return (is_end.then(|| self.take()), byte != b'\n');
        }
        if byte == b'"' || byte == b'-' || byte.is_ascii_digit() {
            self.item.push(byte);
            // No digit can follow a leading zero.
            let is_zero = self.item == b"0" || self.item == b"-0";
            return (is_zero.then(|| self.take().replace('-', "")), true);
        }
        ((!self.item.is_empty()).then(|| self.take()), byte == b',' || byte.is_ascii_whitespace())
    }

    fn take(&mut self) -> String {
        let item = std::mem::take(&mut self.item);
        serde_json::from_slice(&item).unwrap_or_else(|_| String::from_utf8_lossy(&item).into())
    }
}
