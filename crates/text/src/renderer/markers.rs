//! Tells the markers that a template prints from those that a client's text spells.
//!
//! A marker is a special token, or an added token that the template uses, such as `<tool_call>`. Searching a client's
//! strings for them is not enough, since a template joins, trims and edits strings: the parts `<|im_` and `end|>` make
//! one. So a guard, a character that the prompt does not otherwise have, goes after each character of the client's that
//! could begin or end a marker. The template carries the guards along. A marker in its output that has a guard in it or
//! just after it is the client's.

use std::collections::{BTreeSet, HashSet};

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde_json::{Value, json};
use tokmill_program::TokenId;

use crate::template::chat::REASONING_KEYS;
use crate::template::{Chat, ChatTemplate};
use crate::tokenizer::{Mask, Prompt, Tokenizer};

/// A text with more brackets than this has more tokens than any context, and each guard costs memory.
const MAX_GUARDS: usize = 1 << 21;

pub struct Markers {
    texts: AhoCorasick,
    /// By the index of the pattern in `texts`.
    ids: Vec<TokenId>,
    /// What gets a guard in a client's text: the signs at the ends of markers, and whole markers that have none.
    edges: AhoCorasick,
    /// What gets a guard in the assistant's own text: the markers of pictures, which only a picture may bring.
    in_replies: AhoCorasick,
    /// Markers without their brackets. A template may put brackets around a string, as around a schema's keys.
    insides: HashSet<String>,
}

impl Markers {
    /// `ours` are markers that a prompt or a reply may have though the template does not show them.
    pub fn new(template: &ChatTemplate, tokenizer: &Tokenizer, ours: &[&str]) -> Result<Self> {
        let source = template.source();
        // A template may compose a marker, as from a role's name.
        let samples = ["system", "user", "assistant", "tool"].map(|role| sample(template, role, "a".into()));
        let without_picture = sample(template, "user", "a".into());
        let with_picture = sample(template, "user", json!([{"type": "image"}]));
        let is_used = |text: &str| samples.iter().chain([&source, &with_picture]).any(|within| within.contains(text));
        let mut markers = Vec::new();
        for (id, token) in tokenizer.added_tokens().filter(|&(id, _)| tokenizer.is_markup(id)) {
            let text = token.content.as_str();
            if token.special || ours.contains(&text) || is_used(text) {
                markers.push((id, text));
            }
        }
        let texts = || markers.iter().map(|&(_, text)| text);

        // A guard after a letter would spoil the keys and roles that a template looks for.
        let is_sign = |c: char| !c.is_alphanumeric() && !c.is_whitespace() && c != '_';
        let mut edges = BTreeSet::new();
        for text in texts() {
            let ends = [text.chars().next(), text.chars().next_back()];
            edges.extend(ends.into_iter().flatten().filter(|&c| is_sign(c)).map(String::from));
            edges.extend((!text.starts_with(is_sign)).then(|| text.to_owned()));
        }

        let names_in_source = Regex::new(r#"[.'"](\w+)"#)?;
        let looked_for: HashSet<_> = names_in_source.find_iter(&source).map(|name| &name.as_str()[1..]).collect();
        let insides = texts().flat_map(|text| [text.trim_matches(['<', '>', '[', ']']), text.trim_matches(is_sign)]);
        let insides = insides.filter(|inside| !inside.is_empty() && !looked_for.contains(inside));

        Ok(Self {
            texts: AhoCorasick::new(texts())?,
            ids: markers.iter().map(|&(id, _)| id).collect(),
            edges: AhoCorasick::new(edges)?,
            in_replies: AhoCorasick::new(
                texts().filter(|text| with_picture.contains(text) && !without_picture.contains(text)),
            )?,
            insides: insides.map(String::from).collect(),
        })
    }

    /// For a format in which no marker belongs inside the assistant's text.
    pub fn guard_replies_too(&mut self) {
        self.in_replies = self.edges.clone();
    }

    /// Puts guards into every string of a normalized conversation, except what the assistant itself said. Returns
    /// whether it needed any.
    pub fn add_guards(&self, chat: &mut Chat, guard: char) -> Result<bool> {
        let mut pass = GuardPass { markers: self, guard, count: 0 };
        for message in &mut chat.messages {
            let is_assistant = message["role"] == "assistant";
            for (key, member) in message.as_object_mut().into_iter().flatten() {
                let is_said = key == "content" || REASONING_KEYS.contains(&key.as_str());
                match member {
                    _ if is_assistant && is_said => pass.texts(member, &self.in_replies),
                    // A template may make a role's marker from its name, and looks at the types of parts.
                    _ if key == "role" => pass.texts(member, &self.edges),
                    Value::Array(parts) if key == "content" => {
                        parts.iter_mut().filter_map(|part| part.get_mut("text")).for_each(|text| pass.value(text));
                    }
                    _ => pass.value(member),
                }
            }
        }
        for value in chat.tools.iter_mut().chain(&mut chat.documents).chain(chat.kwargs.values_mut()) {
            pass.value(value);
        }
        ensure!(
            pass.count <= MAX_GUARDS,
            "the conversation has more than {MAX_GUARDS} brackets, the limit; shorten it"
        );
        Ok(pass.count > 0)
    }

    /// Takes the guards out of a template's output, and masks a guarded character of each marker that has one.
    pub fn mask(&self, guarded: &str, guard: char) -> Prompt {
        let mut text = String::with_capacity(guarded.len());
        // Where each guarded character ends.
        let mut guards = Vec::new();
        for stretch in guarded.split(guard) {
            text += stretch;
            guards.push(text.len());
        }
        guards.pop();

        let mut masked = BTreeSet::new();
        let mut markers = BTreeSet::new();
        for found in self.texts.find_overlapping_iter(&text) {
            let next_guard = guards.get(guards.partition_point(|&end| end <= found.start()));
            if let Some(&end) = next_guard.filter(|&&end| end <= found.end()) {
                masked.insert(end);
                markers.insert(self.ids[found.pattern()]);
            }
        }
        if masked.is_empty() {
            return Prompt { text, mask: None };
        }

        let mut mask = Mask { stand_in: guard, characters: Vec::new(), markers: markers.into_iter().collect() };
        let mut output = String::with_capacity(text.len());
        let mut start = 0;
        for end in masked {
            output += &text[start..end];
            mask.characters.extend(output.pop());
            output.push(guard);
            start = end;
        }
        output += &text[start..];
        Prompt { text: output, mask: Some(mask) }
    }

    /// Whether two texts have the same markers in the same order.
    pub fn same_in(&self, a: &str, b: &str) -> bool {
        let markers = |text| self.texts.find_overlapping_iter::<&str>(text).map(|found| found.pattern());
        a == b || markers(a).eq(markers(b))
    }
}

/// A character for guards. These rare ideographs have no case, and neither Python's `repr` nor normalization
/// changes them.
pub fn unused_character(chat: &Chat) -> Result<char> {
    fn collect(value: &Value, used: &mut HashSet<char>) {
        let members = || value.as_object().into_iter().flatten();
        for text in members().map(|(key, _)| key.as_str()).chain(value.as_str()).filter(|text| !text.is_ascii()) {
            used.extend(text.chars().filter(|&c| c >= '\u{20000}'));
        }
        let children = members().map(|(_, member)| member).chain(value.as_array().into_iter().flatten());
        children.for_each(|child| collect(child, used));
    }
    let mut used = HashSet::new();
    chat.values().for_each(|value| collect(value, &mut used));
    let mut candidates = ('\u{20000}'..='\u{2a6df}').chain('\u{2a700}'..='\u{2b734}').chain('\u{30000}'..='\u{3134a}');
    candidates
        .find(|c| !used.contains(c))
        .context("the conversation has over 50,000 different rare ideographs, the limit")
}

/// What the template prints for a short chat with this message, with thinking on and off.
fn sample(template: &ChatTemplate, role: &str, content: Value) -> String {
    let message = json!({"role": role, "content": content});
    let hello = json!({"role": "user", "content": "Hello"});
    let messages = match role {
        "user" => vec![message],
        "system" => vec![message, hello],
        _ => vec![hello, message],
    };
    let render = |thinks: bool| {
        let kwargs = [("enable_thinking".to_owned(), thinks.into())].into_iter().collect();
        template.render(&Chat { messages: messages.clone(), kwargs, ..Chat::default() }).unwrap_or_default()
    };
    render(true) + &render(false)
}

struct GuardPass<'a> {
    markers: &'a Markers,
    guard: char,
    count: usize,
}

