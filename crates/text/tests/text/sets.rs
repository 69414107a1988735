use std::collections::HashSet;

use serde_json::{Value, json};
use tokmill_text::Constraint::{Json, StructuralTag};
use tokmill_text::{Chat, Formats, ToolChoice, Wanted};

use crate::{Model, assert_error, hello, random, tokenizer_with};

fn set(kind: &str) -> Value {
    json!({"type": "array", "items": {"type": kind}, "uniqueItems": true})
}

fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

#[test]
fn a_set_repeats_nothing_and_a_list_beside_it_may() {
    let model = Model::plain();
    let list = json!({"type": "array", "items": {"type": "string"}});
    let properties = json!({"my tags": {"$ref": "#/$defs/tags"}, "ids": {"anyOf": [set("integer"), {"type": "null"}]}, "tags": list});
    let schema = json!({"type": "array", "items": object(properties), "$defs": {"tags": set("string")}});
    let good = [
        r#"[{"my tags": ["a", "ab", "", "\"", "]", "\\"], "ids": [1, 12, 0, 10, -1], "tags": ["a", "a"]}]"#,
        r#"[{"my tags": ["a"], "ids": null}, {"my tags": ["a"]}]"#,
    ];
    let bad = [
        r#"[{"my tags": ["]", "b", "]"]}]"#,
        "[{\"my tags\" :\n  [\n  \"\",\n  \"\"]}]",
        r#"[{"my tags": ["\n", "\u000a"]}]"#,
        r#"[{"ids": [12, 1, 12]}]"#,
        r#"[{"ids": [0, -0]}]"#,
    ];
    model.check(&model.compile(Json(schema)).unwrap(), &good, &bad);
    model.check(&model.compile(Json(set("string").to_string().into())).unwrap(), &[r#"["a"]"#], &[r#"["a","a"]"#]);

    let structure = json!({"begin": "<f>", "schema": object(json!({"ids": set("integer")})), "end": "</f>"});
    let tag = model.compile(StructuralTag(json!({"structures": [structure], "triggers": ["<f"]}))).unwrap();
    model.check(&tag, &[r#"<f>{"ids": [1, 2]}</f>"#], &[r#"<f>{"ids": [1, 1]}</f>"#]);
}

#[test]
fn a_model_that_would_repeat_itself_always_finds_a_way_on() {
    let model = Model::new(tokenizer_with(&["a\"", "\",\"", "\"\",", "1,1", "0]", ",0"], false));
    let mut below = random(5);
    let listed = json!({"enum": ["a", "aa", "a0", "a1", "0", "01", "011", "1", "[", ""]});
    for (items, least) in [(json!({"type": "string"}), 6), (json!({"type": "integer"}), 6), (listed, 9)] {
        let schema = json!({"type": "array", "items": items, "uniqueItems": true, "minItems": least});
        let matcher = model.compile(Json(schema)).unwrap();
        for _ in 0..40 {
            let tokens = model.generate(&matcher, |mask| {
                let is_liked =
                    |token: &u32| model.tokenizer.token_bytes(*token).iter().all(|c| b"[]a01\",".contains(c));
                let liked: Vec<u32> = mask.iter().copied().filter(is_liked).collect();
                liked.get(below(liked.len().max(1))).copied().unwrap_or(mask[0])
            });
            let items: Vec<Value> = serde_json::from_str(&model.tokenizer.decode(&tokens, true)).unwrap();
            assert_eq!(items.iter().collect::<HashSet<_>>().len(), items.len(), "{items:?}");
        }
    }
}

#[test]
fn a_set_is_enforced_in_each_kind_of_call() {
    let model = Model::plain();
    let tools = vec![json!({"name": "f", "parameters": object(json!({"ids": set("integer")}))})];
    let chat = Chat { tools, ..hello() };
    for (format, call) in [
        ("hermes", "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"ids\": [1, 2]}}\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=ids>\n[1, 2]\n</parameter>\n</function>\n</tool_call>"),
        ("pythonic", "[f(ids=[1, 2])]"),
    ] {
        let wanted = Wanted { tool_choice: ToolChoice::Required, ..Wanted::default() };
        let plan = Formats::new(None, Some(format), None).unwrap().plan(&chat, "", wanted).unwrap();
        model.check(&model.compiler.compile(&plan.grammar.unwrap()).unwrap(), &[call], &[&call.replace('2', "1")]);
    }
}

#[test]
fn a_set_that_cannot_be_enforced_is_refused_with_the_reason() {
    let model = Model::plain();
    let mut anchored = set("string");
    anchored["$anchor"] = "set".into();
    for (schema, reason) in [
        (set("number"), "make this set a list"),
        (json!({"type": "array", "items": set("string")}), "the value of a named property"),
        (object(json!({"a": set("string"), "b": object(json!({"a": {"type": "array"}}))})), "rename one"),
        (json!({"$ref": "#set", "$defs": {"set": anchored}}), "a plain path"),
    ] {
        assert_error(model.compile(Json(schema)), reason);
    }
}
