use std::fs;

use serde_json::{Value, json};
use tokmill_text::{Chat, ChatTemplate};

use crate::{assert_error, chat, edit, folder, hello, template};

const CONTENTS: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";

/// `tests/test_prompts.py` checks that the expected texts are what transformers renders.
#[test]
fn jinja_behaves_as_in_transformers() {
    let file: Value = serde_json::from_str(include_str!("jinja.json")).unwrap();
    let chat = Chat { kwargs: file["variables"].as_object().unwrap().clone(), ..hello() };
    for (name, case) in file["cases"].as_object().unwrap() {
        let rendered = template(case["template"].as_str().unwrap()).render(&chat).map_err(|error| error.to_string());
        assert_eq!(rendered.as_deref(), Ok(case["expected"].as_str().unwrap()), "{name}");
    }
}

#[test]
fn strftime_now_formats_the_date() {
    let year: u32 = template("{{ strftime_now('%Y') }}").render(&hello()).unwrap().parse().unwrap();
    assert!(year >= 2025);
    assert_error(template("{{ strftime_now('%') }}").render(&hello()), "bad date format");
}

#[test]
fn a_template_that_raises_or_never_ends_fails_the_request() {
    assert_error(template("{{ raise_exception('roles must alternate') }}").render(&hello()), "roles must alternate");
    let endless = "{% for _ in range(n) %}{% for _ in range(n) %}{% set x = 'x' * n %}{% endfor %}{% endfor %}";
    let chat = Chat { kwargs: [("n".into(), 90_000.into())].into_iter().collect(), ..hello() };
    assert_error(template(endless).render(&chat), "out of fuel");
}

#[test]
fn null_content_with_tool_calls_never_prints_none() {
    let call = |arguments: &str| json!({"type": "function", "function": {"name": "f", "arguments": arguments}});
    let calls = [call(r#"{"z":1,"a":"é"}"#), call(""), call(r#"{"cut"#)];
    let chat = chat(json!([{"role": "assistant", "content": null, "name": null, "tool_calls": calls}]));
    let source = "{% set m = messages[0] %}{{ '[' + m.content + ']' }}{{ m.name }}\
                  {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}";
    assert_eq!(template("{{ messages[0].content }}{{ 'content' in messages[0] }}").render(&chat).unwrap(), "False");
    assert_eq!(template(source).render(&chat).unwrap(), r#"[]{"z": 1, "a": "é"}{}"{\"cut""#);
}

#[test]
fn content_parts_are_joined_unless_the_template_reads_them() {
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let both = chat(json!([{"role": "system", "content": parts}, {"role": "user", "content": parts}]));
    assert_eq!(template(CONTENTS).render(&both).unwrap(), "system:a\nb;user:a\nb;");
    let reads_user_parts = "{% for m in messages %}{% if m.role != 'user' or m.content is string %}{{ m.content }}\
                            {% else %}{% for part in m.content %}<{{ part.text }}>{% endfor %}{% endif %}{% endfor %}";
    assert_eq!(template(reads_user_parts).render(&both).unwrap(), "a\nb<a><b>");
}

#[test]
fn a_picture_keeps_its_place_among_the_parts_or_is_refused() {
    let parts = json!([{"type": "text", "text": "a"}, {"type": "image"}, "b"]);
    let chat = chat(json!([{"role": "system", "content": "c"}, {"role": "user", "content": parts}]));
    // Like some models' own, it prints nothing for content that is a string.
    let only_parts = "{% for m in messages %}{% for part in m.content %}{% if part.type == 'image' %}<image>\
                      {% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}";
    assert_eq!(template(only_parts).render(&chat).unwrap(), "c;a<image>b;");
    assert_error(template(CONTENTS).render(&chat), "messages[1]: the chat template has no place for a picture");
}

#[test]
fn a_bad_message_is_named() {
    let render = |message: Value| template(CONTENTS).render(&chat(json!([{"role": "user"}, message])));
    let image = json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]});
    assert_error(render(image), "messages[1]: content of type \"image_url\" is not supported");
    assert_error(render(json!({"role": "user", "content": 5})), "messages[1]: content must be");
    assert_error(render(json!({"content": "a"})), "messages[1]: role must be a string");
    assert_error(render(json!("a")), "messages[1]: a message must be an object");
    assert_error(template(CONTENTS).render(&Chat::default()), "messages is empty");
}

