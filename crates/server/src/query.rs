//! What every dialect translates to, and its validation into the engine's requests. The engine checks ranges and ids.

use std::collections::BTreeMap;

use serde_json::{Number, Value, json};
use tokmill_engine::{Request, TokenId};
use tokmill_text::{Chat, Grammar, Prompt as Rendered, ReplyParser, TextOptions, ToolChoice, Wanted};

use crate::attachments::Pictures;
use crate::error::{ApiError, Result, require};
use crate::fields::{Fields, Side};
use crate::json::{TextOr, shorten};
use crate::{TextModel, constraint, limits, sparse};

pub struct Query {
    pub input: Input,
    pub fields: Fields,
    /// Report the logprobs of generated tokens, with this many alternatives.
    pub logprobs: Option<usize>,
}

pub enum Input {
    Prompts(Vec<Prompt>),
    Conversation(Conversation),
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

/// Messages and tools as the chat completions API writes them.
#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub documents: Vec<Value>,
    /// Unset, it is `Auto`.
    pub tool_choice: Option<ToolChoice>,
    pub parallel_tool_calls: Option<bool>,
    /// One for each part of type `image`.
    pub pictures: Option<Pictures>,
}

pub struct Validated {
    /// All but the prompt.
    pub request: Request,
    pub prompts: Vec<Vec<TokenId>>,
    /// Finds reasoning and tool calls in the reply to a conversation.
    pub parser: Option<ReplyParser>,
    /// The request lacks their embeddings.
    pub pictures: Option<Pictures>,
}

impl TextModel {
    /// Renders and tokenizes the input, so it may take a while.
    pub fn validate(&self, query: Query) -> Result<Validated> {
        let Query { input, mut fields, logprobs } = query;
        let constraint = constraint::take(&mut fields)?;
        let mut request = Request { logprobs, ..self.settings(&mut fields)? };
        if let Some(limit) = self.config.max_logprobs {
            for (field, count) in [("logprobs", logprobs), ("prompt_logprobs", fields.prompt_logprobs)] {
                let count = count.unwrap_or(0);
                require!(count <= limit, field, "{field} is {count}; the server's --max-logprobs is {limit}");
            }
        }
        let (mut prompts, parser, pictures) = match input {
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
                (self.prompts(prompts, &fields, request.n)?, None, None)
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
                let plan = self.formats.plan(&chat, rendered.text(), wanted).map_err(ApiError::bad_request)?;
                request.grammar = plan.grammar;
                request.text.keep = plan.markers;
                request.text.reasoning = plan.reasoning;
                request.stop_token_ids.extend(self.end_of_turn().filter(|_| !request.ignore_eos));
                let prompt = self.encode_rendered(&rendered, &fields)?;
                (vec![prompt], Some(plan.parser), conversation.pictures)
            }
        };

