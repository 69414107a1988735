//! What limits the tokens of a reply, before it is compiled.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::formats::{Reasoning, Tool, ToolFormat, channels};

/// What a client asks of a reply's text.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    /// A JSON Schema, or a string that holds one.
    Json(Value),
    JsonObject,
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or GBNF.
    Grammar(String),
    /// In either of vLLM's forms, or a string that holds one.
    StructuralTag(Value),
}

impl Constraint {
    pub(crate) fn is_json(&self) -> bool {
        matches!(self, Self::Json(_) | Self::JsonObject)
    }

    fn spells(&self, marker: &str) -> bool {
        match self {
            Self::Regex(text) | Self::Grammar(text) => text.contains(marker),
            Self::Choice(choices) => choices.iter().any(|choice| choice.contains(marker)),
            Self::StructuralTag(tag) => tag.to_string().contains(marker),
            Self::Json(_) | Self::JsonObject => false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Calls {
    pub format: &'static ToolFormat,
    pub tools: Arc<[Tool]>,
    /// More than one call may follow.
    pub parallel: bool,
    /// The reply may be free text, or start with some. Then only strict tools are held to their schemas.
    pub among_text: bool,
}

/// Everything that limits which tokens a reply may have. It is checked when it is compiled, and cheap to clone.
#[derive(Clone, Debug)]
pub struct Grammar {
    /// With both an answer and calls, the reply may be either.
    pub(crate) answer: Option<Arc<Constraint>>,
    pub(crate) calls: Option<Calls>,
    pub(crate) reasoning: Option<Reasoning>,
    pub(crate) thinking_budget: Option<usize>,
}

impl Grammar {
    /// The reasoning that may come before the rules apply. A constraint that spells it out governs it too.
    pub(super) fn reasoning_before(&self) -> Option<Reasoning> {
        let answer = self.answer.as_ref().filter(|_| self.calls.is_none());
        self.reasoning.filter(|Reasoning { format, .. }| {
            let marker = if format.in_channels { channels::CHANNEL } else { format.opener() };
            !answer.is_some_and(|answer| answer.spells(marker))
        })
    }
}

impl From<Constraint> for Grammar {
    fn from(constraint: Constraint) -> Self {
        Self { answer: Some(Arc::new(constraint)), calls: None, reasoning: None, thinking_budget: None }
    }
}

/// What a compile may take.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Allowance {
    pub bytes: usize,
    /// Of a core.
    pub seconds: u64,
}
