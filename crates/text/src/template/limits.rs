//! Keeps the work and the memory of rendering in proportion to the conversation.

use std::io;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::chat::Chat;

/// Instructions that one rendering may run. Real templates take a few hundred for each message.
pub const FUEL: u64 = 10_000_000;
/// JSON values in a conversation. One of two bytes takes a few hundred while it is rendered.
const MAX_VALUES: usize = 200_000;
/// A list's length times its bytes. Templates often join a list by appending to one string, which copies it each time.
const MAX_LIST_WORK: usize = 1 << 32;
/// What a template may print beyond twice the conversation's text. Some repeat the tools, or indent them deeply.
pub const MAX_EXTRA_BYTES: usize = 16 << 20;

#[derive(Default)]
struct Size {
    values: usize,
    /// In strings and keys.
    bytes: usize,
}

impl Size {
    fn of<'a>(values: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut size = Self::default();
        values.into_iter().for_each(|value| size.add(value));
        size
    }

    fn add(&mut self, value: &Value) {
        self.values += 1;
        match value {
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(members) => {
                for (key, member) in members {
                    self.bytes += key.len();
                    self.add(member);
                    self.values += member.as_str().filter(|_| key == "arguments").map_or(0, values_in_json);
                }
            }
            _ => {}
        }
    }
}

/// About how many values the text would have once it is parsed: each but the first follows a comma or a bracket.
fn values_in_json(text: &str) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

pub fn check(chat: &Chat) -> Result<()> {
    let values = Size::of(chat.values()).values;
    ensure!(values <= MAX_VALUES, "the conversation has {values} JSON values, the limit is {MAX_VALUES}");

    let of_messages = |key| chat.messages.iter().filter_map(move |message| message[key].as_array());
    let lists: [(&str, Vec<&Vec<Value>>); 5] = [
        ("tools", vec![&chat.tools]),
        ("documents", vec![&chat.documents]),
        ("chat_template_kwargs", chat.kwargs.values().filter_map(Value::as_array).collect()),
        ("the messages' content", of_messages("content").collect()),
        ("the messages' tool_calls", of_messages("tool_calls").collect()),
    ];
    for (name, lists) in lists {
        let work: usize = lists.into_iter().map(|list| list.len() * Size::of(list).bytes).sum();
        ensure!(
            work <= MAX_LIST_WORK,
            "the entries of {name} times their bytes are {work}, the limit is {MAX_LIST_WORK}; send fewer"
        );
    }
    Ok(())
}

/// Collects what a template prints, and fails once that is too much.
pub struct Output {
    pub bytes: Vec<u8>,
    pub limit: usize,
    pub overflowed: bool,
}

impl Output {
    pub fn for_chat(chat: &Chat) -> Self {
        Self { bytes: Vec::new(), limit: MAX_EXTRA_BYTES + 2 * Size::of(chat.values()).bytes, overflowed: false }
    }
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.overflowed |= self.bytes.len() + bytes.len() > self.limit;
        if self.overflowed {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
