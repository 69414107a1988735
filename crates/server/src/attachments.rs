//! Pictures and speech in a conversation. They are taken out of its messages and opened. A picture leaves a part of type
//! `image` for the template, and speech leaves its text.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine as _;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit};
use tokmill_engine::{Error, Request};
use tokmill_stages::{Chat, MAX_PICTURES, PreparedPicture, VisionEncoder};

use crate::error::{ApiError, Result, require};
use crate::fields::Fields;
use crate::query::{Input, Query};
use crate::upload::Upload;
use crate::workers::off_thread;
use crate::{Server, TextModel, limits};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The opened pictures of one request.
pub struct Pictures {
    chat: Arc<Chat>,
    prepared: Vec<PreparedPicture>,
    _turn: Option<OwnedSemaphorePermit>,
}

fn vision(chat: &Chat) -> &VisionEncoder {
    chat.vision.as_ref().expect("pictures are taken only for a model that sees")
}

impl Pictures {
    pub(crate) fn expand(&self, prompt: &str) -> Result<String> {
        Ok(vision(&self.chat).expand(prompt, &self.prepared)?)
    }

    pub(crate) async fn embed(self, request: &mut Request) -> Result<()> {
        Ok(vision(&self.chat).embed(request, &self.prepared).await?)
    }
}

/// Dialects add messages of their own, so a file is known by its number among those of its kind, from 0.
pub fn blame(kind: &'static str, index: usize) -> impl Fn(anyhow::Error) -> ApiError {
    move |cause| ApiError::invalid("messages", format!("{kind} {}: {cause:#}", index + 1))
}

enum Source {
    File(Vec<u8>),
    Address(String),
}

#[derive(Default)]
struct Attachments {
    pictures: Vec<Source>,
    /// With the indices of each one's message and part.
    sounds: Vec<([usize; 2], Vec<u8>)>,
}

impl Server {
    /// Has a body `read`, and goes on with `then` once the query's attachments are open. Both run off the async threads,
    /// and in one go if there are none.
    pub(crate) async fn query<T: Send + 'static, R: Send + 'static>(
        self: Arc<Self>,
        upload: Upload,
        read: impl FnOnce(&[u8], Fields) -> Result<(Query, T)> + Send + 'static,
        then: impl FnOnce(Arc<TextModel>, Query, T) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let (model, bytes) = (self.text()?.clone(), upload.body().len());
        let server = self.clone();
        let begun = self.workers.run(bytes, move || {
            let (mut query, rest) = read(upload.body(), model.fields(&upload)?)?;
            let attachments = server.take_attachments(&mut query)?;
            if attachments.pictures.is_empty() && attachments.sounds.is_empty() {
                return then(model, query, rest).map(Break);
            }
            if !attachments.sounds.is_empty() {
                model.check_settings(&query)?;
            }
            Ok(Continue((server, query, attachments, move |query| then(model, query, rest))))
        });
        let (server, mut query, Attachments { pictures, sounds }, then) = match begun.await? {
            Break(done) => return Ok(done),
            Continue(begun) => begun,
        };
        if let Input::Conversation(conversation) = &mut query.input {
            let mut held = server.hold(bytes)?;
            if !sounds.is_empty() {
                let (places, files): (Vec<_>, _) = sounds.into_iter().unzip();
                for ([message, part], text) in places.into_iter().zip(server.hear(files, &query.fields).await?) {
                    conversation.messages[message]["content"][part] = json!({"type": "text", "text": text});
                }
            }
            if !pictures.is_empty() {
                let files = server.gather(pictures, &mut held).await?;
                conversation.pictures = Some(server.look(files, &query.fields.media_salt()).await?);
            }
        }
        self.workers.run(bytes, move || then(query)).await
    }

    pub(crate) fn takes_attachments(&self) -> bool {
        self.stages.chat.as_ref().is_some_and(|chat| chat.vision.is_some() || self.stages.transcriber.is_some())
    }