        let kept = self.tokens_kept(&fields)?;
        let side = fields.truncation_side.unwrap_or(Side::Left);
        for prompt in &mut prompts {
            let excess = prompt.len().saturating_sub(kept);
            prompt.drain(if side == Side::Left { 0..excess } else { prompt.len() - excess..prompt.len() });
        }
        Ok(Validated { request, prompts, parser, pictures })
    }

    /// Counts the tokens of a text that looks too long a piece at a time, and stops once they cannot fit. To tokenize
    /// it whole would take over a hundred times its size in memory.
    fn refuse_if_far_too_long(&self, text: &str, fields: &Fields) -> Result<()> {
        const PIECE_BYTES: usize = 32 << 10;
        /// Far more than a cut through a word or a marker can add to the count.
        const TOKENS_PER_CUT: usize = 64;
        /// Real text has about four.
        const LIKELY_BYTES_PER_TOKEN: usize = 5;

        let context = self.engine.info().max_model_len;
        if fields.truncate_prompt_tokens.is_some() || text.len() <= PIECE_BYTES.max(LIKELY_BYTES_PER_TOKEN * context) {
            return Ok(());
        }
        let (mut rest, mut least) = (&text[..text.floor_char_boundary(limits::text_bytes(context))], 0);
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            let tokens = self.engine.tokenizer().encode(piece, false).map_or(0, |tokens| tokens.len());
            least += tokens.saturating_sub(TOKENS_PER_CUT);
            require!(
                least <= context,
                "prompt",
                "This model's maximum context length is {context} tokens. The prompt has at least {least} tokens, in \
                 {} bytes of text; shorten it",
                text.len()
            );
            rest = after;
        }
        Ok(())
    }

    /// What [`Self::validate`] and the engine would refuse whatever the prompt, for whoever has costly work to do first.
    pub(crate) fn check_settings(&self, Query { fields, logprobs, .. }: &Query) -> Result<()> {
        let request = Request { prompt: vec![0], logprobs: *logprobs, ..self.settings(&mut fields.clone())? };
        Ok(request.check(self.engine.info())?)
    }

    /// The whole of the first prompt, whatever the other fields say.
    pub(crate) fn tokenize(&self, Query { input, mut fields, .. }: Query) -> Result<Vec<TokenId>> {
        match input {
            Input::Prompts(prompts) => Ok(self.prompts(prompts, &fields, 1)?.remove(0)),
            Input::Conversation(mut conversation) => {
                let (_, rendered) = self.render(&mut conversation, &mut fields)?;
                self.encode_rendered(&rendered, &fields)
            }
        }
    }

    /// The token that ends a turn in a template given by `--chat-template`, which the engine does not know of.
    fn end_of_turn(&self) -> Option<TokenId> {
        let info = self.engine.info();
        let token = self.renderer.as_ref()?.end_of_turn()?;
        (!info.eos.contains(&token) && (token as usize) < info.vocab).then_some(token)
    }

    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        self.check_bytes(text)?;
        self.engine.tokenizer().encode(text, add_special_tokens).map_err(|error| ApiError::invalid("prompt", error))
    }

    fn encode_rendered(&self, rendered: &Rendered, fields: &Fields) -> Result<Vec<TokenId>> {
        self.check_bytes(rendered.text())?;
        let tokens = self.engine.tokenizer().encode_prompt(rendered, fields.add_special_tokens.unwrap_or(false));
        tokens.map_err(|error| ApiError::invalid("prompt", error))
    }

    fn check_bytes(&self, text: &str) -> Result<()> {
        let context = self.engine.info().max_model_len;
        let limit = limits::text_bytes(context);
        require!(
            text.len() <= limit,
            "prompt",
            "This model's maximum context length is {context} tokens. The prompt has {} bytes of text, and at most \
             {limit} are tokenized; shorten it",
            text.len()
        );
        Ok(())
    }

    fn prompts(&self, prompts: Vec<Prompt>, fields: &Fields, n: usize) -> Result<Vec<Vec<TokenId>>> {
        let count = prompts.len();
        require!(
            count == 1 || count.saturating_mul(n) <= limits::CHOICES,
            "n",
            "{count} prompts with n = {n} make too many choices; the limit is {}",
            limits::CHOICES
        );
        let tokens = |prompt| match prompt {
            Prompt::Text(text) => self.encode(&text, fields.add_special_tokens.unwrap_or(true)),
            Prompt::Tokens(tokens) => Ok(tokens),
        };
        prompts.into_iter().map(tokens).collect()
    }

    fn render(&self, conversation: &mut Conversation, fields: &mut Fields) -> Result<(Chat, Rendered)> {
        let no_template = "the model has no chat template; start the server with --chat-template, or send a prompt to \
                           /v1/completions";
        let renderer = self.renderer.as_ref().ok_or_else(|| ApiError::invalid("messages", no_template))?;
        let Conversation { messages, tools, documents, pictures, .. } = conversation;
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
        let mut rendered = renderer.render(&chat).map_err(|error| ApiError::invalid("messages", error))?;
        if let Some(pictures) = pictures {
            rendered = rendered.try_map(|text| pictures.expand(text))?;
        }
        Ok((chat, rendered))
    }

    /// A request with all but its prompt and grammar.
    fn settings(&self, fields: &mut Fields) -> Result<Request> {
        let info = self.engine.info();
        let defaults = self.config.sampling.as_ref().unwrap_or(&info.generation);
        require!(
            fields.max_tokens != Some(0) || fields.echo == Some(true) || fields.prompt_logprobs.is_some(),
            "max_tokens",
            "max_tokens must be at least 1, unless echo or prompt_logprobs is set"
        );
        require!(
            fields.best_of.is_none_or(|best_of| best_of <= fields.n.unwrap_or(1)),
            "best_of",
            "best_of is not supported; ask for n choices with logprobs and pick one"
        );
        let top_k = fields.top_k.unwrap_or(defaults.top_k.unwrap_or(0) as i64);
        require!(top_k >= -1, "top_k", "top_k is {top_k}; it must be at least 1, or 0 or -1 to keep all tokens");
        let stop = match fields.stop.take() {
            Some(TextOr::Text(stop)) => vec![stop],
            Some(TextOr::List(stops)) => stops,
            None => Vec::new(),
        };
        Ok(Request {
            n: fields.n.unwrap_or(1),
            max_tokens: fields.max_tokens.or(defaults.max_new_tokens),
            min_tokens: fields.min_tokens.unwrap_or(0),
            seed: fields.seed.as_ref().map(seed).transpose()?.flatten(),
            temperature: fields.temperature.or(defaults.temperature).unwrap_or(1.0),
            top_k: top_k.max(0) as usize,
            top_p: fields.top_p.or(defaults.top_p).unwrap_or(1.0),
            min_p: fields.min_p.or(defaults.min_p).unwrap_or(0.0),
            repetition_penalty: fields.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0),
            presence_penalty: fields.presence_penalty.unwrap_or(0.0),
            frequency_penalty: fields.frequency_penalty.unwrap_or(0.0),
            logit_bias: logit_bias(fields.logit_bias.take().unwrap_or_default())?,
            prompt_logprobs: fields.prompt_logprobs,
            ignore_eos: fields.ignore_eos.unwrap_or(false),
            stop_token_ids: fields.stop_token_ids.take().unwrap_or_default(),
            text: TextOptions {
                skip_special_tokens: fields.skip_special_tokens.unwrap_or(true),
                keep: Vec::new(),
                reasoning: None,
                stop,
                include_stop_str: fields.include_stop_str_in_output.unwrap_or(false),
            },
            allowed_token_ids: fields.allowed_token_ids.take(),
            bad_words: fields.bad_words.take().unwrap_or_default(),
            priority: fields.priority.unwrap_or(0),
            cache_salt: fields.cache_salt.take(),
            tenant: fields.tenant,
            attend: sparse::attend(fields.sparse.take())?,
            experts: fields.return_routed_experts.unwrap_or(self.config.routed_experts && info.routing.is_some()),
            ..Request::default()
        })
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

