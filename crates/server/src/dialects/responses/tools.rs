//! The tools of a response. Models know only functions, so every kind that can be called is shown as one.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use tokmill_frontend::{function_tool, shorten};
use tokmill_text::ToolChoice;

use crate::dialects::openai::chat::tool_choice;
use crate::dialects::openai::custom_tools::custom_function;
use crate::http::error::{ApiError, Result, require};

/// How the types start of the tools that OpenAI runs itself. Agents send them unasked, so they are left out.
const HOSTED: [&str; 7] = [
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
    "programmatic_tool_calling",
];
/// The function that stands for a search for more tools, which the client runs.
pub const TOOL_SEARCH: &str = "tool_search";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Tool {
    Function {
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
        strict: Option<bool>,
    },
    Custom {
        name: String,
        description: Option<String>,
        format: Option<Value>,
    },
    Namespace {
        name: String,
        description: Option<String>,
        tools: Vec<Value>,
    },
    #[serde(rename = "tool_search")]
    Search {
        description: Option<String>,
        parameters: Option<Value>,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum CallKind {
    Function,
    /// It takes free text, which the model writes as the argument `input`.
    Custom,
    Search,
}

/// A tool as the client knows it.
#[derive(Clone, PartialEq)]
pub struct Declared {
    pub kind: CallKind,
    pub name: String,
    pub namespace: Option<String>,
}

#[derive(Default)]
pub struct Tools {
    pub functions: Vec<Value>,
    /// By the name that the model sees.
    declared: HashMap<String, Declared>,
}

pub fn is_hosted(tool: &Value) -> bool {
    let kind = tool["type"].as_str().unwrap_or_default();
    HOSTED.iter().any(|hosted| kind.starts_with(hosted)) && tool["execution"] != "client"
}

/// The name that the model sees.
pub fn function_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches("__")),
        None => name.into(),
    }
}

impl Tools {
    pub fn add_all(&mut self, tools: &[Value]) -> Result<()> {
        tools.iter().try_for_each(|tool| self.add(tool, None, &mut None))
    }

    /// A namespace's description goes before that of its first tool.
    fn add(&mut self, tool: &Value, namespace: Option<&str>, preface: &mut Option<String>) -> Result<()> {
        if is_hosted(tool) {
            return Ok(());
        }
        let invalid = |error| ApiError::invalid("tools", shorten(&format!("tools: {error}")));
        let (kind, name, description, parameters, strict, format) = match Tool::deserialize(tool).map_err(invalid)? {
            Tool::Function { name, description, parameters, strict } => {
                (CallKind::Function, name, description, parameters, strict, None)
            }
            Tool::Custom { name, description, format } => (CallKind::Custom, name, description, None, None, format),
            Tool::Search { description, parameters } => {
                (CallKind::Search, TOOL_SEARCH.into(), description, parameters, None, None)
            }
            Tool::Namespace { name, mut description, tools } => {
                require!(namespace.is_none(), "tools", "a namespace cannot hold another");
                require!(name.len() <= 256, "tools", "a namespace's name has {} bytes; the limit is 256", name.len());
                return tools.iter().try_for_each(|tool| self.add(tool, Some(&name), &mut description));
            }
        };
        let shown = function_name(namespace, &name);
        let declared = Declared { kind, name, namespace: namespace.map(String::from) };
        if let Some(earlier) = self.declared.get(&shown) {
            require!(*earlier == declared, "tools", "two tools would both be called {:?}; rename one", shorten(&shown));
            return Ok(());
        }
        let description = preface.take().into_iter().chain(description).reduce(|first, own| first + "\n\n" + &own);
        self.functions.push(match kind {
            CallKind::Custom => custom_function(shown.clone(), description, format),
            _ => function_tool(shown.clone(), description, parameters, strict),
        });
        self.declared.insert(shown, declared);
        Ok(())
    }

    /// A name that was never declared stays a function's, for the client to refuse.
    pub fn declared(&self, shown: &str) -> Declared {
        let unknown = || Declared { kind: CallKind::Function, name: shown.into(), namespace: None };
        self.declared.get(shown).cloned().unwrap_or_else(unknown)
    }

    /// `allowed_tools` also takes the other tools away.
    pub fn choose(&mut self, choice: &Value) -> Result<ToolChoice> {
        let name_of = |tool: &Value| Some(function_name(tool["namespace"].as_str(), tool["name"].as_str()?));
        if choice["type"] != "allowed_tools" {
            return match name_of(choice) {
                Some(name) if !is_hosted(choice) => Ok(ToolChoice::Named(name)),
                _ => tool_choice(choice),
            };
        }
        let allowed: HashSet<_> = choice["tools"].as_array().into_iter().flatten().filter_map(name_of).collect();
        let is_allowed = |shown: &str| {
            allowed.contains(shown) || self.declared[shown].namespace.as_ref().is_some_and(|it| allowed.contains(it))
        };
        self.functions.retain(|function| function["function"]["name"].as_str().is_some_and(is_allowed));
        tool_choice(&choice["mode"])
    }
}
