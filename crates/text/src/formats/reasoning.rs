//! The formats in which models set their reasoning apart from their answer.

use super::channels;

#[derive(Debug, PartialEq, Eq)]
pub struct ReasoningFormat {
    /// vLLM's names for it, as `--reasoning-parser` takes them.
    pub names: &'static [&'static str],
    /// A template that has all of these texts uses this format.
    pub signs: &'static [&'static str],
    /// The markers around the reasoning, each with the usual spelling first.
    pub openers: &'static [&'static str],
    pub closers: &'static [&'static str],
    /// Characters next to a marker that are layout, not text.
    pub padding: &'static str,
    /// The markers around the answer that follows, if it has any.
    pub answer_tags: Option<[&'static str; 2]>,
    /// The special tokens that are only a part of a marker.
    pub tokens: &'static [&'static str],
    /// The reasoning is one of the messages of a reply in [`channels`].
    pub in_channels: bool,
}

const THINK: ReasoningFormat = ReasoningFormat {
    names: &["qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3", "granite_thinking_parser"],
    signs: &["<think>"],
    openers: &["<think>"],
    closers: &["</think>"],
    padding: "\n",
    answer_tags: None,
    tokens: &[],
    in_channels: false,
};

pub const HARMONY: ReasoningFormat = ReasoningFormat {
    names: &["openai_gptoss"],
    signs: channels::SIGNS,
    openers: &["<|channel|>analysis<|message|>"],
    closers: &[channels::END],
    padding: "",
    answer_tags: None,
    tokens: channels::MARKERS,
    in_channels: true,
};

/// Where several rows fit a template, the first wins.
pub const REASONING_FORMATS: &[ReasoningFormat] = &[
    HARMONY,
    ReasoningFormat {
        names: &["gemma4"],
        signs: &["<|channel>", "<channel|>"],
        openers: &["<|channel>thought"],
        closers: &["<channel|>"],
        tokens: &["<|channel>"],
        ..THINK
    },
    // Granite 3.3
    ReasoningFormat {
        names: &["granite"],
        signs: &["<think>", "<response></response>"],
        answer_tags: Some(["<response>", "</response>"]),
        ..THINK
    },
    // Granite 3.2
    ReasoningFormat {
        names: &["granite"],
        signs: &["Here is my thought process:"],
        openers: &["Here is my thought process:", "Here's my thought process:"],
        closers: &["Here is my response:", "Here's my response:"],
        padding: " \n",
        ..THINK
    },
    THINK,
    // A template may know only the end, in order to drop the reasoning of earlier turns.
    ReasoningFormat { signs: &["</think>"], ..THINK },
];

impl ReasoningFormat {
    pub fn opener(&self) -> &'static str {
        self.openers[0]
    }

    pub fn closer(&self) -> &'static str {
        self.closers[0]
    }

    /// Every marker that the parser needs to see.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let markers = self.openers.iter().chain(self.closers).chain(self.tokens);
        markers.copied().chain(self.answer_tags.into_iter().flatten())
    }
}

/// The reasoning that a reply may start with.
#[derive(Clone, Copy, Debug)]
pub struct Reasoning {
    pub(crate) format: &'static ReasoningFormat,
    /// The prompt has opened it already.
    pub(crate) is_open: bool,
}
