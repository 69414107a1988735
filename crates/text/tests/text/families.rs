//! What is particular to the calls and the reasoning of Gemma 4, GLM, DeepSeek and LFM2.

use serde_json::json;
use tokmill_text::{Chat, Constraint, Formats, ReplyParser, Wanted};

use crate::calls::{force, one_tool, required};
use crate::replies::{check, check_is_content, with_tools};
use crate::{Model, allowed, chat, hello, renderer, tokenizer_with};

pub const TOKENS: [&str; 7] =
    ["<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>", "<|tool_call_start|>", "<|tool_call_end|>"];

fn parser(tools: &str, reasoning: &str) -> ReplyParser {
    Formats::new(None, Some(tools), Some(reasoning)).unwrap().plan(&with_tools(), "", Wanted::default()).unwrap().parser
}

/// With `~` for the marker on both sides of a string.
fn gemma_call(arguments: &str) -> String {
    format!("<|tool_call>call:f{}<tool_call|>", arguments.replace('~', "<|\"|>"))
}

#[test]
fn a_gemma_call_gives_its_whole_value() {
    let gemma = parser("gemma4", "gemma4");
    for (written, read) in [
        (
            r#"{s:~a}, "b":\n~,o:{k:[1,{m:~~}],z:null}}"#,
            r#"{"s": "a}, \"b\":\\n", "o": {"k": [1, {"m": ""}], "z": null}}"#,
        ),
        (r#"{s: "a,n:1}", "o": {'k': 'it\'s'}, b: True,}"#, r#"{"s": "a,n:1}", "o": {"k": "it's"}, "b": true}"#),
        ("{~a:b~:-1.5,first name:~<tool_call|>~}", r#"{"a:b": -1.5, "first name": "<tool_call|>"}"#),
    ] {
        let text = format!("<|channel>thought\nHm\n<channel|>So {0}{0}", gemma_call(written));
        check(&gemma, &text, "Hm", "So", &[("f", read), ("f", read)]);
    }
    check(&gemma, &format!("<|channel>thought\nHm{}", gemma_call("{}")), "Hm", "", &[("f", "{}")]);
}

#[test]
fn a_gemma_call_with_a_slip_is_text_and_has_no_made_up_keys() {
    for written in ["{o:[1]],n:2}", "{]}", "{s:a, b:c}", "{s:~a~b~}", "{n:1 2}", "{s:~cut", "{o:{n:1}", "{s}", "(n=1)"]
    {
        check_is_content(&parser("gemma4", "gemma4"), &[&gemma_call(written)]);
    }
}

#[test]
fn a_forced_gemma_call_is_in_its_own_notation_whether_or_not_its_markers_are_special() {
    let point = json!({"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]});
    let properties = json!({
        "text": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "points": {"type": "array", "items": point},
        "code": {"type": "string", "pattern": "^a+$"},
        "set": {"type": "array", "items": {"type": "integer", "minimum": 0}, "uniqueItems": true},
    });
    for is_special in [true, false] {
        let model = Model::new(tokenizer_with(&TOKENS, is_special));
        let tools = one_tool(json!({"properties": properties, "required": ["text"]}));
        let matcher = force(&model, ("gemma4", ""), tools, required()).unwrap().1;
        let good =
            ["{text:~~}", r#"{code:"aa",points:[{x:1},{x:2}],set:[1,2],text:~a < "}"~}"#, "{points:[],text:null}"];
        let bad = ["{}", "{points:[{}],text:null}", r#"{code:"b",text:null}"#, "{text:~a~b~}", "{set:[1,1],text:null}"];
        let (good, bad) = (good.map(gemma_call), bad.map(gemma_call));
        model.check(&matcher, &good.each_ref().map(String::as_str), &bad.each_ref().map(String::as_str));

        let tools = vec![json!({"name": "f"}), json!({"name": "g", "strict": true})];
        let among_text = force(&model, ("gemma4", ""), tools, Wanted::default()).unwrap().1;
        model.check(&among_text, &[&gemma_call("{a:[1.5,{b:~}~}],~c d~:null}")], &[&gemma_call("{a:b}")]);
    }
}

#[test]
fn gemma_may_think_before_a_constrained_answer() {
    let model = Model::new(tokenizer_with(&TOKENS, true));
    let after = |prompt| {
        let wanted = Wanted { constraint: Some(Constraint::JsonObject), ..Wanted::default() };
        let plan = Formats::new(None, None, Some("gemma4")).unwrap().plan(&hello(), prompt, wanted).unwrap();
        model.compiler.compile(&plan.grammar.unwrap()).unwrap()
    };
    model.check(&after(""), &["{}", "<|channel>thought\nHm<channel|>{}"], &["<|channel>{}", "Hm<channel|>{}"]);
    model.check(&after("<|channel>thought\n"), &["Hm<channel|>{}"], &["{}"]);
    model.check(&after("<|channel>thought\n<channel|>"), &["{}"], &["<|channel>thought\n<channel|>{}"]);
}

#[test]
fn glm_calls_are_read_with_or_without_line_ends() {
    let glm = parser("glm45", "glm45");
    let call = "<tool_call>f|<arg_key>s</arg_key>|<arg_value> 1</arg_value> </arg_value>|\
        <arg_key>n</arg_key>|<arg_value>1</arg_value>|</tool_call>|<tool_call>g|</tool_call>";
    for gap in ["", "\n"] {
        let text = format!("\n<think>Hm</think>\nSo\n{}", call.replace('|', gap));
        check(&glm, &text, "Hm", "So", &[("f", r#"{"s": " 1</arg_value> ", "n": 1}"#), ("g", "{}")]);
    }
    check_is_content(
        &glm,
        &[r#"<tool_call>{"name": "f"}</tool_call>"#, "<tool_call> is a tag", "<tool_call></tool_call>"],
    );
    check(&glm, "<tool_call>f<arg_key>s</arg_key><arg_value>cu", "", "", &[("f", r#"{"s": "cu"#)]);
}

#[test]
fn a_budget_holds_for_reasoning_that_opens_on_a_new_line() {
    let model = Model::plain();
    let wanted = Wanted { thinking_token_budget: Some(1), ..Wanted::default() };
    let plan = Formats::new(None, None, Some("glm45")).unwrap().plan(&hello(), "", wanted).unwrap();
    let matcher = model.compiler.compile(&plan.grammar.unwrap()).unwrap();
    assert_eq!(allowed(&mut model.follow(&matcher, "\n<think>a").unwrap()), [tokmill_text::testing::THINK_END]);
}

#[test]
fn text_may_stand_on_both_sides_of_deepseek_and_lfm2_calls() {
    let one = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"s\": \"```\"}\n```<｜tool▁call▁end｜>";
    let text = format!("So<｜tool▁calls▁begin｜>{one}\n{one}<｜tool▁calls▁end｜>```a");
    check(&parser("deepseek_v3", "deepseek_v3"), &text, "", "So```a", &[("f", r#"{"s": "```"}"#); 2]);
    let text = "So<|tool_call_start|>[f(s='a'), g()]<|tool_call_end|>Checking";
    check(&parser("lfm2", "none"), text, "", "SoChecking", &[("f", r#"{"s": "a"}"#), ("g", "{}")]);
    check_is_content(&parser("lfm2", "none"), &["[g()]"]);
}

#[test]
fn a_template_that_joins_arguments_to_text_gets_their_json() {
    let source = "{% for m in messages %}{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}\
        {% endfor %}{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": r#"{"a":"é"}"#}});
    let chat: Chat = chat(json!([{"role": "assistant", "tool_calls": [call]}]));
    assert_eq!(renderer(source, &tokenizer_with(&[], false)).render(&chat).unwrap().text(), r#"f{"a": "é"}"#);
}

#[test]
fn text_that_would_end_the_turn_after_the_last_result_goes_before_its_call() {
    let source = "{% for m in messages if m.role != 'tool' %}{% if m.tool_calls %}[{{ m.tool_calls[0].function.name }}=\
        {{ messages[-1].content }}]{{ m.content + '<end>' if m.content }}{% else %}{{ m.content }}{% endif %}{% endfor %}";
    let calls = json!([{"function": {"name": "f"}}]);
    let chat =
        chat(json!([{"role": "assistant", "content": "So", "tool_calls": calls}, {"role": "tool", "content": "1"}]));
    assert_eq!(renderer(source, &tokenizer_with(&[], false)).render(&chat).unwrap().text(), "So[f=1]");
}
