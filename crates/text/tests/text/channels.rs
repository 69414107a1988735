//! Replies in Harmony's channels: their parser, their grammars, their prompts and their ends.

use serde_json::{Value, json};
use tokmill_text::{
    Chat, ChatRenderer, ChatTemplate, Constraint, Detokenizer, Formats, Plan, TextOptions, ToolChoice, Wanted,
    end_tokens,
};

use crate::replies::{check, check_is_content, read, with_tools};
use crate::{Model, allowed, assert_error, chat, edit, folder, renderer, tokenizer_with};

pub const TOKENS: [&str; 7] =
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"];
const THOUGHT: &str = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";
const CALL: &str = r#"<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}"#;

/// As gpt-oss's does, it prints one call of a message, names a result after the latest call, needs a tool's
/// description, and refuses text beside reasoning.
const TEMPLATE: &str = "{# <|start|>assistant<|channel|>analysis <|channel|>final #}{{ reasoning_effort }}\
    {% set last = namespace() %}{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}\
    {% for m in messages %}{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}\
    {% set last.name = m.tool_calls[0].function.name %}({{ m.content or m.thinking }})[{{ last.name }}]\
    {% elif m.role == 'tool' %}[{{ last.name }}={{ m.content }}]{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}";

fn plan(chat: &Chat, wanted: Wanted) -> Plan {
    Formats::new(None, Some("openai"), None).unwrap().plan(chat, "<|start|>assistant", wanted).unwrap()
}

fn constrained(constraint: Constraint) -> Wanted {
    Wanted { constraint: Some(constraint), ..Wanted::default() }
}

#[test]
fn each_channel_goes_to_its_own_place() {
    let parser = plan(&with_tools(), Wanted::default()).parser;
    check(&parser, &format!("{THOUGHT}{FINAL}\nYes <|end|> <"), "Hm", "\nYes <|end|> <", &[]);
    check(&parser, &format!("{THOUGHT}{THOUGHT}{FINAL}Yes<|return|>"), "Hm\nHm", "Yes", &[]);
    let remark = "<|channel|>commentary<|message|>Looking<|end|><|start|>assistant";
    check(&parser, &format!("{THOUGHT}{remark}{CALL}<|call|>"), "Hm", "Looking", &[("g", "{}")]);
    let arguments = r#"{"s": "<|end|><|start|> }"}"#;
    let call = format!(" to=functions.f<|channel|>commentary json<|message|>{arguments}");
    check(&parser, &format!("{call}<|end|><|start|>assistant{CALL}"), "", "", &[("f", arguments), ("g", "{}")]);
}

