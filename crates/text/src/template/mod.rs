//! Chat templates, rendered as transformers renders them.

mod files;
mod jinja;
mod messages;
mod tojson;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use crate::config::{Config, token_text};
use messages::Dialect;

const DEFAULT: &str = "default";
/// Some models have a second template for chats with tools.
const TOOL_USE: &str = "tool_use";
/// Appended to a final message that is to be continued, to find where it ends. Its last space shows whether the
/// template trims.
const CONTINUE_HERE: &str = "TOKMILL_CONTINUE_HERE ";

/// A conversation, with messages and tools as OpenAI's API writes them. A picture is a part of type `image`.
#[derive(Clone, Debug)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub documents: Vec<Value>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// More variables for the template, such as `enable_thinking`.
    pub kwargs: Map<String, Value>,
}

impl Default for Chat {
    fn default() -> Self {
        Self {
            messages: Vec::new(),
            tools: Vec::new(),
            documents: Vec::new(),
            add_generation_prompt: true,
            continue_final_message: false,
            kwargs: Map::new(),
        }
    }
}

pub struct ChatTemplate {
    jinja: Environment<'static>,
    /// `bos_token` and its like.
    tokens: Map<String, Value>,
    dialect: Dialect,
}

impl ChatTemplate {
    /// The model's template, if it has one. A `replacement` is a template's text, or the path of a file with it.
    pub fn load(model: &Path, replacement: Option<&str>) -> Result<Option<Self>> {
        let config = Config::load(model)?;
        let mut sources = match replacement {
            Some(replacement) => vec![files::replacement(replacement)?],
            None => files::find(model, &config)?,
        };
        sources.retain(|source| !source.text.trim().is_empty());
        if sources.is_empty() {
            return Ok(None);
        }
        let mut jinja = jinja::environment()?;
        for source in sources.iter().filter(|source| [DEFAULT, TOOL_USE].contains(&source.name.as_str())) {
            jinja
                .add_template_owned(source.name.clone(), jinja::translate(&source.text))
                .map_err(|error| anyhow!("the chat template in {} is not valid: {error}", source.origin))?;
        }
        let Ok(default) = jinja.get_template(DEFAULT) else {
            bail!("no chat template in {} is named \"default\"; give one with --chat-template", sources[0].origin);
        };
        let dialect = Dialect { developer_role: default.source().contains("developer"), ..Dialect::default() };
        let tokens = config.named_tokens().map(|(role, token)| (role.to_owned(), token_text(token).into())).collect();
        let mut template = Self { jinja, tokens, dialect };
        let roles = ["system", "user", "assistant"].into_iter();
        template.dialect.roles_with_parts = roles.filter(|role| template.reads_parts(role)).collect();
        let roles = template.dialect.roles_with_parts.iter().copied();
        template.dialect.roles_without_strings =
            roles.filter(|role| !template.probe(role, "FIRST".into()).contains("FIRST")).collect();
        Ok(Some(template))
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        ensure!(!chat.messages.is_empty(), "messages is empty; give at least one");
        if let Some(key) = ["chat_template", "messages", "tools"].iter().find(|key| chat.kwargs.contains_key(**key)) {
            bail!("chat_template_kwargs cannot set {key}");
        }
        let prepare = |(index, message)| self.dialect.prepare(message).with_context(|| format!("messages[{index}]"));
        let mut messages = chat.messages.iter().enumerate().map(prepare).collect::<Result<Vec<_>>>()?;
        if !chat.continue_final_message {
            return self.run(messages, chat);
        }

        ensure!(
            !chat.add_generation_prompt,
            "continue_final_message and add_generation_prompt are both true; set add_generation_prompt to false"
        );
        let last = messages.last_mut().and_then(messages::last_text);
        last.context("continue_final_message is set, but the final message has no text")?.push_str(CONTINUE_HERE);
        let prompt = self.run(messages, chat)?;
        let (before, after) = prompt
            .rsplit_once(CONTINUE_HERE.trim_end())
            .context("continue_final_message is set, but the chat template leaves the final message out")?;
        Ok(if after.starts_with(' ') { before } else { before.trim_end_matches(jinja::is_space) }.to_owned())
    }

    /// Whether `text` occurs in the template's source.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.jinja.templates().any(|(_, template)| template.source().contains(text))
    }

    fn run(&self, messages: Vec<Value>, chat: &Chat) -> Result<String> {
        let list_or_none = |list: &[Value]| if list.is_empty() { Value::Null } else { list.into() };
        let mut variables = self.tokens.clone();
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), list_or_none(&chat.tools));
        variables.insert("documents".into(), list_or_none(&chat.documents));
        variables.insert("add_generation_prompt".into(), chat.add_generation_prompt.into());
        variables.extend(chat.kwargs.clone());

        let for_tools = self.jinja.get_template(TOOL_USE).ok().filter(|_| !chat.tools.is_empty());
        let template = for_tools.map_or_else(|| self.jinja.get_template(DEFAULT), Ok)?;
        let mut prompt = template.render(Serde(&variables));
        // Some templates ask whether a message has content, and others cannot do without.
        if prompt.is_err() && messages::fill_missing_content(&mut variables["messages"]) {
            prompt = template.render(Serde(&variables));
        }
        prompt.map_err(|error| anyhow!("the chat template failed: {error}"))
    }

    /// Whether the template prints the text of each part when this role's content is a list of parts.
    fn reads_parts(&self, role: &str) -> bool {
        let parts = json!([{"type": "text", "text": "FIRST"}, {"type": "text", "text": "SECOND", "UNREAD": 0}]);
        let prompt = self.probe(role, parts);
        prompt.contains("FIRST") && prompt.contains("SECOND") && !prompt.contains("UNREAD")
    }

    /// The prompt of a short chat with this message, or nothing if the template fails.
    fn probe(&self, role: &str, content: Value) -> String {
        let mut messages = vec![json!({"role": role, "content": content})];
        if role != "user" {
            messages.insert(usize::from(role == "system"), json!({"role": "user", "content": "Hello"}));
        }
        self.run(messages, &Chat::default()).unwrap_or_default()
    }
}
