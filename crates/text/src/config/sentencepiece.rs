//! SentencePiece's `tokenizer.model`: the fields of `sentencepiece_model.proto` that decide a text's ids.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use prost::Message;

/// The kinds of piece. GGUF files number their tokens' kinds in the same way.
pub const NORMAL: i32 = 1;
pub const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
pub const UNUSED: i32 = 5;

/// The value of [`Trainer::model_type`] for a unigram model. The other one in use is BPE.
pub const UNIGRAM: i32 = 1;

#[derive(Message)]
pub struct Model {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    pub trainer: Trainer,
    #[prost(message, required, tag = "3")]
    pub normalizer: Normalizer,
}

#[derive(Message)]
pub struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    #[prost(int32, required, tag = "3", default = "1")]
    pub kind: i32,
}

#[derive(Message)]
pub struct Trainer {
    #[prost(int32, required, tag = "3", default = "1")]
    pub model_type: i32,
    #[prost(bool, tag = "35")]
    pub byte_fallback: bool,
    /// A negative id means that there is no such token.
    #[prost(int32, tag = "40")]
    pub unk_id: i32,
    #[prost(int32, required, tag = "41", default = "1")]
    pub bos_id: i32,
    #[prost(int32, required, tag = "42", default = "2")]
    pub eos_id: i32,
    #[prost(string, required, tag = "45", default = "<unk>")]
    pub unk_piece: String,
    #[prost(string, required, tag = "46", default = "<s>")]
    pub bos_piece: String,
    #[prost(string, required, tag = "47", default = "</s>")]
    pub eos_piece: String,
}

#[derive(Message)]
pub struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    pub precompiled_charsmap: Vec<u8>,
    #[prost(bool, required, tag = "3", default = "true")]
    pub add_dummy_prefix: bool,
    #[prost(bool, required, tag = "4", default = "true")]
    pub remove_extra_whitespaces: bool,
    #[prost(bool, required, tag = "5", default = "true")]
    pub escape_whitespaces: bool,
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        let model = Self::decode(fs::read(path)?.as_slice()).context("it is not a SentencePiece model")?;
        ensure!(!model.pieces.is_empty(), "it has no tokens");
        Ok(model)
    }

    /// Its special tokens, as (role, text).
    pub(super) fn named_tokens(self) -> Vec<(&'static str, String)> {
        let Trainer { unk_id, bos_id, eos_id, unk_piece, bos_piece, eos_piece, .. } = self.trainer;
        let all =
            [("bos_token", bos_id, bos_piece), ("eos_token", eos_id, eos_piece), ("unk_token", unk_id, unk_piece)];
        all.into_iter().filter(|(_, id, _)| *id >= 0).map(|(role, _, text)| (role, text)).collect()
    }
}
