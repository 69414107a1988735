//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Number, Value, json};
use tokmill_media::{MEL_RATE, Sound};
use tokmill_stages::{Listening, Segment, Transcript};
use utoipa::ToSchema;

use super::{Visit, form, subtitles};
use crate::error::{ApiError, Result, require};
use crate::json::TextOr;
use crate::reply::events;
use crate::upload::refuse;
use crate::{Server, gate, json, limits, query};

#[derive(Deserialize, ToSchema)]
pub struct TranscriptionRequest {
    /// WAV, MP3, FLAC, Ogg Vorbis or M4A.
    #[serde(default, rename = "file")]
    #[schema(value_type = String, format = Binary, required)]
    _file: (),
    model: Option<String>,
    /// An ISO 639 code. Without it, the language is detected.
    language: Option<String>,
    /// Text that the speech is taken to follow.
    prompt: Option<String>,
    response_format: Option<TranscriptFormat>,
    #[serde(default, deserialize_with = "json::number")]
    temperature: Option<f32>,
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "json::number")]
    seed: Option<Number>,
    /// For each window of 30 seconds.
    #[serde(default, deserialize_with = "json::number")]
    max_completion_tokens: Option<usize>,
    cache_salt: Option<String>,
    #[schema(value_type = Option<bool>)]
    stream: Option<Switch>,
    /// Only `segment`.
    #[schema(value_type = Option<Vec<String>>)]
    timestamp_granularities: Option<TextOr<String>>,
    // These are refused, since to ignore them would mislead.
    #[schema(ignore)]
    languages: Option<Value>,
    #[schema(ignore)]
    keywords: Option<Value>,
    #[schema(ignore)]
    include: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum TranscriptFormat {
    Json,
    Text,
    Srt,
    Vtt,
    VerboseJson,
}

/// A boolean, as forms write it.
#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Switch {
    #[serde(alias = "True", alias = "1")]
    True,
    #[serde(alias = "False", alias = "0")]
    False,
}

impl TranscriptionRequest {
    /// Also the format of the reply, which a stream does not have.
    fn settle(self, translate: bool) -> Result<(Listening, Option<TranscriptFormat>)> {
        for (name, value, remedy) in [
            ("languages", &self.languages, "name one in `language`"),
            ("keywords", &self.keywords, "put them in `prompt`"),
            ("include", &self.include, "verbose_json has each segment's mean logprob"),
        ] {
            require!(value.is_none(), name, "{name} is not supported; {remedy}");
        }
        let only_segments = self.timestamp_granularities.is_none_or(|asked| match asked {
            TextOr::Text(one) => one == "segment",
            TextOr::List(all) => all.iter().all(|one| one == "segment"),
        });
        require!(
            only_segments,
            "timestamp_granularities",
            "timestamp_granularities may only be segment; words are not timed"
        );
        let (format, streamed) =
            (self.response_format.unwrap_or(TranscriptFormat::Json), self.stream == Some(Switch::True));
        let timestamps = !matches!(format, TranscriptFormat::Json | TranscriptFormat::Text);
        require!(!(streamed && timestamps), "response_format", "response_format must be json or text in a stream");
        let Self { language, prompt, max_completion_tokens: max_tokens, cache_salt, .. } = self;
        let (temperature, seed) =
            (self.temperature.unwrap_or(0.0), self.seed.as_ref().map(query::seed).transpose()?.flatten());
        let listening =
            Listening { language, translate, prompt, temperature, seed, timestamps, max_tokens, cache_salt };
        Ok((listening, (!streamed).then_some(format)))
    }
}

pub async fn answer(server: Arc<Server>, request: Request, translate: bool) -> Result<Response> {
    let (head, body) = request.into_parts();
    let transcriber = match server.transcriber(None) {
        Ok(transcriber) => transcriber,
        Err(error) => return Err(refuse(body, error)),
    };
    let (upload, own) = (server.uploads.receive(body, limits::FORM_BYTES).await?, server.clone());
    let mut visit = Visit::new("transcription");
    let read = server.decode(move || {
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let (body, _turn) = upload.into_parts();
        let (request, file): (TranscriptionRequest, _) = form::parse(content_type.unwrap_or_default(), body)?;
        let transcriber = own.transcriber(request.model.as_deref())?;
        let (mut listening, format) = request.settle(translate)?;
        listening.cache_salt = Some(gate::tenant(&head.extensions).salt(listening.cache_salt.as_deref()));
        transcriber.check(&listening)?;
        Ok((Sound::decode(file, MEL_RATE).map_err(|error| ApiError::invalid("file", error))?, listening, format))
    });
    let (sound, listening, format) = read.await?;
    let (seconds, mut transcript) = (sound.seconds(), transcriber.transcribe(sound, listening).await?);
    let Some(format) = format else { return Ok(stream(transcript, visit)) };

    let mut segments = Vec::new();
    while let Some(more) = transcript.next().await {
        segments.extend(more?);
    }
    visit.finish();
    let (text, usage) = (joined(&segments), json!({"type": "duration", "seconds": seconds.ceil() as u64}));
    let (text, plain) = (text.trim(), [(CONTENT_TYPE, "text/plain; charset=utf-8")]);
    Ok(match format {
        TranscriptFormat::Json => json::respond(&json!({"text": text, "usage": usage})),
        TranscriptFormat::Text => (plain, format!("{text}\n")).into_response(),
        TranscriptFormat::Srt => (plain, subtitles::srt(&segments)).into_response(),
        TranscriptFormat::Vtt => {
            ([(CONTENT_TYPE, "text/vtt; charset=utf-8")], subtitles::vtt(&segments)).into_response()
        }
        TranscriptFormat::VerboseJson => json::respond(&json!({
            "task": if translate { "translate" } else { "transcribe" },
            "language": transcript.language(),
            "duration": seconds,
            "text": text,
            "segments": segments.iter().enumerate().map(verbose).collect::<Value>(),
            "usage": usage,
        })),
    })
}

fn joined(segments: &[Segment]) -> String {
    segments.iter().map(|segment| segment.text.as_str()).collect()
}

fn verbose((id, Segment { start, end, text, tokens, logprob }): (usize, &Segment)) -> Value {
    json!({"id": id, "start": start, "end": end, "text": text, "tokens": tokens, "avg_logprob": logprob})
}

/// An event for each window, and one for the whole text.
fn stream(transcript: Transcript, visit: Visit) -> Response {
    events(stream::unfold(Some((transcript, String::new(), visit)), async |open| {
        let (mut transcript, mut text, mut visit) = open?;
        let (event, open) = match transcript.next().await {
            Some(Ok(segments)) => {
                let window = joined(&segments);
                let delta = if text.is_empty() { window.trim() } else { window.trim_end() };
                text += delta;
                (json!({"type": "transcript.text.delta", "delta": delta}), Some((transcript, text, visit)))
            }
            Some(Err(error)) => (ApiError::from(error).openai(), None),
            None => {
                visit.finish();
                (json!({"type": "transcript.text.done", "text": text}), None)
            }
        };
        let mut out = Vec::new();
        json::event(&mut out, |out| json::write(out, &event));
        Some((out, open))
    }))
}
