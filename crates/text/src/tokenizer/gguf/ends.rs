//! The tokens that end a sequence. A GGUF file has one key for each kind of end, where a checkpoint has a list, so
//! llama.cpp knows the others by their text. These are the same.

use anyhow::Result;
use tokmill_gguf::Header;
use tokmill_program::TokenId;

use crate::config::gguf::{TOKENS, token};
use crate::config::sentencepiece::CONTROL;

const ENDS: [&str; 21] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
    "[e~[",
];

/// The roles that end a sequence, each with the texts that stand in for its key. The last three end the code that a
/// model fills in.
const ROLES: [(&str, &[&str]); 6] = [
    ("eos", &[]),
    ("eot", &[]),
    ("eom", &[]),
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>"]),
];

/// In a vocabulary with both tokens of one of these pairs, `<|end|>` only ends one part of a reply.
const REPLIES_IN_PARTS: [[&str; 2]; 2] = [["<|return|>", "<|call|>"], ["<|calls|>", "<|flush|>"]];

pub fn find(header: &Header, kinds: &[i32]) -> Result<Vec<TokenId>> {
    let tokens = header.texts(TOKENS)?;
    let named = |names: &'static [&str]| (0..).zip(tokens).filter(|(_, text)| names.contains(&text.as_str()));

    let mut ends: Vec<(TokenId, &String)> = named(&ENDS).collect();
    let has = |name: &&str| ends.iter().any(|(_, text)| text == name);
    if REPLIES_IN_PARTS.iter().any(|pair| pair.iter().all(has)) {
        ends.retain(|(_, text)| *text != "<|end|>");
    }
    // To Qwen and Gemma this is a tag of HTML, which must not end a reply.
    ends.extend(named(&["</s>"]).filter(|&(id, _)| kinds[id as usize] == CONTROL));

    let mut ids: Vec<_> = ends.into_iter().map(|(id, _)| id).collect();
    for (role, names) in ROLES {
        let keyed = token(header, role)?.map(|(id, _)| id);
        ids.extend(keyed.or_else(|| named(names).next().map(|(id, _)| id)));
    }
    Ok(ids)
}
