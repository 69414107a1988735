//! What a dialect provides.

use tokmill_frontend::speech::SpeechOptions;
use tokmill_frontend::{Fields, Output, Query, Reply};

use crate::http::error::{ApiError, Result};

/// Reads a dialect's own fields from a body.
pub type Translate = fn(&[u8], Fields) -> Result<(Query, Box<dyn Writer>)>;

/// Prints one reply in a dialect. A stream is `chunk`s and then `end` or `fail`; a plain reply is one `whole`.
pub trait Writer: Send {
    fn chunk(&mut self, reply: &Reply, output: Output, out: &mut Vec<u8>);
    fn end(&mut self, reply: &Reply, out: &mut Vec<u8>);
    fn fail(&mut self, reply: &Reply, error: &ApiError, out: &mut Vec<u8>);
    fn whole(&mut self, reply: &Reply, choices: Vec<Output>, out: &mut Vec<u8>);

    /// How the reply is to be spoken, if it is.
    fn speech_options(&self) -> Option<SpeechOptions<'_>> {
        None
    }
}
