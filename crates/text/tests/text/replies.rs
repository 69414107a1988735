use serde_json::{Value, json};
use tokmill_text::{Chat, Constraint, Formats, ReplyEvent, ReplyParser, ToolChoice, Wanted};

use crate::{assert_error, chat, hello, template};

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
}

pub fn read(parser: &ReplyParser, pieces: impl IntoIterator<Item = impl AsRef<str>>) -> Reply {
    let (mut parser, mut reply) = (parser.clone(), Reply::default());
    let events: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece.as_ref())).collect();
    for event in events.into_iter().chain(parser.finish()) {
        match event {
            ReplyEvent::Reasoning(text) => reply.reasoning += &text,
            ReplyEvent::Content(text) => reply.content += &text,
            ReplyEvent::Call(name) => reply.calls.push((name, String::new())),
            ReplyEvent::Arguments(text) => reply.calls.last_mut().unwrap().1 += &text,
        }
    }
    reply
}

pub fn with_tools() -> Chat {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"type": "object"},
        "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    });
    let parameters = json!({"type": "object", "properties": properties, "$defs": {"word": {"type": "string"}}});
    let tools = [json!({"name": "f", "parameters": parameters}), json!({"name": "g"})];
    Chat { tools: tools.map(|tool| json!({"type": "function", "function": tool})).into(), ..hello() }
}

fn parser_for(format: &str, prompt: &str, wanted: Wanted) -> ReplyParser {
    Formats::new(None, Some(format), Some("qwen3")).unwrap().plan(&with_tools(), prompt, wanted).unwrap().parser
}

fn parser(format: &str) -> ReplyParser {
    parser_for(format, "", Wanted::default())
}

/// Checks the reply whole, at every split, and a character at a time. A reply cut short must agree with itself too.
#[track_caller]
pub fn check(parser: &ReplyParser, text: &str, reasoning: &str, content: &str, calls: &[(&str, &str)]) {
    let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
    let expected = Reply { reasoning: reasoning.into(), content: content.into(), calls };
    for at in (0..=text.len()).filter(|&at| text.is_char_boundary(at)) {
        let (before, after) = text.split_at(at);
        assert_eq!(read(parser, [before, after]), expected, "{before:?} then {after:?}");
        assert_eq!(read(parser, before.chars().map(String::from)), read(parser, [before]), "{before:?}");
    }
}

#[track_caller]
pub fn check_is_content(parser: &ReplyParser, texts: &[&str]) {
    for text in texts {
        check(parser, text, "", text, &[]);
    }
}

const TRICKY: &str = r#"{"s": "} ] \" \\ </tool_call> 🦀", "o": {"name": [1, {}]}}"#;

#[test]
fn reasoning_is_split_from_content() {
    let possible = parser("hermes");
    check(&possible, "<think>\na <b\n\nc\n</think>\n\nd <think> e\n", "a <b\n\nc", "d <think> e\n", &[]);
    check(&possible, "\n<think>cut </thi", "cut </thi", "", &[]);
    check(&possible, "<think><tool_call>{\"name\": \"f\"}</think>", "<tool_call>{\"name\": \"f\"}", "", &[]);
    check_is_content(&possible, &["", " \n", "<thin", "<thing>", "a <think>b</think>"]);
    check(&parser_for("hermes", "<think>\n", Wanted::default()), "a</think>b", "a", "b", &[]);
    check_is_content(&parser_for("hermes", "<think>\n\n</think>\n\n", Wanted::default()), &["<think>a</think>b"]);
    check_is_content(&ReplyParser::default(), &["<think>a</think><tool_call>{\"name\": \"f\"}"]);
}

#[test]
fn a_continued_message_goes_on_reasoning_only_if_it_was() {
    let formats = Formats::new(None, None, Some("qwen3")).unwrap();
    for (start, reasoning, content) in [("<think>So", "a", "b"), ("<think>x</think>So", "", "a</think>b")] {
        let chat = Chat { continue_final_message: true, ..chat(json!([{"role": "assistant", "content": start}])) };
        check(&formats.plan(&chat, start, Wanted::default()).unwrap().parser, "a</think>b", reasoning, content, &[]);
    }
}

