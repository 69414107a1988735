//! Plans how the reply to a conversation is constrained and parsed.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::formats::{Formats, Reasoning, ReasoningFormat, Tool, ToolFormat};
use crate::grammar::{Calls, Constraint, Grammar};
use crate::reply::{CallParser, ChannelParser, ReplyParser};
use crate::template::Chat;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

/// What a chat request asks of its reply.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    pub constraint: Option<Constraint>,
    pub thinking_token_budget: Option<usize>,
}

impl Default for Wanted {
    fn default() -> Self {
        Self { tool_choice: ToolChoice::Auto, parallel_tool_calls: true, constraint: None, thinking_token_budget: None }
    }
}

/// How to generate and read one request's replies.
#[derive(Clone, Debug)]
pub struct Plan {
    pub grammar: Option<Grammar>,
    /// For [`crate::TextOptions::keep`].
    pub markers: Vec<String>,
    pub parser: ReplyParser,
}

impl Formats {
    /// `prompt` is `chat` as the template rendered it.
    pub fn plan(&self, chat: &Chat, prompt: &str, wanted: Wanted) -> Result<Plan> {
        let Wanted { tool_choice, parallel_tool_calls, constraint, thinking_token_budget } = wanted;
        let forced = matches!(tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let mut tools = callable(&chat.tools, &tool_choice)?;
        // A structural tag describes the calls too. Of other constraints, only JSON can be told from a call by
        // how it starts.
        let is_tag = matches!(constraint, Some(Constraint::StructuralTag(_)));
        let reads_calls = |constraint: &Constraint| constraint.is_json() || is_tag && self.tools.is_some();
        if !forced && !constraint.as_ref().is_none_or(reads_calls) {
            tools.clear();
        }
        ensure!(
            tools.is_empty() || forced || self.tools.is_some(),
            "tool_choice \"auto\" needs a tool-call format, and this model's chat template shows none; name a tool in \
             tool_choice, set it to \"required\" or \"none\", or start the server with --tool-call-parser"
        );
        let tools: Arc<[Tool]> = tools.into();
        let format = (!tools.is_empty()).then(|| self.tools_or_hermes());
        let parallel = parallel_tool_calls && !matches!(tool_choice, ToolChoice::Named(_));
        let reasoning = self.reasoning.and_then(|format| reasoning_after(format, chat, prompt));

        let mut markers: Vec<_> = format.into_iter().flat_map(ToolFormat::markers).map(String::from).collect();
        let read = self.reasoning.filter(|format| reasoning.is_some() || format.in_channels);
        markers.extend(read.into_iter().flat_map(ReasoningFormat::markers).map(String::from));
        let has_free_text = constraint.is_none() || is_tag;
        let parser = if self.in_channels() {
            ReplyParser::of_channels(ChannelParser::new(reasoning, tools.clone(), has_free_text), parallel)
        } else {
            let calls = format.map(|format| CallParser::new(format, tools.clone(), has_free_text));
            ReplyParser::new(reasoning, calls, parallel)
        };

        let among_text = !forced && constraint.is_none();
        let is_enforced = if among_text { tools.iter().any(|tool| tool.strict) } else { forced || !is_tag };
        let calls = format.filter(|_| is_enforced).map(|format| Calls { format, tools, parallel, among_text });
        let answer = constraint.filter(|_| !forced).map(Arc::new);
        // A template with channels cannot turn thinking off, so the reasoning is closed as soon as it opens.
        let must_not_think = self.in_channels() && chat.kwargs.get("enable_thinking") == Some(&false.into());
        let thinking_budget = must_not_think.then_some(0).or(thinking_token_budget).filter(|_| reasoning.is_some());
        let is_limited = calls.is_some() || answer.is_some() || thinking_budget.is_some();
        let grammar = is_limited.then_some(Grammar { answer, calls, reasoning, thinking_budget });
        Ok(Plan { grammar, markers, parser })
    }
}

/// The reasoning that may follow `prompt`. Only its end counts, and a message that is being continued.
fn reasoning_after(format: &'static ReasoningFormat, chat: &Chat, prompt: &str) -> Option<Reasoning> {
    let opener = format.opener();
    let closer = format.closer();
    let continued = chat.messages.last().filter(|_| chat.continue_final_message).map(|message| &message["content"]);
    let text = continued.map(Value::to_string).unwrap_or_default();
    if format.in_channels {
        continued.is_none().then_some(Reasoning { format, is_open: prompt.ends_with(opener) })
    } else if prompt.trim_end().ends_with(closer) {
        None
    } else if prompt.trim_end().ends_with(opener) || text.rfind(opener) > text.rfind(closer) {
        Some(Reasoning { format, is_open: true })
    } else if continued.is_some_and(|content| content != "") {
        None
    } else {
        Some(Reasoning { format, is_open: false })
    }
}

/// The tools that `choice` lets the model call.
fn callable(tools: &[Value], choice: &ToolChoice) -> Result<Vec<Tool>> {
    let parse = |(index, tool)| Tool::parse(tool).with_context(|| format!("tools[{index}]"));
    let mut tools = tools.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
    match choice {
        ToolChoice::None => tools.clear(),
        ToolChoice::Auto => {}
        ToolChoice::Required => ensure!(!tools.is_empty(), "tool_choice is \"required\", but tools is empty"),
        ToolChoice::Named(name) => {
            tools.retain(|tool| tool.name == *name);
            ensure!(!tools.is_empty(), "tool_choice names {name:?}, which is not in tools");
        }
    }
    Ok(tools)
}
