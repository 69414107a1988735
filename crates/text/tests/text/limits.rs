//! A constraint is enforced or refused, never dropped, and the largest ones cannot crash the process.

use serde_json::{Map, Value, json};
use tokmill_text::Chat;
use tokmill_text::Constraint::{Choice, Grammar, Json, Regex};

use crate::{Model, assert_error, chat, hello, renderer, tokenizer_with};

#[test]
fn a_constraint_that_cannot_be_enforced_is_refused() {
    let model = Model::plain();
    let cases = [
        (Json(json!({})), "the schema is empty"),
        (Json(json!({"name": "wrapped", "schema": {"type": "object"}})), "the schema is empty"),
        (Json(json!(true)), "must be a JSON object"),
        (Json(json!("{\"type\"")), "not valid JSON"),
        (Json(json!({"type": "colour"})), "colour"),
        (Json(json!({"type": "string", "pattern": "(a"})), "unclosed group"),
        (Json(json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}})), "uniqueItems"),
        (Json(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        (Json(json!({"$ref": "#/$defs/absent"})), "absent"),
        (Json(json!({"$ref": "other.json"})), "other.json"),
        (Json(json!({"$ref": "#"})), "cannot be used"),
        (Regex(String::new()), "the regex is empty"),
        (Regex("[a".into()), "unclosed character class"),
        (Regex("a\\".into()), "lone backslash"),
        (Regex("(?=a)b".into()), "look-around"),
        (Choice(Vec::new()), "choices is empty"),
        (Grammar("start: missing".into()), "missing"),
        (Grammar("start: start".into()), "cannot be used"),
        (Grammar("root ::= missing".into()), "uses the rule \"missing\", but does not define it"),
        (Grammar("top ::= \"a\"".into()), "no rule named \"root\""),
        (Grammar("root ::= \"a\"\nb ::= (\"a\" ]".into()), "line 2: unexpected ']'"),
        (Grammar("root ::= \"a".into()), "not closed"),
    ];
    for (constraint, expected) in cases {
        assert_error(model.compile(constraint), expected);
    }
}

fn nested(levels: usize) -> Value {
    (1..levels).fold(json!({"type": "null"}), |items, _| json!({"type": "array", "items": items}))
}

