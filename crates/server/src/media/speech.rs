//! `/v1/audio/speech`.

use std::future::poll_fn;
use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Number;
use tokmill_frontend::number;
use tokmill_frontend::speech::{Format, SpeechOptions, SpeechStream, VoiceName};
use tokmill_piper::Sentences;
use tokmill_stages::language_code;
use utoipa::ToSchema;

use super::RequestLog;
use super::unsupported::{self, Unsupported};
use crate::http::error::{Result, require};
use crate::http::respond::streamed;
use crate::http::upload::Upload;
use crate::http::{blocking, json};
use crate::limits;
use crate::state::Server;

const UNSUPPORTED: [Unsupported; 9] = [
    ("stream_format", &["audio"], "the reply's body is the sound itself"),
    ("instructions", &[], "a voice has one manner"),
    ("task_type", &["CustomVoice"], "voices are neither designed nor cloned"),
    ("ref_audio", &[], "voices are not cloned"),
    ("ref_text", &[], "voices are not cloned"),
    ("x_vector_only_mode", &["false"], "voices are not cloned"),
    ("speaker_embedding", &[], "name a speaker in `voice`"),
    ("max_new_tokens", &[], "send less `input`"),
    ("sample_rate", &[], "wav has the voice's own rate, and pcm has 24 kHz"),
];

#[derive(Deserialize, ToSchema)]
pub struct SpeechRequest {
    model: Option<String>,
    input: String,
    voice: Option<VoiceName>,
    /// From 0.25 to 4.
    #[serde(default, deserialize_with = "number")]
    speed: Option<f32>,
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "number")]
    seed: Option<Number>,
    response_format: Option<SpeechFormat>,
    /// Only the voice's own, or `auto`.
    language: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum SpeechFormat {
    Wav,
    /// 24 kHz, 16 bits, little-endian.
    Pcm,
}

pub async fn answer(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let own = server.clone();
    let (mut speech, content_type) = blocking::parse(upload.body().len(), move || read(&own, upload.body())).await?;
    let mut log = RequestLog::new("speech");
    // The headers wait for the first sentence, so that a voice that cannot speak still gets a status.
    let first = poll_fn(|context| speech.poll_next(context)).await.transpose()?;
    let first = [speech.header(None), first.unwrap_or_default()].concat();
    let rest = stream::poll_fn(move |context| {
        speech.poll_next(context).map(|next| {
            next.or_else(|| {
                log.finish();
                None
            })
        })
    });
    Ok(streamed(content_type, Body::from_stream(stream::iter([Ok(first)]).chain(rest))))
}

/// Also the reply's content type.
fn read(server: &Server, body: &[u8]) -> Result<(SpeechStream, &'static str)> {
    server.synthesizer(None)?;
    unsupported::check(body, &UNSUPPORTED)?;
    let request: SpeechRequest = json::parse(body)?;
    let synthesizer = server.synthesizer(request.model.as_deref())?;
    let chars = request.input.chars().count();
    let limit = limits::SPEECH_CHARS;
    require!(chars <= limit, "input", "input has {chars} characters; the limit is {limit}");
    require!(!request.input.trim().is_empty(), "input", "input is empty; give the text to speak");
    let own_language = language_code(synthesizer.voice.language());
    require!(
        request.language.is_none_or(|asked| ["", "auto", &own_language].contains(&language_code(&asked).as_str())),
        "language",
        "language can only be the voice's own, {own_language}; serve a voice of another language"
    );
    let (format, content_type) = match request.response_format {
        None | Some(SpeechFormat::Wav) => (Format::Wav, "audio/wav"),
        Some(SpeechFormat::Pcm) => (Format::Pcm, "audio/pcm"),
    };
    let options = SpeechOptions { voice: request.voice.as_ref(), format, speed: request.speed.unwrap_or(1.0) };
    let mut speech = SpeechStream::new(synthesizer, options, request.seed.as_ref())?;
    let mut sentences = Sentences::default();
    speech.add(sentences.push(&request.input));
    speech.add(sentences.finish());
    Ok((speech, content_type))
}
