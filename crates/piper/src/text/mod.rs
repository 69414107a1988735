//! From text to phonemes: it is cut into sentences, those into clauses, and espeak-ng pronounces each clause.

mod clauses;
mod phonemizer;
mod sentences;

pub use self::phonemizer::Phonemizer;
pub use self::sentences::Sentences;
