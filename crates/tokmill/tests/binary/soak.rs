//! Seeded clients that send good and bad requests and hang up, against a KV pool of 24 pages.

use std::io::Read;
use std::thread;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::*;

const CLIENTS: u64 = 8;
const REQUESTS_PER_ROUND: usize = 12;

/// `TOKMILL_SOAK_SEED` and `TOKMILL_SOAK_ROUNDS` replay or lengthen the run.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn good(rng: &mut Rng) -> Value {
    let mut text = "A prefix that many requests share.".repeat(rng.usize(..4));
    (0..rng.usize(1..20)).for_each(|_| text.extend([' ', rng.char('a'..='z')]));
    // Nothing is stored, since the store of responses would still be filling when the run ends.
    let body = json!({
        "prompt": text, "input": text, "messages": [{"role": "user", "content": text}], "store": false,
        "max_tokens": rng.usize(1..120), "seed": rng.u32(..), "stream": rng.bool(),
    });
    let extras = [
        json!({"ignore_eos": true, "top_k": 5, "frequency_penalty": 0.5}),
        json!({"stop": ["a", "zz"], "min_tokens": 1}),
        json!({"prompt_logprobs": 2, "echo": true}),
        json!({"structured_outputs": {"regex": "[a-z ]{1,60}"}}),
        json!({"bad_words": ["ab"], "cache_salt": "tenant", "priority": rng.i8(..)}),
    ];
    with(&body, rng.choice(extras).unwrap())
}

/// Sets any field of any dialect to any kind of value. The result may happen to be valid.
fn spoil(body: &mut Value, fields: &[String], rng: &mut Rng) {
    let values = json!([null, true, -1, 0, 2, 1e30, u64::MAX, "", "(", "é", [], [[]], [0], [99999], ["", "a"], [{}], {}, {"type": 1}]);
    for _ in 0..rng.usize(1..3) {
        body[rng.choice(fields).unwrap()] = rng.choice(values.as_array().unwrap()).unwrap().clone();
    }
}

fn act(client: &Client, fields: &[String], rng: &mut Rng) {
    let (path, mut body) = (rng.choice([COMPLETIONS, CHAT, MESSAGES, RESPONSES]).unwrap(), good(rng));
    if [COMPLETIONS, CHAT].contains(&path) {
        body["n"] = rng.usize(1..4).into();
    }
    let spoiled = rng.u8(..3) == 0;
    if spoiled {
        spoil(&mut body, fields, rng);
    }
    if rng.u8(..4) == 0 {
        client.open(path, &body).read_exact(&mut vec![0; rng.choice([0, 1, 100]).unwrap()]).unwrap();
        return;
    }
    let answer = client.post(path, &body);
    assert!(answer.status == 200 || spoiled && (400..500).contains(&answer.status), "{path} {body}: {answer:?}");
    if answer.status == 200 {
        let events = if body["stream"] == true { answer.events() } else { vec![answer.json()] };
        let failed = |event: &Value| !event["error"].is_null() || !event["response"]["error"].is_null();
        assert!(spoiled || !events.iter().any(failed), "{path} {body}: {answer:?}");
        assert!(!answer.text.contains("InternalServerError") && !answer.text.contains("api_error"), "{body}");
    }
}

/// Without mapped files, as code is paged in when it first runs. Linux alone reports it this way.
fn resident_kib(process: &Process) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.0.id())).ok()?;
    status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()
}

#[test]
fn a_soak_ends_with_no_5xx_no_page_held_flat_memory_and_a_bit_equal_canary() {
    let (seed, rounds) = (setting("TOKMILL_SOAK_SEED", 1), setting("TOKMILL_SOAK_ROUNDS", 24));
    let scratch = Scratch::new();
    let flags =
        "--num-gpu-blocks-override 24 --max-num-seqs 8 --max-num-batched-tokens 48 --scheduling-policy priority";
    let mut command = scratch.command(&format!("serve tiny --platform cpu --port 0 {flags}"));
    // glibc's caches and arenas for each thread take thousands of requests to fill, which would look like a leak.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1");
    let (process, client) = scratch.start(command);
    let schemas = client.get("/openapi.json").json()["components"]["schemas"].take();
    let members = schemas.as_object().unwrap().values().filter_map(|schema| schema["properties"].as_object());
    let fields: Vec<String> = members.flat_map(|members| members.keys().cloned()).collect();

    let body = json!({"prompt": "A prefix that many requests share. Sing", "max_tokens": 40, "seed": 7, "logprobs": 3, "ignore_eos": true});
    let canary = || client.ok(COMPLETIONS, &body)["choices"].take();
    let (alone, mut resident) = (canary(), Vec::new());
    for round in 0..rounds {
        thread::scope(|scope| {
            for index in 0..CLIENTS {
                let (mut rng, fields) = (Rng::with_seed((seed << 32) + round * CLIENTS + index), &fields);
                scope.spawn(move || (0..REQUESTS_PER_ROUND).for_each(|_| act(&client, fields, &mut rng)));
            }
            (0..3).for_each(|_| assert_eq!(canary(), alone, "round {round}"));
        });
        client.wait_until_idle();
        resident.extend(resident_kib(&process));
    }

    assert!(client.metric("num_preemptions_total") > 0.0 && client.metric("prefix_cache_hits_total") > 0.0);
    assert!(!scratch.read("stderr").contains("status=5"));
    println!("resident KiB after each round: {resident:?}");
    // A leak grows in every round, and the first use of a feature in only one.
    let mut growth: Vec<_> =
        resident[resident.len() / 2..].windows(2).map(|kib| kib[1].saturating_sub(kib[0])).collect();
    growth.sort_unstable();
    if let Some(&median) = growth.get(growth.len() / 2) {
        assert!(median < CLIENTS * REQUESTS_PER_ROUND as u64, "a KiB or more for each request: {resident:?}");
    }
}
