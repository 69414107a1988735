//! From a body to its reply, streamed or whole, in any dialect.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::stream;
use tokmill_frontend::limits::REPLY_ENTRIES;
use tokmill_frontend::speech::{ReplySpeech, SpeechOptions, SpeechStream};
use tokmill_frontend::workers::Worker;
use tokmill_frontend::{Fields, Output, Query, Reply};

use super::responses::history::History;
use super::writer::{Translate, Writer};
use super::{anthropic, openai, read, responses};
use crate::http::blocking::{self, off_thread};
use crate::http::error::{ApiError, Result, require};
use crate::http::json;
use crate::http::respond::{self, events};
use crate::http::upload::Upload;
use crate::limits;
use crate::state::Server;

/// Events that are ready together go out in one write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;

/// The routes that a batch may name. Its lines run in any order, so their responses are not stored.
pub const DIALECTS: [(&str, Translate); 4] = [
    ("/v1/completions", openai::completions::translate),
    ("/v1/chat/completions", openai::chat::translate),
    ("/v1/responses", |body, fields| responses::translate(body, fields, History::default())),
    ("/v1/messages", anthropic::translate),
];

type Shared = State<Arc<Server>>;

pub async fn completion(State(server): Shared, headers: HeaderMap, upload: Upload) -> Result<Response> {
    answer(&server, openai::completions::translate, &headers, upload).await
}

pub async fn chat(State(server): Shared, headers: HeaderMap, upload: Upload) -> Result<Response> {
    answer(&server, openai::chat::translate, &headers, upload).await
}

pub async fn message(State(server): Shared, headers: HeaderMap, upload: Upload) -> Result<Response> {
    answer(&server, anthropic::translate, &headers, upload).await
}

/// SageMaker's one route: a chat completion if the body has `messages`, and otherwise a completion.
pub async fn invocation(State(server): Shared, headers: HeaderMap, upload: Upload) -> Result<Response> {
    let translate: Translate = |body, fields| match json::members(body)?.contains_key("messages") {
        true => openai::chat::translate(body, fields),
        false => openai::completions::translate(body, fields),
    };
    answer(&server, translate, &headers, upload).await
}

pub async fn response(State(server): Shared, headers: HeaderMap, upload: Upload) -> Result<Response> {
    let frontend = server.text()?.clone();
    let (bytes, store) = (upload.body().len(), server.responses.of(upload.tenant));
    let (history, upload) = blocking::parse(bytes, move || Ok((History::read(upload.body(), store)?, upload))).await?;
    // A short request may continue a long conversation.
    let worker = Worker::acquire(bytes + history.recalled_bytes).await;
    let translate = move || {
        let upload = history.inline(upload)?;
        responses::translate(upload.body(), read::fields(&frontend, &upload)?, history)
    };
    let (query, writer) = worker.run(translate).await?;
    Responder::start(&server, (query, writer, worker), &headers).await?.respond().await
}

async fn answer(server: &Server, translate: Translate, headers: &HeaderMap, upload: Upload) -> Result<Response> {
    let translated = read::query(server.text()?, upload, translate).await?;
    Responder::start(server, translated, headers).await?.respond().await
}

fn speak(server: &Server, options: SpeechOptions, fields: &Fields) -> Result<ReplySpeech> {
    let no_voice = |_| ApiError::invalid("modalities", "a spoken reply needs a voice in the server's --pipeline");
    let voice = server.synthesizer(None).map_err(no_voice)?;
    Ok(ReplySpeech::new(SpeechStream::new(voice, options, fields.seed.as_ref())?))
}

/// A reply under way, and the writer that prints it.
struct Responder {
    reply: Reply,
    speech: Option<ReplySpeech>,
    writer: Box<dyn Writer>,
    streamed: bool,
}

impl Responder {
    async fn start(server: &Server, translated: (Query, Box<dyn Writer>, Worker), headers: &HeaderMap) -> Result<Self> {
        let (mut query, writer, worker) = translated;
        let id = headers.get("x-request-id").and_then(|id| id.to_str().ok()).map(String::from);
        query.fields.request_id = id.or(query.fields.request_id);
        let speech = writer.speech_options().map(|options| speak(server, options, &query.fields)).transpose()?;
        let streamed = query.fields.stream.unwrap_or(false);
        let reply = server.text()?.clone().generate(query, worker).await?;
        Ok(Self { reply, speech, writer, streamed })
    }

    async fn respond(self) -> Result<Response> {
        let memory = self.reply.memory();
        if !self.streamed {
            return Ok(respond::json_text(respond::reserved(self.whole().await?, memory)));
        }
        let mut open = Some(self);
        let writes = stream::poll_fn(move |context| {
            let Some(responder) = &mut open else {
                // The connection asks for more only once it has sent the last events.
                memory.shrink_to(0);
                return Poll::Ready(None);
            };
            let mut out = Vec::new();
            if responder.write_events(context, &mut out) {
                open = None;
            }
            if out.is_empty() { Poll::Pending } else { Poll::Ready(Some(out)) }
        });
        Ok(events(writes))
    }

    fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Result<Output>>> {
        let next = match &mut self.speech {
            Some(speech) => speech.poll_next(&mut self.reply, context),
            None => self.reply.poll_next(context),
        };
        next.map_err(ApiError::from)
    }

    /// Writes the events that are ready, and says whether they were the last.
    fn write_events(&mut self, context: &mut Context, out: &mut Vec<u8>) -> bool {
        while out.len() < WRITE_BYTES {
            match self.poll_next(context) {
                Poll::Pending => break,
                Poll::Ready(Some(Ok(output))) => self.writer.chunk(&self.reply, output, out),
                Poll::Ready(Some(Err(error))) => {
                    self.writer.fail(&self.reply, &error, out);
                    return true;
                }
                Poll::Ready(None) => {
                    self.writer.end(&self.reply, out);
                    return true;
                }
            }
        }
        false
    }

    async fn whole(mut self) -> Result<Vec<u8>> {
        let empty = |choice| Output { choice, first: true, ..Output::default() };
        let mut choices: Vec<_> = (0..self.reply.choices()).map(empty).collect();
        let mut entries = 0;
        while let Some(output) = poll_fn(|context| self.poll_next(context)).await.transpose()? {
            entries += output.tokens.len() + output.logprobs.iter().map(|entry| entry.top.len()).sum::<usize>();
            require!(
                entries <= REPLY_ENTRIES,
                "stream",
                "the reply grew past the limit of {REPLY_ENTRIES} tokens and alternatives; stream it"
            );
            self.reply.count_held(&output)?;
            let choice = &mut choices[output.choice];
            choice.append(output);
            let limit = limits::REPLY_SOUND_BYTES;
            require!(
                choice.speech.len() <= limit,
                "stream",
                "the speech grew past the limit of {limit} bytes; stream it"
            );
        }
        self.reply.reserve_to_print().await;
        self.reply.grant_leases();
        self.speech.iter().for_each(|speech| speech.add_header(&mut choices[0].speech));
        off_thread(move || {
            let mut out = Vec::new();
            self.writer.whole(&self.reply, choices, &mut out);
            Ok(out)
        })
        .await
    }
}

/// The JSON reply to one line of a batch file.
pub async fn batch_line(server: &Server, translate: Translate, upload: Upload) -> Result<Vec<u8>> {
    let translated = read::query(server.text()?, upload, translate).await?;
    let responder = Responder::start(server, translated, &HeaderMap::new()).await?;
    require!(!responder.streamed, "stream", "a batch cannot stream; leave stream out");
    responder.whole().await
}