#[test]
fn a_constraint_past_a_limit_is_refused() {
    let model = Model::plain();
    let cases = [
        (Json(json!({"enum": [1, {"id": (1_i64 << 53) + 1}]})), "9007199254740993 in the schema is too large"),
        (Json(nested(101)), "more than 100 levels deep"),
        (Json(format!("{}{{}}{}", r#"{"items":"#.repeat(10_000), "}".repeat(10_000)).into()), "recursion limit"),
        (Json(json!({"anyOf": vec![json!({}); 20_000]})), "more than 20000 JSON values"),
        (Json(json!({"type": "object", "required": vec!["a"; 1001]})), "1001 properties, the limit is 1000"),
        (Grammar(format!("root ::= \"a\"{}", "?".repeat(60_000))), "60000 rules and groups, the limit is 4000"),
        (Json(json!({"const": "a".repeat(1 << 20)})), "the limit is 1048576"),
        (Choice(vec![String::new(); 20_001]), "20001 choices, the limit is 20000"),
        (Choice(vec!["a".repeat(1 << 20); 2]), "the limit is 1048576"),
        (Regex("a".repeat(200_000)), "the regex has 200000 bytes, the limit is 65536"),
        (Regex(format!("{}a{}", "(".repeat(10_000), ")".repeat(10_000))), "cannot be used"),
        (Grammar(format!("root ::= {}", "(".repeat(10_000))), "nested more than 100 deep"),
        (Grammar(format!("start: {}", "(".repeat(10_000))), "too deeply nested"),
    ];
    for (constraint, expected) in cases {
        assert_error(model.compile(constraint), expected);
    }
}

#[test]
fn large_constraints_within_the_limits_compile() {
    let model = Model::plain();
    model.check(&model.compile(Json(nested(100))).unwrap(), &["[[[]]]"], &["[1]"]);

    let optional: Map<_, _> = (0..1000).map(|n| (n.to_string(), json!({"type": "null"}))).collect();
    let wide = model.compile(Json(json!({"type": "object", "properties": optional}))).unwrap();
    model.check(&wide, &[r#"{"0": null, "999": null}"#], &[r#"{"0": 1}"#]);

    let links = 3000;
    let link = |n: usize| (n.to_string(), json!({"$ref": format!("#/$defs/{}", n + 1)}));
    let mut definitions: Map<_, _> = (0..links).map(link).collect();
    definitions.insert(links.to_string(), json!({"type": "null"}));
    model.check(&model.compile(Json(json!({"$ref": "#/$defs/0", "$defs": definitions}))).unwrap(), &["null"], &["1"]);

    let rules: String = (0..links).map(|n| format!("r{n} ::= r{}\n", n + 1)).collect();
    model.check(&model.compile(Grammar(format!("root ::= r0\n{rules}r{links} ::= \"a\""))).unwrap(), &["a"], &["b"]);
}

#[test]
fn a_keyword_that_only_annotates_never_refuses_a_schema() {
    let model = Model::plain();
    let properties = json!({
        "format": {"type": "string", "format": "path", "deprecated": true, "contentSchema": {}},
        "list": {"type": "array", "uniqueItems": false, "minContains": 1},
        "map": {"type": "object", "propertyNames": {"type": "string"}, "unevaluatedProperties": true},
        "id": {"type": "string", "format": "uuid4"},
        "day": {"type": "string", "format": "date"},
    });
    let matcher = model.compile(Json(json!({"type": "object", "properties": properties}))).unwrap();
    let good = r#"{"format": "a b", "list": [1, 1], "map": {"a": 1}, "id": "01234567-89ab-4def-8123-456789abcdef"}"#;
    model.check(&matcher, &[good], &[&good.replace("-4", "-1"), r#"{"format": 1}"#, r#"{"day": "soon"}"#]);
}

#[test]
fn a_bound_that_a_double_cannot_hold_admits_nothing_outside_it() {
    let model = Model::plain();
    let power = 1_i64 << 53;
    let matcher = model.compile(Json(json!({"type": "integer", "minimum": power + 1, "maximum": power + 7}))).unwrap();
    model.check(&matcher, &[&(power + 4).to_string()], &[&power.to_string(), &(power + 8).to_string()]);
}

#[test]
fn a_conversation_that_would_cost_out_of_proportion_is_refused() {
    let tokenizer = tokenizer_with(&[], false);
    let contents = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let render = |source: &str, chat: Chat| renderer(&format!("{contents}{source}"), &tokenizer).render(&chat);

    let call = json!({"function": {"name": "f", "arguments": format!("[{}0]", "0,".repeat(200_000))}});
    assert_error(render("", chat(json!([{"role": "assistant", "tool_calls": [call]}]))), "JSON values, the limit");
    let documents = vec![json!("a".repeat(100)); 10_000];
    assert_error(render("", Chat { documents, ..hello() }), "the entries of documents times their bytes");

    let long = Chat { tools: vec![json!({"name": "a".repeat(1 << 20)})], ..hello() };
    assert_error(render("{% for _ in range(99) %}{{ tools[0].name }}{% endfor %}", long), "it prints more than");
    let deep = (0..100).fold(json!(vec![0; 5000]), |inner, _| json!([inner]));
    let deep = Chat { kwargs: [("deep".into(), deep)].into_iter().collect(), ..hello() };
    assert_error(render("{{ deep | tojson(indent=40) }}", deep), "laying a value out would add");
}

#[test]
fn what_pydantic_and_zod_write_for_common_types_is_enforced() {
    let model = Model::plain();
    let record = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}});
    let string = |pattern| json!({"type": "string", "pattern": pattern});
    let mut complete = record(json!({"type": "string", "enum": ["a", "b"]}));
    complete["required"] = json!(["a", "b"]);
    let cases = [
        (record(json!({"$ref": "#/$defs/key"})), r#"{"a.b": 1}"#, r#"{"axb": 1}"#),
        (complete, r#"{"a": 1, "b": 2}"#, r#"{"a": 1, "b": 2, "c": 3}"#),
        (record(json!({"type": "string", "minLength": 1})), r#"{"x": 1}"#, r#"{"": 1}"#),
        (
            json!({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": true}),
            r#"["a", "b"]"#,
            r#"["a", "a"]"#,
        ),
        (json!({"type": "array", "items": {"type": "boolean"}, "uniqueItems": true}), "[false, true]", "[true, true]"),
        (record(json!({"format": "path"})), r#"{"a b": 1}"#, r#"{"a": "b"}"#),
        (record(json!({"format": "date"})), r#"{"2024-02-29": 1, "2023-12-31": 2}"#, r#"{"2023-02-29": 1}"#),
        (record(json!({"format": "uuid"})), r#"{"01234567-89ab-4def-8123-456789abcdef": 1}"#, r#"{"a": 1}"#),
        (json!({"anyOf": [{"not": {}}, {"type": "string"}]}), r#""a""#, "1"),
        (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), r#""-1.50""#, r#""-.""#),
        (json!({"anyOf": [{"type": "number"}, string(r"^(?!^[-+.]*$)[+-]?0*(?=\d{0,2})\d*$")]}), "1.5", r#""x""#),
        (string(r"^(?=.*\d)(?=.{3,4}$)[a-z\d]+$"), r#""ab1""#, r#""abc""#),
        (string(r"^(?=.{3,4}$)[a-z]+$"), r#""abcd""#, r#""abcde""#),
    ];
    for (schema, good, bad) in cases {
        let schema = json!({"allOf": [schema], "$defs": {"key": {"enum": ["a.b"], "title": "Key", "type": "string"}}});
        model.check(&model.compile(Json(schema)).unwrap(), &[good], &[bad]);
    }
}
