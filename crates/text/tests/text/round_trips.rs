//! Seeded property tests over every format of call.

use serde_json::{Map, Value, json};
use tokmill_text::{Chat, ChatRenderer, Formats, ReplyParser, Wanted};

use crate::calls::FORMATS;
use crate::replies::{Reply, read};
use crate::{chat, hello, random, template, tokenizer_with};

/// What the formats give a meaning to.
const PIECES: &[&str] = &[
    "<|start|>assistant",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|tool_call>call:f{",
    "<tool_call|>",
    "<|\"|>",
    "<arg_key>",
    "</arg_key><arg_value>",
    "</arg_value>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "```",
    "<|tool_call_start|>",
    "<TOOLCALL>",
    "analysis",
    "final",
    " to=functions.f",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<|/tool_call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "functools",
    "<think>",
    "</think>",
    "<function=f>",
    "</function>",
    "<parameter=",
    "</parameter>",
    "\"name\"",
    "\"arguments\"",
    "\"f\"",
    "f",
    "text>",
    "{",
    "}",
    "[",
    "]",
    "(",
    ")",
    "\"",
    "'",
    "\\",
    ":",
    ",",
    "=",
    ";",
    "<",
    " ",
    "\n",
    "\t",
    "1",
    "True",
    "é🦀",
    "{\"name\": \"f\", \"arguments\": {",
];

type Random<'a> = &'a mut dyn FnMut(usize) -> usize;

fn text(below: Random, most: usize) -> String {
    (0..below(most)).map(|_| PIECES[below(PIECES.len())]).collect()
}

fn value(below: Random, depth: usize) -> Value {
    match below(if depth == 0 { 5 } else { 7 }) {
        0 => Value::Null,
        1 => (below(2) == 0).into(),
        2 => (below(2000) as i64 - 1000).into(),
        3 => [0.5, -1e-7, 1e20][below(3)].into(),
        4 => text(below, 6).into(),
        5 => (0..below(3)).map(|_| value(below, depth - 1)).collect(),
        _ => (0..below(3)).map(|_| (text(below, 3), value(below, depth - 1))).collect(),
    }
}

fn tools() -> Vec<Value> {
    let properties = json!({"text": {"type": "string"}, "number": {"type": "number"}, "list": {"type": "array"}});
    ["f", "f_2"].map(|name| json!({"name": name, "parameters": {"properties": properties}})).into()
}

fn arguments(below: Random) -> Value {
    let mut all = Map::new();
    all.insert("text".into(), text(below, 8).into());
    all.insert("number".into(), below(100).into());
    all.insert("list".into(), (0..below(4)).map(|_| value(below, 2)).collect());
    all.retain(|_, _| below(4) > 0);
    all.into()
}

/// Nothing marks the end of a tagged value but a closing tag and then another tag, so no value can hold that.
fn fits_between_tags(arguments: &Value) -> bool {
    let text = arguments.to_string().replace("\\n", "").replace("\\t", "").replace(' ', "");
    let ends = [
        "</parameter><parameter=",
        "</parameter></function>",
        "</parameter></tool_call>",
        "</function></tool_call>",
        "</arg_value><arg_key>",
        "</arg_value></tool_call>",
    ];
    !ends.iter().any(|end| text.contains(end)) && !text.contains("<parameter=text>")
}

fn read_in_chunks(parser: &ReplyParser, text: &str, below: Random) -> Reply {
    let mut characters = text.chars().peekable();
    let chunks = std::iter::from_fn(|| {
        characters.peek().is_some().then(|| characters.by_ref().take(1 + below(9)).collect::<String>())
    });
    let reply = read(parser, chunks);
    assert_eq!(reply, read(parser, [text]), "{text:?}");
    reply
}

/// Each format's parser, and a template that leaves calls out, so that the renderer writes them in that format.
fn each_format(mut test: impl FnMut(&str, &ReplyParser, &dyn Fn(&Value) -> String)) {
    let tokenizer = tokenizer_with(&[], false);
    for (name, sign) in FORMATS {
        let source = format!("{{# {sign} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}");
        let formats =
            Formats::new(Some(&template(&source)), Some(name), (name != "openai").then_some("qwen3")).unwrap();
        let parser = formats.plan(&Chat { tools: tools(), ..hello() }, "", Wanted::default()).unwrap().parser;
        let renderer = ChatRenderer::new(template(&source), &tokenizer, &formats).unwrap();
        test(name, &parser, &|calls| {
            let prompt = renderer.render(&chat(json!([{"role": "assistant", "tool_calls": calls}]))).unwrap();
            tokenizer.decode(&tokenizer.encode_prompt(&prompt, false).unwrap(), false)
        });
    }
}

#[test]
fn any_arguments_parse_back_to_themselves_in_any_chunks() {
    let below = &mut random(5);
    each_format(|format, parser, write| {
        for _ in 0..60 {
            let calls: Vec<_> = (0..1 + below(2)).map(|_| (["f", "f_2"][below(2)], arguments(below))).collect();
            if ["qwen3_coder", "glm45", "glm47"].contains(&format)
                && !calls.iter().all(|(_, arguments)| fits_between_tags(arguments))
            {
                continue;
            }
            // Its strings have no escapes.
            if format == "gemma4" && calls.iter().any(|(_, arguments)| arguments.to_string().contains(r#"<|\"|>"#)) {
                continue;
            }
            let sent =
                calls.iter().map(|(name, arguments)| json!({"function": {"name": name, "arguments": arguments}}));
            let thought = match format {
                "openai" => "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
                _ => "<think>\nhm\n</think>\n\n",
            };
            let text = ["", thought][below(2)].to_owned() + &write(&sent.collect());
            let reply = read_in_chunks(parser, &text, below);
            let parse = |arguments| serde_json::from_str(arguments).unwrap_or_default();
            let parsed: Vec<(_, Value)> = reply.calls.iter().map(|(name, text)| (name.as_str(), parse(text))).collect();
            assert_eq!((parsed, reply.content.as_str()), (calls, ""), "{format}: {text:?}");
        }
    });
}

#[test]
fn any_text_reads_the_same_in_any_chunks_and_none_is_lost_without_a_call() {
    let below = &mut random(6);
    each_format(|format, parser, _| {
        for _ in 0..400 {
            let text = text(below, 16);
            let reply = read_in_chunks(parser, &text, below);
            let has_header = format == "openai"
                && ["<|start", "<|channel|", "<|message", "<|end", "to="].iter().any(|it| text.contains(it));
            if reply.calls.is_empty() && !has_header && !text.trim_start().starts_with("<think>") {
                assert_eq!(reply.content, text, "{format}");
            }
        }
    });
}
