//! What one client may ask for. The frontend and the engine have limits of their own; docs/api.md lists all.

use std::time::Duration;

pub const BODY_BYTES: usize = 16 << 20;
/// In a body, outside its lists of token ids. A long conversation has about ten for each message.
pub const JSON_VALUES: usize = 1 << 18;
/// The bodies that are arriving or wait to be parsed, together. Their first megabyte is not counted.
pub const UPLOADED_BYTES: usize = 1 << 30;
pub const UNBUDGETED_BODY_BYTES: usize = 1 << 20;
/// The bodies that may go on past that budget.
pub const OVERDRAFTS: usize = 4;
/// In place of [`BODY_BYTES`], if conversations may hold pictures or speech. The largest picture fits, in base64.
pub const MEDIA_BODY_BYTES: usize = 48 << 20;
/// The largest audio file, and the fields beside it.
pub const FORM_BYTES: usize = tokmill_media::MAX_SOUND_BYTES + (1 << 20);
pub const FORM_FIELDS: usize = 64;
/// Of each field but the file.
pub const FORM_FIELD_BYTES: usize = 64 << 10;
/// How long the body of a refused request is read and thrown away.
pub const DISCARD: Duration = Duration::from_secs(60);
/// The time to send a request's headers. It is longer than clients and load balancers keep idle connections, so that
/// they are the ones to close them.
pub const IDLE: Duration = Duration::from_secs(620);
/// Bounds a request's headers, and the stream bytes that wait for one socket.
pub const CONNECTION_BUFFER: usize = 64 << 10;

pub const PROMPTS: usize = 1024;
/// The tokens and alternatives in a response with logprobs, whose last event holds them all as a tree.
pub const RESPONSE_LOGPROBS: usize = 1 << 16;
/// The characters of a text to speak.
pub const SPEECH_CHARS: usize = 20_000;
/// The speech in a chat reply that is not streamed.
pub const REPLY_SOUND_BYTES: usize = 64 << 20;
/// The `n` of a request for pictures.
pub const IMAGES_PER_REQUEST: usize = 10;
