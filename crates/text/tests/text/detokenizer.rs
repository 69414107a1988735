use std::sync::Arc;

use serde_json::json;
use tokmill_text::testing::{EOS, IM_START, VOCAB_SIZE};
use tokmill_text::{Chat, Detokenizer, Formats, TextOptions, Tokenizer, Wanted};

use crate::{hello, random, tokenizer_with};

/// The pieces that a client would be sent, and the stop string that ended them.
fn stream(tokenizer: &Arc<Tokenizer>, tokens: &[u32], options: &TextOptions) -> (Vec<String>, Option<String>) {
    let mut detokenizer = Detokenizer::new(tokenizer.clone(), &[], options);
    let mut pieces = Vec::new();
    for &token in tokens {
        let piece = detokenizer.push(token, true);
        pieces.push(piece.text);
        if piece.stop.is_some() {
            return (pieces, piece.stop);
        }
    }
    pieces.push(detokenizer.finish());
    (pieces, None)
}

fn stopping(stops: &[&str]) -> TextOptions {
    TextOptions { stop: stops.iter().map(|stop| stop.to_string()).collect(), ..TextOptions::default() }
}

#[test]
fn a_stop_string_across_tokens_never_shows_and_a_false_start_arrives_at_the_end() {
    let tokenizer = tokenizer_with(&["red", " green", " blue", " black"], false);
    let tokens = tokenizer.encode("red green blue black", false).unwrap();
    let (pieces, stop) = stream(&tokenizer, &tokens, &stopping(&["een bl"]));
    assert_eq!((pieces.join("|").as_str(), stop.as_deref()), ("red| gr|", Some("een bl")));
    let (pieces, stop) = stream(&tokenizer, &tokens, &stopping(&["black cat"]));
    assert_eq!((pieces.join("|").as_str(), stop), ("red| green| blue| |black", None));
}

#[test]
fn the_stop_string_that_ends_first_wins_however_the_text_is_cut() {
    let tokenizer = tokenizer_with(&["aab", "éa", "bb"], false);
    let mut below = random(1);
    for _ in 0..2000 {
        let mut word = |most| (0..=below(most)).map(|_| ["a", "b", "é"][below(3)]).collect::<String>();
        let (text, stops) = (word(16), [word(5), word(4), String::new()]);
        let options = TextOptions { stop: stops.to_vec(), include_stop_str: below(2) == 0, ..TextOptions::default() };
        let matches = stops[..2].iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at, stop)));
        let expected = match matches.min() {
            Some((end, start, stop)) => (&text[..if options.include_stop_str { end } else { start }], Some(stop)),
            None => (text.as_str(), None),
        };
        let (pieces, stop) = stream(&tokenizer, &tokenizer.encode(&text, false).unwrap(), &options);
        assert_eq!((pieces.concat().as_str(), stop.as_ref()), expected, "{text:?} with {stops:?}");
    }
}

#[test]
fn a_stop_string_before_min_tokens_is_text() {
    let mut detokenizer = Detokenizer::new(tokenizer_with(&[], false), &[], &stopping(&["ab"]));
    let pieces: Vec<_> = "abcab".bytes().zip(1..).map(|(byte, n)| detokenizer.push(byte.into(), n > 2)).collect();
    assert_eq!(pieces.iter().map(|piece| piece.text.as_str()).collect::<String>(), "abc");
    assert_eq!(pieces.iter().position(|piece| piece.stop.is_some()), Some(4));
}

#[test]
fn characters_stream_whole_at_every_length() {
    let tokenizer = tokenizer_with(&[], false);
    let text = "ok 🦀 龘 ё";
    let tokens = tokenizer.encode(text, false).unwrap();
    for len in 0..=tokens.len() {
        let (pieces, _) = stream(&tokenizer, &tokens[..len], &TextOptions::default());
        assert_eq!(pieces[..len].concat(), text[..text.floor_char_boundary(len)]);
        assert_eq!(pieces.concat(), tokenizer.decode(&tokens[..len], true));
    }
}

#[test]
fn bytes_that_are_not_text_stream_as_they_decode() {
    let tokenizer = tokenizer_with(&[], false);
    assert_eq!(stream(&tokenizer, &[0xE2; 5], &TextOptions::default()).0.concat(), "\u{fffd}".repeat(5));
    let mut below = random(2);
    let choices = [0x41, 0x80, 0x9F, 0xA6, 0xC0, 0xD1, 0xE2, 0xED, 0xF0, 0xF4, 0xFF, EOS, VOCAB_SIZE as u32 + 9];
    for _ in 0..2000 {
        let tokens: Vec<_> = (0..below(10)).map(|_| choices[below(choices.len())]).collect();
        let options = TextOptions { skip_special_tokens: below(2) == 0, ..TextOptions::default() };
        let plain = tokenizer.decode(&tokens, options.skip_special_tokens);
        assert_eq!(stream(&tokenizer, &tokens, &options).0.concat(), plain);
    }
}

#[test]
fn only_the_special_tokens_that_are_kept_survive() {
    let options = TextOptions { keep: vec!["<|im_start|>".into(), "<absent>".into()], ..TextOptions::default() };
    assert_eq!(stream(&tokenizer_with(&[], false), &[IM_START, 97, EOS], &options).0.concat(), "<|im_start|>a");
}

#[test]
fn stop_strings_apply_to_the_content_and_not_to_reasoning_or_calls() {
    let tokenizer = tokenizer_with(&[], false);
    let chat = Chat { tools: vec![json!({"name": "f"})], ..hello() };
    let plan = Formats::new(None, Some("hermes"), Some("qwen3")).unwrap().plan(&chat, "", Wanted::default()).unwrap();
    let until = |stop: &str, reply: &str| {
        let options = TextOptions {
            stop: vec![stop.into()],
            keep: plan.markers.clone(),
            parser: Some(plan.parser.clone()),
            ..TextOptions::default()
        };
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), &[], &options);
        let mut text = String::new();
        for byte in reply.bytes() {
            let piece = detokenizer.push(byte.into(), true);
            text += &piece.text;
            if piece.stop.is_some() {
                break;
            }
        }
        text + &detokenizer.finish()
    };
    assert_eq!(until("Sum:", "<think>Sum: 1</think>So Sum: 1"), "<think>Sum: 1</think>So ");
    assert_eq!(until("\n", "\n<think>\na\n</think>\n\nb\nc"), "\n<think>\na\n</think>\n\nb");
    assert_eq!(until("th", "<thing>"), "<");
    assert_eq!(until("x", "<thi"), "<thi");
    assert_eq!(until("</think>", "<think>a</think>b"), "<think>a");

    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"Sum: call\"}}\n</tool_call>";
    for stop in ["Sum:", "\n", "call", "}", "<"] {
        let before = format!("So\n{call}\n{call} and");
        assert_eq!(until(stop, &format!("{before}{stop} more")), before, "{stop:?}");
    }
    assert_eq!(until("</tool_call>", call), call.replace("</tool_call>", ""));
    assert_eq!(until("no", "<tool_call> no call"), "<tool_call> ");
    assert_eq!(until("\n", "a\n"), "a");
}
