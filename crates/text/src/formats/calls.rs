//! The formats in which models call tools. One row of [`TOOL_FORMATS`] drives a format's detection, its parser, its
//! grammar, and the writing of earlier calls for a template that leaves them out.

use serde_json::{Value, json};

use super::channels;
use crate::python;

#[derive(Debug, PartialEq, Eq)]
pub struct ToolFormat {
    /// vLLM's names for it, as `--tool-call-parser` takes them.
    pub names: &'static [&'static str],
    /// A template that has all of these texts uses this format.
    pub signs: &'static [&'static str],
    /// What stands before the first call, between two calls, and after the last. A marker is an entry of its own, as
    /// it may be a special token. An entry that is one space is optional.
    pub start: &'static [&'static str],
    pub separator: &'static [&'static str],
    pub end: &'static [&'static str],
    pub body: Body,
    /// The markers at which the parser starts to read calls.
    pub openers: &'static [&'static str],
    /// Calls at the very start of an answer count without an opener.
    pub opener_is_optional: bool,
    /// The marker that the parser drops after a call.
    pub closer: &'static str,
    /// The templates take only call ids of nine letters and digits.
    pub short_ids: bool,
    /// The token with which the model ends its turn after its calls, if that is not the usual one.
    pub end_of_turn: Option<&'static str>,
    /// Each call is one of the messages of a reply in [`channels`].
    pub in_channels: bool,
}

/// How one call is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// `{"name": "f", KEY: {...}}`
    Json { key: &'static str },
    /// `BEFORE f BETWEEN {...}`, as in `f[ARGS]{...}`
    NameThenJson { before: &'static [&'static str], between: &'static [&'static str] },
    /// `<function=f><parameter=a>1</parameter></function>`, on several lines
    Tagged,
    /// `f(a=1)`
    Python,
}

pub const MISTRAL_OPENER: &str = "[TOOL_CALLS]";
/// The markers after a name in Mistral's calls. An id may follow the name.
const ARGS: &str = "[ARGS]";
const CALL_ID: &str = "[CALL_ID]";
/// What ends a value of a [`Body::Tagged`]. The last two stand in where a model leaves the closing tag out.
pub const VALUE_ENDS: &[&str] = &["\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>"];

/// The format for a model that has none of its own.
pub const HERMES: ToolFormat = ToolFormat {
    names: &["hermes", "granite4", "qwen3_json"],
    signs: &["<tool_call>", "\"arguments"],
    start: &["<tool_call>", "\n"],
    separator: &["\n", "</tool_call>", "\n", "<tool_call>", "\n"],
    end: &["\n", "</tool_call>"],
    body: Body::Json { key: "arguments" },
    openers: &["<tool_call>"],
    opener_is_optional: false,
    closer: "</tool_call>",
    short_ids: false,
    end_of_turn: None,
    in_channels: false,
};

pub const HARMONY: ToolFormat = ToolFormat {
    names: &["openai"],
    signs: channels::SIGNS,
    start: &[channels::CHANNEL],
    separator: channels::NEXT_CHANNEL,
    end: &[],
    body: Body::NameThenJson {
        before: &["commentary to=functions."],
        between: &[" ", channels::CONSTRAIN, "json", channels::MESSAGE],
    },
    openers: &[],
    closer: channels::CALL,
    end_of_turn: Some(channels::CALL),
    in_channels: true,
    ..HERMES
};

const JSON_LIST: ToolFormat = ToolFormat { separator: &[", "], end: &["]"], ..HERMES };

/// Where several rows fit a template, the first wins.
pub const TOOL_FORMATS: &[ToolFormat] = &[
    HARMONY,
    ToolFormat {
        names: &["qwen3_coder", "qwen3_xml"],
        signs: &["<tool_call>", "<function=", "<parameter="],
        body: Body::Tagged,
        openers: &["<tool_call>", "<function="],
        ..HERMES
    },
    ToolFormat {
        names: &["granite"],
        signs: &["<|tool_call|>", "<|start_of_role|>"],
        start: &["<|tool_call|>", " ", "["],
        openers: &["<|tool_call|>", "<tool_call>"],
        opener_is_optional: true,
        ..JSON_LIST
    },
    HERMES,
    ToolFormat {
        names: &["mistral"],
        signs: &[MISTRAL_OPENER, ARGS],
        start: &[MISTRAL_OPENER],
        separator: &[MISTRAL_OPENER],
        end: &[],
        body: Body::NameThenJson { before: &[], between: &[ARGS] },
        openers: &[MISTRAL_OPENER],
        short_ids: true,
        ..HERMES
    },
    ToolFormat {
        names: &["mistral"],
        signs: &[MISTRAL_OPENER],
        start: &[MISTRAL_OPENER, " ", "["],
        openers: &[MISTRAL_OPENER],
        short_ids: true,
        ..JSON_LIST
    },
    ToolFormat {
        names: &["llama3_json", "llama4_json"],
        signs: &["<|start_header_id|>", "\"parameters\""],
        start: &[],
        separator: &["; "],
        end: &[],
        body: Body::Json { key: "parameters" },
        openers: &["<|python_tag|>"],
        opener_is_optional: true,
        ..HERMES
    },
    // What vLLM's template for Phi-4-mini asks for.
    ToolFormat {
        names: &["phi4_mini_json"],
        signs: &["functools["],
        start: &["functools", "["],
        openers: &["functools"],
        ..JSON_LIST
    },
    // What Phi-4-mini writes with its own template.
    ToolFormat {
        names: &["phi4_mini_json"],
        signs: &["<|tool|>", "<|/tool|>"],
        start: &["<|tool_call|>", "["],
        end: &["]", "<|/tool_call|>"],
        openers: &["<|tool_call|>", "functools"],
        opener_is_optional: true,
        closer: "<|/tool_call|>",
        ..JSON_LIST
    },
    ToolFormat {
        names: &["pythonic"],
        signs: &["python list of the"],
        start: &["["],
        body: Body::Python,
        openers: &[],
        opener_is_optional: true,
        ..JSON_LIST
    },
];

impl ToolFormat {
    /// Every marker that the parser needs to see.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        self.openers.iter().copied().chain([self.closer, CALL_ID, ARGS])
    }

    /// Calls, as (name, arguments), as the model would have written them.
    pub fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
        let text = |entries: &[&str]| entries.iter().filter(|&&entry| entry != " ").copied().collect::<String>();
        let calls: Vec<_> = calls.map(|(name, arguments)| self.body.write(name, arguments)).collect();
        text(self.start) + &calls.join(&text(self.separator)) + &text(self.end)
    }
}

impl Body {
    /// Arguments that are a string are the text of a call that was cut short.
    fn write(self, name: &str, arguments: &Value) -> String {
        let bare = |value: &Value| value.as_str().map_or_else(|| python::json(value), String::from);
        let each = |write: &dyn Fn(&str, &Value) -> String| match arguments.as_object() {
            Some(members) => members.iter().map(|(key, value)| write(key, value)).collect(),
            None => vec![bare(arguments)],
        };
        match self {
            Self::Json { key } => format!(r#"{{"name": {}, "{key}": {}}}"#, json!(name), bare(arguments)),
            Self::NameThenJson { before, between } => before.concat() + name + &between.concat() + &bare(arguments),
            Self::Tagged => {
                let parameters = each(&|key, value| format!("<parameter={key}>\n{}\n</parameter>\n", bare(value)));
                format!("<function={name}>\n{}</function>", parameters.concat())
            }
            Self::Python => {
                format!("{name}({})", each(&|key, value| format!("{key}={}", python::json(value))).join(", "))
            }
        }
    }
}
