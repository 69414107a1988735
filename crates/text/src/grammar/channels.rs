//! Puts an answer and calls into the messages of a reply in channels.
//!
//! The grammar starts at the name of a channel. What comes before that, the reasoning included, is left to
//! [`super::thinking`].

use super::lark::any_literal;
use super::spec::Calls;
use super::spelling::Spelling;
use crate::formats::channels::{ANSWER, COMMENTARY, MARKERS, MESSAGE, NEXT_CHANNEL};

/// The rule `start`. `answer` is a whole grammar, and the rules of `calls` are to follow. Unless `is_at_header`, the
/// prompt ends inside the answer.
pub fn start(answer: Option<&str>, calls: Option<&Calls>, is_at_header: bool, spelling: &Spelling) -> String {
    let next = spelling.all(NEXT_CHANNEL);
    let (before_answer, before_calls) =
        if is_at_header { (spelling.all(&[ANSWER, MESSAGE]), "") } else { (String::new(), next.as_str()) };
    let mut alternatives = Vec::new();
    let mut rules = String::new();
    if let Some(answer) = answer {
        alternatives.push(format!("{before_answer} answer"));
        rules += &format!("answer: %lark {{\n{answer}\n}}\n");
    }
    if let Some(calls) = calls {
        alternatives.push(format!("{before_calls} list"));
        if calls.among_text {
            let before_remark = if is_at_header { spelling.all(&[COMMENTARY, MESSAGE]) } else { String::new() };
            alternatives.push(format!("{before_answer} FREE?"));
            alternatives.push(format!("{before_remark} FREE? ({next} after_remark)?"));
            rules += &format!("after_remark: list | {} FREE?\n", spelling.all(&[ANSWER, MESSAGE]));
            rules += &format!("FREE: ANY & ~(ANY ({}) ANY)\n", any_literal(MARKERS.iter().copied()));
        }
    }
    format!("start: {}\n{rules}", alternatives.join(" | "))
}
