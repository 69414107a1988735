//! Tools, and the formats in which models call them.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

/// Keywords that describe a schema without narrowing it.
const ANNOTATIONS: [&str; 7] = ["title", "description", "default", "examples", "$schema", "$defs", "definitions"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    Qwen3Coder,
    /// `{"name": "f", "parameters": {...}}`, perhaps after `<|python_tag|>`
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {...}}]`
    Mistral,
    /// `[TOOL_CALLS]f[ARGS]{...}`, from Mistral's later models
    MistralArgs,
    /// `<|tool_call|>[{"name": "f", "arguments": {...}}]`
    Granite,
}

impl ToolFormat {
    /// The markers that start a call, the usual one first.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>"],
            Self::Qwen3Coder => &["<tool_call>", "<function="],
            Self::Llama3 => &["<|python_tag|>"],
            Self::Mistral | Self::MistralArgs => &["[TOOL_CALLS]"],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
        }
    }

    /// Every marker that a parser needs to see.
    pub fn markers(self) -> impl Iterator<Item = &'static str> {
        let inner: &[&str] = if self.is_mistral() { &["[CALL_ID]", "[ARGS]"] } else { &["</tool_call>"] };
        self.openers().iter().chain(inner).copied()
    }

    pub fn is_mistral(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralArgs)
    }
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The schema of an object.
    pub parameters: Value,
}

impl Tool {
    /// Reads a tool as OpenAI's API writes it.
    pub fn parse(tool: &Value) -> Result<Self> {
        let function = tool.get("function").unwrap_or(tool);
        let name = function["name"].as_str().filter(|name| !name.is_empty()).context("a tool needs a name")?;
        let mut parameters = function["parameters"].clone();
        if parameters.is_null() || parameters == json!({}) {
            parameters = json!({"additionalProperties": false});
        }
        ensure!(parameters.is_object(), "the parameters of {name:?} must be a JSON Schema object");
        if parameters["type"].is_null() {
            parameters["type"] = "object".into();
        }
        Ok(Self { name: name.into(), parameters })
    }
}

/// Whether the schema admits every string and nothing else.
pub fn is_free_text(schema: &Value) -> bool {
    schema["type"] == "string" && other_keyword(schema, &["type"]).is_none()
}

/// A keyword of `schema` that may narrow it, and is not among `known`.
pub fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    let mut keywords = schema.as_object()?.keys().map(String::as_str);
    keywords.find(|keyword| !known.contains(keyword) && !ANNOTATIONS.contains(keyword))
}
