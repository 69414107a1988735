//! `/v1/completions`.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::to_raw_value;
use tokmill_engine::TokenId;
use tokmill_frontend::{Fields, Input, Kind, Output, Prompt, Query, Reply, number, workers};
use utoipa::ToSchema;

use super::logprobs::{CompletionLogprobs, scored_prompt};
use super::rollout::Rollout;
use super::{Extras, Names, reasons};
use crate::dialects::prompts::Prompts;
use crate::dialects::writer::Writer;
use crate::http::error::{ApiError, Result};
use crate::http::json;
use crate::limits;

const NAMES: Names = Names { prefix: "cmpl-", whole: "text_completion", chunk: "text_completion" };
const DEFAULT_MAX_TOKENS: usize = 16;
/// The sizes of a reply whose choices are printed on all cores. A smaller one is printed sooner than they wake, and for a
/// larger one the copy would take too much memory.
const PRINTED_SIDE_BY_SIDE: Range<usize> = 256 << 10..8 << 20;

#[derive(Deserialize, ToSchema)]
pub struct CompletionRequest {
    /// A string, a list of token ids, or a list of either.
    #[schema(value_type = Value)]
    prompt: Prompts<{ limits::PROMPTS }>,
    /// Report logprobs, with this many alternatives.
    #[serde(default, deserialize_with = "number")]
    logprobs: Option<usize>,
}

pub fn translate(body: &[u8], mut fields: Fields) -> Result<(Query, Box<dyn Writer>)> {
    let CompletionRequest { prompt: Prompts(prompts), logprobs } = json::parse(body)?;
    let extras = Extras::new(&fields, logprobs);
    fields.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let as_sent = |prompt: &Prompt| match prompt {
        Prompt::Text(text) if fields.truncate_prompt_tokens.is_none() => Some(text.clone()),
        _ => None,
    };
    let echo = (fields.echo == Some(true)).then(|| prompts.iter().map(as_sent).collect());
    let writer = Completion { extras, echo, offsets: HashMap::new() };
    Ok((Query { input: Input::Prompts(prompts), fields, logprobs }, Box::new(writer)))
}

struct Completion {
    extras: Extras,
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
    fn choice<'a>(&mut self, reply: &'a Reply, output: &'a Output) -> impl Serialize + Send + use<'a> {
        let (extras, generation) = (self.extras, reply.generation(output.choice));
        let echo = self.echo.as_ref().filter(|_| output.first).map(|texts| &texts[reply.prompt_index(output.choice)]);
        let mut text = output.text_of(&Kind::Text);
        if let Some(sent) = echo {
            text =
                sent.clone().unwrap_or_else(|| reply.frontend.engine().tokenizer().decode(generation.prompt(), false))
                    + &text;
        }
        let logprobs = extras.printer(reply, extras.logprobs).map(|printer| {
            let echoed = echo.into_iter().flat_map(|_| scored_prompt(generation));
            let generated = output.tokens.iter().copied().zip(output.logprobs.iter().map(Some));
            printer.completion(echoed.chain(generated).collect(), self.offsets.entry(output.choice).or_default())
        });
        let (finish_reason, stop_reason) = reasons(output.finish.as_ref());
        let prompt_printer = extras.printer(reply, extras.prompt_logprobs).filter(|_| output.first);
        Choice {
            index: output.choice,
            text,
            logprobs,
            finish_reason,
            stop_reason,
            rollout: Rollout::of(reply, output, extras.weight_versions),
            token_ids: extras.token_ids.then_some(&output.tokens),
            prompt_token_ids: (extras.token_ids && output.first).then_some(generation.prompt()),
            prompt_logprobs: prompt_printer.map(|printer| printer.prompt(generation)),
        }
    }
}

impl Writer for Completion {
    fn chunk(&mut self, reply: &Reply, output: Output, out: &mut Vec<u8>) {
        NAMES.chunk(reply, Choices { choices: [self.choice(reply, &output)] }, self.extras.continuous_usage, out);
    }

    fn end(&mut self, reply: &Reply, out: &mut Vec<u8>) {
        NAMES.end(reply, &self.extras, out);
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Vec<u8>) {
        super::fail(error, out);
    }

    fn whole(&mut self, reply: &Reply, choices: Vec<Output>, out: &mut Vec<u8>) {
        let choices: Vec<_> = choices.iter().map(|output| self.choice(reply, output)).collect();
        if choices.len() > 1 && PRINTED_SIDE_BY_SIDE.contains(&reply.counted_bytes()) {
            let print = |choice| to_raw_value(&choice).expect("a choice has only string and integer keys");
            return NAMES.whole(reply, Choices { choices: workers::map_parts(choices, print) }, out);
        }
        NAMES.whole(reply, Choices { choices }, out);
    }
}