/// To vLLM's clients, -1 means no seed.
pub fn seed(number: &Number) -> Result<Option<u64>> {
    let seed = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
    require!(seed.is_some(), "seed", "seed is {number}; it must be an integer of at most 64 bits");
    Ok(seed.filter(|_| number.as_i64() != Some(-1)))
}

pub fn seed_or_fresh(number: Option<&Number>) -> Result<u64> {
    Ok(number.map(seed).transpose()?.flatten().unwrap_or_else(|| fastrand::u64(..)))
}

fn logit_bias(biases: BTreeMap<String, f32>) -> Result<Vec<(TokenId, f32)>> {
    let parse = |(key, bias): (String, f32)| match key.parse() {
        Ok(id) => Ok((id, bias)),
        Err(_) => Err(ApiError::invalid("logit_bias", format!("logit_bias: {:?} is not a token id", shorten(&key)))),
    };
    biases.into_iter().map(parse).collect()
}

/// An entry of [`Conversation::tools`].
pub fn function_tool(
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
) -> Value {
    let members = [
        ("name", Some(name.into())),
        ("description", description.map(Value::from)),
        ("parameters", parameters),
        ("strict", strict.filter(|&strict| strict).map(Value::from)),
    ];
    let function: Value = members.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    json!({"type": "function", "function": function})
}

/// An entry of a message's `tool_calls`. The arguments are an object or its text.
pub fn function_call(id: String, name: String, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}