#[test]
fn the_developer_role_and_reasoning_take_the_names_that_the_template_knows() {
    let chat = chat(json!([{"role": "developer", "content": "a", "reasoning": "r", "tool_calls": []}]));
    assert_eq!(template(CONTENTS).render(&chat).unwrap(), "system:a;");
    let source =
        "{% set m = messages[0] %}{{ m.role == 'developer' }} {{ m.reasoning_content }} {{ 'tool_calls' in m }}";
    assert_eq!(template(source).render(&chat).unwrap(), "True r False");
}

#[test]
fn a_continued_message_is_left_open() {
    let messages = json!([{"role": "user", "content": "It is"}, {"role": "assistant", "content": "It is "}]);
    let mut chat = Chat { continue_final_message: true, ..chat(messages) };
    assert_error(template(CONTENTS).render(&chat), "set add_generation_prompt to false");
    chat.add_generation_prompt = false;
    assert_eq!(template(CONTENTS).render(&chat).unwrap(), "user:It is;assistant:It is ");
    let trimming = CONTENTS.replace("m.content", "m.content | trim");
    assert_eq!(template(&trimming).render(&chat).unwrap(), "user:It is;assistant:It is");
    assert_error(template("{{ messages[0].content }}").render(&chat), "leaves the final message out");
}

#[test]
fn a_request_cannot_bring_a_template() {
    let kwargs = [("chat_template".into(), "{{ 1 + 1 }}".into())].into_iter().collect();
    assert_error(template(CONTENTS).render(&Chat { kwargs, ..hello() }), "cannot set chat_template");
    let quoting = chat(json!([{"role": "user", "content": "{{ 1 + 1 }}"}]));
    assert_eq!(template(CONTENTS).render(&quoting).unwrap(), "user:{{ 1 + 1 }};");
}

#[test]
fn templates_are_found_wherever_transformers_keeps_them() {
    let folder = folder();
    let path = |name| folder.path().join(name);
    let render = |tools: &[Value]| {
        let template = ChatTemplate::load(folder.path(), None).unwrap();
        template.map(|template| template.render(&Chat { tools: tools.into(), ..hello() }).unwrap())
    };
    edit(&path("tokenizer_config.json"), |config| config["chat_template"] = Value::Null);
    assert_eq!(render(&[]), None);
    fs::write(path("chat_template.json"), r#"{"chat_template": "json"}"#).unwrap();
    assert_eq!(render(&[]).unwrap(), "json");

    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    edit(&path("tokenizer_config.json"), |config| config["chat_template"] = named);
    assert_eq!([render(&[]).unwrap(), render(&[json!({})]).unwrap()], ["plain", "tools"]);

    fs::write(path("chat_template.jinja"), "own {{ bos_token }}\n").unwrap();
    assert_eq!(render(&[json!({})]).unwrap(), "own <s>");
    fs::create_dir(path("additional_chat_templates")).unwrap();
    fs::write(path("additional_chat_templates/tool_use.jinja"), "own tools").unwrap();
    assert_eq!(render(&[json!({})]).unwrap(), "own tools");

    fs::write(path("preprocessor_config.json"), "{}").unwrap();
    assert_eq!(render(&[]).unwrap(), "json");
    fs::remove_file(path("chat_template.json")).unwrap();

    fs::write(path("chat_template.jinja"), "\n{% if %}").unwrap();
    assert_error(ChatTemplate::load(folder.path(), None), "chat_template.jinja is not valid");
}

#[test]
fn a_replacement_file_saved_on_windows_reads_like_a_clean_one() {
    let folder = folder();
    let path = folder.path().join("mine.jinja");
    let load = || ChatTemplate::load(folder.path(), path.to_str());
    assert_error(load(), "mine.jinja: No such file");
    fs::write(&path, "\u{feff}{% if true %}\r\na\r\n{% endif %}\r\nb\r\n").unwrap();
    assert_eq!(load().unwrap().unwrap().render(&hello()).unwrap(), "a\nb");
    fs::write(&path, b"\xff\xfe{\0{\0").unwrap();
    assert_error(load(), "valid UTF-8");
    for wrong in ["", r#"{"chat_template": "{{ 1 }}"}"#] {
        fs::write(&path, wrong).unwrap();
        assert_error(load(), "is not a Jinja template");
    }
}