#[test]
fn a_call_under_a_malformed_header_has_the_declared_name() {
    let parser = plan(&with_tools(), Wanted::default()).parser;
    for header in [
        "<|channel|>analysis to=functions.f code<|message|>",
        "<|channel|>commentary to=functions.f<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.fcommentary<|message|>",
        "<|channel|>commentary to=f<|message|>\n",
        "<|channel|>functions.f<|message|>",
        "<|channel|>commentary to=functions.f <|constrain|>json",
    ] {
        check(&parser, &format!(r#"{THOUGHT}{header}{{"n": 1}}"#), "Hm", "", &[("f", r#"{"n": 1}"#)]);
    }
    check(&parser, "<|channel|>commentary to=functions.g<|message|><|call|>", "", "", &[("g", "{}")]);
    check(&parser, "<|channel|>analysis to=python<|message|>print(1)", "print(1)", "", &[]);
    let no_tools = plan(&with_tools(), Wanted { tool_choice: ToolChoice::None, ..Wanted::default() }).parser;
    check(&no_tools, CALL, "", "{}", &[]);
}

#[test]
fn an_answer_under_a_malformed_header_is_not_lost() {
    let parser = plan(&with_tools(), Wanted::default()).parser;
    for header in
        ["<|channel|>We answer<|message|>", "<|message|>", "<|channel|>final ", "<|channel|>", " to=user<|message|>"]
    {
        check(&parser, &format!("{THOUGHT}{header}Yes"), "Hm", "Yes", &[]);
    }
    check(&parser, &format!("<|channel|>Let me see<|end|><|start|>assistant{FINAL}Yes"), "Let me see", "Yes", &[]);
    check(&parser, &format!("<|channel|>analysis<|message|>Hm{FINAL}Yes"), "Hm", "Yes", &[]);
    check_is_content(&parser, &["", "No header"]);
    let long = "word ".repeat(200);
    assert_eq!(read(&parser, [format!("<|channel|>final {long}")]).content, long);
    for cut in ["<|channel|>", "<|channel|>fin", "<|channel|>commentary to=func", " to=functions.f<|channel|>comm"] {
        check(&parser, &format!("{THOUGHT}{cut}"), "Hm", "", &[]);
    }
}

#[test]
fn a_reply_that_is_cut_inside_a_header_shows_none_of_it() {
    let parser = plan(&with_tools(), Wanted::default()).parser;
    for header in [
        " to=functions.f<|channel|>commentary code",
        "<|channel|>analysis to=functions.f json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>final <|constrain|>json",
    ] {
        let is_between_tokens = |cut: &&str| cut.matches('<').count() == cut.matches('>').count();
        for cut in (0..=header.len()).map(|end| &header[..end]).filter(is_between_tokens) {
            check(&parser, cut, "", "", &[]);
            check(&parser, &format!("{THOUGHT}{cut}"), "Hm", "", &[]);
        }
    }
}

#[test]
fn a_constraint_applies_to_the_final_channel() {
    let model = Model::new(tokenizer_with(&TOKENS, true));
    let compile = |chat: &Chat, wanted| model.compiler.compile(&plan(chat, wanted).grammar.unwrap()).unwrap();
    let tag = json!({"type": "structural_tag", "format": {"type": "const_string", "value": "{}"}});
    for constraint in [
        Constraint::JsonObject,
        Constraint::Regex(r"\{\}".into()),
        Constraint::Choice(vec!["{}".into()]),
        Constraint::Grammar("start: answer\nanswer: \"{}\"".into()),
        Constraint::Grammar("root ::= \"{}\"".into()),
        Constraint::StructuralTag(tag),
    ] {
        let good = [&format!("{FINAL}{{}}")[..], &format!("{THOUGHT}{FINAL}{{}}")];
        let bad = ["{}", THOUGHT, &format!("{THOUGHT}{FINAL}no"), "<|channel|>commentary<|message|>{}"];
        model.check(&compile(&crate::hello(), constrained(constraint)), &good, &bad);
    }
    let either = compile(&with_tools(), constrained(Constraint::JsonObject));
    model.check(&either, &[&format!("{THOUGHT}{CALL}"), &format!("{FINAL}{{}}")], &[&format!("{FINAL}no")]);
    let forced = compile(&with_tools(), Wanted { tool_choice: ToolChoice::Required, ..Wanted::default() });
    model.check(&forced, &[CALL, &format!("{THOUGHT}{CALL}")], &[&format!("{THOUGHT}{FINAL}{{}}")]);
    let mut strict = with_tools();
    strict.tools[1]["function"]["strict"] = true.into();
    let remark = format!("{THOUGHT}<|channel|>commentary<|message|>Looking<|end|><|start|>assistant{CALL}");
    model.check(&compile(&strict, Wanted::default()), &[&remark], &[&remark.replace("{}", r#"{"n": 1}"#)]);

    let continued = Chat { continue_final_message: true, ..chat(json!([{"role": "assistant", "content": "So "}])) };
    model.check(&compile(&continued, constrained(Constraint::JsonObject)), &["{}"], &[&format!("{FINAL}{{}}")]);
    check_is_content(&plan(&continued, Wanted::default()).parser, &["final"]);
    let quoted = r#"{"a": "<|end|><|start|>"}"#;
    check(
        &plan(&with_tools(), constrained(Constraint::JsonObject)).parser,
        &format!("{FINAL}{quoted}"),
        "",
        quoted,
        &[],
    );
}

#[test]
fn a_budget_or_thinking_turned_off_leads_on_to_another_channel() {
    let model = Model::new(tokenizer_with(&TOKENS, true));
    let off = Chat { kwargs: json!({"enable_thinking": false}).as_object().unwrap().clone(), ..crate::hello() };
    for (chat, budget, thought) in [(crate::hello(), Some(2), THOUGHT), (off, None, &THOUGHT.replace("Hm", ""))] {
        let grammar = plan(&chat, Wanted { thinking_token_budget: budget, ..Wanted::default() }).grammar.unwrap();
        let matcher = model.compiler.compile(&grammar).unwrap();
        let mut spent = model.follow(&matcher, thought.split("<|end|>").next().unwrap()).unwrap();
        assert_eq!(allowed(&mut spent), [model.tokenizer.token_id("<|end|>").unwrap()]);
        model.check(&matcher, &[&format!("{thought}{FINAL}Yes"), &format!("{thought}{CALL}")], &[&thought.repeat(2)]);
    }
}

#[test]
fn stop_strings_apply_to_the_final_channel() {
    let tokenizer = tokenizer_with(&TOKENS, true);
    let Plan { markers, parser, .. } = plan(&with_tools(), Wanted::default());
    let stop = ["Hm", "final", "assistant"].map(String::from).into();
    let options = TextOptions { stop, keep: markers, parser: Some(parser.clone()), ..TextOptions::default() };
    let mut detokenizer = Detokenizer::new(tokenizer.clone(), &[], &options);
    let tokens = tokenizer.encode(&format!("{THOUGHT}{FINAL}Yes Hm"), false).unwrap();
    let pieces: Vec<_> = tokens.into_iter().map(|token| detokenizer.push(token, true)).collect();
    assert_eq!(pieces.iter().position(|piece| piece.stop.is_some()), Some(pieces.len() - 1));
    let reply = read(&parser, pieces.iter().map(|piece| &piece.text));
    assert_eq!([reply.reasoning, reply.content], ["Hm", "Yes "]);
}

#[test]
fn parallel_calls_and_text_beside_them_are_printed_in_the_templates_own_form() {
    let call = |name: &str| json!({"id": name, "function": {"name": name, "arguments": "{}"}});
    let result = |id: &str, content: &str| json!({"role": "tool", "tool_call_id": id, "content": content});
    let messages = json!([
        {"role": "assistant", "reasoning": "Hm", "content": "Looking", "tool_calls": [call("f"), call("g")]},
        result("g", "2"),
        result("f", "1"),
    ]);
    let kwargs = [("reasoning_effort".into(), Value::from("xhigh"))].into_iter().collect();
    let chat = Chat { tools: with_tools().tools, kwargs, ..chat(messages) };
    let prompt = renderer(TEMPLATE, &tokenizer_with(&TOKENS, true)).render(&chat).unwrap();
    assert_eq!(prompt.text(), "highfg(Hm\nLooking)[f][f=1]()[g][g=2]");
}

#[test]
fn our_template_replaces_only_a_models_own_that_opens_a_chat_as_it_does() {
    let ours = include_str!("../../src/renderer/harmony.jinja");
    let published = ours.replace(" to=assistant", " to=ALL");
    let tuned = published.replace("ChatGPT", "Bot");
    let result = chat(json!([{"role": "tool", "name": "f", "content": "1"}]));
    for (own, given, is_ours) in [(&published, false, true), (&published, true, false), (&tuned, false, false)] {
        let folder = folder();
        edit(&folder.path().join("tokenizer_config.json"), |config| config["chat_template"] = own[..].into());
        let template = ChatTemplate::load(folder.path(), given.then_some(own)).unwrap().unwrap();
        let formats = Formats::new(Some(&template), None, None).unwrap();
        let renderer = ChatRenderer::new(template, &tokenizer_with(&TOKENS, true), &formats).unwrap();
        assert_eq!(renderer.render(&result).unwrap().text().contains("functions.f to=assistant"), is_ours);
    }
}

#[test]
fn a_reply_ends_at_a_call_or_a_return_and_not_at_the_end_of_a_message() {
    let folder = folder();
    edit(&folder.path().join("tokenizer_config.json"), |config| config["chat_template"] = TEMPLATE.into());
    let tokenizer = tokenizer_with(&TOKENS, true);
    assert_eq!(tokenizer.decode(&end_tokens(folder.path(), &tokenizer), false), "<|im_end|><|return|><|call|>");
    assert_error(Formats::new(None, Some("hermes"), Some("openai_gptoss")), "needs both");
}
