//! Grammars whose compile would take far more memory than their size.

use serde_json::{Map, Value, json};

use crate::harness::*;

/// Each level holds two copies of the next.
fn doubling(levels: usize) -> Value {
    let level = |number: usize| {
        let next = json!({"type": "object", "$ref": format!("#/$defs/{}", number + 1)});
        (number.to_string(), json!({"type": "object", "properties": {"a": next, "b": next}}))
    };
    let mut definitions: Map<_, _> = (0..levels).map(level).collect();
    let leaf = json!({"type": "object", "properties": {"c": {"const": "d".repeat(20_000)}}});
    definitions.insert(levels.to_string(), leaf);
    json!({"$ref": "#/$defs/0", "$defs": definitions})
}

fn kib(process: &Process, key: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
    status.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_compile_that_outgrows_its_memory_is_refused_and_costs_the_server_none() {
    let scratch = Scratch::new();
    let (process, client) = scratch.serve("");
    let post = |constraint| {
        client.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 2, "structured_outputs": constraint}))
    };
    assert_eq!(post(json!({"regex": "a+"})).status, 200);
    let before = kib(&process, "VmHWM:");
    // The child has to know the special token, or it would stop before the costly part.
    let in_lark = format!("start: <|im_start|> %json {}", doubling(14));
    for constraint in [json!({"json": doubling(14)}), json!({"grammar": in_lark})] {
        let answer = post(constraint);
        assert!(answer.status == 400 && answer.text.contains("more than 128 MiB"), "{answer:?}");
    }
    assert!(kib(&process, "VmHWM:") < before + (16 << 10));

    // Its compile takes 30 MB, which needs a later trial. The system gets them back afterwards.
    let before = kib(&process, "RssAnon:");
    let answer = post(json!({"json": doubling(9)}));
    assert_eq!(answer.status, 200, "{answer:?}");
    wait_until(|| kib(&process, "RssAnon:") < before + (12 << 10));
}
