//! The spoken side of a chat completion.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokmill_frontend::speech::{Format, SpeechOptions, VoiceName};
use tokmill_frontend::{Fields, Kind, Output, Reply};
use utoipa::ToSchema;

use crate::http::error::{Result, require};

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Modality {
    Text,
    Audio,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct AudioRequest {
    voice: Option<VoiceName>,
    /// A stream takes only `pcm16`, and has it by default.
    format: Option<AudioFormat>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum AudioFormat {
    Wav,
    Pcm16,
}

pub struct Audio {
    voice: Option<VoiceName>,
    format: Format,
    /// A delta has had the id. Clients join all the strings that they get, so it is sent once.
    named: bool,
}

impl Audio {
    /// `None` if the reply is not to be spoken.
    pub fn new(
        modalities: Option<Vec<Modality>>,
        request: Option<AudioRequest>,
        fields: &Fields,
    ) -> Result<Option<Self>> {
        if !modalities.is_some_and(|list| list.contains(&Modality::Audio)) {
            return Ok(None);
        }
        let (AudioRequest { voice, format }, streamed) = (request.unwrap_or_default(), fields.stream == Some(true));
        require!(fields.n.is_none_or(|n| n == 1), "n", "n must be 1 for a spoken reply");
        require!(
            !streamed || format != Some(AudioFormat::Wav),
            "audio.format",
            "audio.format must be pcm16 in a stream"
        );
        let format = if streamed || format == Some(AudioFormat::Pcm16) { Format::Pcm } else { Format::Wav };
        Ok(Some(Self { voice, format, named: false }))
    }

    pub fn speech_options(&self) -> SpeechOptions<'_> {
        SpeechOptions { voice: self.voice.as_ref(), format: self.format, speed: 1.0 }
    }

    /// Nothing is stored, so the audio expires as it is made.
    pub fn add_to_message(&self, reply: &Reply, output: &Output, message: &mut Value) {
        let (data, transcript) = (BASE64_STANDARD.encode(&output.speech), output.text_of(&Kind::Text));
        message["audio"] =
            json!({"id": id(reply), "data": data, "transcript": transcript, "expires_at": reply.created});
    }

    pub fn add_to_delta(&mut self, reply: &Reply, output: &Output, delta: &mut Value) {
        let texts = [("transcript", output.text_of(&Kind::Text)), ("data", BASE64_STANDARD.encode(&output.speech))];
        let texts = texts.into_iter().filter(|(_, text)| !text.is_empty());
        let mut audio: Map<_, _> = texts.map(|(name, text)| (name.into(), text.into())).collect();
        audio.extend(output.finish.as_ref().map(|_| ("expires_at".into(), reply.created.into())));
        if !audio.is_empty() {
            audio.extend((!std::mem::replace(&mut self.named, true)).then(|| ("id".into(), id(reply).into())));
            delta["audio"] = audio.into();
        }
    }
}

fn id(reply: &Reply) -> String {
    format!("audio_{}", reply.id)
}
