//! Forced tool calls, from the grammar through the detokenizer to the parser.

use anyhow::Result;
use serde_json::{Value, json};
use tokmill_text::{Chat, Constraint, Detokenizer, Formats, Matcher, Plan, TextOptions, ToolChoice, Wanted};

use crate::replies::read;
use crate::{Model, assert_error, hello, random, template, tokenizer_with};

/// A parser's name, and text in the template.
pub const FORMATS: [(&str, &str); 17] = [
    ("hermes", ""),
    ("qwen3_coder", ""),
    ("llama3_json", ""),
    ("mistral", ""),
    ("mistral", "[TOOL_CALLS][ARGS]"),
    ("granite", ""),
    ("phi4_mini_json", ""),
    ("phi4_mini_json", "functools["),
    ("pythonic", ""),
    ("openai", ""),
    ("gemma4", ""),
    ("glm45", "<tool_call>\n<arg_key></arg_key>\n<arg_value>"),
    ("glm47", ""),
    ("deepseek_v3", ""),
    ("deepseek_v31", ""),
    ("lfm2", ""),
    ("nemotron_json", ""),
];

fn model() -> Model {
    Model::new(tokenizer_with(
        &[&["<|tool_call|>", "[TOOL_CALLS]", "[ARGS]"][..], &crate::channels::TOKENS, &crate::families::TOKENS]
            .concat(),
        true,
    ))
}

fn tools() -> Vec<Value> {
    let properties = json!({
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "unit": {"enum": ["c", "1"]},
        "wet": {"$ref": "#/$defs/flag"},
    });
    let parameters = json!({
        "type": "object", "properties": properties, "required": ["code", "days"], "additionalProperties": false,
        "$defs": {"flag": {"type": "boolean"}},
    });
    vec![json!({"function": {"name": "get_weather", "parameters": parameters}}), json!({"function": {"name": "get"}})]
}

pub fn force(model: &Model, format: (&str, &str), tools: Vec<Value>, wanted: Wanted) -> Result<(Plan, Matcher)> {
    let template = template(&format!("{{{{ 1 }}}}{}", format.1));
    let plan = Formats::new(Some(&template), Some(format.0), None)?.plan(&Chat { tools, ..hello() }, "", wanted)?;
    let matcher = model.compiler.compile(plan.grammar.as_ref().unwrap())?;
    Ok((plan, matcher))
}

pub fn required() -> Wanted {
    Wanted { tool_choice: ToolChoice::Required, ..Wanted::default() }
}

/// The names that a model calls when it picks tokens at random, for each of several replies.
fn random_calls(format: (&str, &str), wanted: Wanted) -> Vec<Vec<String>> {
    let (model, mut below) = (model(), random(4));
    let (plan, matcher) = force(&model, format, tools(), wanted).unwrap();
    let options = TextOptions { keep: plan.markers, ..TextOptions::default() };
    let replies = (0..16).map(|_| {
        let tokens = model.generate(&matcher, |mask| mask[below(mask.len())]);
        let mut detokenizer = Detokenizer::new(model.tokenizer.clone(), &[], &options);
        let reply = read(&plan.parser, tokens.iter().map(|&token| detokenizer.push(token, true).text));
        let text = model.tokenizer.decode(&tokens, false);
        assert!(reply.content.is_empty() && !reply.calls.is_empty(), "{text:?} gave {reply:?}");
        for (name, arguments) in &reply.calls {
            let arguments: Value = serde_json::from_str(arguments).unwrap();
            let fits = arguments["code"].as_str().is_some_and(|code| code.len() == 2)
                && arguments["days"].as_u64().is_some_and(|days| (1..=20).contains(&days))
                && arguments.get("unit").is_none_or(|unit| unit == "c" || unit == "1")
                && arguments.get("wet").is_none_or(Value::is_boolean);
            assert!(if name == "get" { arguments == json!({}) } else { fits }, "{text:?} gave {reply:?}");
        }
        reply.calls.into_iter().map(|call| call.0).collect()
    });
    replies.collect()
}

#[test]
fn required_gives_one_or_more_valid_calls_in_every_format() {
    for format in FORMATS {
        let replies = random_calls(format, required());
        assert!(replies.iter().any(|names| names.len() > 1), "{format:?}");
        assert!(["get", "get_weather"].iter().all(|name| replies.concat().contains(&name.to_string())), "{format:?}");
    }
}

