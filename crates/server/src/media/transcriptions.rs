//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Number, Value, json};
use tokmill_frontend::{TextOr, number, seed};
use tokmill_media::SoundFile;
use tokmill_stages::{Segment, Transcript, TranscriptionOptions, language_code};
use utoipa::ToSchema;

use super::unsupported::{self, Unsupported};
use super::{RequestLog, form, kept_prompt_tokens, subtitles};
use crate::http::error::{ApiError, Result, require};
use crate::http::respond::events;
use crate::http::upload::refuse;
use crate::http::{auth, blocking, json, respond};
use crate::limits;
use crate::state::Server;

const UNSUPPORTED: [Unsupported; 12] = [
    ("languages", &[], "name one in `language`"),
    ("keywords", &[], "put them in `prompt`"),
    ("hotwords", &[], "put them in `prompt`"),
    ("transcript_mode", &[], "Whisper follows the style of `prompt`"),
    ("include", &[], "verbose_json has each window's mean logprob"),
    ("known_speaker_names", &[], "speakers are not told apart"),
    ("known_speaker_references", &[], "speakers are not told apart"),
    ("chunking_strategy", &["auto"], "Whisper's timestamps decide where the sound is cut"),
    ("vad_config", &["false"], "Whisper's timestamps decide where the sound is cut"),
    ("use_beam_search", &["false"], "leave it out"),
    ("n", &["1"], "there is no beam search"),
    ("vllm_xargs", &["{}"], "leave it out"),
];

#[derive(Deserialize, ToSchema)]
pub struct TranscriptionRequest {
    /// WAV, MP3, FLAC, Ogg, WebM or M4A.
    #[serde(default, rename = "file")]
    #[schema(value_type = String, format = Binary, required)]
    _file: (),
    model: Option<String>,
    /// An ISO 639 code. Without it, the language is the checkpoint's, or is detected.
    language: Option<String>,
    /// Only the language that the text has anyway.
    to_language: Option<String>,
    /// Text that the speech is taken to follow.
    prompt: Option<String>,
    /// Keep at most this many of the prompt's last tokens; -1 keeps what fits.
    #[serde(default, deserialize_with = "number")]
    truncate_prompt_tokens: Option<i64>,
    response_format: Option<TranscriptFormat>,
    #[serde(default, deserialize_with = "number")]
    temperature: Option<f32>,
    /// 0 or -1 keeps all tokens.
    #[serde(default, deserialize_with = "number")]
    top_k: Option<i64>,
    #[serde(default, deserialize_with = "number")]
    top_p: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    min_p: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    repetition_penalty: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    presence_penalty: Option<f32>,
    #[serde(default, deserialize_with = "number")]
    frequency_penalty: Option<f32>,
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "number")]
    seed: Option<Number>,
    /// For each window of 30 seconds.
    #[serde(default, deserialize_with = "number")]
    max_completion_tokens: Option<usize>,
    cache_salt: Option<String>,
    #[schema(value_type = Option<bool>)]
    stream: Option<FormBool>,
    /// Put `usage` in a stream's last event.
    #[schema(value_type = Option<bool>)]
    stream_include_usage: Option<FormBool>,
    /// `segment`, `word` or both. Words need `verbose_json`.
    #[schema(value_type = Option<Vec<String>>)]
    timestamp_granularities: Option<TextOr<String>>,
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
enum FormBool {
    #[serde(alias = "True", alias = "1")]
    True,
    #[serde(alias = "False", alias = "0")]
    False,
}

/// How a transcript is sent.
#[derive(Clone, Copy)]
enum Delivery {
    Whole(TranscriptFormat),
    Stream { include_usage: bool },
}

impl TranscriptionRequest {
    fn validate(self, translate: bool) -> Result<(TranscriptionOptions, Delivery)> {
        let text_language = if translate { Some("en".into()) } else { self.language.as_deref().map(language_code) };
        require!(
            self.to_language.is_none_or(|asked| Some(language_code(&asked)) == text_language),
            "to_language",
            "to_language is not supported; Whisper translates only into English, at /v1/audio/translations"
        );
        let top_k = self.top_k.map(|top_k| if top_k == -1 { Ok(0) } else { usize::try_from(top_k) }).transpose();
        let top_k =
            top_k.map_err(|_| ApiError::invalid("top_k", "top_k must be at least 1, or 0 or -1 to keep all"))?;

        let format = self.response_format.unwrap_or(TranscriptFormat::Json);
        let timestamps = !matches!(format, TranscriptFormat::Json | TranscriptFormat::Text);
        let delivery = if self.stream == Some(FormBool::True) {
            require!(!timestamps, "response_format", "response_format must be json or text in a stream");
            Delivery::Stream { include_usage: self.stream_include_usage == Some(FormBool::True) }
        } else {
            Delivery::Whole(format)
        };
        let word_timestamps = asks_for_words(self.timestamp_granularities)?;
        require!(
            !word_timestamps || format == TranscriptFormat::VerboseJson,
            "timestamp_granularities",
            "timestamp_granularities has word, which needs the response_format verbose_json"
        );
        require!(
            !(word_timestamps && translate),
            "timestamp_granularities",
            "timestamp_granularities has word, but a translation's words were never spoken; ask for segment"
        );
        let options = TranscriptionOptions {
            language: self.language,
            translate,
            prompt: self.prompt,
            truncate_prompt_tokens: kept_prompt_tokens(self.truncate_prompt_tokens)?,
            timestamps,
            word_timestamps,
            temperature: self.temperature.unwrap_or(0.0),
            seed: self.seed.as_ref().map(seed).transpose()?.flatten(),
            top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            max_tokens: self.max_completion_tokens,
            cache_salt: self.cache_salt,
        };
        Ok((options, delivery))
    }
}

