//! From a query to the engine's request. The engine then checks ranges and token ids.

mod constraint;
mod prompt;
mod settings;
mod sparse;

use tokmill_engine::{Request, TokenId};
use tokmill_text::{Grammar, ReplyParser, Wanted};

use crate::Frontend;
use crate::error::{Result, invalid, require};
use crate::query::{Conversation, Images, Input, Prompt, Query};

pub(crate) struct Validated {
    /// All but the prompt.
    pub request: Request,
    pub prompts: Vec<Vec<TokenId>>,
    /// Finds reasoning and tool calls in the reply to a conversation.
    pub parser: Option<ReplyParser>,
    /// The request lacks their embeddings.
    pub images: Option<Images>,
}

impl Frontend {
    /// Renders and tokenizes the input, so it may take a while.
    pub(crate) fn validate(&self, query: Query) -> Result<Validated> {
        let Query { input, mut fields, logprobs } = query;
        let constraint = constraint::take(&mut fields)?;
        let mut request = self.settings(&mut fields, logprobs)?;
        let (input, images) = match input {
            Input::Conversation(Conversation { prompt: Some(text), images, .. }) => {
                let expanded = images.as_ref().map(|images| images.expand(&text)).transpose()?;
                (Input::Prompts(vec![Prompt::Text(expanded.unwrap_or(text))]), images)
            }
            other => (other, None),
        };
        let (mut prompts, parser, images) = match input {
            Input::Prompts(prompts) => {
                require!(
                    fields.thinking_token_budget.is_none(),
                    "thinking_token_budget",
                    "thinking_token_budget is not supported with a prompt; send messages to /v1/chat/completions"
                );
                for prompt in &prompts {
                    if let Prompt::Text(text) = prompt {
                        self.refuse_if_far_too_long(text, &fields)?;
                    }
                }
                request.grammar = constraint.map(Grammar::from);
                (self.prompts(prompts, &fields, request.n)?, None, images)
            }
            Input::Conversation(mut conversation) => {
                let wanted = Wanted {
                    tool_choice: conversation.tool_choice.take().unwrap_or_default(),
                    parallel_tool_calls: conversation.parallel_tool_calls.unwrap_or(true),
                    constraint,
                    thinking_token_budget: fields.thinking_token_budget,
                };
                let (chat, rendered) = self.render(&mut conversation, &mut fields)?;
                self.refuse_if_far_too_long(rendered.text(), &fields)?;
                let plan =
                    self.formats.plan(&chat, rendered.text(), wanted).map_err(|error| invalid("tools", error))?;
                request.grammar = plan.grammar;
                request.text.keep = plan.markers;
                request.text.parser = Some(plan.parser.clone());
                request.stop_token_ids.extend(self.end_of_turn().filter(|_| !request.ignore_eos));
                let prompt = self.encode_rendered(&rendered, &fields)?;
                (vec![prompt], Some(plan.parser), conversation.images)
            }
        };

        self.truncate(&mut prompts, &fields)?;
        Ok(Validated { request, prompts, parser, images })
    }

    /// What [`Self::validate`] and the engine would refuse whatever the prompt, for whoever has costly work to do first.
    pub(crate) fn check_settings(&self, Query { fields, logprobs, .. }: &Query) -> Result<()> {
        let request = Request { prompt: vec![0], ..self.settings(&mut fields.clone(), *logprobs)? };
        request.check(self.engine.info())
    }

    /// The token ids that each of the query's prompts would have. No grammar is compiled.
    pub fn prompt_tokens(&self, query: Query) -> Result<Vec<Vec<TokenId>>> {
        Ok(self.validate(query)?.prompts)
    }
}
