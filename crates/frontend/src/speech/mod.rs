//! Text to speech, a sentence at a time: for any text, and for a reply while it is being written.

mod reply;
mod stream;

pub use reply::ReplySpeech;
pub use stream::{Format, SpeechOptions, SpeechStream, VoiceName};
