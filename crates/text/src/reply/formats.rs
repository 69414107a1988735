//! Learns how a model reasons and calls tools, and plans the handling of each reply.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::calls::CallParser;
use super::{Reasoning, ReplyParser, THINK, THINK_END, Tool, ToolFormat};
use crate::grammar::Calls;
use crate::{Chat, ChatTemplate, Constraint, Grammar};

/// vLLM's names for the tool formats.
const TOOL_PARSERS: [(&str, ToolFormat); 8] = [
    ("hermes", ToolFormat::Hermes),
    ("qwen3_coder", ToolFormat::Qwen3Coder),
    ("qwen3_xml", ToolFormat::Qwen3Coder),
    ("llama3_json", ToolFormat::Llama3),
    ("llama4_json", ToolFormat::Llama3),
    ("mistral", ToolFormat::Mistral),
    ("granite", ToolFormat::Granite),
    ("granite4", ToolFormat::Hermes),
];

/// What gives a template's format away. The first entry whose texts all occur wins.
const SIGNS: [(&[&str], ToolFormat); 5] = [
    (&["<tool_call>", "<function=", "<parameter="], ToolFormat::Qwen3Coder),
    (&["<|tool_call|>", "<|start_of_role|>"], ToolFormat::Granite),
    (&["<tool_call>", "\"arguments"], ToolFormat::Hermes),
    (&["[TOOL_CALLS]"], ToolFormat::Mistral),
    (&["<|start_header_id|>", "\"parameters\""], ToolFormat::Llama3),
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Formats {
    tools: Option<ToolFormat>,
    reasons: bool,
}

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
    /// The two names override what the template shows.
    pub fn new(
        template: Option<&ChatTemplate>,
        tool_call_parser: Option<&str>,
        reasoning_parser: Option<&str>,
    ) -> Result<Self> {
        let mentions = |text: &str| template.is_some_and(|template| template.mentions(text));
        let tools = match tool_call_parser {
            None => SIGNS.iter().find(|(signs, _)| signs.iter().all(|sign| mentions(sign))).map(|sign| sign.1),
            Some(name) => match TOOL_PARSERS.iter().find(|parser| parser.0 == name) {
                Some(parser) => Some(parser.1),
                None => bail!("--tool-call-parser {name:?} is unknown; use one of {}", tool_parser_names()),
            },
        };
        let tools = match tools {
            Some(ToolFormat::Mistral) if mentions("[ARGS]") => Some(ToolFormat::MistralArgs),
            other => other,
        };
        let reasons = match reasoning_parser {
            None => mentions(THINK) || mentions(THINK_END),
            Some("qwen3" | "deepseek_r1") => true,
            Some("none") => false,
            Some(name) => bail!("--reasoning-parser {name:?} is unknown; use one of qwen3, deepseek_r1, none"),
        };
        Ok(Self { tools, reasons })
    }

    /// `prompt` is `chat` as the template rendered it.
    pub fn plan(&self, chat: &Chat, prompt: &str, wanted: Wanted) -> Result<Plan> {
        let Wanted { tool_choice, parallel_tool_calls, constraint, thinking_token_budget } = wanted;
        let forced = matches!(tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let mut tools = callable(&chat.tools, &tool_choice)?;
        // Only JSON can be told from a call by how it starts.
        if !forced && constraint.as_ref().is_some_and(|constraint| !constraint.is_json()) {
            tools.clear();
        }
        ensure!(
            tools.is_empty() || forced || self.tools.is_some(),
            "tool_choice \"auto\" needs a tool-call format, and this model's chat template shows none; name a tool in \
             tool_choice, set it to \"required\" or \"none\", or start the server with --tool-call-parser"
        );
        // A grammar can lead a model through a format that it has never seen.
        let format = (!tools.is_empty()).then(|| self.tools.unwrap_or(ToolFormat::Hermes));
        let parallel = parallel_tool_calls && !matches!(tool_choice, ToolChoice::Named(_));
        let reasoning = self.reasoning(chat, prompt);

        let call_parser = format.map(|format| CallParser::new(format, Arc::from(&*tools), constraint.is_none()));
        let mut markers: Vec<_> = format.into_iter().flat_map(ToolFormat::markers).collect();
        markers.extend([THINK, THINK_END].into_iter().filter(|_| reasoning != Reasoning::Off));

        let calls = format.filter(|_| forced || constraint.is_some()).map(|format| Calls { format, tools, parallel });
        let thinking_budget = thinking_token_budget.filter(|_| reasoning != Reasoning::Off);
        let limited = calls.is_some() || constraint.is_some() || thinking_budget.is_some();
        Ok(Plan {
            grammar: limited.then(|| Grammar {
                answer: constraint.filter(|_| !forced),
                calls,
                reasoning,
                thinking_budget,
            }),
            markers: markers.into_iter().map(String::from).collect(),
            parser: ReplyParser::new(reasoning, call_parser, parallel),
        })
    }

    /// An id for a tool call, made from a random number. Mistral's templates take only nine letters and digits.
    pub fn call_id(&self, random: u64) -> String {
        match self.tools {
            Some(format) if format.is_mistral() => format!("{:09x}", random & 0xF_FFFF_FFFF),
            _ => format!("call_{random:016x}"),
        }
    }

    /// Only the end of the prompt counts, and a message that is being continued: a user may quote a marker.
    fn reasoning(&self, chat: &Chat, prompt: &str) -> Reasoning {
        let last = chat.messages.last().filter(|_| chat.continue_final_message);
        let continued = last.map(|message| message["content"].to_string()).unwrap_or_default();
        if !self.reasons || prompt.trim_end().ends_with(THINK_END) {
            Reasoning::Off
        } else if prompt.trim_end().ends_with(THINK) || continued.rfind(THINK) > continued.rfind(THINK_END) {
            Reasoning::Open
        } else if last.is_some_and(|message| message["content"] != "") {
            Reasoning::Off
        } else {
            Reasoning::Possible
        }
    }
}

fn tool_parser_names() -> String {
    TOOL_PARSERS.map(|parser| parser.0).join(", ")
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
