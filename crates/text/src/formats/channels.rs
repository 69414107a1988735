//! Replies in channels, as in OpenAI's Harmony. Such a reply is several messages, and each one's header says whether it
//! is reasoning, the answer or a call:
//!
//! ```text
//! <|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>
//! <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
//! ```

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
/// These two end the reply.
pub const CALL: &str = "<|call|>";
pub const RETURN: &str = "<|return|>";
pub const MARKERS: &[&str] = &[START, CHANNEL, CONSTRAIN, MESSAGE, END];

pub const ROLE: &str = "assistant";
pub const REASONING: &str = "analysis";
pub const ANSWER: &str = "final";
/// For calls, and for what the model tells the user before one.
pub const COMMENTARY: &str = "commentary";
/// Before the name of a client's tool.
pub const NAMESPACE: &str = "functions.";

/// From the end of one message to the name of the next one's channel.
pub const NEXT_CHANNEL: &[&str] = &[END, START, ROLE, CHANNEL];

/// What a template with channels and OpenAI's roles has.
pub const SIGNS: &[&str] = &["<|channel|>analysis", "<|channel|>final", "<|start|>assistant"];

/// The nearest of the three efforts that such a model knows.
pub fn known_effort(effort: &str) -> &str {
    match effort {
        "none" | "minimal" => "low",
        "xhigh" | "max" => "high",
        other => other,
    }
}
