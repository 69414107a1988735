//! The tokens at which a reply ends.

use std::path::Path;

use serde_json::json;
use tokmill_program::TokenId;

use crate::formats::{Formats, channels};
use crate::template::{Chat, ChatTemplate};
use crate::tokenizer::Tokenizer;

/// The tokenizer's own end tokens, and those that end a turn in the model's chat template. Many models that were
/// tuned for chat still name only the end of a document in their settings.
pub fn end_tokens(model: &Path, tokenizer: &Tokenizer) -> Vec<TokenId> {
    // A bad template is reported by whoever renders with it. It may have been replaced.
    let template = ChatTemplate::load(model, None).ok().flatten();
    let mut ends: Vec<_> = tokenizer.ends().collect();
    let formats = Formats::new(template.as_ref(), None, None).unwrap_or_default();
    ends.extend(template.and_then(|template| end_of_turn(&template, tokenizer, &formats)));
    ends.extend(formats.tools.and_then(|format| tokenizer.token_id(format.end_of_turn?)));
    ends
}

/// The first marker that the template prints after a reply. If it prints none, the next turn's first marker ends it.
pub fn end_of_turn(template: &ChatTemplate, tokenizer: &Tokenizer, formats: &Formats) -> Option<TokenId> {
    // There an earlier reply is printed with the marker that also ends the reasoning.
    if formats.in_channels() {
        return tokenizer.token_id(channels::RETURN);
    }
    let turns = [("user", "Hello"), ("assistant", "REPLY"), ("user", "NEXT")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    [&messages[..2], &messages[..]].into_iter().find_map(|messages| {
        let chat = Chat { messages: messages.to_vec(), add_generation_prompt: false, ..Chat::default() };
        let prompt = template.render(&chat).ok()?;
        let (_, after_reply) = prompt.rsplit_once("REPLY")?;
        let tokens = tokenizer.encode(after_reply.split("NEXT").next()?, false).ok()?;
        tokens.into_iter().find(|&token| tokenizer.is_markup(token))
    })
}