#[test]
fn hermes_calls_are_read() {
    let hermes = parser("hermes");
    let text = format!(
        "<think>hm</think>\nOn it.\n\n<tool_call>\n{{\"name\": \"f\", \"arguments\": {TRICKY}}}\n</tool_call>\n\
         <tool_call>\n{{\"name\": \"g\"}}\n</tool_call>\n"
    );
    check(&hermes, &text, "hm", "On it.", &[("f", TRICKY), ("g", "{}")]);
    for sloppy in [
        r#"<tool_call>{"arguments":{"n":1},"name":"f"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": "{\"n\":1}"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"n":1}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"n":1}}"#,
    ] {
        check(&hermes, sloppy, "", "", &[("f", r#"{"n":1}"#)]);
    }
    check(&hermes, r#"<tool_call>{"name": "g"}</tool_call> {"a"} [1]"#, "", r#" {"a"} [1]"#, &[("g", "{}")]);
    check(&hermes, r#"a <tool_call> b <tool_call>{"name": "g"}"#, "", "a <tool_call> b", &[("g", "{}")]);
    check(&hermes, r#"<tool_call>{"name": "f", "arguments": {"s": "cu"#, "", "", &[("f", r#"{"s": "cu"#)]);
}

#[test]
fn what_only_looks_like_a_call_is_content() {
    let texts = ["a < b \n", "<tool_", "Use <tool_call> tags", "<tool_call>{\"a\": 1}</tool_call>", "<tool_call>{\"na"];
    for format in ["hermes", "qwen3_coder", "granite"] {
        check_is_content(&parser(format), &texts);
    }
    let json = [r#"{"name": "Bob", "parameters": {}}"#, r#"{"name": "f"}"#, r#" [{"a": 1}, 2]"#, "[]", "{", "[a](b)"];
    for format in ["llama3_json", "granite", "mistral"] {
        check_is_content(&parser(format), &json);
    }
    check_is_content(&parser("mistral"), &["[TOOL_CALLS] is a marker", "[TOOL_CALLS]is a {marker}"]);
}

#[test]
fn qwen3_coder_calls_are_read_and_typed_by_the_schema() {
    let coder = parser("qwen3_coder");
    let text = "Sure.\n<tool_call>\n<function=f>\n<parameter=s>\n  1 \"<a>\"\n\n</parameter>\n<parameter=n>\n12\n\
                </parameter>\n<parameter=b>\nTrue\n</parameter>\n<parameter=o>\n{\"k\": [1]}\n</parameter>\n\
                <parameter=maybe>\n7\n</parameter>\n</function>\n</tool_call>\n\
                <tool_call>\n<function=g>\n</function>\n</tool_call>";
    let arguments = r#"{"s": "  1 \"<a>\"\n", "n": 12, "b": true, "o": {"k":[1]}, "maybe": "7"}"#;
    check(&coder, text, "", "Sure.", &[("f", arguments), ("g", "{}")]);
    let sloppy = "<function=f><parameter=s>\n\n</parameter><parameter=n>many\n<parameter=maybe>\nnull\n</function>";
    check(&coder, sloppy, "", "", &[("f", r#"{"s": "", "n": "many", "maybe": null}"#)]);
}

#[test]
fn llama_calls_are_read() {
    let calls =
        format!(r#"{{"name": "f", "parameters": {TRICKY}}}; {{"type": "function", "name": "g", "parameters": {{}}}}"#);
    for tag in ["", "<|python_tag|>"] {
        check(&parser("llama3_json"), &format!("{tag}{calls}"), "", "", &[("f", TRICKY), ("g", "{}")]);
    }
}

#[test]
fn mistral_and_granite_calls_are_read() {
    let list = format!(r#"[{{"name": "f", "arguments": {TRICKY}, "id": "a"}}, {{"name": "g", "arguments": {{}}}}]"#);
    let calls = [("f", TRICKY), ("g", "{}")];
    check(&parser("mistral"), &format!("Ok [TOOL_CALLS] {list}"), "", "Ok", &calls);
    check(&parser("mistral"), &format!("[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a[ARGS]{{}}"), "", "", &calls);
    for marker in ["<|tool_call|>", "<tool_call>", ""] {
        check(&parser("granite"), &format!("{marker}{list}\n"), "", "", &calls);
    }
}

#[test]
fn arguments_and_plain_json_stream_before_they_end() {
    let events = parser("hermes").push(r#"<tool_call>{"name": "f", "arguments": {"s": "a"#);
    assert_eq!(events, [ReplyEvent::Call("f".into()), ReplyEvent::Arguments(r#"{"s": "a"#.into())]);
    let events = parser("qwen3_coder").push("<tool_call>\n<function=f>\n<parameter=s>\na");
    assert_eq!(events[1], ReplyEvent::Arguments(r#"{"s": "a"#.into()));
    assert_eq!(parser("llama3_json").push(r#"{"a": "b"#), [ReplyEvent::Content(r#"{"a": "b"#.into())]);
}

#[test]
fn the_request_decides_which_calls_count() {
    let two = r#"<tool_call>{"name": "g"}</tool_call><tool_call>{"name": "f"}</tool_call>"#;
    let hermes = |wanted| parser_for("hermes", "", wanted);
    check(&hermes(Wanted { parallel_tool_calls: false, ..Wanted::default() }), two, "", "", &[("g", "{}")]);
    check_is_content(&hermes(Wanted { tool_choice: ToolChoice::None, ..Wanted::default() }), &[two]);
    let json = hermes(Wanted { constraint: Some(Constraint::JsonObject), ..Wanted::default() });
    check(&json, two, "", "", &[("g", "{}"), ("f", "{}")]);
    check_is_content(&json, &[r#"{"a": " <tool_call>{","name": "g"}"#]);
}

#[test]
fn the_format_is_detected_from_the_template() {
    let samples = [
        (r#"<tool_call>{\"name\": 1, \"arguments\": 2}"#, r#"<tool_call>{"name": "g"}"#),
        ("<tool_call><function=a><parameter=b>", "<tool_call><function=g></function>"),
        (r#"<|start_header_id|>{"parameters": 1}"#, r#"{"name": "g", "parameters": {}}"#),
        ("[TOOL_CALLS]", r#"[TOOL_CALLS][{"name": "g"}]"#),
        ("<|start_of_role|><|tool_call|>", r#"<|tool_call|>[{"name": "g"}]"#),
        ("<|tool|><|/tool|>", r#"<|tool_call|>[{"name": "g"}]<|/tool_call|>"#),
        ("functools[", r#"functools[{"name": "g"}]"#),
        ("a python list of the calls", "[g()]"),
        ("<|tool_call><|\"|>", "<|tool_call>call:g{}<tool_call|>"),
        ("<tool_call><arg_key><arg_value>", "<tool_call>g</tool_call>"),
        ("<｜tool▁calls▁begin｜><｜tool▁sep｜>", "<｜tool▁call▁begin｜>g<｜tool▁sep｜>{}"),
        (
            "<｜tool▁calls▁begin｜><｜tool▁sep｜>```json",
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```",
        ),
        ("<|im_start|>List of tools: ", "<|tool_call_start|>[g()]<|tool_call_end|>"),
        ("<TOOLCALL>", r#"<TOOLCALL>[{"name": "g"}]</TOOLCALL>"#),
        ("no place for tools", r#"<tool_call>{"name": "g"}"#),
    ];
    for (source, call) in samples {
        let formats = Formats::new(Some(&template(&format!("{{{{ 1 }}}}</think>{source}"))), None, None).unwrap();
        let parser = formats.plan(&with_tools(), "", Wanted::default()).unwrap().parser;
        check(&parser, &format!("<think>a</think>{call}"), "a", "", &[("g", "{}")]);
        assert_eq!(formats.call_id(u64::MAX).len() == 9, source == "[TOOL_CALLS]");
    }
}

#[test]
fn impossible_wishes_are_refused() {
    assert_error(Formats::new(None, Some("homer"), None), "granite4");
    assert_error(Formats::new(None, None, Some("r2")), "--reasoning-parser \"r2\" is unknown");
    let plan =
        |chat: &Chat, tool_choice| Formats::default().plan(chat, "", Wanted { tool_choice, ..Wanted::default() });
    assert_error(plan(&with_tools(), ToolChoice::Auto), "--tool-call-parser");
    assert_error(plan(&with_tools(), ToolChoice::Named("h".into())), "\"h\", which is not in tools");
    assert_error(plan(&hello(), ToolChoice::Required), "tools is empty");
    assert_error(
        plan(&Chat { tools: vec![Value::Null], ..hello() }, ToolChoice::None),
        "tools[0]: a tool needs a name",
    );
}

#[test]
fn phi_4_minis_calls_are_read() {
    let list = format!(r#"[{{"name": "f", "arguments": {TRICKY}}}, {{"name": "g", "arguments": {{}}}}]"#);
    let phi = parser("phi4_mini_json");
    for text in [format!("<|tool_call|>{list}<|/tool_call|>"), format!("functools{list}"), list] {
        check(&phi, &text, "", "", &[("f", TRICKY), ("g", "{}")]);
    }
    check_is_content(&phi, &["import functools\n[1, 2]", "Use functools.cache", r#"[{"name": "Bob"}]"#]);
}

#[test]
fn pythonic_calls_are_read() {
    let python = parser("pythonic");
    let text = r#"[f(s='it\'s "\x41)\d\n', n = -1, b=True, o={'k': (1.5, None,), "l": [false]},), g()]"#;
    let arguments = r#"{"s": "it's \"A)\\d\n", "n": -1, "b": true, "o": {"k": [1.5, null], "l": [false]}}"#;
    check(&python, text, "", "", &[("f", arguments), ("g", "{}")]);
    check_is_content(&python, &["[h(n=1)]", "[f](link)", "[f(x)]", "[f(n=1 + a)]", "[f(s='cut", "Try [g()]", "[{}]"]);
}

#[test]
fn granites_reasoning_is_read() {
    let parser = |source| {
        let formats = Formats::new(Some(&template(source)), None, None).unwrap();
        formats.plan(&hello(), "", Wanted::default()).unwrap().parser
    };
    let tagged = parser("{{ 1 }}<think></think> <response></response>");
    check(&tagged, "<think>a</think><response>b <</response> c</response>\n", "a", "b <</response> c", &[]);
    check(&tagged, "<think>a</think>b</response>", "a", "b</response>", &[]);
    check_is_content(&tagged, &["<response>a</response>"]);
    let phrased = parser("{{ 1 }}Here is my thought process:");
    check(&phrased, "Here is my thought process:\na b\n\nHere's my response: c", "a b", "c", &[]);
    check_is_content(&phrased, &["Here is my cat", "Here is my response: a"]);
}

#[test]
fn a_call_that_ends_a_reply_counts_though_the_reasoning_was_never_closed() {
    let hermes = parser("hermes");
    let call = "<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
    check(&hermes, &format!("<think>\nhm\n{call}\n{call}\n"), "hm", "", &[("g", "{}"), ("g", "{}")]);
    let draft = format!("say <tool_call> as in {call}, no:");
    check(&hermes, &format!("<think>{draft}"), &draft, "", &[]);
    check(&hermes, &format!("<think>{draft}{call}"), &draft, "", &[("g", "{}")]);
    check(&hermes, &format!("<think>{call}\n</think>a"), call, "a", &[]);
}

#[test]
fn raw_line_ends_and_stray_backslashes_in_a_calls_strings_become_json() {
    let text = "<tool_call>{\"name\": \"f\", \"arguments\": {\n\"s\": \"a\n\tb \\d \\\n\\n\"}}</tool_call>";
    check(&parser("hermes"), text, "", "", &[("f", "{\n\"s\": \"a\\n\\tb \\\\d \\\\\\n\\n\"}")]);
}

#[test]
fn slips_with_one_meaning_are_mended_and_nothing_is_closed_for_the_model() {
    for (written, read) in [
        (r#"{"s": "C:\users\u00e9\u12"}"#, r#"{"s": "C:\\users\u00e9\\u12"}"#),
        (r#"{"o": {"k": [1, ], }, "s": ",}",}"#, r#"{"o": {"k": [1 ] }, "s": ",}"}"#),
        (r#"{'s': 'it\'s "}"', "o": [True,None, False]}"#, r#"{"s": "it's \"}\"", "o": [true,null, false]}"#),
        (r#""{\"s\": \"a\nb\"}""#, r#"{"s": "a\nb"}"#),
        (r#"{"s": "True 'a'", "n": NaN}"#, r#"{"s": "True 'a'", "n": NaN}"#),
    ] {
        let text = format!(r#"<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>"#);
        check(&parser("hermes"), &text, "", "", &[("f", read)]);
    }
    for cut in [r#"{"s": "a\u00"#, r#"{"n": 1, "#, r#"{"b": Tr"#] {
        check(&parser("mistral"), &format!("[TOOL_CALLS]f[ARGS]{cut}"), "", "", &[("f", cut)]);
    }
    let text =
        "<function=f><parameter=o>{'k': [\"a\nb\", None]}</parameter><parameter=maybe>['a']</parameter></function>";
    check(&parser("qwen3_coder"), text, "", "", &[("f", r#"{"o": {"k":["a\nb",null]}, "maybe": "['a']"}"#)]);
}

#[test]
fn arguments_beside_the_name_or_under_another_key_are_not_lost() {
    for (members, read) in [
        (r#""s": "a", "id": "x", "n": 1"#, r#"{"s": "a", "n": 1}"#),
        (r#""input": {"s": "a"}"#, r#"{"s": "a"}"#),
        (r#""o": {"s": "a"}"#, r#"{"o": {"s": "a"}}"#),
        (r#""type": "function""#, "{}"),
    ] {
        let text = format!(r#"<tool_call>{{"name": "f", {members}}}</tool_call>"#);
        check(&parser("hermes"), &text, "", "", &[("f", read)]);
    }
}

#[test]
fn a_tagged_call_with_its_arguments_in_another_form_is_content() {
    for body in [r#"{"s": "a"}"#, "<s>a</s>", r#"<parameter name="s">a</parameter>"#] {
        let text = format!("<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>");
        check_is_content(&parser("qwen3_coder"), &[&text]);
    }
    check(&parser("qwen3_coder"), "<tool_call>\n<function=f>\n<para", "", "", &[("f", "{")]);
}

#[test]
fn a_tagged_value_may_quote_the_tags() {
    let value = "a</parameter>b\n</parameter>\nc\n<parameter=x>\n</function>\n<tool_call></tool_call>\n</parameter>";
    let text = format!("<tool_call>\n<function=f>\n<parameter=s>\n{value}\n</parameter>\n</function>\n</tool_call>");
    check(&parser("qwen3_coder"), &text, "", "", &[("f", &format!("{{\"s\": {}}}", json!(value)))]);
    let unclosed = "<function=f><parameter=n>1\n</function>\n</tool_call> Done";
    check(&parser("qwen3_coder"), unclosed, "", " Done", &[("f", r#"{"n": 1}"#)]);
}
