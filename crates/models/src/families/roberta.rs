//! RoBERTa and XLM-RoBERTa: BERT's layers, with positions that start after the id of the padding token.

use super::bert;
use super::family::EncoderFamily;

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "roberta",
    root: "roberta.",
    heads: &["pooler.", "lm_head.", "classifier."],
    padding: |config| Ok(Some(config.get("pad_token_id")?.unwrap_or(1))),
    classifier: |config, b, _, x| bert::first_token_head(config, b, x, ["classifier.dense", "classifier.out_proj"]),
    ..bert::FAMILY
};

pub const XLM_FAMILY: EncoderFamily = EncoderFamily { name: "xlm-roberta", ..FAMILY };
