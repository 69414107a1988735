//! `/v1/completions`.

use std::collections::HashMap;
use std::fmt;

use serde::de::{self, SeqAccess, Visitor, value::SeqAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use tokmill_engine::TokenId;
use utoipa::ToSchema;

use super::logprobs::{CompletionLogprobs, scored_prompt};
use super::rollout::Rollout;
use super::{Names, Shown, reasons};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::query::{Input, Prompt, Query};
use crate::reply::Writer;
use crate::run::{Kind, Output, Run};
use crate::{json, limits};

const NAMES: Names = Names { prefix: "cmpl-", whole: "text_completion", chunk: "text_completion" };
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize, ToSchema)]
pub struct CompletionRequest {
    /// A string, a list of token ids, or a list of either.
    #[schema(value_type = Value)]
    prompt: Prompts,
    /// Report logprobs, with this many alternatives.
    #[serde(default, deserialize_with = "json::number")]
    logprobs: Option<usize>,
}

pub fn translate(body: &[u8], mut fields: Fields) -> Result<(Query, Box<dyn Writer>)> {
    let CompletionRequest { prompt: Prompts(prompts), logprobs } = json::parse(body)?;
    let shown = Shown::new(&fields, logprobs);
    fields.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let as_sent = |prompt: &Prompt| match prompt {
        Prompt::Text(text) if fields.truncate_prompt_tokens.is_none() => Some(text.clone()),
        _ => None,
    };
    let echo = (fields.echo == Some(true)).then(|| prompts.iter().map(as_sent).collect());
    if echo.is_some() {
        fields.prompt_logprobs = fields.prompt_logprobs.max(logprobs);
    }
    let writer = Completion { shown, echo, offsets: HashMap::new() };
    Ok((Query { input: Input::Prompts(prompts), fields, logprobs }, Box::new(writer)))
}

struct Completion {
    shown: Shown,
    /// With `echo`, each prompt's text, unless it has to be decoded from its tokens.
    echo: Option<Vec<Option<String>>>,
    /// The next `text_offset` of each choice.
    offsets: HashMap<usize, usize>,
}

#[derive(Serialize)]
struct Choices<C> {
    choices: C,
}

#[derive(Serialize)]
struct Choice<'a, P> {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs<'a>>,
    finish_reason: Option<&'static str>,
    stop_reason: Value,
    #[serde(flatten)]
    rollout: Rollout,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [TokenId]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [TokenId]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<P>,
}

impl Completion {
    fn choice<'a>(&mut self, run: &'a Run, output: &'a Output) -> impl Serialize + use<'a> {
        let (shown, generation) = (self.shown, run.generation(output.choice));
        let echo = self.echo.as_ref().filter(|_| output.first).map(|texts| &texts[run.prompt_index(output.choice)]);
        let mut text = output.text_of(&Kind::Text);
        if let Some(sent) = echo {
            text =
                sent.clone().unwrap_or_else(|| run.model.engine.tokenizer().decode(generation.prompt(), false)) + &text;
        }
        let logprobs = shown.printer(run, shown.logprobs).map(|printer| {
            let echoed = echo.into_iter().flat_map(|_| scored_prompt(generation));
            let generated = output.tokens.iter().copied().zip(output.logprobs.iter().map(Some));
            printer.completion(echoed.chain(generated).collect(), self.offsets.entry(output.choice).or_default())
        });
        let (finish_reason, stop_reason) = reasons(output.finish.as_ref());
        let prompt_printer = shown.printer(run, shown.prompt_logprobs).filter(|_| output.first);
        Choice {
            index: output.choice,
            text,
            logprobs,
            finish_reason,
            stop_reason,
            rollout: Rollout::of(run, output, shown.weight_versions),
            token_ids: shown.token_ids.then_some(&output.tokens),
            prompt_token_ids: (shown.token_ids && output.first).then_some(generation.prompt()),
            prompt_logprobs: prompt_printer.map(|printer| printer.prompt(generation)),
        }
    }
}

impl Writer for Completion {
    fn chunk(&mut self, run: &Run, output: Output, out: &mut Vec<u8>) {
        NAMES.chunk(run, Choices { choices: [self.choice(run, &output)] }, self.shown.continuous_usage, out);
    }

    fn end(&mut self, run: &Run, out: &mut Vec<u8>) {
        NAMES.end(run, &self.shown, out);
    }

    fn fail(&mut self, _: &Run, error: &ApiError, out: &mut Vec<u8>) {
        super::fail(error, out);
    }

    fn whole(&mut self, run: &Run, choices: Vec<Output>, out: &mut Vec<u8>) {
        let choices: Vec<_> = choices.iter().map(|output| self.choice(run, output)).collect();
        NAMES.whole(run, Choices { choices }, out);
    }
}

/// The field `prompt`. Its limit is checked as it is read.
struct Prompts(Vec<Prompt>);

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shapes;
        impl<'de> Visitor<'de> for Shapes {
            type Value = Vec<Prompt>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a list")
            }

            fn visit_str<E>(self, text: &str) -> Result<Vec<Prompt>, E> {
                Ok(vec![Prompt::Text(text.into())])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut members: A) -> Result<Vec<Prompt>, A::Error> {
                let (mut tokens, mut prompts) = (Vec::new(), Vec::new());
                while let Some(member) = members.next_element()? {
                    match member {
                        Member::Token(id) => tokens.push(id),
                        Member::Prompt(prompt) => prompts.push(prompt),
                    }
                    if !tokens.is_empty() && !prompts.is_empty() {
                        return Err(de::Error::custom("it mixes token ids with prompts; give a list of one kind"));
                    }
                    if prompts.len() > limits::PROMPTS {
                        let limit = limits::PROMPTS;
                        return Err(de::Error::custom(format!("there are too many prompts; the limit is {limit}")));
                    }
                }
                Ok(if prompts.is_empty() { vec![Prompt::Tokens(tokens)] } else { prompts })
            }
        }
        deserializer.deserialize_any(Shapes).map(Self)
    }
}

/// A member of the list in `prompt`. An untagged enum would try each shape on each of a long prompt's ids.
enum Member {
    Token(TokenId),
    Prompt(Prompt),
}

impl<'de> Deserialize<'de> for Member {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shapes;
        impl<'de> Visitor<'de> for Shapes {
            type Value = Member;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a token id, a string or a list of token ids")
            }

            fn visit_u64<E: de::Error>(self, id: u64) -> Result<Member, E> {
                id.try_into().map(Member::Token).map_err(|_| E::custom(format!("{id} is outside the vocabulary")))
            }

            fn visit_str<E>(self, text: &str) -> Result<Member, E> {
                Ok(Member::Prompt(Prompt::Text(text.into())))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<Member, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(ids)).map(|ids| Member::Prompt(Prompt::Tokens(ids)))
            }
        }
        deserializer.deserialize_any(Shapes)
    }
}
