//! Finds the rewrites with which a template prints all of a conversation.
//!
//! Each text, call, tool and document gets a numbered tag, and the template renders the tagged copy. If it fails or a
//! tag is missing, rewrites are added until all is there, and then those that were not needed are taken out again.

use std::collections::HashSet;

use anyhow::{Result, bail};
use serde_json::Value;

use super::rewrites::Rewrite;
use crate::formats::ToolFormat;
use crate::template::{Chat, ChatTemplate, TooMuchWork};

/// A tag is this, its number and `_`. It has no letter, as a template may change the case of a text.
const TAG: &str = "_7058314926_";

/// None, for a conversation that the template prints as it is.
pub fn rewrites(template: &ChatTemplate, chat: &Chat, tool_format: &ToolFormat) -> Result<Vec<Rewrite>> {
    let trial = Trial::new(template, chat, tool_format);
    let Some(first_fault) = trial.fault(trial.chat.clone())? else { return Ok(Vec::new()) };

    // A model knows calls and results best in its template's own form, so all else is tried first.
    let keeps_calls = |rewrite: &Rewrite| !matches!(rewrite, Rewrite::CallsAsText | Rewrite::ResultsAsUser);
    let mut outcome = trial.add_until_whole(Rewrite::ALL.into_iter().filter(keeps_calls), first_fault)?;
    if outcome.fault.is_some() {
        outcome = trial.add_until_whole(Rewrite::ALL.into_iter(), first_fault)?;
    }
    match (outcome.fault, first_fault) {
        (None, _) => trial.drop_needless(outcome.rewrites),
        // The template refuses the conversation in every form. It will say why when it gets the real one.
        (Some(Fault::Failed), Fault::Failed) => Ok(Vec::new()),
        (Some(Fault::Missing(place)), _) | (_, Fault::Missing(place)) => {
            bail!("the chat template leaves out {}, so the model would never see it", place.describe(chat))
        }
    }
}

struct Outcome {
    rewrites: Vec<Rewrite>,
    /// What is still wrong with all of them.
    fault: Option<Fault>,
}

#[derive(Clone, Copy)]
enum Fault {
    Failed,
    /// The first thing that the template did not print.
    Missing(Place),
}

/// Where a tag is, by its index in the conversation's list.
#[derive(Clone, Copy)]
enum Place {
    Content(usize),
    Call(usize),
    /// A few templates read tools from a message.
    OwnTools(usize),
    Tool(usize),
    Document(usize),
}

impl Place {
    fn describe(self, chat: &Chat) -> String {
        match self {
            Self::Content(index) => {
                format!("messages[{index}], whose role is {:.64}", chat.messages[index]["role"].to_string())
            }
            Self::Call(index) => format!("a tool call of messages[{index}]"),
            Self::OwnTools(index) => format!("the tools of messages[{index}]"),
            Self::Tool(index) => format!("tools[{index}]"),
            Self::Document(index) => format!("documents[{index}]"),
        }
    }
}

struct Trial<'a> {
    template: &'a ChatTemplate,
    tool_format: &'a ToolFormat,
    /// With its tags.
    chat: Chat,
    /// By the tag's number.
    places: Vec<Place>,
}

