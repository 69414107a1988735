//! BPE merges for a vocabulary that lists none, and only ranks its tokens.

use std::cmp::Ordering;

use tokenizers::models::bpe::Merges;
use tokmill_program::TokenId;

/// Far above any real token's length. It bounds the search for a token's halves.
const MAX_TOKEN_BYTES: usize = 1024;

/// One way to make the token `id` from two others.
pub struct Merge<'a> {
    pub id: TokenId,
    pub left: &'a str,
    pub right: &'a str,
}

/// Every way to make one of `tokens` from two halves, in this order. Merges that it does not tell apart keep the order
/// of `tokens`, with the shorter left half first.
pub fn derive<'a>(
    tokens: impl Iterator<Item = (TokenId, &'a str)>,
    is_half: impl Fn(&str) -> bool,
    order: impl Fn(&Merge, &Merge) -> Ordering,
) -> Merges {
    let mut merges = Vec::new();
    for (id, token) in tokens.filter(|(_, token)| token.len() <= MAX_TOKEN_BYTES) {
        for (cut, _) in token.char_indices().skip(1) {
            let (left, right) = token.split_at(cut);
            if is_half(left) && is_half(right) {
                merges.push(Merge { id, left, right });
            }
        }
    }
    merges.sort_by(order);
    merges.into_iter().map(|merge| (merge.left.into(), merge.right.into())).collect()
}
