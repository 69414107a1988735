//! The texts that decoders are run on.

use tokmill_program::TokenId;

use crate::programs::model::POISON;
use crate::random::Random;

pub type Text = Vec<TokenId>;

/// Random texts of these lengths. The last ids, which fall in a head's partial tile, are frequent.
pub fn texts(lengths: &[usize]) -> Vec<Text> {
    let mut random = Random::new(3);
    lengths
        .iter()
        .map(|&len| random.tokens(len, POISON + 50).iter().map(|&id| id.min(POISON - 1 - id % 8)).collect())
        .collect()
}