impl GuardPass<'_> {
    /// Guards all of a client's value, keys included.
    fn value(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => self.client_text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item)),
            Value::Object(members) => {
                for (mut key, mut member) in std::mem::take(members) {
                    self.client_text(&mut key);
                    self.value(&mut member);
                    members.insert(key, member);
                }
            }
            _ => {}
        }
    }

    fn client_text(&mut self, text: &mut String) {
        if self.markers.insides.contains(text.trim()) {
            text.insert(text.trim_end().len(), self.guard);
            self.count += 1;
        }
        self.text(text, &self.markers.edges);
    }

    /// Guards what `patterns` finds in a string, or in the texts of a list of parts.
    fn texts(&mut self, value: &mut Value, patterns: &AhoCorasick) {
        match value {
            Value::String(text) => self.text(text, patterns),
            Value::Array(parts) => {
                parts.iter_mut().filter_map(|part| part.get_mut("text")).for_each(|text| self.texts(text, patterns));
            }
            _ => {}
        }
    }

    fn text(&mut self, text: &mut String, patterns: &AhoCorasick) {
        let mut guarded = String::new();
        let mut start = 0;
        for found in patterns.find_overlapping_iter(text.as_str()) {
            self.count += 1;
            if self.count > MAX_GUARDS {
                return;
            }
            guarded += &text[start..found.end()];
            guarded.push(self.guard);
            start = found.end();
        }
        if start > 0 {
            *text = guarded + &text[start..];
        }
    }
}
