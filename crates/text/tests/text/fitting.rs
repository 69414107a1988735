//! All of a conversation reaches the model, whatever its template has a place for, or it is refused by name.

use anyhow::Result;
use serde_json::{Value, json};
use tokmill_text::Chat;

use crate::{assert_error, chat, hello, random, renderer, tokenizer_with};

/// It prints any role, and nothing but content.
const ANY_ROLE: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
/// It skips what it does not know, as SmolLM3's and Phi's do.
const SKIPS: &str = "{% for m in messages %}{% if m.role in ['user', 'assistant'] or m.role == 'system' and loop.first %}\
    [{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}";
/// It has no system role, and demands that the other two alternate, as Gemma 2's does.
const ALTERNATES: &str = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
    {{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
/// As Mistral's does, it has tools with short ids, and prints the system message only before a final user's message.
const STRICT_TOOLS: &str = "{{ tools | map(attribute='name') | join if tools }}{% for m in messages %}\
    {% if m.role == 'system' %}{{ raise_exception('late system message') if not loop.first }}\
    {% elif m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}[{{ m.tool_call_id }}]{{ m.content }}\
    {% elif m.tool_calls %}[TOOL_CALLS]{% for call in m.tool_calls %}{{ call.id }} {{ call.function.name }}\
    {{ call.function.arguments.keys() | list }}{% endfor %}\
    {% else %}[{{ m.role }}]{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}{{ m.content }}\
    {% endif %}{% endfor %}";

fn render(source: &str, chat: &Chat) -> Result<String> {
    Ok(renderer(source, &tokenizer_with(&[], false)).render(chat)?.text().to_owned())
}

fn turns(turns: &[(&str, &str)]) -> Chat {
    chat(turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect())
}

fn with_call(arguments: &str, result: Value) -> Chat {
    let call = json!({"id": "call_1", "function": {"name": "f", "arguments": arguments}});
    chat(json!([
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]))
}

#[test]
fn a_developer_message_is_the_systems_unless_the_template_knows_the_role() {
    let chat = turns(&[("developer", "a"), ("user", "b")]);
    for source in [ANY_ROLE, SKIPS] {
        let mentioned = format!("{{# For the 'developer' #}}{source}");
        assert_eq!(render(&mentioned, &chat).unwrap(), "[system]a[user]b");
    }
    let knows = SKIPS.replace("== 'system'", "in ['system', 'developer']");
    assert_eq!(render(&knows, &chat).unwrap(), "[developer]a[user]b");
    assert_eq!(render(&knows, &turns(&[("user", "a"), ("developer", "b")])).unwrap(), "[user]a\n\nb");
}

#[test]
fn a_system_message_with_no_place_joins_the_users() {
    let chat =
        turns(&[("system", "a"), ("system", "b"), ("user", "c"), ("assistant", "d"), ("system", "e"), ("user", "f")]);
    assert_eq!(render(ANY_ROLE, &chat).unwrap(), "[system]a[system]b[user]c[assistant]d[system]e[user]f");
    assert_eq!(render(SKIPS, &chat).unwrap(), "[system]a\n\nb[user]c[assistant]d[user]e\n\nf");
    assert_eq!(render(ALTERNATES, &chat).unwrap(), "[user]a\n\nb\n\nc[assistant]d[user]e\n\nf");
}

#[test]
fn calls_and_results_with_no_place_become_text() {
    let chat = with_call(r#"{"x":1}"#, json!("b"));
    let call = "[user]a[assistant]<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>";
    assert_eq!(render(ANY_ROLE, &chat).unwrap(), format!("{call}[tool]b"));
    assert_eq!(render(SKIPS, &chat).unwrap(), format!("{call}[user]<tool_response>\nb\n</tool_response>"));
    let granite = format!("{{# <|start_of_role|><|tool_call|> #}}{ANY_ROLE}");
    assert!(render(&granite, &chat).unwrap().contains(r#"<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]"#));
}

#[test]
fn only_what_a_template_cannot_take_is_rewritten() {
    let mut chat = with_call(r#"{"x":1}"#, json!("b"));
    chat.messages.insert(0, json!({"role": "system", "content": "s"}));
    assert_eq!(render(STRICT_TOOLS, &chat).unwrap(), "[user]s\n\na[TOOL_CALLS]000000000 f['x'][000000000]b");
}

#[test]
fn a_call_that_was_cut_short_does_not_end_the_conversation() {
    // As Qwen3.5's does, it skips arguments that are not an object.
    let skips = "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}\
        {{ call.function.arguments if call.function.arguments is mapping }}{% endfor %}{% endfor %}";
    assert!(render(skips, &with_call(r#"{"x": "cu"#, json!("b"))).unwrap().contains(r#"{"x": "cu"#));
    assert!(
        render(STRICT_TOOLS, &with_call(r#"{"x": "cu"#, json!("b"))).unwrap().contains(r#""arguments": {"x": "cu"#)
    );
}

#[test]
fn a_picture_in_a_result_moves_to_a_users_message_if_it_must() {
    let source = "{% for m in messages %}[{{ m.role }}]{% if m.role == 'tool' %}{{ m.content }}{% else %}\
        {% for part in m.content if part is mapping %}{{ part.text or '<image>' }}{% endfor %}{% endif %}{% endfor %}";
    let chat = with_call("{}", json!(["b", {"type": "image"}]));
    assert!(render(&source.replace("m.role == 'tool'", "false"), &chat).unwrap().ends_with("[tool]b<image>"));
    let prompt = render(source, &chat).unwrap();
    assert!(prompt.ends_with("[user]<tool_response>\nb<image></tool_response>"), "{prompt}");
}

#[test]
fn tools_and_documents_with_no_place_go_into_the_system_message() {
    let tools = vec![json!({"type": "function", "function": {"name": "f"}})];
    let chat = Chat { tools, documents: vec![json!({"title": "t", "body": "long"})], ..hello() };
    let described = "[system]You can call these tools:\n{\"name\": \"f\"}\n\nTo call a tool, reply in this form:\n<tool_call>\n\
        {\"name\": \"TOOL_NAME\", \"arguments\": {\"PARAMETER\": \"VALUE\"}}\n</tool_call>\n\n\
        Use these documents:\n{\"title\": \"t\", \"body\": \"long\"}[user]Hello";
    assert_eq!(render(SKIPS, &chat).unwrap(), described);
    let titles_only =
        format!("{{% for it in documents or [] %}}{{{{ it.title }}}}{{{{ it.text }}}}{{% endfor %}}{SKIPS}");
    assert_eq!(render(&titles_only, &chat).unwrap(), described);

    let phi = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tools }}{% endfor %}";
    assert_eq!(render(phi, &Chat { documents: Vec::new(), ..chat }).unwrap(), r#"[system][{"name": "f"}][user]Hello"#);
}

#[test]
fn parts_are_joined_where_the_template_would_print_only_some() {
    let source = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% elif loop.last %}\
        {{ m.content | map(attribute='text') | join }}{% else %}{{ m.content[0].text }}{% endif %};{% endfor %}";
    let chat = chat(json!([{"role": "user", "content": ["a", "b"]}, {"role": "user", "content": "c"}]));
    assert_eq!(render(source, &chat).unwrap(), "a\nb;c;");
}

#[test]
fn what_cannot_reach_the_model_is_refused_by_name() {
    let chat = turns(&[("system", "a"), ("user", "b"), ("critic", "c")]);
    assert_error(render(SKIPS, &chat), "leaves out messages[2], whose role is \"critic\"");
    assert_error(render(ALTERNATES, &chat), "roles must alternate");
    let own_tools = crate::chat(json!([{"role": "system", "content": "a", "tools": [{"name": "f"}]}]));
    assert_error(render(SKIPS, &own_tools), "leaves out the tools of messages[0]");
    let last_only = "{{ messages[-1].content }}";
    assert_error(render(last_only, &turns(&[("user", "a"), ("assistant", "b")])), "leaves out messages[0]");
}

#[test]
fn every_order_of_roles_fits_every_template() {
    let tokenizer = tokenizer_with(&[], false);
    let mut below = random(2);
    for source in [ANY_ROLE, SKIPS, ALTERNATES, STRICT_TOOLS] {
        let renderer = renderer(source, &tokenizer);
        for _ in 0..40 {
            let mut texts = Vec::new();
            let mut text = || {
                texts.push(format!("text{}.", texts.len()));
                texts[texts.len() - 1].clone()
            };
            let mut chat = Chat::default();
            for _ in 0..1 + below(6) {
                let role = ["system", "developer", "user", "assistant", "tool"][below(5)];
                let content = if below(3) == 0 { json!([text(), text()]) } else { json!(text()) };
                let mut message = json!({"role": role, "content": content});
                if role == "assistant" && below(2) == 0 {
                    message["tool_calls"] = json!([{"id": "1", "function": {"name": text()}}]);
                }
                chat.messages.push(message);
            }
            chat.tools.extend((0..below(3)).map(|_| json!({"name": text()})));
            chat.documents.extend((0..below(2)).map(|_| json!({"text": text()})));
            let prompt = renderer.render(&chat).unwrap_or_else(|error| panic!("{error:#} for {chat:?}"));
            assert!(texts.iter().all(|text| prompt.text().contains(text)), "{prompt:?} for {chat:?}");
        }
    }
}