#[test]
fn a_named_tool_is_called_once_in_every_format() {
    for format in FORMATS {
        let wanted = Wanted { tool_choice: ToolChoice::Named("get_weather".into()), ..Wanted::default() };
        assert!(random_calls(format, wanted).iter().all(|names| names == &["get_weather"]), "{format:?}");
    }
}

#[test]
fn without_parallel_calls_the_grammar_ends_after_one() {
    let model = model();
    let one = r#"<|tool_call|>[{"name": "get", "arguments": {}}]"#;
    let two = one.replace("}]", r#"}, {"name": "get", "arguments": {}}]"#);
    model.check(&force(&model, ("granite", ""), tools(), required()).unwrap().1, &[one, &two], &["Hello", ""]);
    let single = Wanted { parallel_tool_calls: false, ..required() };
    model.check(&force(&model, ("granite", ""), tools(), single).unwrap().1, &[one], &[&two]);
}

#[test]
fn tools_beside_a_response_format_allow_a_call_or_the_answer() {
    let model = model();
    let call = "<tool_call>\n{\"name\": \"get\", \"arguments\": {}}\n</tool_call>";
    let either = Wanted { constraint: Some(Constraint::JsonObject), ..Wanted::default() };
    model.check(&force(&model, ("hermes", ""), tools(), either.clone()).unwrap().1, &[call, "{}"], &["Hello"]);
    let forced = Wanted { tool_choice: ToolChoice::Required, ..either };
    model.check(&force(&model, ("hermes", ""), tools(), forced).unwrap().1, &[call], &["{}"]);
}

pub fn one_tool(parameters: Value) -> Vec<Value> {
    vec![json!({"function": {"name": "f", "parameters": parameters}})]
}

#[test]
fn a_qwen3_coder_string_is_bare_text_up_to_its_closing_tag() {
    let model = model();
    let tools = one_tool(json!({"properties": {"s": {"type": "string"}}, "required": ["s"]}));
    let call =
        |text| format!("<tool_call>\n<function=f>\n<parameter=s>\n{text}\n</parameter>\n</function>\n</tool_call>");
    let matcher = force(&model, ("qwen3_coder", ""), tools, required()).unwrap().1;
    model.check(&matcher, &[&call(""), &call("if a < \"b\":\n\t</p>\n")], &[&call("a</parameter>b")]);
}

#[test]
fn a_tool_that_cannot_be_enforced_is_named() {
    let model = model();
    let refused = |format, parameters| force(&model, (format, ""), one_tool(parameters), required());
    assert_error(refused("hermes", json!({"properties": {"a": {"not": {"const": 1}}}})), "the tool \"f\"");
    assert_error(refused("qwen3_coder", json!({"minProperties": 1})), "the tool \"f\": minProperties");
}

#[test]
fn hundreds_of_tools_can_be_required() {
    let model = model();
    let tool = |n| json!({"function": {"name": format!("f{n}"), "parameters": tools()[0]["function"]["parameters"]}});
    let matcher = force(&model, ("llama3_json", ""), (0..300).map(tool).collect(), required()).unwrap().1;
    let call = |n| format!(r#"{{"name": "f{n}", "parameters": {{"code": "12", "days": 3}}}}"#);
    model.check(&matcher, &[&call(299)], &[&call(300)]);
}

#[test]
fn a_strict_tool_is_held_to_its_schema_once_a_call_to_it_opens() {
    let model = model();
    let parameters =
        json!({"properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": false});
    let tool = |name, strict| json!({"function": {"name": name, "parameters": parameters, "strict": strict}});
    let calls = [
        "Let me see.\n<tool_call>\n{\"name\": \"NAME\", \"arguments\": {\"n\": VALUE}}\n</tool_call>",
        "<tool_call>\n<function=NAME>\n<parameter=n>\nVALUE\n</parameter>\n</function>\n</tool_call>",
        r#"{"name": "NAME", "parameters": {"n": VALUE}}"#,
        r#"Well [TOOL_CALLS] [{"name": "NAME", "arguments": {"n": VALUE}}]"#,
        r#"[TOOL_CALLS]NAME[ARGS]{"n": VALUE}"#,
        r#"[{"name": "NAME", "arguments": {"n": VALUE}}]"#,
        r#"<|tool_call|>[{"name": "NAME", "arguments": {"n": VALUE}}]<|/tool_call|>"#,
        r#"With functools: functools[{"name": "NAME", "arguments": {"n": VALUE}}]"#,
        "[NAME(n=VALUE)]",
        r#"<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"n": VALUE}"#,
        "So <|tool_call>call:NAME{n:VALUE}<tool_call|>",
        "So\n<tool_call>NAME\n<arg_key>n</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
        "<tool_call>NAME<arg_key>n</arg_key><arg_value>VALUE</arg_value></tool_call>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n{\"n\": VALUE}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        r#"So<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{"n": VALUE}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
        "<|tool_call_start|>[NAME(n=VALUE)]<|tool_call_end|>",
        r#"<TOOLCALL>[{"name": "NAME", "arguments": {"n": VALUE}}]</TOOLCALL>"#,
    ];
    for (format, call) in FORMATS.into_iter().zip(calls) {
        let call = |name, value| call.replace("NAME", name).replace("VALUE", value);
        let tools = vec![tool("strict", true), tool("loose", false)];
        let matcher = force(&model, format, tools, Wanted::default()).unwrap().1;
        let header = if format.0 == "openai" { "<|channel|>final<|message|>" } else { "" };
        let good = [
            header,
            &format!("{header}a < b [c] {{d}}, import functools"),
            &call("strict", "1"),
            &call("loose", "true"),
        ];
        model.check(&matcher, &good, &[&call("strict", "true")]);
    }
}

#[test]
fn a_custom_tools_input_is_held_to_its_grammar() {
    let model = model();
    let lark = r#"
        // A patch
        start: "*** Begin" LF line+ ["*** End"i]
        ?line: ("+" | "-") /(.*)/ LF -> change
            | "=" sum LF
        sum: DIGITS | "(" sum "+" sum ")"
        DIGITS: ("0".."9")~1..2
        %import common.LF
    "#;
    let patch = "*** Begin\n+a \"b\" \\n\n=((1+22)+3)\n*** END";
    let cases = [
        ("lark", lark, patch, ["*** Begin\n", "*** Begin\n=(1+2\n", "*** Begin\n=123\n"]),
        ("lark", "start: WORD (\",\" WORD)*\n%import common (WORD, WS)\n%ignore WS", "a ,\nb", ["a b", "a,", ""]),
        ("regex", r"^\d+\n[a/b]$", "12\n/", ["12", "x12\na", "12\nab"]),
    ];
    for (syntax, definition, good, bad) in cases {
        let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
        let tools =
            vec![json!({"name": "f", "parameters": {"properties": {"input": {"type": "string"}}}, "format": format})];
        let hermes = |input| {
            format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {}}}\n</tool_call>", json!({"input": input}))
        };
        let tagged = |input| {
            format!("<tool_call>\n<function=f>\n<parameter=input>\n{input}\n</parameter>\n</function>\n</tool_call>")
        };
        let keyed = |input| format!("<tool_call>f<arg_key>input</arg_key><arg_value>{input}</arg_value></tool_call>");
        let bare = |input| format!("<|tool_call>call:f{{input:<|\"|>{input}<|\"|>}}<tool_call|>");
        for (name, call) in [
            ("hermes", &hermes as &dyn Fn(_) -> String),
            ("qwen3_coder", &tagged),
            ("glm47", &keyed),
            ("gemma4", &bare),
        ] {
            let matcher = force(&model, (name, ""), tools.clone(), Wanted::default()).unwrap().1;
            model.check(&matcher, &["Text", &call(good)], &bad.map(call).each_ref().map(String::as_str));
        }
    }
    let refused = |definition: &str| {
        let format = json!({"type": "grammar", "syntax": "lark", "definition": definition});
        force(&model, ("hermes", ""), vec![json!({"name": "f", "format": format})], required())
    };
    assert_error(refused("start: missing"), "the tool \"f\": the grammar uses missing");
    assert_error(refused("start: start"), "no text can satisfy");
    let doubling: String = (0..40).map(|n| format!("r{n}: r{0} r{0}\n", n + 1)).collect();
    assert_error(refused(&format!("start: r0\n{doubling}r40: \"a\"")), "too large to enforce");
}

#[test]
fn a_keyword_that_constrains_nothing_refuses_no_tool_in_any_format() {
    let idle =
        json!({"$id": "a", "propertyOrdering": ["code"], "minProperties": 0, "propertyNames": {"type": "string"}});
    let mut tools = tools();
    tools[0]["function"]["parameters"].as_object_mut().unwrap().extend(idle.as_object().unwrap().clone());
    for format in FORMATS {
        let forced = force(&model(), format, tools.clone(), required());
        assert!(forced.is_ok(), "{format:?}: {:#}", forced.err().unwrap());
    }
}
