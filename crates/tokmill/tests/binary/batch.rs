//! `run-batch`.

use std::fs::{self, File};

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

/// A greedy reply with its logprobs, so that almost any change to the model shows in it.
fn greedy(custom_id: &str) -> String {
    line(custom_id, CHAT, json!({"model": null, "temperature": 0, "logprobs": true, "ignore_eos": true}))
}

fn long(index: usize) -> String {
    line(&index.to_string(), COMPLETIONS, json!({"max_tokens": 400 - index % 2 * 200, "ignore_eos": true}))
}

fn parsed(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Standard error of a run in which no line fails.
fn succeed(scratch: &Scratch, flags: &str) -> String {
    let Outcome { code, err, .. } = scratch.run(&format!("{RUN} {flags}"));
    assert_eq!(code, Some(0), "{flags}: {err}");
    err
}

fn results(scratch: &Scratch) -> Vec<Value> {
    succeed(scratch, "");
    parsed(&scratch.read("out"))
}

/// The same for a run in which some do.
fn results_with_failures(scratch: &Scratch) -> Vec<Value> {
    let Outcome { code, err, .. } = scratch.run(RUN);
    assert!(code == Some(1) && err.trim_end().ends_with("failed"), "{err}");
    parsed(&scratch.read("out"))
}

fn assert_answered_again(scratch: &Scratch, flags: &str, reason: &str) {
    let before = scratch.read("out");
    let err = succeed(scratch, flags);
    assert!(err.contains("1 answered, 0 kept") && err.contains(reason), "{flags}: {err}");
    assert!(scratch.read("out") != before && scratch.read("out.superseded").contains(&before), "{flags}");
}

fn assert_kept(scratch: &Scratch, flags: &str) {
    let before = scratch.read("out");
    let err = succeed(scratch, flags);
    assert_eq!(scratch.read("out"), before, "{flags}: {err}");
}

/// Changes one number of one tensor, and leaves the file's size and time as they were.
fn change_a_weight(scratch: &Scratch) {
    let path = scratch.path("tiny/model.safetensors");
    let modified = fs::metadata(&path).unwrap().modified().unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let low_byte = bytes.len() - 4;
    bytes[low_byte] ^= 1;
    fs::write(&path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
}

/// A run in which no file can grow past `blocks` of 512 bytes, as on a full disk.
#[cfg(unix)]
fn run_on_a_full_disk(scratch: &Scratch, flags: &str, blocks: usize) -> String {
    let script = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" {RUN} {flags}");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_tokmill")]).current_dir(scratch.path(""));
    let output = shell.env("TOKMILL_CPU_THREADS", "1").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_bad_line_fails_alone_with_its_number_and_the_exit_status_says_so() {
    let scratch = Scratch::new();
    let input = [
        line("chat", CHAT, json!({"guided_choice": ["yes"]})).into_bytes(),
        b"\n{not json\n\xff\n".into(),
        line("url", "/v1/moderations", json!({})).into(),
        line("field", CHAT, json!({"top_p": 2})).into(),
        line("chat", CHAT, json!({})).into(),
        line("stream", CHAT, json!({"stream": true})).into(),
        b"{\"custom_id\": \"bare\"}\n".into(),
        saying("last").into(),
    ];
    scratch.write("in", input.concat());
    for results in [results_with_failures(&scratch), results_with_failures(&scratch)] {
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

    scratch.write("in", scratch.read("in").replace('\n', "\r"));
    assert_eq!(results(&scratch), saved);

    scratch.write("in", "\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert!(scratch.run(RUN).err.contains("save it as UTF-8"));
    scratch.write("in", format!("[\n{},{}]", saying("é"), saying("b")));
    assert!(scratch.run(RUN).err.contains("one JSON array"));
}

#[test]
fn a_rerun_after_a_kill_keeps_what_was_done_and_finishes_the_rest_in_order() {
    let scratch = Scratch::new();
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
    let on_one_line = scratch.read("out").repeat(2).replace('\n', "\r");
    for contents in [scratch.read("out"), on_one_line, saying("later"), "notes without a line end".into()] {
        scratch.write("out", &contents);
        let Outcome { code, err, .. } = scratch.run(RUN);
        assert!(code == Some(1) && err.contains("name another output file"), "{err}");
        assert_eq!(scratch.read("out"), contents);
    }
}

#[test]
fn a_result_has_openais_keys_and_no_others() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a"));
    let result = results(&scratch).remove(0);
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(keys(&result), ["id", "custom_id", "response", "error"]);
    assert_eq!(keys(&result["response"]), ["status_code", "request_id", "body"]);
}

#[test]
fn a_change_to_any_file_of_the_model_is_answered_again() {
    let scratch = Scratch::new();
    scratch.write("in", greedy("a"));
    succeed(&scratch, "");
    change_a_weight(&scratch);
    assert_answered_again(&scratch, "", "the weights have changed");
    for (file, contents) in [
        ("tiny/config.json", scratch.read("tiny/config.json").replace("1e-6", "1e-2")),
        ("tiny/tokenizer.json", scratch.read("tiny/tokenizer.json") + " "),
        ("tiny/generation_config.json", r#"{"repetition_penalty": 1.5}"#.into()),
        ("tiny/chat_template.jinja", "{{ messages[0].content }}".into()),
    ] {
        scratch.write(file, contents);
        assert_answered_again(&scratch, "", "config, tokenizer or template");
    }
}

#[test]
fn a_flag_that_shapes_answers_or_a_file_that_it_names_is_answered_again() {
    let scratch = Scratch::new();
    scratch.write("in", greedy("a"));
    succeed(&scratch, "");
    for flags in ["-q int8", "--logprobs-mode processed_logprobs", "--max-model-len 100"] {
        assert_answered_again(&scratch, flags, "a flag that shapes answers");
    }
    for template in ["{{ messages[0].content }}", "{{ messages[0].content }}?"] {
        scratch.write("template", template);
        assert_answered_again(&scratch, "--chat-template template", "a file that it names");
    }
    let policy = scratch.run("sparse show quest").out;
    for policy in [policy.clone(), policy + "\n// Edited."] {
        scratch.write("policy.rhai", policy);
        assert_answered_again(&scratch, "--policy policy.rhai --sparse-dense-layers none", "a file that it names");
    }
}

#[test]
fn a_rerun_under_another_name_gives_what_a_fresh_run_would() {
    let scratch = Scratch::new();
    scratch.write("in", greedy("a"));
    succeed(&scratch, "--served-model-name old");
    for (flags, name) in [("", "tiny"), ("--served-model-name new", "new"), ("--model ./tiny", "./tiny")] {
        assert_answered_again(&scratch, flags, "the model's name");
        assert_eq!(parsed(&scratch.read("out"))[0]["response"]["body"]["model"], name);
    }

    scratch.write("in", line("a", CHAT, json!({"model": "alias"})));
    succeed(&scratch, "--served-model-name tiny alias");
    assert_kept(&scratch, "--served-model-name tiny alias");
    assert_eq!(results_with_failures(&scratch)[0]["response"]["status_code"], 404);
}

#[test]
fn what_changes_no_answer_costs_no_rerun() {
    let scratch = Scratch::new();
    scratch.write("in", greedy("a"));
    succeed(&scratch, "");
    let flags = "--max-num-seqs 3 --max-num-batched-tokens 64 --no-enable-prefix-caching --num-gpu-blocks-override 8 \
                 --speculative-config {\"num_speculative_tokens\":0} --kv-cache-dtype auto --served-model-name tiny b \
                 --log-level debug --enforce-eager";
    assert_kept(&scratch, flags);

    fs::create_dir(scratch.path("copy")).unwrap();
    for file in fs::read_dir(scratch.path("tiny")).unwrap().map(Result::unwrap) {
        fs::write(scratch.path("copy").join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    scratch.write("copy/README.md", "Notes");
    scratch.write("in", greedy("a").replace("\":", "\": ").replace("Hi", "\\u0048i"));
    assert_kept(&scratch, "--model copy --served-model-name tiny");
    assert!(!scratch.path("out.superseded").exists());
}

#[test]
fn an_answer_that_a_small_kv_pool_cut_short_is_answered_again_with_a_larger_one() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a") + &long(1));
    succeed(&scratch, "--num-gpu-blocks-override 4");
    let before = parsed(&scratch.read("out"));
    let after = results(&scratch);
    let tokens = |results: &[Value]| results[1]["response"]["body"]["usage"]["total_tokens"].clone();
    assert_eq!([tokens(&before), tokens(&after)], [64, 203]);
    assert_eq!(after[0], before[0]);
}

#[test]
fn an_edited_line_that_now_fails_loses_no_answer() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a") + &saying("b"));
    let before = results(&scratch);
    for edited in [line("a", COMPLETIONS, json!({"top_p": 2})), "{not json\n".into()] {
        scratch.write("in", edited + &saying("b"));
        let failed = results_with_failures(&scratch);
        assert!(failed[0]["error"].is_object() && failed[1] == before[1]);
        assert_eq!(parsed(&scratch.read("out.superseded")), before[..1]);

        scratch.write("in", saying("a") + &saying("b"));
        assert_eq!(results(&scratch), before);
    }
}

#[test]
fn reordered_lines_keep_their_answers_and_a_removed_one_is_refused() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a") + &saying("b"));
    let mut before = results(&scratch);
    before.reverse();
    scratch.write("in", saying("b") + &saying("a"));
    assert_eq!(results(&scratch), before);

    scratch.write("in", saying("b"));
    assert!(scratch.run(RUN).err.contains(r#"its line 2 answers "a", which is not in the input"#));
    assert_eq!(parsed(&scratch.read("out")), before);
}

#[test]
fn another_model_that_stops_half_way_leaves_no_old_answer_in_the_output_and_loses_none() {
    let scratch = Scratch::new();
    scratch.write("in", (0..12).map(long).collect::<String>());
    succeed(&scratch, "");
    let before = scratch.read("out");

    let weights = fs::read(scratch.path("tiny/model.safetensors")).unwrap();
    scratch.write("tiny/model.safetensors", &weights[..100]);
    assert_eq!((scratch.run(RUN).code, scratch.read("out")), (Some(1), before.clone()));
    scratch.write("tiny/model.safetensors", &weights);

    change_a_weight(&scratch);
    let process = Process(scratch.command(RUN).spawn().unwrap());
    wait_until(|| !before.starts_with(&scratch.read("out")));
    drop(process);
    let left = String::from_utf8_lossy(&fs::read(scratch.path("out")).unwrap()).into_owned();
    assert!(before.lines().all(|line| !left.contains(line)));
    assert_eq!(scratch.read("out.superseded"), before);

    change_a_weight(&scratch);
    assert!(succeed(&scratch, "").contains("0 answered, 12 kept"));
    assert_eq!(scratch.read("out"), before);
}

#[cfg(unix)]
#[test]
fn a_full_disk_loses_no_answer() {
    let scratch = Scratch::new();
    scratch.write("in", ["a", "b", "c", "d", "e", "f"].map(saying).concat());
    // While appending.
    assert!(run_on_a_full_disk(&scratch, "", 3).contains("cannot write to"));
    let first = scratch.read("out").lines().next().unwrap().to_string();
    assert_eq!(joined(&results(&scratch), "/response/body/choices/0/text"), "abcdef");
    let before = scratch.read("out");
    assert!(before.contains(&first));

    // While putting the file in order, and while setting its answers aside.
    assert!(run_on_a_full_disk(&scratch, "", 3).contains("left as it was"));
    assert!(run_on_a_full_disk(&scratch, "--seed 1", 3).contains("out.superseded"));
    assert_eq!(scratch.read("out"), before);
    succeed(&scratch, "--seed 1");
    assert_eq!(scratch.read("out.superseded"), before);
}

#[test]
fn an_output_that_is_in_use_or_is_the_input_is_refused() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a"));
    fs::hard_link(scratch.path("in"), scratch.path("link")).unwrap();
    for flags in ["-o in", "-o ./link"] {
        assert!(scratch.run(&format!("{RUN} {flags}")).err.contains("it is the input file"));
    }
    assert_eq!(scratch.read("in"), saying("a"));

    // The lock must outlast the replacement of the file, which a change of flags brings about.
    succeed(&scratch, "");
    scratch.write("in", saying("a") + &(0..2000).map(long).collect::<String>());
    let _first = Process(scratch.command(&format!("{RUN} --seed 1")).spawn().unwrap());
    wait_until(|| scratch.read("out").matches('\n').count() >= 2);
    assert!(scratch.run(RUN).err.contains("another run is writing it"));
}

#[test]
fn under_a_seed_each_line_has_its_own_however_the_runs_divide_them() {
    let scratch = Scratch::new();
    let sampled = |custom_id| line(custom_id, COMPLETIONS, json!({"max_tokens": 30, "ignore_eos": true}));
    let texts = |input: String| {
        scratch.write("in", input);
        succeed(&scratch, "--seed 7");
        let text = |result: &Value| result["response"]["body"]["choices"][0]["text"].clone();
        parsed(&scratch.read("out")).iter().map(text).collect::<Vec<_>>()
    };
    texts(sampled("b"));
    let resumed = texts(sampled("a") + &sampled("b"));
    fs::remove_file(scratch.path("out")).unwrap();
    assert_eq!(texts(sampled("a") + &sampled("b")), resumed);
    assert_ne!(resumed[0], resumed[1]);
}

#[test]
fn an_output_that_an_editor_saved_again_resumes() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a") + &saying("b"));
    let before = results(&scratch);
    let saved = scratch.read("out").trim_end().replace("\":", "\": ").replace('\n', "\r\n\r\n");
    scratch.write("out", format!("\u{feff}{saved}"));
    scratch.write("in", saying("a") + &saying("b") + &saying("c"));
    assert_eq!(results(&scratch)[..2], before);
}

#[test]
fn an_output_of_a_later_release_is_left_alone() {
    let scratch = Scratch::new();
    scratch.write("in", saying("a"));
    succeed(&scratch, "");
    let later = scratch.read("out").replace("batch_req_v2_", "batch_req_v3_");
    scratch.write("out", &later);
    assert!(scratch.run(RUN).err.contains("a later release wrote it"));
    assert_eq!(scratch.read("out"), later);
}

/// Release 0.1.0 wrote this output, with SmolLM2-135M-Instruct in a folder named `tiny`, for all of the input but its
/// last line. Never write it again: it stands for what users have stored.
const VERSION_1: [&str; 2] = [include_str!("batch-v1/input.jsonl"), include_str!("batch-v1/output.jsonl")];

#[test]
fn an_output_of_version_1_opens_whole_and_resumes_and_never_passes_as_checked() {
    let scratch = Scratch::new();
    let [input, output] = VERSION_1;
    scratch.write("in", input);
    scratch.write("out", output);
    let answers: Vec<_> = output.lines().filter(|line| line.ends_with(r#""error":null}"#)).collect();
    assert_eq!(answers.len(), 4);
    for summary in ["1 answered, 4 kept", "0 answered, 5 kept"] {
        let Outcome { err, .. } = scratch.run(RUN);
        assert!(err.contains("weights and flags cannot be checked: 4") && err.contains(summary), "{err}");
        assert_eq!(scratch.read("out").lines().take(4).collect::<Vec<_>>(), answers);
    }

    // The answer that was added shows that the weights have changed since.
    change_a_weight(&scratch);
    let Outcome { err, .. } = scratch.run(RUN);
    assert!(err.contains("5 answered, 0 kept") && !err.contains("cannot be checked"), "{err}");
    assert_eq!(scratch.read("out.superseded").lines().take(4).collect::<Vec<_>>(), answers);
}

#[test]
fn an_edited_request_of_version_1_is_answered_again() {
    let scratch = Scratch::new();
    scratch.write("in", VERSION_1[0].replace("capital of France", "capital of Spain"));
    scratch.write("out", VERSION_1[1]);
    assert!(scratch.run(RUN).err.contains("2 answered, 3 kept"));
    assert_eq!(scratch.read("out.superseded").lines().count(), 1);
}
