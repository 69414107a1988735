//! Takes the files out of a conversation's content parts.

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine as _;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use serde_json::{Value, json};
use tokmill_engine::Error;

use crate::error::{Result, invalid};
use crate::query::Conversation;

const IMAGE_TYPES: [&str; 3] = ["image_url", "input_image", "image"];
/// What a model without a vision encoder reads in place of a tool's image. The model asked for it, and an agent sends
/// it again in every later turn, so a refusal would end the whole conversation.
const UNSEEN_IMAGE: &str = "[The tool returned an image, which you cannot see: this model takes no images.]";
const AUDIO_TYPE: &str = "input_audio";

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Dialects add messages of their own, so a file is known by its number among those of its kind, from 0.
pub fn blame(kind: &'static str, index: usize) -> impl Fn(anyhow::Error) -> Error {
    move |cause| invalid("messages", format!("{kind} {}: {cause:#}", index + 1))
}

pub enum Source {
    File(Vec<u8>),
    Address(String),
}

/// The most files in a conversation. `None` if no model here takes that kind.
#[derive(Clone, Copy)]
pub struct Limits {
    pub images: Option<usize>,
    pub sounds: Option<usize>,
}

#[derive(Default)]
pub struct Files {
    pub images: Vec<Source>,
    /// With the indices of each one's message and part.
    pub sounds: Vec<([usize; 2], Vec<u8>)>,
}

/// Whether the conversation has any.
pub fn are_in(conversation: &Conversation) -> bool {
    let parts = conversation.messages.iter().filter_map(|message| message["content"].as_array()).flatten();
    parts.filter_map(|part| part["type"].as_str()).any(|kind| IMAGE_TYPES.contains(&kind) || kind == AUDIO_TYPE)
}

/// An image leaves a bare part of type `image` for the template. A sound leaves `null`, for its transcript to replace.
pub fn take(conversation: &mut Conversation, limits: Limits) -> Result<Files> {
    let mut files = Files::default();
    for (message_index, message) in conversation.messages.iter_mut().enumerate() {
        let is_tool_result = message["role"] == "tool";
        let parts = message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
        for (part_index, part) in parts.enumerate() {
            let kind = part["type"].as_str().unwrap_or_default();
            if IMAGE_TYPES.contains(&kind) && is_tool_result && limits.images.is_none() {
                *part = json!({"type": "text", "text": UNSEEN_IMAGE});
            } else if IMAGE_TYPES.contains(&kind) {
                let index = files.images.len();
                files.images.push(take_image(part, index, limits.images).map_err(blame("picture", index))?);
            } else if kind == AUDIO_TYPE {
                let index = files.sounds.len();
                let file = take_sound(part, index, limits.sounds).map_err(blame("sound", index))?;
                files.sounds.push(([message_index, part_index], file));
            }
        }
    }
    Ok(files)
}

fn take_image(part: &mut Value, index: usize, limit: Option<usize>) -> anyhow::Result<Source> {
    let unsupported = || format!("content of type {} is not supported; this model takes no pictures", part["type"]);
    let limit = limit.with_context(unsupported)?;
    ensure!(index < limit, "the limit is {limit} pictures in a request");
    source(&std::mem::replace(part, json!({"type": "image"})))
}

fn take_sound(part: &mut Value, index: usize, limit: Option<usize>) -> anyhow::Result<Vec<u8>> {
    let limit = limit.context("content of type \"input_audio\" needs a Whisper model in the server's --pipeline")?;
    ensure!(index < limit, "the limit is {limit} sounds in a request");
    let part = part.take();
    let data = part["input_audio"]["data"].as_str().context("input_audio needs base64 in its data")?;
    in_data_url(data).unwrap_or_else(|| decode(data))
}

/// The three dialects keep a picture's address or bytes in different members.
fn source(part: &Value) -> anyhow::Result<Source> {
    let text = |pointer| part.pointer(pointer).and_then(Value::as_str);
    if let Some(data) = text("/source/data") {
        return decode(data).map(Source::File);
    }
    let Some(url) = ["/image_url/url", "/image_url", "/source/url"].into_iter().find_map(text).map(str::trim) else {
        bail!("the picture has neither a URL nor data");
    };
    Ok(in_data_url(url).transpose()?.map_or_else(|| Source::Address(url.into()), Source::File))
}

/// `None` if it is not one. Its media type is not trusted: the bytes tell the format.
fn in_data_url(url: &str) -> Option<anyhow::Result<Vec<u8>>> {
    url.get(..5).filter(|scheme| scheme.eq_ignore_ascii_case("data:"))?;
    Some(match url.split_once(',').filter(|(head, _)| head.to_ascii_lowercase().ends_with(";base64")) {
        Some((_, data)) => decode(data),
        None => Err(anyhow!("a data URL must have the form data:TYPE;base64,DATA")),
    })
}

/// Many encoders break their lines.
fn decode(data: &str) -> anyhow::Result<Vec<u8>> {
    BASE64
        .decode(data.split_ascii_whitespace().collect::<String>())
        .map_err(|error| anyhow!("the data is not base64: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(part: Value) -> String {
        match source(&part) {
            Ok(Source::File(bytes)) => String::from_utf8(bytes).unwrap(),
            Ok(Source::Address(url)) => format!("at {url}"),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_picture_is_found_in_each_dialects_part() {
        assert_eq!(read(json!({"image_url": {"url": "data:image/png;base64,aGVsbG8="}})), "hello");
        assert_eq!(read(json!({"image_url": " DATA:;BASE64,aGVs\r\nbG8\n"})), "hello");
        assert_eq!(read(json!({"source": {"type": "base64", "data": "aGVsbG8="}})), "hello");
        assert_eq!(read(json!({"source": {"type": "url", "url": "https://a.test/b"}})), "at https://a.test/b");
    }

    #[test]
    fn a_part_without_a_readable_picture_says_what_it_lacks() {
        assert!(read(json!({"file_id": "file-1"})).contains("neither a URL nor data"));
        assert!(read(json!({"image_url": "data:image/png,hello"})).contains(";base64,"));
        assert!(read(json!({"image_url": "data:image/png;base64,b'aGVsbG8='"})).contains("not base64"));
    }
}
