//! SentencePiece's BPE, which joins the two neighbours that make the piece with the best score.

use anyhow::Result;
use serde_json::json;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokmill_gguf::Header;

use super::{NORMAL, Recipe, TOKENS, per_token, token};

/// Far above any piece's. It bounds the search for a piece's halves.
const MAX_PIECE_BYTES: usize = 256;

pub(super) fn recipe(header: &Header, vocab: &Vocab, kinds: &[f64]) -> Result<Recipe> {
    let adds_space = header.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let strip = json!({"type": "Strip", "content": " ", "start": u8::from(adds_space), "stop": 0});
    let decoders = json!([replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]);
    let mut steps = json!({"decoder": {"type": "Sequence", "decoders": decoders}});
    let scheme = header.get("tokenizer.ggml.metaspace.prepend_scheme")?;
    if let Some(scheme) = if adds_space { scheme } else { Some("never") } {
        steps["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    } else {
        let normalizers = json!([{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]);
        steps["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
    }

    let mut model = BPE::builder().byte_fallback(true).fuse_unk(true);
    if let Some((_, text)) = token(header, "unknown")? {
        model = model.unk_token(text.into());
    }
    Ok(Recipe { steps, model, merges: merges(header, vocab, kinds)?, adds_bos: true })
}

/// Every way to make a piece from two others, best first.
fn merges(header: &Header, vocab: &Vocab, kinds: &[f64]) -> Result<Merges> {
    let (tokens, scores) = (header.texts(TOKENS)?, per_token(header, "tokenizer.ggml.scores", 0.0)?);
    let mut merges = Vec::new();
    for (id, piece) in tokens.iter().enumerate() {
        if kinds[id] == NORMAL && piece.len() <= MAX_PIECE_BYTES {
            let halves = piece.char_indices().skip(1).map(|(cut, _)| piece.split_at(cut));
            let known = halves.filter(|(left, right)| vocab.contains_key(*left) && vocab.contains_key(*right));
            // Runs of spaces share one score. They join last, and from the left, so the longest grows first.
            let is_run = piece.chars().all(|c| c == '▁');
            merges.extend(known.map(|(left, right)| (id, is_run.then_some(usize::MAX - left.len()), left, right)));
        }
    }
    merges.sort_by(|a, b| scores[b.0].total_cmp(&scores[a.0]).then(a.1.cmp(&b.1)));
    Ok(merges.into_iter().map(|(_, _, left, right)| (left.into(), right.into())).collect())
}
