//! The formats in which models call tools. One row of [`TOOL_FORMATS`] drives a format's detection, its parser, its
//! grammar, and the writing of earlier calls for a template that leaves them out.

use serde_json::Value;

use super::body::{Body, KEY_TAGS, QUOTE, VALUE_TAGS};
use super::channels;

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
    /// The markers that the parser drops after a call. Only text or an opener can follow the last.
    pub closers: &'static [&'static str],
    /// The templates take only call ids of nine letters and digits.
    pub short_ids: bool,
    /// The token with which the model ends its turn after its calls, if that is not the usual one.
    pub end_of_turn: Option<&'static str>,
    /// Each call is one of the messages of a reply in [`channels`].
    pub in_channels: bool,
}

pub const MISTRAL_OPENER: &str = "[TOOL_CALLS]";
/// The markers after a name in Mistral's calls. An id may follow the name.
const ARGS: &str = "[ARGS]";
const CALL_ID: &str = "[CALL_ID]";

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
    closers: &["</tool_call>"],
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
    closers: &[channels::CALL],
    end_of_turn: Some(channels::CALL),
    in_channels: true,
    ..HERMES
};

const JSON_LIST: ToolFormat = ToolFormat { separator: &[", "], end: &["]"], ..HERMES };

const GLM: ToolFormat = ToolFormat {
    names: &["glm45", "glm47"],
    signs: &["<tool_call>", KEY_TAGS[0], VALUE_TAGS[0]],
    start: &["<tool_call>"],
    separator: &["</tool_call>", "<tool_call>"],
    end: &["</tool_call>"],
    body: Body::Keyed { gap: "" },
    ..HERMES
};

const CALLS_BEGIN: &str = "<｜tool▁calls▁begin｜>";
const CALL_BEGIN: &str = "<｜tool▁call▁begin｜>";
const TOOL_SEP: &str = "<｜tool▁sep｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const CALLS_END: &str = "<｜tool▁calls▁end｜>";

const DEEPSEEK: ToolFormat = ToolFormat {
    names: &["deepseek_v31"],
    signs: &[CALLS_BEGIN, TOOL_SEP],
    start: &[CALLS_BEGIN, CALL_BEGIN],
    separator: &[CALL_END, CALL_BEGIN],
    end: &[CALL_END, CALLS_END],
    body: Body::NameThenJson { before: &[], between: &[TOOL_SEP] },
    openers: &[CALLS_BEGIN, CALL_BEGIN],
    closers: &[CALL_END, CALLS_END],
    ..HERMES
};

/// Where several rows fit a template, the first wins.
pub const TOOL_FORMATS: &[ToolFormat] = &[
    HARMONY,
    ToolFormat {
        names: &["gemma4"],
        signs: &["<|tool_call>", QUOTE],
        start: &["<|tool_call>"],
        separator: &["<tool_call|>", "<|tool_call>"],
        end: &["<tool_call|>"],
        body: Body::BareKeys,
        openers: &["<|tool_call>"],
        closers: &["<tool_call|>"],
        end_of_turn: Some("<|tool_response>"),
        ..HERMES
    },
    // GLM-4.5 and 4.6
    ToolFormat {
        signs: &["<tool_call>", "\n<arg_key>", "</arg_key>\n<arg_value>"],
        separator: &["</tool_call>", "\n", "<tool_call>"],
        body: Body::Keyed { gap: "\n" },
        ..GLM
    },
    GLM,
    ToolFormat {
        names: &["deepseek_v3"],
        signs: &[CALLS_BEGIN, TOOL_SEP, "```json"],
        separator: &["\n```", CALL_END, "\n", CALL_BEGIN],
        end: &["\n```", CALL_END, CALLS_END],
        body: Body::NameThenJson { before: &["function", TOOL_SEP], between: &["\n```json\n"] },
        closers: &["```", CALL_END, CALLS_END],
        ..DEEPSEEK
    },
    DEEPSEEK,
    // LFM2's first templates print no calls.
    ToolFormat {
        names: &["lfm2"],
        signs: &["List of tools: ", "<|im_start|>"],
        start: &["<|tool_call_start|>", "["],
        end: &["]", "<|tool_call_end|>"],
        body: Body::Python,
        openers: &["<|tool_call_start|>"],
        closers: &["<|tool_call_end|>"],
        ..JSON_LIST
    },
    // The name is that of the plugin that comes with Nemotron Nano 2.
    ToolFormat {
        names: &["nemotron_json"],
        signs: &["<TOOLCALL>"],
        start: &["<TOOLCALL>", "["],
        end: &["]", "</TOOLCALL>"],
        openers: &["<TOOLCALL>"],
        closers: &["</TOOLCALL>"],
        ..JSON_LIST
    },
    ToolFormat {
        names: &["qwen3_coder", "qwen3_xml", "granite_toolcall_parser"],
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
        closers: &["<|/tool_call|>"],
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
        let inside = match self.body {
            Body::NameThenJson { before, between } => [before, between],
            Body::Keyed { .. } => [&KEY_TAGS[..], &VALUE_TAGS],
            Body::BareKeys => [&[QUOTE][..], &[]],
            Body::Json { .. } | Body::Tagged | Body::Python => [&[][..], &[]],
        };
        let tags = inside.into_iter().flatten().chain(self.closers).filter(|entry| entry.starts_with('<'));
        self.openers.iter().chain(tags).copied().chain([CALL_ID, ARGS])
    }

    /// Calls, as (name, arguments), as the model would have written them.
    pub fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
        let text = |entries: &[&str]| entries.iter().filter(|&&entry| entry != " ").copied().collect::<String>();
        let calls: Vec<_> = calls.map(|(name, arguments)| self.body.write(name, arguments)).collect();
        text(self.start) + &calls.join(&text(self.separator)) + &text(self.end)
    }
}
