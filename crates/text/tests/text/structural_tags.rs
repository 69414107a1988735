use serde_json::{Value, json};
use tokmill_text::Constraint::StructuralTag;
use tokmill_text::{Chat, Formats, Wanted};

use crate::replies::read;
use crate::{Model, assert_error, hello};

#[track_caller]
fn check(format: Value, good: &[&str], bad: &[&str]) {
    let model = Model::plain();
    model.check(&model.compile(StructuralTag(json!({"type": "structural_tag", "format": format}))).unwrap(), good, bad);
}

fn tag(begin: &str, content: Value, end: Value) -> Value {
    json!({"type": "tag", "begin": begin, "content": content, "end": end})
}

fn integer() -> Value {
    json!({"type": "json_schema", "json_schema": {"type": "integer"}})
}

#[test]
fn structures_are_enforced_after_their_triggers() {
    let model = Model::plain();
    let structures = json!([
        {"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"},
        {"begin": "<f=b>", "schema": {"type": "boolean"}, "end": "</f>"},
        {"begin": "<s>go", "end": "<s>"},
    ]);
    let tag = json!({"structures": structures, "triggers": ["<f=", "<s"]});
    let good = ["", "a < b <f", "x<f=a>1</f> y <f=b>true</f>z", "x<s>go[1]<s>"];
    for tag in [tag.to_string().into(), tag] {
        model.check(&model.compile(StructuralTag(tag)).unwrap(), &good, &["<f=a>true</f>", "<f=c>", "x<f=a>1", "<s>x"]);
    }
}

#[test]
fn triggered_tags_may_be_required_or_end_the_reply() {
    let tags = |at_least_one: bool, stop_after_first: bool| {
        json!({
            "type": "triggered_tags", "triggers": ["<a"], "tags": [tag("<a>", integer(), ";".into())],
            "at_least_one": at_least_one, "stop_after_first": stop_after_first,
        })
    };
    check(tags(true, false), &["<a>1;", "<a>1;x<a>2;y"], &["", "x<a>1;"]);
    check(tags(false, true), &["x", "x<a>1;"], &["<a>1;x"]);
    check(tags(true, true), &["<a>1;"], &["x", "<a>1;<a>1;"]);
    check(tag("[", tags(false, false), "]]".into()), &["[x]y<a>1;]]"], &["[x", "[x]]y"]);
}

#[test]
fn formats_compose() {
    let text = json!({"type": "any_text", "excludes": ["no"]});
    let fixed = |value| json!({"type": "const_string", "value": value});
    let answer = json!({"type": "or", "elements": [
        {"type": "regex", "pattern": "[a-c]+"},
        {"type": "grammar", "grammar": "root ::= \"(\" root? \")\""},
        {"type": "plus", "content": fixed("!")},
    ]});
    let sequence = json!({"type": "sequence", "elements": [tag("<t>", text.clone(), json!(["</t>", "END"])), answer]});
    check(sequence, &["<t>a </ b</t>abc", "<t>END(())", "<t></t>!!"], &["<t>no</t>a", "<t></t>", "<t>a</t>d</t>a"]);
    check(json!({"type": "sequence", "elements": [text, fixed("=>"), integer()]}), &["a = b=>1"], &["a=>b"]);
    let list = json!({"type": "tags_with_separator", "tags": [tag("(", integer(), ")".into())], "separator": ","});
    check(list, &["", "(1),(2)"], &["(1)(2)", "(1),"]);
}

#[test]
fn calls_that_a_structural_tag_describes_are_parsed() {
    let tag = json!({"structures": [{"begin": "<tool_call>", "end": "</tool_call>"}], "triggers": ["<tool_call>"]});
    let chat = Chat { tools: vec![json!({"name": "f"})], ..hello() };
    let wanted = Wanted { constraint: Some(StructuralTag(tag)), ..Wanted::default() };
    let plan = Formats::new(None, Some("hermes"), None).unwrap().plan(&chat, "", wanted).unwrap();
    let text = r#"So <tool_call>{"name": "f"}</tool_call>"#;
    let model = Model::plain();
    model.check(&model.compiler.compile(&plan.grammar.unwrap()).unwrap(), &[text], &["<tool_call>x"]);
    assert_eq!(read(&plan.parser, [text]).calls, [("f".into(), "{}".into())]);
}

#[test]
fn a_bad_structural_tag_is_refused() {
    let compile = |tag| Model::plain().compile(StructuralTag(tag));
    assert_error(compile(json!({})), "needs a format, or structures and triggers");
    assert_error(compile(json!({"format": {"type": "token"}})), "unknown variant `token`");
    assert_error(compile(json!({"structures": [{"begin": "a", "end": "b"}], "triggers": ["c"]})), "no trigger starts");
}
