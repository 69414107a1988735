use serde_json::{Value, json};
use tokmill_text::testing::{EOS, THINK, THINK_END, VOCAB_SIZE};
use tokmill_text::{Constraint, Formats, GrammarCompiler, Matcher, Wanted};

use crate::{Model, allowed, assert_error, hello, random, tokenizer_with};

fn check(constraint: Constraint, good: &[&str], bad: &[&str]) {
    let model = Model::plain();
    model.check(&model.compile(constraint).unwrap(), good, bad);
}

fn one_boolean() -> Value {
    json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": false})
}

#[test]
fn a_schema_admits_compact_spaced_and_indented_json() {
    let good = [r#"{"ok":true}"#, r#"{"ok": false}"#, "{\n    \"ok\": true\n}"];
    let bad = ["{}", r#"{"ok": 1}"#, r#"{"ok": true"#, r#"{"ok": true} "#, r#"{"ok": true, "b": 1}"#];
    check(Constraint::Json(one_boolean()), &good, &bad);
    check(Constraint::Json(one_boolean().to_string().into()), &good, &bad);
    check(Constraint::JsonObject, &["{}", r#"{"a": [1, {"é\n": null}]}"#], &["[]", "1", "{a: 1}"]);
}

#[test]
fn a_number_may_be_bounded_by_the_range_of_its_type() {
    let list = |items| Constraint::Json(json!({"type": "array", "items": {"anyOf": [items]}}));
    let long = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    check(list(long), &["[-8999999999999999999, 0, 12]"], &["[9223372036854775808]", "[0.5]"]);
    let double = json!({"type": "number", "minimum": f64::MIN, "exclusiveMaximum": f64::MAX});
    check(list(double), &["[-0.5, 0, 1234.25]"], &["[true]"]);
    let data = json!({"minimum": -9_100_000_000_000_000_000_i64});
    check(Constraint::Json(json!({"const": data})), &[&data.to_string()], &[r#"{"minimum":-9000000000000000000}"#]);
}

#[test]
fn a_schema_may_refer_to_itself() {
    let node = json!({"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2});
    check(Constraint::Json(json!({"$ref": "#/$defs/node", "$defs": {"node": node}})), &["[[], [[]]]"], &["[[],[],[]]"]);
}

#[test]
fn a_model_that_loves_whitespace_still_ends_its_json() {
    let model = Model::plain();
    let mut sneaky = one_boolean();
    sneaky["x-guidance"] = json!({"whitespace_flexible": true});
    for schema in [one_boolean(), sneaky] {
        let matcher = model.compile(Constraint::Json(schema)).unwrap();
        for (loved, most) in [("\n", 18), (" ", 18), ("\n\r\t ", 180)] {
            let favourite = |mask: &[u32]| loved.bytes().map(u32::from).find(|token| mask.contains(token));
            let tokens = model.generate(&matcher, |mask| favourite(mask).unwrap_or(mask[mask.len() - 1]));
            assert!(tokens.len() <= most, "{} tokens", tokens.len());
            assert!(serde_json::from_str::<Value>(&model.tokenizer.decode(&tokens, true)).unwrap()["ok"].is_boolean());
        }
    }
}

#[test]
fn any_walk_through_the_masks_gives_valid_json() {
    let model = Model::new(tokenizer_with(&["\":", "\"}", ", \"", "é", "\n\n"], false));
    let word = json!({"type": "string", "minLength": 2, "maxLength": 4});
    let count = json!({"type": "integer", "minimum": -3, "maximum": 12});
    let schema = json!({"type": "array", "prefixItems": [word, count], "minItems": 2, "maxItems": 2});
    let matcher = model.compile(Constraint::Json(schema)).unwrap();
    let mut below = random(3);
    for _ in 0..50 {
        let tokens = model.generate(&matcher, |mask| mask[below(mask.len())]);
        assert!(tokens[..tokens.len() - 1].iter().all(|&token| !model.tokenizer.is_special(token)));
        let (word, count): (String, f64) = serde_json::from_str(&model.tokenizer.decode(&tokens, true)).unwrap();
        assert!(
            (2..=4).contains(&word.chars().count()) && (-3..=12).any(|n| f64::from(n) == count),
            "{word:?} {count}"
        );
    }
}

#[test]
fn a_regex_matches_the_whole_reply() {
    check(Constraint::Regex(r"\d{2}/[\w-.]+".into()), &["12/a-b.c"], &["12/", "x12/a", "١٢/a"]);
    check(Constraint::Regex("^(a|b\nc)$".into()), &["a", "b\nc"], &["ab"]);
    check(Constraint::Regex(r"a\\".into()), &[r"a\"], &["a"]);
}

#[test]
fn choices_are_taken_literally() {
    let choices = ["a", "a.b", "", "ok 🦀 \"\\\n\x7f", "\" | /.*/"];
    check(Constraint::Choice(choices.map(String::from).into()), &choices, &["a.", "axb", "b"]);
}

#[test]
fn a_complete_reply_allows_only_the_end() {
    let mut model = Model::plain();
    model.compiler = GrammarCompiler::new(model.tokenizer.clone(), &[EOS, THINK, 9999]);
    let matcher = model.compile(Constraint::Choice(vec!["a".into(), "ab".into()])).unwrap();
    let mut may_go_on = model.follow(&matcher, "a").unwrap();
    assert_eq!((may_go_on.is_complete(), allowed(&mut may_go_on)), (false, vec![98, EOS, THINK]));
    let mut done = model.follow(&matcher, "ab").unwrap();
    assert_eq!((done.is_complete(), allowed(&mut done)), (true, vec![EOS, THINK]));
    let mut broken = matcher.clone();
    assert_error(broken.advance(99), "could not be followed");
    assert!(!broken.is_complete() && broken.mask().is_err());
}

#[test]
fn lark_is_read() {
    let lark = "start: \"(\" start \")\" | NUMBER\r\nNUMBER: /[0-9]+/ | \"::=\"\r\n";
    check(Constraint::Grammar(lark.into()), &["7", "((12))"], &["(7", "()"]);
}

#[test]
fn gbnf_is_read() {
    let sql = r##"
        # Rules run over lines, and names may have any case.
        root ::= "SELECT " Column-list ws "FROM t" (";" |)
        Column-list ::= column
            ("," ws column){0,2}
        column ::= [a-c_\]-]+ | "\"" [^"\n]{2} "\x22" | "#" .
        ws ::= [ \t]? " "*
    "##;
    let good = ["SELECT a_]-,  \"é1\",#\n FROM t;", "SELECT aFROM t"];
    let bad = ["SELECT d FROM t", "SELECT a,a,a,a FROM t", "SELECT \"a\" FROM t"];
    check(Constraint::Grammar(sql.into()), &good, &bad);

    let sums = "root ::= term (ws [-+] ws term)*\nterm ::= [0-9]+ | \"(\" ws root ws \")\"\nws ::= \" \"?";
    check(Constraint::Grammar(sums.into()), &["1", "12+(3 - (4))", "( 1 ) - 2"], &["", "1+", "(1", "1 2"]);
    check(Constraint::Grammar(r#"root ::= [a-z]+ "a" root? | "\u00e9"{2,}+"#.into()), &["bba", "éé"], &["bb", "é"]);
}

#[test]
fn gbnf_whitespace_leaves_a_line_end_for_the_next_rule() {
    let lines = r#"root ::= (term "\n")+
                   term ::= [a-z]+ ws | "(" term ")" ws
                   ws ::= [ \t\n]*"#;
    check(Constraint::Grammar(lines.into()), &["a\n", "(b ) \n\nc\n"], &["a", "a b\n"]);
}

fn after_prompt(model: &Model, prompt: &str, wanted: Wanted) -> Matcher {
    let plan = Formats::new(None, None, Some("qwen3")).unwrap().plan(&hello(), prompt, wanted).unwrap();
    model.compiler.compile(&plan.grammar.unwrap()).unwrap()
}

fn yes() -> Wanted {
    Wanted { constraint: Some(Constraint::Choice(vec!["yes".into()])), ..Wanted::default() }
}

#[test]
fn a_constraint_applies_only_after_the_reasoning() {
    let model = Model::new(tokenizer_with(&["\n\n"], false));
    let bad = ["no", "<think>hm</think>no", "<think>hm", "<think>hm</think>", "<think></think>\n\n\n\nyes"];
    model.check(&after_prompt(&model, "", yes()), &["yes", "<think>no</think>\n\nyes", "<think></think>yes"], &bad);
    model.check(&after_prompt(&model, "<think>\n", yes()), &["no</think>\nyes"], &["yes", "no"]);
    model.check(&after_prompt(&model, "<think>\n\n</think>\n\n", yes()), &["yes"], &["<think></think>yes"]);
    model.check(&after_prompt(&model, "what is <think> for?\nassistant:", yes()), &["yes"], &["no</think>yes"]);
}

#[test]
fn an_end_of_reasoning_spelled_in_pieces_starts_the_constraint_too() {
    let model = Model::new(tokenizer_with(&[">no"], false));
    let overrun = VOCAB_SIZE as u32;
    let mut matcher = after_prompt(&model, "<think>", yes());
    assert!(allowed(&mut matcher).contains(&overrun));
    matcher = model.follow(&matcher, "</think").unwrap();
    assert!(!allowed(&mut matcher).contains(&overrun));
    model.check(&matcher, &[">yes"], &["> no"]);
}

#[test]
fn a_constraint_that_spells_the_reasoning_governs_it() {
    let model = Model::plain();
    let wanted = Wanted { constraint: Some(Constraint::Regex("<think>a+</think>b".into())), ..Wanted::default() };
    model.check(&after_prompt(&model, "", wanted), &["<think>aa</think>b"], &["<think>x</think><think>a</think>b"]);
}

#[test]
fn a_thinking_budget_forces_the_end_of_the_reasoning_and_nothing_else() {
    let model = Model::plain();
    let matcher = after_prompt(&model, "", Wanted { thinking_token_budget: Some(3), ..Wanted::default() });
    assert_eq!(allowed(&mut model.follow(&matcher, "<think>ab").unwrap()).len(), VOCAB_SIZE);
    assert_eq!(allowed(&mut model.follow(&matcher, "<think>abc").unwrap()), [THINK_END]);
    assert!(model.follow(&matcher, "<think>abc</think>d").unwrap().is_free());
    assert!(model.follow(&matcher, "a").unwrap().is_free());
    let constrained = after_prompt(&model, "<think>", Wanted { thinking_token_budget: Some(0), ..yes() });
    model.check(&constrained, &["</think>yes"], &["a</think>yes", "</think>no"]);
}