fn asks_for_words(granularities: Option<TextOr<String>>) -> Result<bool> {
    let asked = match granularities {
        None => Vec::new(),
        Some(TextOr::Text(one)) => vec![one],
        Some(TextOr::List(all)) => all,
    };
    let are_known = asked.iter().all(|one| one == "segment" || one == "word");
    require!(are_known, "timestamp_granularities", "timestamp_granularities may only have segment and word");
    Ok(asked.iter().any(|one| one == "word"))
}

pub async fn answer(server: Arc<Server>, request: Request, translate: bool) -> Result<Response> {
    let (head, body) = request.into_parts();
    let transcriber = match server.transcriber(None) {
        Ok(transcriber) => transcriber,
        Err(error) => return Err(refuse(body, error)),
    };
    let upload = server.uploads.receive(body, limits::FORM_BYTES).await?;
    let own = server.clone();
    let mut log = RequestLog::new("transcription");
    let read = blocking::decode(move || {
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let (body, _turn) = upload.into_parts();
        let (fields, file) = form::parse(content_type.unwrap_or_default(), body)?;
        unsupported::check(&fields, &UNSUPPORTED)?;
        let request: TranscriptionRequest = json::parse(&fields)?;
        let transcriber = own.transcriber(request.model.as_deref())?;
        let (mut options, delivery) = request.validate(translate)?;
        options.cache_salt = Some(auth::tenant(&head.extensions).salt(options.cache_salt.as_deref()));
        transcriber.check(&options)?;
        let sound = SoundFile::open(file).map_err(|error| ApiError::invalid("file", error))?;
        Ok((sound, options, delivery))
    });
    let (sound, options, delivery) = read.await?;
    let has_words = options.word_timestamps;
    let mut transcript = transcriber.transcribe(sound, options).await?;
    let seconds = transcript.seconds();
    let usage = json!({"type": "duration", "seconds": seconds.ceil() as u64});
    let format = match delivery {
        Delivery::Whole(format) => format,
        Delivery::Stream { include_usage } => return Ok(stream(transcript, include_usage.then_some(usage), log)),
    };

    let mut segments = Vec::new();
    while let Some(more) = transcript.next().await {
        segments.extend(more?);
    }
    log.finish();
    let text = joined(&segments);
    let text = text.trim();
    let plain = [(CONTENT_TYPE, "text/plain; charset=utf-8")];
    Ok(match format {
        TranscriptFormat::Json => respond::json(&json!({"text": text, "usage": usage})),
        TranscriptFormat::Text => (plain, format!("{text}\n")).into_response(),
        TranscriptFormat::Srt => (plain, subtitles::srt(&segments)).into_response(),
        TranscriptFormat::Vtt => {
            ([(CONTENT_TYPE, "text/vtt; charset=utf-8")], subtitles::vtt(&segments)).into_response()
        }
        TranscriptFormat::VerboseJson => {
            let mut body = json!({
                "task": if transcript.is_translation() { "translate" } else { "transcribe" },
                "language": transcript.language(),
                "duration": seconds,
                "text": text,
                "segments": segments.iter().enumerate().map(verbose).collect::<Value>(),
                "usage": usage,
            });
            if has_words {
                let words = segments.iter().flat_map(|segment| &segment.words);
                body["words"] = words.map(|it| json!({"word": it.text, "start": it.start, "end": it.end})).collect();
            }
            respond::json(&body)
        }
    })
}

fn joined(segments: &[Segment]) -> String {
    segments.iter().map(|segment| segment.text.as_str()).collect()
}

fn verbose((id, segment): (usize, &Segment)) -> Value {
    json!({
        "id": id,
        "seek": segment.seek,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    })
}

/// An event for each window, and one for the whole text.
fn stream(transcript: Transcript, usage: Option<Value>, log: RequestLog) -> Response {
    events(stream::unfold(Some((transcript, String::new(), usage, log)), async |open| {
        let (mut transcript, mut text, usage, mut log) = open?;
        let (event, open) = match transcript.next().await {
            Some(Ok(segments)) => {
                let window = joined(&segments);
                let delta = if text.is_empty() { window.trim() } else { window.trim_end() };
                text += delta;
                (json!({"type": "transcript.text.delta", "delta": delta}), Some((transcript, text, usage, log)))
            }
            Some(Err(error)) => (ApiError::from(error).openai(), None),
            None => {
                log.finish();
                let mut done = json!({"type": "transcript.text.done", "text": text});
                if let Some(usage) = usage {
                    done["usage"] = usage;
                }
                (done, None)
            }
        };
        let mut out = Vec::new();
        respond::event(&mut out, |out| respond::write_json(out, &event));
        Some((out, open))
    }))
}
