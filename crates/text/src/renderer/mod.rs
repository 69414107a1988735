//! Turns a client's conversation into a prompt, with two promises that a chat template alone does not keep.
//!
//! - All that the conversation says reaches the model, or it is refused. [`fit`] checks what the template prints, and
//!   picks the [`rewrites`] that it needs.
//! - What a client writes stays text, even if it spells a special token. [`markers`] tells whose each marker is.

mod calls;
mod fit;
mod harmony;
mod markers;
mod rewrites;

use anyhow::Result;
use serde_json::Value;
use tokmill_program::TokenId;

use crate::ends::end_of_turn;
use crate::formats::{Formats, ToolFormat, channels};
use crate::template::{Chat, ChatTemplate, limits};
use crate::tokenizer::{Prompt, Tokenizer};
use markers::Markers;
use rewrites::Rewrite;

pub struct ChatRenderer {
    template: ChatTemplate,
    /// The template is [`harmony`]'s, and not the model's.
    is_harmony: bool,
    markers: Markers,
    tool_format: &'static ToolFormat,
    end_of_turn: Option<TokenId>,
}

impl ChatRenderer {
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer, formats: &Formats) -> Result<Self> {
        let harmony = if formats.in_channels() { harmony::in_place_of(&template)? } else { None };
        let is_harmony = harmony.is_some();
        let template = harmony.unwrap_or(template);
        let tool_format = formats.tools_or_hermes();
        let reasoning_markers = formats.reasoning.into_iter().flat_map(|format| format.markers());
        let ours: Vec<_> = tool_format.markers().chain(reasoning_markers).chain(rewrites::RESULT_TAGS).collect();
        let mut markers = Markers::new(&template, tokenizer, &ours)?;
        if is_harmony {
            markers.guard_replies_too();
        }
        let end_of_turn = end_of_turn(&template, tokenizer, formats);
        Ok(Self { template, is_harmony, markers, tool_format, end_of_turn })
    }

    /// The token with which this template ends the assistant's turn.
    pub fn end_of_turn(&self) -> Option<TokenId> {
        self.end_of_turn
    }

    /// The conversation in the form that the template expects of every one.
    fn prepare(&self, chat: &Chat) -> Result<Chat> {
        let mut chat = if self.is_harmony { chat.normalized_but_for_arguments()? } else { chat.normalized()? };
        if !self.template.knows_developer_role() {
            Rewrite::DeveloperAsSystem.apply(&mut chat, self.tool_format);
        }
        if self.is_harmony {
            calls::name_results(&mut chat.messages);
        } else if self.tool_format.in_channels {
            // Such a template takes the two for the same thing, and refuses a message that has both.
            chat.messages.iter_mut().for_each(calls::text_as_reasoning);
        }
        if self.tool_format.in_channels
            && let Some(Value::String(effort)) = chat.kwargs.get_mut("reasoning_effort")
        {
            *effort = channels::known_effort(effort).into();
        }
        if let Some(place) = self.template.place_for_late_text() {
            calls::last_text_before_calls(&mut chat.messages, place);
        }
        Ok(chat)
    }

    pub fn render(&self, chat: &Chat) -> Result<Prompt> {
        limits::check(chat)?;
        let mut chat = self.prepare(chat)?;
        let rewrites = fit::rewrites(&self.template, &chat, self.tool_format)?;
        let render = |mut chat: Chat, guard: Option<char>| {
            rewrites.iter().for_each(|rewrite| rewrite.apply(&mut chat, self.tool_format));
            self.template.render_normalized(chat, guard)
        };

        let plain = render(chat.clone(), None)?;
        let guard = markers::unused_character(&chat)?;
        if !self.markers.add_guards(&mut chat, guard)? {
            return Ok(Prompt { text: plain, mask: None });
        }
        let guarded = self.markers.mask(&render(chat, Some(guard))?, guard);
        // Guards may change what a template does with a text. Where no marker is at stake, that must not show.
        if guarded.mask.is_none() && self.markers.same_in(&plain, &guarded.text) {
            return Ok(Prompt { text: plain, mask: None });
        }
        Ok(guarded)
    }
}