    fn take_attachments(&self, query: &mut Query) -> Result<Attachments> {
        let mut taken = Attachments::default();
        let Input::Conversation(conversation) = &mut query.input else { return Ok(taken) };
        for (index, message) in conversation.messages.iter_mut().enumerate() {
            require!(
                message["audio"].is_null() || !message["content"].is_null() || message["tool_calls"].is_array(),
                "messages",
                "messages[{index}] has audio and no content; the server stores nothing, so send the text in content"
            );
            let parts = message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
            for (place, part) in parts.enumerate() {
                match part["type"].as_str() {
                    Some("image_url" | "input_image" | "image") => {
                        let source = self.take_picture(part, taken.pictures.len());
                        taken.pictures.push(source.map_err(blame("picture", taken.pictures.len()))?);
                    }
                    Some("input_audio") => {
                        let file = self.take_sound(part, taken.sounds.len());
                        taken.sounds.push(([index, place], file.map_err(blame("sound", taken.sounds.len()))?));
                    }
                    _ => {}
                }
            }
        }
        Ok(taken)
    }

    fn take_picture(&self, part: &mut Value, index: usize) -> anyhow::Result<Source> {
        let sees = self.stages.chat.as_ref().is_some_and(|chat| chat.vision.is_some());
        ensure!(sees, "content of type {} is not supported; this model takes no pictures", part["type"]);
        let limit = self.text()?.config.max_pictures.unwrap_or(MAX_PICTURES).min(MAX_PICTURES);
        ensure!(index < limit, "the limit is {limit} pictures in a request");
        source(&std::mem::replace(part, json!({"type": "image"})))
    }

    fn take_sound(&self, part: &mut Value, index: usize) -> anyhow::Result<Vec<u8>> {
        let (hears, part) = (self.stages.transcriber.is_some(), part.take());
        ensure!(hears, "content of type \"input_audio\" needs a Whisper model in the server's --pipeline");
        let limit = self.text()?.config.max_sounds.unwrap_or(limits::SOUNDS).min(limits::SOUNDS);
        ensure!(index < limit, "the limit is {limit} sounds in a request");
        let data = part["input_audio"]["data"].as_str().context("input_audio needs base64 in its data")?;
        in_data_url(data).unwrap_or_else(|| decode(data))
    }

    fn hold(&self, bytes: usize) -> Result<SemaphorePermit<'_>> {
        Ok(self.turns.attached_bytes.try_acquire_many(bytes as u32).map_err(|_| Error::Overloaded)?)
    }

    /// A slow host holds up only the requests that fetch.
    async fn gather<'a>(
        self: &'a Arc<Self>,
        sources: Vec<Source>,
        held: &mut SemaphorePermit<'a>,
    ) -> Result<Vec<Vec<u8>>> {
        let mut files = Vec::new();
        for (index, source) in sources.into_iter().enumerate() {
            files.push(match source {
                Source::File(file) => file,
                Source::Address(url) => {
                    // A fetch goes on after a hang-up, and so must its turn.
                    let (server, turn) = (self.clone(), self.turns.fetches.clone().acquire_owned().await);
                    let fetch = move || (server.fetcher.get(&url), turn).0.map_err(blame("picture", index));
                    let file = off_thread(fetch).await?;
                    held.merge(self.hold(file.len())?);
                    file
                }
            });
        }
        Ok(files)
    }

    /// One at a time, so as to stop at the first that the context has no room for.
    async fn look(&self, files: Vec<Vec<u8>>, salt: &Option<String>) -> Result<Pictures> {
        let (chat, turn) = (&self.text()?.chat, self.turns.with_pictures.clone().acquire_owned().await.ok());
        let (mut prepared, mut tokens, context) = (Vec::new(), 0, chat.engine.info().max_model_len);
        for (index, file) in files.into_iter().enumerate() {
            let (own, salt) = (chat.clone(), salt.clone());
            let open = move || vision(&own).open(&file, salt.as_deref()).map_err(blame("picture", index));
            let picture = self.decode(open).await?;
            tokens += vision(chat).tokens(&picture);
            prepared.push(picture);
            require!(
                tokens < context,
                "messages",
                "This model's maximum context length is {context} tokens. The first {} pictures take {tokens}; send fewer",
                prepared.len()
            );
        }
        Ok(Pictures { chat: chat.clone(), prepared, _turn: turn })
    }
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
