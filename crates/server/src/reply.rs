//! From a body to its reply, streamed or whole, in any dialect.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};

use crate::error::{ApiError, Result, require};
use crate::fields::Fields;
use crate::json::{self, shorten};
use crate::narrator::Narrator;
use crate::query::Query;
use crate::run::{Output, Run};
use crate::speech::Voicing;
use crate::upload::Upload;
use crate::workers::off_thread;
use crate::{Server, TextModel, anthropic, limits, openai, responses, unsupported};

/// Events that are ready together go out in one write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;

/// Reads a dialect's own fields from a body.
pub type Translate = fn(&[u8], Fields) -> Result<(Query, Box<dyn Writer>)>;

/// The routes that generate.
pub const DIALECTS: [(&str, Translate); 4] = [
    ("/v1/completions", openai::completions::translate),
    ("/v1/chat/completions", openai::chat::translate),
    ("/v1/responses", responses::translate),
    ("/v1/messages", anthropic::translate),
];

/// Prints one reply in a dialect. A stream is `chunk`s and then `end` or `fail`; a plain reply is one `whole`.
pub trait Writer: Send {
    fn chunk(&mut self, run: &Run, output: Output, out: &mut Vec<u8>);
    fn end(&mut self, run: &Run, out: &mut Vec<u8>);
    fn fail(&mut self, run: &Run, error: &ApiError, out: &mut Vec<u8>);
    fn whole(&mut self, run: &Run, choices: Vec<Output>, out: &mut Vec<u8>);

    /// How the reply is to be spoken, if it is.
    fn voicing(&self) -> Option<Voicing<'_>> {
        None
    }
}

pub struct Reply {
    run: Run,
    narrator: Option<Narrator>,
    writer: Box<dyn Writer>,
    streamed: bool,
}

impl Reply {
    pub async fn start(server: Arc<Server>, translate: Translate, upload: Upload, id: Option<String>) -> Result<Self> {
        let own = server.clone();
        let read = move |body: &[u8], mut fields: Fields| {
            fields.request_id = id.or(fields.request_id);
            let (query, writer) = translate(body, fields)?;
            let narrator = writer.voicing().map(|voicing| Narrator::new(&own, voicing, &query.fields)).transpose()?;
            Ok((query, (writer, narrator)))
        };
        let start = server.query(upload, read, |model, query, (writer, narrator)| {
            let streamed = query.fields.stream.unwrap_or(false);
            Ok(Self { run: Run::start(model, query)?, narrator, writer, streamed })
        });
        let mut reply = start.await?;
        reply.run.accepted().await?;
        Ok(reply)
    }

    pub async fn respond(self) -> Result<Response> {
        if !self.streamed {
            return Ok(json::respond_with(self.whole().await?));
        }
        let mut open = Some(self);
        let writes = stream::poll_fn(move |context| {
            let Some(reply) = &mut open else { return Poll::Ready(None) };
            let mut out = Vec::new();
            if reply.write_events(context, &mut out) {
                open = None;
            }
            if out.is_empty() { Poll::Pending } else { Poll::Ready(Some(out)) }
        });
        Ok(events(writes))
    }

    fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Result<Output>>> {
        match &mut self.narrator {
            Some(narrator) => narrator.poll_next(&mut self.run, context),
            None => self.run.poll_next(context),
        }
    }

    /// Writes the events that are ready, and says whether they were the last.
    fn write_events(&mut self, context: &mut Context, out: &mut Vec<u8>) -> bool {
        while out.len() < WRITE_BYTES {
            match self.poll_next(context) {
                Poll::Pending => break,
                Poll::Ready(Some(Ok(output))) => self.writer.chunk(&self.run, output, out),
                Poll::Ready(Some(Err(error))) => {
                    self.writer.fail(&self.run, &error, out);
                    return true;
                }
                Poll::Ready(None) => {
                    self.writer.end(&self.run, out);
                    return true;
                }
            }
        }
        false
    }

    async fn whole(mut self) -> Result<Vec<u8>> {
        let empty = |choice| Output { choice, first: true, ..Output::default() };
        let mut choices: Vec<_> = (0..self.run.choices()).map(empty).collect();
        let mut entries = 0;
        while let Some(output) = poll_fn(|context| self.poll_next(context)).await.transpose()? {
            entries += output.tokens.len() + output.logprobs.iter().map(|entry| entry.top.len()).sum::<usize>();
            require!(
                entries <= limits::REPLY_ENTRIES,
                "stream",
                "the reply grew past the limit of {} tokens and alternatives; stream it",
                limits::REPLY_ENTRIES
            );
            let choice = &mut choices[output.choice];
            choice.append(output);
            let limit = limits::REPLY_SOUND_BYTES;
            require!(
                choice.speech.len() <= limit,
                "stream",
                "the speech grew past the limit of {limit} bytes; stream it"
            );
        }
        self.run.grant_leases();
        self.narrator.iter().for_each(|narrator| narrator.wrap(&mut choices[0].speech));
        off_thread(move || {
            let mut out = Vec::new();
            self.writer.whole(&self.run, choices, &mut out);
            Ok(out)
        })
        .await
    }
}

impl Server {
    /// The JSON reply to one line of a batch file.
    pub async fn answer(self: Arc<Self>, url: &str, body: Vec<u8>) -> Result<Vec<u8>> {
        let Some(&(_, translate)) = DIALECTS.iter().find(|(path, _)| *path == url) else {
            let paths = DIALECTS.map(|(path, _)| path).join(", ");
            return Err(ApiError::invalid("url", format!("url is {:?}; it must be one of {paths}", shorten(url))));
        };
        let reply = Reply::start(self, translate, body.into(), None).await?;
        require!(!reply.streamed, "stream", "a batch cannot stream; leave stream out");
        reply.whole().await
    }
}

impl TextModel {
    /// The fields that all routes share, once it is known that the body is for this model and can be honoured.
    pub(crate) fn fields(&self, upload: &Upload) -> Result<Fields> {
        let members = json::members(upload.body())?;
        let fields: Fields = json::parse(upload.body())?;
        self.config.check_name(fields.model.as_deref())?;
        unsupported::check(&members)?;
        Ok(Fields { tenant: upload.tenant, ..fields })
    }
}

/// The reply that is a stream of server-sent events.
pub fn events(writes: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    streamed("text/event-stream; charset=utf-8", Body::from_stream(writes.map(Ok::<_, Infallible>)))
}

pub fn streamed(content_type: &'static str, body: Body) -> Response {
    // The last header keeps nginx from holding the pieces back.
    let headers = [
        (header::CONTENT_TYPE.as_str(), content_type),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, body).into_response()
}
