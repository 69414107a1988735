//! Requests that would take far more memory than their size.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;
use tokmill_engine::memory::SHARED;
use tokmill_models::testing::Tiny;

use crate::harness::*;

fn is_answered_within(socket: &mut TcpStream, milliseconds: u64) -> bool {
    socket.set_read_timeout(Some(Duration::from_millis(milliseconds))).unwrap();
    let mut start = [0; 12];
    socket.read_exact(&mut start).inspect(|()| assert_eq!(&start, b"HTTP/1.1 200")).is_ok()
}

#[test]
fn large_replies_wait_for_memory_and_keep_it_until_they_are_read_while_small_ones_go_on() {
    let server = serve();
    let hold = |bytes| {
        let memory = SHARED.reservation(0);
        wait_until(|| memory.try_grow_to(bytes).is_ok());
        memory
    };
    let _large = hold(160 << 20);
    let medium = hold(48 << 20);
    let scored = json!({"prompt": vec![vec![7; 20]; 100], "n": 4, "prompt_logprobs": 20, "max_tokens": 0});
    let long_and_short = [vec![vec![7; 1000]], vec![vec![7; 20]; 200]].concat();
    let generated = with(&ramble(20), json!({"n": 100, "logprobs": 20}));
    let long_text = json!({"tokens": vec![tokmill_text::testing::IM_START; 50_000]});
    let mut waiting = [
        server.open(COMPLETIONS, &scored),
        server.open(COMPLETIONS, &with(&scored, json!({"prompt": long_and_short, "n": 1, "stream": true}))),
        server.open(COMPLETIONS, &generated),
        server.open("/detokenize", &long_text),
        server.open("/tokenize", &json!({"prompt": "a ".repeat(200_000), "return_token_strs": true})),
    ];
    server.ok(COMPLETIONS, &with(&ramble(300), json!({"logprobs": 20, "prompt_logprobs": 20})));
    assert_eq!(server.post("/tokenize", &json!({"prompt": "a".repeat(100_000)})).status, 503);
    assert!(!waiting.iter_mut().any(|socket| is_answered_within(socket, 100)));

    drop(medium);
    assert!(waiting.iter_mut().all(|socket| is_answered_within(socket, 60_000)));
    assert!(SHARED.reservation(0).try_grow_to(48 << 20).is_err());
    drop(waiting);
    hold(48 << 20);
}

#[test]
fn a_long_text_is_tokenized_in_pieces_and_an_endless_word_is_refused() {
    let server = serve_with(|settings| {
        Tiny { layers: 1, context: 65_536, ..Tiny::default() }.write(settings.folder.path()).unwrap();
        tokmill_text::testing::write_tokenizer(settings.folder.path()).unwrap();
    });
    let words = "a".repeat(999) + " ";
    assert_eq!(server.ok("/tokenize", &json!({"prompt": words.repeat(1600)}))["count"], 1_600_001);
    let answer = server.post("/tokenize", &json!({"prompt": "a".repeat(600_000)}));
    assert!(answer.status == 400 && answer.text.contains("no break between words"), "{}", answer.text);
}
