//! Clients that vanish or stall, a full queue, a broken device, and stopping.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::*;

fn wait_for_open(server: &Client, choices: usize) {
    wait_until(|| server.metric("num_requests_running") + server.metric("num_requests_waiting") == choices as f64);
}

fn rest_of(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_hang_up_cancels_streamed_plain_queued_and_forked_requests() {
    let server = serve_with(|settings| settings.engine.max_num_seqs = Some(3));
    server.rig.set(Mode::Hang);
    let kinds = [json!({"stream": true}), json!({}), json!({"n": 2}), json!({"n": 2, "stream": true}), json!({})];
    let sockets = kinds.map(|changes| server.open(CHAT, &with(&ramble(900), changes)));
    wait_for_open(&server, 7);
    drop(sockets);
    wait_until(|| server.get("/metrics").text.contains(r#"finished_reason="abort"} 7"#));
    server.rig.set(Mode::Work);
    server.wait_until_idle();
    assert!(server.metric("generation_tokens_total") < 20.0);
}

#[test]
fn a_client_that_stops_reading_is_dropped_at_the_deadline_while_others_go_on() {
    let server = serve_with(|settings| settings.server.write_deadline = Duration::from_millis(200));
    // Each choice's first chunk prints the whole prompt, which soon fills the socket.
    let flood = json!({"stream": true, "prompt": vec![65; 200], "echo": true, "logprobs": 20, "n": 128});
    let stalled = server.open(COMPLETIONS, &with(&ramble(4), flood));
    assert_eq!(server.ok(COMPLETIONS, &ramble(4))["usage"]["completion_tokens"], 4);
    wait_until(|| server.metric("request_success_total") == 129.0);
    server.wait_until_idle();
    assert!(!rest_of(stalled).contains("[DONE]"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_client_that_reads_slowly_gets_all_of_its_stream() {
    const DEADLINE: Duration = Duration::from_secs(2);
    let server = serve_with(|it| (it.server.write_deadline, it.engine.max_unread_bytes) = (DEADLINE, 4096));
    // Several megabytes, which is more than the kernel would take.
    let flood = json!({"stream": true, "prompt": vec![65; 80], "echo": true, "logprobs": 20, "n": 128});
    let mut socket = server.open(COMPLETIONS, &with(&ramble(2), flood));
    socket.read_exact(&mut [0]).unwrap();
    let began = Instant::now();
    while began.elapsed() < 2 * DEADLINE {
        socket.read_exact(&mut [0; 16 << 10]).unwrap();
        thread::sleep(Duration::from_millis(60));
    }
    let mut rest = Vec::new();
    socket.read_to_end(&mut rest).unwrap();
    let rest = String::from_utf8_lossy(&rest);
    assert!(rest.contains("[DONE]") && !rest.contains(r#"{"error""#));
    assert!(server.get("/metrics").text.contains(r#"finished_reason="length"} 128"#));
}

/// Sends the head of a completion of `bytes`, and the start of its body. Spaces and a brace end it.
fn begin_upload(server: &Client, bytes: usize) -> TcpStream {
    let (mut socket, start) = (TcpStream::connect(server.0).unwrap(), r#"{"prompt": "x", "max_tokens": 1"#);
    let length = start.len() + bytes;
    write!(socket, "POST {COMPLETIONS} HTTP/1.1\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{start}")
        .unwrap();
    socket
}

#[test]
fn an_upload_may_be_slow_but_not_stop() {
    let server = serve_with(|settings| settings.server.read_deadline = Duration::from_secs(2));
    let (stopped, mut slow) = (begin_upload(&server, 31), begin_upload(&server, 31));
    for _ in 0..30 {
        slow.write_all(b" ").unwrap();
        thread::sleep(Duration::from_millis(100));
    }
    slow.write_all(b"}").unwrap();
    assert!(rest_of(slow).starts_with("HTTP/1.1 200"));
    assert!(rest_of(stopped).starts_with("HTTP/1.1 408"));
}

#[test]
fn uploads_that_stall_hold_up_no_other() {
    let server = serve_with(|settings| settings.server.read_deadline = Duration::from_secs(3600));
    let padding = " ".repeat(3 << 19);
    let mut stalled = [(); 8].map(|()| begin_upload(&server, 8 << 20));
    stalled.iter_mut().for_each(|socket| socket.write_all(padding.as_bytes()).unwrap());
    server.ok(COMPLETIONS, &with(&ramble(1), json!({"user": padding})));
}

#[test]
fn a_full_queue_answers_503_with_retry_after_and_recovers() {
    let server = serve_with(|settings| (settings.engine.max_num_seqs, settings.engine.max_waiting) = (Some(1), 1));
    server.rig.set(Mode::Hang);
    let sockets = [(); 2].map(|()| server.open(COMPLETIONS, &ramble(2)));
    wait_for_open(&server, 2);
    let refused = server.post(CHAT, &with(&ramble(2), json!({"stream": true})));
    assert_eq!((refused.status, refused.headers["retry-after"].to_str().unwrap()), (503, "1"));
    assert_eq!(server.get("/health").status, 200);
    server.rig.set(Mode::Work);
    assert!(sockets.map(rest_of).iter().all(|reply| reply.starts_with("HTTP/1.1 200")));
    server.wait_until_idle();
    server.ok(CHAT, &ramble(2));
}

#[test]
fn two_requests_with_one_id_are_both_served() {
    let server = serve();
    server.rig.set(Mode::Hang);
    let first = server.open(COMPLETIONS, &with(&ramble(2), json!({"request_id": "same"})));
    let client = *server;
    let second = thread::spawn(move || {
        client.send("POST", COMPLETIONS, &[("x-request-id", "same")], ramble(2).to_string().as_bytes())
    });
    wait_for_open(&server, 2);
    server.rig.set(Mode::Work);
    for reply in [rest_of(first), second.join().unwrap().text] {
        assert!(reply.contains(r#""id":"cmpl-same""#) && reply.contains(r#""completion_tokens":2"#), "{reply}");
    }
}

#[test]
fn nan_fails_its_own_request_and_no_other() {
    let server = serve();
    let (before, poisoned) = (server.ok(COMPLETIONS, &ramble(8)), with(&ramble(8), json!({"prompt": [POISON, 1]})));
    assert_eq!(server.post(COMPLETIONS, &poisoned).status, 500);
    assert_eq!(server.stream(COMPLETIONS, &poisoned)[0]["error"]["code"], 500);
    assert_eq!(server.ok(COMPLETIONS, &ramble(8))["choices"], before["choices"]);
    assert_eq!(server.get("/health").status, 200);
}

#[test]
fn a_dead_or_hung_engine_fails_open_requests_in_their_dialects_and_ends_the_server() {
    for mode in [Mode::Fail, Mode::Hang] {
        let mut server = serve_with(|settings| settings.engine.step_deadline = Duration::from_secs(4));
        server.rig.set(Mode::Hang);
        let streamed = with(&ramble(8), json!({"stream": true}));
        let open = [
            (server.open(COMPLETIONS, &ramble(8)), "HTTP/1.1 500"),
            (server.open(CHAT, &streamed), r#"data: {"error":"#),
            (server.open(MESSAGES, &streamed), "event: error"),
            (server.open(RESPONSES, &streamed), "event: response.failed"),
        ];
        wait_for_open(&server, 4);
        server.rig.set(mode);
        for (socket, sign) in open {
            let reply = rest_of(socket);
            assert!(reply.contains(sign) && reply.contains("the engine has stopped"), "{reply}");
        }
        assert!(server.outcome().is_err());
    }
}

#[test]
fn a_stop_refuses_new_connections_and_lets_open_requests_finish() {
    let mut server = serve();
    server.rig.set(Mode::Hang);
    let (open, _idle) = (server.open(COMPLETIONS, &ramble(8)), TcpStream::connect(server.0).unwrap());
    wait_for_open(&server, 1);
    server.stop();
    wait_until(|| TcpStream::connect(server.0).is_err());
    server.rig.set(Mode::Work);
    assert!(rest_of(open).contains(r#""completion_tokens":8"#));
    server.outcome().unwrap();
}

#[test]
fn requests_that_outlast_the_drain_get_an_error() {
    let mut server = serve_with(|settings| settings.server.drain_deadline = Duration::from_millis(50));
    server.rig.set(Mode::Hang);
    let open = server.open(COMPLETIONS, &ramble(8));
    wait_for_open(&server, 1);
    server.stop();
    assert!(rest_of(open).starts_with("HTTP/1.1 503"));
    server.rig.set(Mode::Work);
    server.outcome().unwrap();
}
