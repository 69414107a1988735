//! A server's standard error, when its reader is absent, late or gone.

use std::io::{BufRead, BufReader, Read};
use std::process::{ChildStderr, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

/// Each logs 20 KB, so together they overflow both the pipe and the queue.
const REQUESTS: u64 = 100;

/// Its log has been read up to the line that gives its address.
fn serve(scratch: &Scratch) -> (Process, Client, BufReader<ChildStderr>) {
    let mut command = scratch.command("serve tiny --platform cpu --port 0 --log-format json");
    let mut process = Process(command.stderr(Stdio::piped()).spawn().unwrap());
    let mut log = BufReader::new(process.0.stderr.take().unwrap());
    let address =
        log.by_ref().lines().find_map(|line| line.unwrap().split_once("http://")?.1.split('"').next()?.parse().ok());
    (process, Client(address.unwrap()), log)
}

fn flood(client: &Client) {
    for _ in 0..REQUESTS {
        assert_eq!(client.get(&format!("/{}", "x".repeat(20_000))).status, 404);
    }
    client.ok(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 1}));
}

#[test]
fn a_server_whose_log_nobody_reads_serves_and_stops() {
    let scratch = Scratch::new();
    for close in [false, true] {
        let (mut process, client, log) = serve(&scratch);
        let _unread = (!close).then_some(log);
        flood(&client);
        process.terminate();
        assert_eq!(process.exit_code(), Some(0));
    }
}

#[test]
fn a_late_reader_gets_the_count_of_dropped_lines_and_the_last_ones() {
    let scratch = Scratch::new();
    let (process, client, mut log) = serve(&scratch);
    flood(&client);
    process.terminate();
    let mut text = String::new();
    log.read_to_string(&mut text).unwrap();
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let written = lines.iter().filter(|line| line["status"] == 404).count() as u64;
    let dropped: u64 = lines.iter().filter_map(|line| line["dropped"].as_u64()).sum();
    assert!(dropped > 0 && written + dropped == REQUESTS, "{written} were written and {dropped} dropped");
    assert!(lines.iter().any(|line| line["message"] == "stopping: waiting for open requests"));
}

#[test]
fn a_users_text_cannot_forge_a_log_line() {
    let scratch = Scratch::new();
    let (mut process, client) = scratch.serve("--speculative-config {\"method\":\"a\\nFORGED\"}");
    client.ok(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 1, "request_id": "a\nFORGED\u{1b}[2J\u{2028}"}));
    process.terminate();
    process.exit_code();
    let log = scratch.read("stderr");
    assert_eq!(log.matches(r"a\nFORGED").count(), 2, "{log}");
    assert!(!log.contains(['\u{1b}', '\u{2028}']), "{log}");
}
