//! From messages or text to token ids: the chat template, the tokenizer, and truncation.

use tokmill_engine::TokenId;
use tokmill_text::{Chat, Prompt as Rendered};

use crate::encode::{PIECE_BYTES, encode};
use crate::error::{Result, invalid, require};
use crate::query::{Conversation, Fields, Input, Prompt, Query, Side};
use crate::{Frontend, limits};

impl Frontend {
    /// The whole of the first prompt, whatever the other fields say.
    pub fn tokenize(&self, Query { input, mut fields, .. }: Query) -> Result<Vec<TokenId>> {
        match input {
            Input::Prompts(prompts) => Ok(self.prompts(prompts, &fields, 1)?.remove(0)),
            Input::Conversation(mut conversation) => {
                let (_, rendered) = self.render(&mut conversation, &mut fields)?;
                self.encode_rendered(&rendered, &fields)
            }
        }
    }

    /// The token that ends a turn in a template given by `--chat-template`, which the engine does not know of.
    pub(super) fn end_of_turn(&self) -> Option<TokenId> {
        let info = self.engine.info();
        let token = self.renderer.as_ref()?.end_of_turn()?;
        (!info.eos.contains(&token) && (token as usize) < info.vocab).then_some(token)
    }

    pub(super) fn encode_rendered(&self, rendered: &Rendered, fields: &Fields) -> Result<Vec<TokenId>> {
        self.encode(rendered, fields.add_special_tokens.unwrap_or(false))
    }

    fn encode(&self, prompt: &Rendered, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        encode(self.engine.tokenizer(), self.engine.info().max_model_len, "prompt", prompt, add_special_tokens)
    }

    pub(super) fn prompts(&self, prompts: Vec<Prompt>, fields: &Fields, n: usize) -> Result<Vec<Vec<TokenId>>> {
        let count = prompts.len();
        require!(
            count == 1 || count.saturating_mul(n) <= limits::CHOICES,
            "n",
            "{count} prompts with n = {n} make too many choices; the limit is {}",
            limits::CHOICES
        );
        let tokens = |prompt| match prompt {
            Prompt::Text(text) => self.encode(&text.into(), fields.add_special_tokens.unwrap_or(true)),
            Prompt::Tokens(tokens) => Ok(tokens),
        };
        prompts.into_iter().map(tokens).collect()
    }

    pub(super) fn render(&self, conversation: &mut Conversation, fields: &mut Fields) -> Result<(Chat, Rendered)> {
        let no_template = "the model has no chat template; start the server with --chat-template, or send a prompt to \
                           /v1/completions";
        let renderer = self.renderer.as_ref().ok_or_else(|| invalid("messages", no_template))?;
        let Conversation { messages, tools, documents, images, .. } = conversation;
        let [messages, tools, documents] = [messages, tools, documents].map(std::mem::take);
        if let Some(effort) = fields.reasoning_effort.take() {
            fields.set_thinking(effort != "none");
            fields.set_template_variable("reasoning_effort", effort.into());
        }
        let mut kwargs = self.config.chat_template_kwargs.clone();
        kwargs.extend(fields.chat_template_kwargs.take().into_iter().flatten());
        let continue_final_message = fields.continue_final_message.unwrap_or(false);
        let add_generation_prompt = fields.add_generation_prompt.unwrap_or(!continue_final_message);
        let chat = Chat { messages, tools, documents, add_generation_prompt, continue_final_message, kwargs };
        let mut rendered = renderer.render(&chat).map_err(|error| invalid("messages", error))?;
        if let Some(images) = images {
            rendered = rendered.try_map(|text| images.expand(text))?;
        }
        Ok((chat, rendered))
    }

    /// A text that looks too long is counted first, so that it is refused after its first pieces.
    pub(super) fn refuse_if_far_too_long(&self, text: &str, fields: &Fields) -> Result<()> {
        /// Real text has about four.
        const LIKELY_BYTES_PER_TOKEN: usize = 5;

        let context = self.engine.info().max_model_len;
        if fields.truncate_prompt_tokens.is_some() || text.len() <= PIECE_BYTES.max(LIKELY_BYTES_PER_TOKEN * context) {
            return Ok(());
        }
        let least = self.least_tokens(&text[..text.floor_char_boundary(limits::text_bytes(context))], context);
        require!(
            least <= context,
            "prompt",
            "This model's maximum context length is {context} tokens. The prompt has at least {least} tokens, in {} \
             bytes of text; shorten it",
            text.len()
        );
        Ok(())
    }

    /// Counts a text's tokens a piece at a time, and stops once they pass `limit`.
    fn least_tokens(&self, mut text: &str, limit: usize) -> usize {
        /// Far more than a cut through a word or a marker can add to the count.
        const TOKENS_PER_CUT: usize = 64;

        let mut least = 0;
        while !text.is_empty() && least <= limit {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            let tokens = self.engine.tokenizer().encode(piece, false).map_or(0, |tokens| tokens.len());
            least += tokens.saturating_sub(TOKENS_PER_CUT);
            text = rest;
        }
        least
    }

    pub(super) fn truncate(&self, prompts: &mut [Vec<TokenId>], fields: &Fields) -> Result<()> {
        let kept = self.tokens_kept(fields)?;
        let side = fields.truncation_side.unwrap_or(Side::Left);
        for prompt in prompts {
            let excess = prompt.len().saturating_sub(kept);
            prompt.drain(if side == Side::Left { 0..excess } else { prompt.len() - excess..prompt.len() });
            prompt.shrink_to_fit();
        }
        Ok(())
    }

    /// How many tokens of a prompt survive truncation.
    fn tokens_kept(&self, fields: &Fields) -> Result<usize> {
        let output = fields.max_tokens.unwrap_or(1).max(1);
        match fields.truncate_prompt_tokens {
            None => Ok(usize::MAX),
            Some(-1) => {
                let context = self.engine.info().max_model_len;
                require!(
                    output < context,
                    "truncate_prompt_tokens",
                    "max_tokens is {output}, which leaves the prompt no room in a context of {context}; lower it"
                );
                Ok(context - output)
            }
            Some(kept) => {
                require!(kept > 0, "truncate_prompt_tokens", "truncate_prompt_tokens is {kept}; give -1, or 1 or more");
                Ok(kept as usize)
            }
        }
    }
}
