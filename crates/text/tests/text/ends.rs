//! Where a reply ends, and what else a GGUF file leaves unsaid.

use std::fs;

use tokmill_text::testing::{EOS, IM_START, TOOL_CALL};
use tokmill_text::{Tokenizer, end_tokens};

use crate::{edit, folder};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// A GGUF file with a SentencePiece vocabulary of these tokens, of which the first is its EOS.
fn gguf(architecture: &str, tokens: &[(&str, i32)], template: &str) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let key = |name: &str, kind: u32, value: Vec<u8>| [text(name), kind.to_le_bytes().into(), value].concat();
    let list =
        |kind: u32, items: Vec<u8>| [&kind.to_le_bytes()[..], &(tokens.len() as u64).to_le_bytes(), &items].concat();
    let keys = [
        key("general.architecture", 8, text(architecture)),
        key("tokenizer.ggml.model", 8, text("llama")),
        key("tokenizer.ggml.tokens", 9, list(8, tokens.iter().flat_map(|token| text(token.0)).collect())),
        key("tokenizer.ggml.token_type", 9, list(5, tokens.iter().flat_map(|token| token.1.to_le_bytes()).collect())),
        key("tokenizer.ggml.eos_token_id", 4, vec![0; 4]),
        key("tokenizer.chat_template", 8, text(template)),
    ];
    [&b"GGUF"[..], &3u32.to_le_bytes(), &0u64.to_le_bytes(), &(keys.len() as u64).to_le_bytes(), &keys.concat()]
        .concat()
}

fn gguf_ends(tokens: &[(&str, i32)], template: &str) -> Vec<String> {
    let folder = folder();
    let path = folder.path().join("model.gguf");
    fs::write(&path, gguf("llama", &[&[("<stop>", CONTROL), ("a", NORMAL)], tokens].concat(), template)).unwrap();
    let tokenizer = Tokenizer::load(&path).unwrap();
    let mut ends = end_tokens(&path, &tokenizer);
    ends.sort_unstable();
    ends.dedup();
    ends.into_iter().map(|id| tokenizer.decode(&[id], false)).collect()
}

#[test]
fn a_gguf_file_ends_where_llama_cpp_does() {
    let tokens = [("<end_of_turn>", USER_DEFINED), ("<|end|>", NORMAL), ("<|fim_pad|>", CONTROL), ("<x>", CONTROL)];
    assert_eq!(gguf_ends(&tokens, ""), ["<stop>", "<end_of_turn>", "<|end|>", "<|fim_pad|>"]);
    let harmony = [("<|end|>", CONTROL), ("<|return|>", CONTROL), ("<|call|>", CONTROL)];
    assert_eq!(gguf_ends(&harmony, ""), ["<stop>", "<|return|>", "<|call|>"]);
    assert_eq!(gguf_ends(&[("</s>", CONTROL)], ""), ["<stop>", "</s>"]);
    assert_eq!(gguf_ends(&[("</s>", USER_DEFINED)], ""), ["<stop>"]);
}

#[test]
fn a_gguf_file_ends_at_the_token_that_ends_a_turn_in_its_template() {
    let tokens = [("<go>", CONTROL), ("\n", USER_DEFINED), ("<over>", USER_DEFINED)];
    let template = "{% for m in messages %}<go>{{ m.content }}\n<over>{% endfor %}{{ eos_token }}";
    assert_eq!(gguf_ends(&tokens, template), ["<stop>", "<over>"]);
}

#[test]
fn a_folder_ends_at_the_token_that_ends_a_turn_in_its_template() {
    let ends = |template: &str| {
        let folder = folder();
        edit(&folder.path().join("tokenizer_config.json"), |config| config["chat_template"] = template.into());
        end_tokens(folder.path(), &Tokenizer::load(folder.path()).unwrap())
    };
    assert_eq!(ends("{% for m in messages %}<|im_start|>{{ m.content }} <tool_call>{% endfor %}"), [EOS, TOOL_CALL]);
    assert_eq!(ends("{% for m in messages %}<|im_start|>{{ m.content }}\n{% endfor %}"), [EOS, IM_START]);
    assert_eq!(ends("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"), [EOS]);
    assert_eq!(ends("{% if"), [EOS]);
}

#[test]
fn spaces_after_a_special_token_follow_the_familys_own_tokenizer() {
    let tokens = [("<|end|>", CONTROL), ("<s>", CONTROL), ("a", NORMAL), ("▁", NORMAL), ("▁a", NORMAL), ("\n", NORMAL)];
    let folder = folder();
    let path = folder.path().join("model.gguf");
    for (architecture, ids) in [("llama", &[4, 0, 5, 2, 1, 2][..]), ("phi3", &[4, 0, 4, 1, 4])] {
        fs::write(&path, gguf(architecture, &tokens, "")).unwrap();
        assert_eq!(Tokenizer::load(&path).unwrap().encode("a<|end|>\na<s>a", false).unwrap(), ids, "{architecture}");
    }
}
