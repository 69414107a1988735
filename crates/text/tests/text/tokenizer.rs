use std::fs;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tokmill_text::testing::{BOS, EOS, IM_START, VOCAB_SIZE};
use tokmill_text::{ChatTemplate, Detokenizer, TextOptions, Tokenizer};

use crate::{assert_error, edit, folder, hello, tokenizer_with};

#[test]
fn byte_level_tokens_are_their_bytes() {
    let tokenizer = tokenizer_with(&["é!"], false);
    for byte in 0..=u8::MAX {
        assert_eq!(tokenizer.token_bytes(byte.into()), [byte]);
    }
    assert_eq!(tokenizer.encode("🦀", false).unwrap(), [240, 159, 166, 128]);
    assert_eq!(tokenizer.token_bytes(VOCAB_SIZE as u32), "é!".as_bytes());
    assert_eq!(tokenizer.vocab_size(), VOCAB_SIZE + 1);
    assert_eq!(tokenizer.token_bytes(u32::MAX), b"");
}

#[test]
fn a_tokenizer_that_adds_bos_and_a_template_that_prints_it_give_one() {
    let folder = folder();
    let tokenizer = Tokenizer::load(folder.path()).unwrap();
    let prompt = ChatTemplate::load(folder.path(), None).unwrap().unwrap().render(&hello()).unwrap();
    assert_eq!(prompt, "<s><|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n");
    for add_special_tokens in [false, true] {
        assert_eq!(tokenizer.encode(&prompt, add_special_tokens).unwrap()[..2], [BOS, IM_START]);
    }
    assert_eq!(tokenizer.encode("a", true).unwrap(), [BOS, 97]);
    assert_eq!(tokenizer.encode("<s><s>", false).unwrap(), [BOS, BOS]);
}

#[test]
fn special_tokens_are_found_as_objects_and_in_their_own_file() {
    let folder = folder();
    let config = folder.path().join("tokenizer_config.json");
    edit(&config, |config| config["eos_token"] = json!({"__type": "AddedToken", "content": "<|im_end|>"}));
    assert_eq!(Tokenizer::load(folder.path()).unwrap().eos(), Some(EOS));

    edit(&config, |config| config["eos_token"] = Value::Null);
    assert_eq!(Tokenizer::load(folder.path()).unwrap().eos(), None);
    let map = "\u{feff}{\"eos_token\": {\"content\": \"<|im_end|>\"}}\r\n";
    fs::write(folder.path().join("special_tokens_map.json"), map).unwrap();
    assert_eq!(Tokenizer::load(folder.path()).unwrap().eos(), Some(EOS));
    let template = ChatTemplate::load(folder.path(), Some("{{ eos_token }}")).unwrap().unwrap();
    assert_eq!(template.render(&hello()).unwrap(), "<|im_end|>");
}

#[test]
fn truncation_and_padding_left_in_the_file_are_ignored() {
    let folder = folder();
    edit(&folder.path().join("tokenizer.json"), |file| {
        file["truncation"] = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
        file["padding"] = json!({
            "strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "x",
        });
    });
    assert_eq!(Tokenizer::load(folder.path()).unwrap().encode("abc", false).unwrap(), [97, 98, 99]);
}

#[test]
fn a_bad_file_is_named() {
    let folder = folder();
    let path = folder.path().join("tokenizer.json");
    edit(&path, |file| file["model"]["vocab"]["far"] = 4_000_000_000_u32.into());
    assert_error(Tokenizer::load(folder.path()), "has the id 4000000000");
    edit(&path, |file| file["decoder"] = json!({"type": "BPEDecoder", "suffix": "</w>"}));
    assert_error(Tokenizer::load(folder.path()), "tokenizer.json: its decoder \"BPEDecoder\" is not supported");
    fs::write(&path, "{\"version\":").unwrap();
    assert_error(Tokenizer::load(folder.path()), "tokenizer.json: EOF");
    fs::remove_file(&path).unwrap();
    assert_error(
        Tokenizer::load(folder.path()),
        "has no tokenizer.json, tekken.json, tokenizer.model, vocab.txt, or vocab.json",
    );
    fs::write(folder.path().join("tokenizer_config.json"), "[]").unwrap();
    assert_error(Tokenizer::load(folder.path()), "tokenizer_config.json is not a JSON object");
}

/// Laid out as Llama 2's and Mistral's are.
pub fn sentencepiece() -> Value {
    let words = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(["▁", "a", "▁a", "<s>"].map(String::from));
    let vocab: Map<_, _> = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
    json!({
        "version": "1.0",
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [["▁", "a"]]},
    })
}

#[test]
pub fn sentencepiece_drops_its_own_space_only_at_the_start_of_a_text() {
    let folder = folder();
    fs::write(folder.path().join("tokenizer.json"), sentencepiece().to_string()).unwrap();
    let tokenizer = Arc::new(Tokenizer::load(folder.path()).unwrap());
    let tokens = tokenizer.encode("a a\n🦀", false).unwrap();
    assert_eq!(tokens, [258, 258, 10, 240, 159, 166, 128]);
    assert_eq!(tokenizer.token_bytes(258), b" a");
    assert_eq!(tokenizer.decode(&tokens, true), "a a\n🦀");

    let bos = tokenizer.token_id("<s>").unwrap();
    for (prompt, expected) in [(&[bos][..], "a a\n🦀"), (&[bos, 257], " a a\n🦀")] {
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), prompt, &TextOptions::default());
        assert_eq!(tokens.iter().map(|&token| detokenizer.push(token, true).text).collect::<String>(), expected);
    }
}
