//! `run-batch`.

use serde_json::{Value, json};

use crate::harness::*;

const RUN: &str = "run-batch -i in -o out --model tiny --platform cpu --max-num-seqs 2";

fn line(custom_id: &str, url: &str, changes: Value) -> String {
    let body =
        json!({"model": "tiny", "prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8});
    json!({"custom_id": custom_id, "method": "POST", "url": url, "body": with(&body, changes)}).to_string() + "\n"
}

fn saying(text: &str) -> String {
    line(text, COMPLETIONS, json!({"guided_choice": [text]}))
}

fn results(scratch: &Scratch) -> Vec<Value> {
    let Outcome { code, err, .. } = scratch.run(RUN);
    assert_eq!(code, Some(0), "{err}");
    scratch.read("out").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_bad_line_fails_alone_with_its_number() {
    let scratch = Scratch::new();
    let input = [
        line("chat", CHAT, json!({"guided_choice": ["yes"]})).into_bytes(),
        b"\n{not json\n\xff\n".into(),
        line("url", "/v1/embeddings", json!({})).into(),
        line("field", CHAT, json!({"top_p": 2})).into(),
        line("chat", CHAT, json!({})).into(),
        line("stream", CHAT, json!({"stream": true})).into(),
        b"{\"custom_id\": \"bare\"}\n".into(),
        saying("last").into(),
    ];
    scratch.write("in", input.concat());
    for results in [results(&scratch), results(&scratch)] {
        let custom_ids: Value = results.iter().map(|result| result["custom_id"].clone()).collect();
        assert_eq!(custom_ids, json!(["chat", null, null, "url", "field", "chat", "stream", "bare", "last"]));
        assert_eq!(
            (&results[0]["response"]["body"]["choices"][0]["message"]["content"], &results[0]["error"]),
            (&json!("yes"), &json!(null))
        );
        assert_eq!(results[8]["response"]["status_code"], 200);
        for (result, number) in results[1..8].iter().zip(3..) {
            assert_eq!(result["response"]["status_code"], 400);
            assert!(result["error"]["message"].as_str().unwrap().starts_with(&format!("line {number}: ")), "{result}");
        }
    }
}

#[test]
fn a_file_with_a_byte_order_mark_crlf_and_blank_lines_reads_like_a_clean_one() {
    let scratch = Scratch::new();
    scratch.write("in", format!("\u{feff}{}\n \n{}", saying("é"), saying("b").trim_end()).replace('\n', "\r\n"));
    let saved = results(&scratch);
    assert_eq!(joined(&saved, "/response/body/choices/0/text"), "éb");
    scratch.write("in", saying("é") + &saying("b"));
    assert_eq!(results(&scratch), saved, "nothing is answered again");

    scratch.write("in", "\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert!(scratch.run(RUN).err.contains("save it as UTF-8"));
    scratch.write("in", format!("[\n{},{}]", saying("é"), saying("b")));
    assert!(scratch.run(RUN).err.contains("one JSON array"));
}

#[test]
fn a_rerun_after_a_kill_keeps_what_was_done_and_finishes_the_rest_in_order() {
    let scratch = Scratch::new();
    let long = |index: usize| {
        line(&index.to_string(), COMPLETIONS, json!({"max_tokens": 400 - index % 2 * 200, "ignore_eos": true}))
    };
    scratch.write("in", (0..30).map(long).collect::<String>());
    let process = Process(scratch.command(RUN).spawn().unwrap());
    wait_until(|| scratch.read("out").matches('\n').count() >= 3);
    drop(process);
    // As if the kill had come in the middle of a write.
    let done = scratch.read("out");
    scratch.write("out", &done[..done.len() - 10]);

    let results = results(&scratch);
    let custom_ids: Value = results.iter().map(|result| result["custom_id"].clone()).collect();
    assert_eq!(custom_ids, (0..30).map(|index| index.to_string()).collect::<Value>());
    let finished = scratch.read("out");
    assert!(done.lines().rev().skip(1).all(|line| finished.contains(line)));
}

#[test]
fn an_edited_request_is_answered_again_and_no_other() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a") + &saying("b"));
    let before = results(&scratch);
    scratch.write("in", line("a", COMPLETIONS, json!({"guided_choice": ["c"]})) + &saying("b"));
    let after = results(&scratch);
    assert_eq!((joined(&after, "/response/body/choices/0/text").as_str(), &after[1]), ("cb", &before[1]));
}

#[test]
fn an_output_file_that_holds_anything_else_is_left_alone() {
    let scratch = Scratch::new();
    scratch.write("in", saying("earlier"));
    results(&scratch);
    scratch.write("in", saying("later"));
    for contents in [scratch.read("out"), saying("later"), "notes without a line end".into()] {
        scratch.write("out", &contents);
        let Outcome { code, err, .. } = scratch.run(RUN);
        assert!(code == Some(1) && err.contains("name another output file"), "{err}");
        assert_eq!(scratch.read("out"), contents);
    }
}
