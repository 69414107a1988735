//! Chat templates, rendered as transformers renders them.

pub(crate) mod chat;
mod dialect;
mod files;
mod jinja;
pub(crate) mod limits;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use crate::config::{Config, token_text};
use crate::python;
pub use chat::Chat;
use dialect::Dialect;
pub(crate) use dialect::TextPlace;
use files::{DEFAULT, Source, TOOL_USE};
use limits::Output;

/// Appended to a final message that is to be continued, to find where it ends. Its last space shows whether the
/// template trims.
const CONTINUE_HERE: &str = "TOKMILL_CONTINUE_HERE ";

/// A rendering that ran past a limit. No other arrangement of the same conversation is worth a try.
#[derive(Debug, thiserror::Error)]
#[error("the chat template failed: {0}")]
pub(crate) struct TooMuchWork(String);

pub struct ChatTemplate {
    jinja: Environment<'static>,
    /// `bos_token` and its like.
    tokens: Map<String, Value>,
    dialect: Dialect,
    is_replacement: bool,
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
        let tokens = config.named_tokens().map(|(role, token)| (role.to_owned(), token_text(token).into())).collect();
        Ok(Some(Self { is_replacement: replacement.is_some(), ..Self::compile(&sources, tokens)? }))
    }

    /// One of our own, which prints none of a model's named tokens.
    pub(crate) fn built_in(text: &str) -> Result<Self> {
        Self::compile(&[Source { name: DEFAULT.into(), text: text.into(), origin: "tokmill".into() }], Map::new())
    }

    fn compile(sources: &[Source], tokens: Map<String, Value>) -> Result<Self> {
        let mut jinja = jinja::environment()?;
        for source in sources.iter().filter(|source| [DEFAULT, TOOL_USE].contains(&source.name.as_str())) {
            jinja::translate(&jinja, &source.text)
                .and_then(|text| jinja.add_template_owned(source.name.clone(), text))
                .map_err(|error| anyhow!("the chat template in {} is not valid: {error}", source.origin))?;
        }
        if jinja.get_template(DEFAULT).is_err() {
            bail!("no chat template in {} is named \"default\"; give one with --chat-template", sources[0].origin);
        }
        let mut template = Self { jinja, tokens, dialect: Dialect::default(), is_replacement: false };
        template.dialect = Dialect::probe(|chat| template.run(chat, None).unwrap_or_default());
        Ok(template)
    }

    /// The text that transformers would give. It may lack messages, and a message may spell the template's markers,
    /// so a client's conversation goes through a [`crate::ChatRenderer`] instead.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.render_normalized(chat.normalized()?, None)
    }

    /// No filter escapes the character `verbatim`.
    pub(crate) fn render_normalized(&self, mut chat: Chat, verbatim: Option<char>) -> Result<String> {
        for (index, message) in chat.messages.iter_mut().enumerate() {
            self.dialect.shape(message).with_context(|| format!("messages[{index}]"))?;
        }
        if !chat.continue_final_message {
            return self.run(chat, verbatim);
        }

        let last = chat.messages.last_mut().and_then(last_text);
        last.context("continue_final_message is set, but the final message has no text")?.push_str(CONTINUE_HERE);
        let prompt = self.run(chat, verbatim)?;
        let (before, after) = prompt
            .rsplit_once(CONTINUE_HERE.trim_end())
            .context("continue_final_message is set, but the chat template leaves the final message out")?;
        Ok(if after.starts_with(' ') { before } else { before.trim_end_matches(python::is_space) }.to_owned())
    }

    /// Whether `text` occurs in the template's source.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.jinja.templates().any(|(_, template)| template.source().contains(text))
    }

    /// The source of all its variants.
    pub(crate) fn source(&self) -> String {
        self.jinja.templates().map(|(_, template)| template.source().to_owned()).collect()
    }

    /// Whether it is a reranker's, which looks for the roles `query` and `document`.
    pub fn takes_pairs(&self) -> bool {
        ["query", "document"]
            .iter()
            .all(|role| self.mentions(&format!("'{role}'")) || self.mentions(&format!("\"{role}\"")))
    }

    /// Whether a user gave it in place of the model's.
    pub(crate) fn is_replacement(&self) -> bool {
        self.is_replacement
    }

    pub(crate) fn prints_tools(&self) -> bool {
        self.dialect.prints_tools
    }

    pub(crate) fn place_for_late_text(&self) -> Option<TextPlace> {
        self.dialect.place_for_late_text
    }

    pub(crate) fn knows_developer_role(&self) -> bool {
        self.dialect.developer_role
    }

    fn run(&self, chat: Chat, verbatim: Option<char>) -> Result<String> {
        let for_tools = self.jinja.get_template(TOOL_USE).ok().filter(|_| !chat.tools.is_empty());
        let template = for_tools.map_or_else(|| self.jinja.get_template(DEFAULT), Ok)?;
        let mut output = Output::for_chat(&chat);

        let list_or_none = |list: Vec<Value>| if list.is_empty() { Value::Null } else { list.into() };
        let mut variables = self.tokens.clone();
        variables.insert("messages".into(), chat.messages.into());
        variables.insert("tools".into(), list_or_none(chat.tools));
        variables.insert("documents".into(), list_or_none(chat.documents));
        variables.insert("add_generation_prompt".into(), chat.add_generation_prompt.into());
        variables.extend(chat.kwargs);
        variables.insert(jinja::VERBATIM.into(), verbatim.map(String::from).into());

        loop {
            let Err(error) = template.render_captured_to(Serde(&variables), &mut output) else {
                return Ok(String::from_utf8(output.bytes)?);
            };
            if output.overflowed {
                bail!(TooMuchWork(format!("it prints more than {} bytes for this conversation", output.limit)));
            }
            if error.kind() == ErrorKind::OutOfFuel {
                bail!(TooMuchWork(error.to_string()));
            }
            // Some templates ask whether a message has content, and others cannot do without.
            if !fill_missing_content(&mut variables["messages"]) {
                bail!("the chat template failed: {error}");
            }
            output.bytes.clear();
        }
    }
}

/// The text that a message ends with.
fn last_text(message: &mut Value) -> Option<&mut String> {
    let text = match message.get_mut("content")? {
        Value::Array(parts) => parts.last_mut()?.get_mut("text")?,
        text => text,
    };
    if let Value::String(text) = text { Some(text) } else { None }
}

/// Gives empty content to each message that has none, and says whether there was one.
fn fill_missing_content(messages: &mut Value) -> bool {
    let mut any = false;
    for message in messages.as_array_mut().into_iter().flatten().filter(|message| message["content"].is_null()) {
        message["content"] = "".into();
        any = true;
    }
    any
}
