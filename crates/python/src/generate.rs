//! One prompt or conversation for a text model.

use std::future::poll_fn;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Notify;
use tokmill_engine::memory::SHARED;
use tokmill_engine::{Error, Finish, Generation, TokenId};
use tokmill_frontend::workers::Worker;
use tokmill_frontend::{Conversation, Fields, Frontend, Input, Kind, Output, Prompt, Query, Reply, number};
use tokmill_text::ToolChoice;

use crate::error::parse;
use crate::update::{self, Choice, End, Experts, StopReason, Update, candidates};

#[derive(Deserialize)]
struct Request {
    input: RequestInput,
    fields: Fields,
    #[serde(default, deserialize_with = "number")]
    logprobs: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum RequestInput {
    Prompt(String),
    PromptTokenIds(Vec<TokenId>),
    /// With a `prompt`, the messages only bring its pictures.
    Chat {
        messages: Vec<Value>,
        tools: Vec<Value>,
        prompt: Option<String>,
    },
}

/// A request that the engine has accepted.
pub struct Running {
    reply: Reply,
    has_template: bool,
}

impl Running {
    pub async fn start(frontend: Arc<Frontend>, json: String) -> Result<Self, Error> {
        let worker = Worker::acquire(json.len()).await;
        let Request { input, fields, logprobs } = worker.run(move || parse(&json)).await?;
        let has_template = matches!(input, RequestInput::Chat { prompt: None, .. });
        let input = match input {
            RequestInput::Prompt(text) => Input::Prompts(vec![Prompt::Text(text)]),
            RequestInput::PromptTokenIds(ids) => Input::Prompts(vec![Prompt::Tokens(ids)]),
            RequestInput::Chat { messages, tools, prompt } => {
                // Calls stay in the text, so tools may be shown to a model whose calls could not be read.
                let tool_choice = (!frontend.has_tool_format()).then_some(ToolChoice::None);
                Input::Conversation(Conversation { messages, tools, tool_choice, prompt, ..Conversation::default() })
            }
        };
        // The memory is the calling program's own.
        let memory = SHARED.reservation(usize::MAX);
        let reply = frontend.generate_in(memory, Query { input, fields, logprobs }, worker).await?;
        Ok(Self { reply: reply.unparsed(), has_template })
    }

    /// Returns the last update. With `stream`, there is one before it for each earlier token.
    pub async fn read(mut self, abort: &Notify, stream: Option<impl Fn(Update)>) -> Result<Update, Error> {
        let mut update = Update::default();
        let mut unfinished = self.reply.choices();
        let mut is_first = true;
        loop {
            let output = tokio::select! {
                biased;
                () = abort.notified() => {
                    self.reply.frontend.engine().abort(|id| id == self.reply.id);
                    continue;
                }
                output = poll_fn(|context| self.reply.poll_next(context)) => output.ok_or(Error::ShuttingDown)??,
            };
            if std::mem::take(&mut is_first) {
                update.prompt = Some(self.prompt());
            }
            unfinished -= usize::from(output.finish.is_some());
            self.add(output, &mut update);
            if unfinished == 0 {
                return Ok(Update { finished: true, ..update });
            }
            if let Some(post) = &stream {
                post(std::mem::take(&mut update));
            }
        }
    }

    fn generation(&self) -> &Generation {
        self.reply.generation(0)
    }

    fn prompt(&self) -> update::Prompt {
        let ids = self.generation().prompt();
        let scored = ids.iter().skip(1).zip(self.generation().prompt_logprobs());
        update::Prompt {
            token_ids: ids.into(),
            text: self.has_template.then(|| self.reply.frontend.engine().tokenizer().decode(ids, false)),
            logprobs: scored.map(|(&id, scores)| candidates(id, scores)).collect(),
        }
    }

    fn add(&self, output: Output, update: &mut Update) {
        update.cached_tokens = self.generation().usage().cached_tokens;
        let index = output.choice;
        let place = update.choices.binary_search_by_key(&index, |choice| choice.index).unwrap_or_else(|place| {
            update.choices.insert(place, Choice { index, ..Choice::default() });
            place
        });
        let choice = &mut update.choices[place];
        choice.text += &output.text_of(&Kind::Text);
        choice.logprobs.extend(output.tokens.iter().zip(&output.logprobs).map(|(&id, scores)| candidates(id, scores)));
        choice.token_ids.extend(output.tokens);
        choice.end = output.finish.map(|finish| self.end(index, finish));
    }

    fn end(&self, choice: usize, finish: Finish) -> End {
        let (finish_reason, stop_reason) = match finish {
            Finish::Length => ("length", None),
            Finish::Aborted => ("abort", None),
            Finish::Eos => ("stop", None),
            Finish::StopToken(id) => ("stop", Some(StopReason::Token(id))),
            Finish::StopString(text) => ("stop", Some(StopReason::Text(text))),
        };
        let (record, info) = (self.reply.record(choice), self.reply.frontend.engine().info());
        let versions = record.versions.iter().map(|(version, tokens)| (version.to_string(), tokens.start, tokens.end));
        let routed_experts = info.routing.filter(|_| !record.experts.is_empty()).map(|routing| Experts {
            ids: record.experts.iter().flat_map(|expert| expert.to_ne_bytes()).collect(),
            layers: routing.layers,
            top_k: routing.top_k,
            experts: routing.experts,
        });
        End { finish_reason, stop_reason, weight_versions: info.sleep_mode.then(|| versions.collect()), routed_experts }
    }
}