impl<'a> Trial<'a> {
    /// The reasoning of earlier turns gets no tag, as templates leave it out on purpose.
    fn new(template: &'a ChatTemplate, chat: &Chat, tool_format: &'a ToolFormat) -> Self {
        let mut chat = chat.clone();
        let mut places = Vec::new();
        let mut tag = |text: Option<&mut Value>, place: Place| {
            if let Some(Value::String(text)) = text
                && !text.trim().is_empty()
            {
                *text += &format!("{TAG}{}_", places.len());
                places.push(place);
            }
        };
        for (index, message) in chat.messages.iter_mut().enumerate() {
            // Templates look for switches anywhere in a system message, such as SmolLM3's "/system_override".
            let is_system = message["role"] == "system";
            let texts = match message.get_mut("content") {
                Some(Value::Array(parts)) => parts.iter_mut().filter_map(|part| part.get_mut("text")).collect(),
                content => Vec::from_iter(content),
            };
            for text in texts {
                if !is_system {
                    abridge(text);
                }
                tag(Some(text), Place::Content(index));
            }
            match message.get_mut("tools") {
                Some(Value::Array(tools)) => tools.iter_mut().for_each(|it| tag(name_of(it), Place::OwnTools(index))),
                text => tag(text, Place::OwnTools(index)),
            }
            for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
                tag(name_of(call), Place::Call(index));
                // They are a string if the call was cut short.
                tag(call.pointer_mut("/function/arguments"), Place::Call(index));
            }
        }
        for (index, tool) in chat.tools.iter_mut().enumerate() {
            tag(name_of(tool), Place::Tool(index));
        }
        for (index, document) in chat.documents.iter_mut().enumerate() {
            tag(main_text(document), Place::Document(index));
        }
        Self { template, tool_format, chat, places }
    }

    /// Applies one rewrite after another, until nothing is wrong. `fault` is what is wrong without any.
    fn add_until_whole(&self, candidates: impl Iterator<Item = Rewrite>, fault: Fault) -> Result<Outcome> {
        let mut outcome = Outcome { rewrites: Vec::new(), fault: Some(fault) };
        let mut chat = self.chat.clone();
        for rewrite in candidates {
            let before = chat.clone();
            rewrite.apply(&mut chat, self.tool_format);
            if chat == before {
                continue;
            }
            drop(before);
            outcome.rewrites.push(rewrite);
            outcome.fault = self.fault(chat.clone())?;
            if outcome.fault.is_none() {
                break;
            }
        }
        Ok(outcome)
    }

    /// The last of `rewrites` is known to be needed.
    fn drop_needless(&self, mut rewrites: Vec<Rewrite>) -> Result<Vec<Rewrite>> {
        for index in (0..rewrites.len() - 1).rev() {
            let candidate = rewrites.remove(index);
            let mut chat = self.chat.clone();
            rewrites.iter().for_each(|rewrite| rewrite.apply(&mut chat, self.tool_format));
            if self.fault(chat)?.is_some() {
                rewrites.insert(index, candidate);
            }
        }
        Ok(rewrites)
    }

    /// What goes wrong when the template renders `chat`, which is the tagged conversation or a rewriting of it.
    fn fault(&self, chat: Chat) -> Result<Option<Fault>> {
        let prompt = match self.template.render_normalized(chat, None) {
            Ok(prompt) => prompt,
            Err(error) if error.is::<TooMuchWork>() => return Err(error),
            Err(_) => return Ok(Some(Fault::Failed)),
        };
        let number = |rest: &str| rest.split_once('_')?.0.parse().ok();
        let printed: HashSet<usize> = prompt.split(TAG).skip(1).filter_map(number).collect();
        Ok((0..self.places.len()).find(|tag| !printed.contains(tag)).map(|tag| Fault::Missing(self.places[tag])))
    }
}

/// Keeps only the two ends of a long text, so that a trial costs little however long the conversation is.
fn abridge(text: &mut Value) {
    const END_BYTES: usize = 128;
    let Some(long) = text.as_str().map(str::trim).filter(|text| text.len() > 4 * END_BYTES) else { return };
    let start = &long[..long.floor_char_boundary(END_BYTES)];
    let end = &long[long.floor_char_boundary(long.len() - END_BYTES)..];
    *text = format!("{start}{end}").into();
}

/// The name of a tool or of a call.
fn name_of(entry: &mut Value) -> Option<&mut Value> {
    let pointer = if entry.get("function").is_some() { "/function/name" } else { "/name" };
    entry.pointer_mut(pointer)
}

/// A document's `text`, or else its longest string. Templates choose among the rest, such as titles.
fn main_text(document: &mut Value) -> Option<&mut Value> {
    let Value::Object(members) = document else { return Some(document) };
    let rank = |key: &str, member: &Value| member.as_str().map(|text| (key == "text", text.len()));
    members.iter_mut().max_by_key(|(key, member)| rank(key, member)).map(|(_, member)| member)
}
