//! Speaks a run's answer while it is being written. The text goes out at once, and the finish after the last sentence.

use std::task::{Context, Poll, ready};

use tokmill_engine::Finish;

use crate::Server;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::run::{Kind, Output, Run};
use crate::speech::{Speech, Voicing};

/// Chat models mark emphasis, headings and code with these, and a voice would read their names.
const MARKDOWN: [char; 3] = ['*', '#', '`'];

pub struct Narrator {
    speech: Speech,
    finish: Option<Finish>,
}

impl Narrator {
    pub fn new(server: &Server, voicing: Voicing, fields: &Fields) -> Result<Self> {
        let mute = |_| ApiError::invalid("modalities", "a spoken reply needs a voice in the server's --pipeline");
        let speech = Speech::new(server.speaker(None).map_err(mute)?, voicing, fields.seed.as_ref())?;
        Ok(Self { speech, finish: None })
    }

    /// Makes a file of all the samples.
    pub fn wrap(&self, samples: &mut Vec<u8>) {
        samples.splice(..0, self.speech.header(Some(samples.len() / 2)));
    }

    /// [`Run::poll_next`] for a run with one choice, with speech among the outputs.
    pub fn poll_next(&mut self, run: &mut Run, context: &mut Context) -> Poll<Option<Result<Output>>> {
        let spoken = self.speech.poll_next(context);
        if let Poll::Ready(Some(samples)) = spoken {
            return Poll::Ready(Some(samples.map(|speech| Output { speech, ..Output::default() })));
        }
        match ready!(run.poll_next(context)?) {
            Some(mut output) => {
                self.speech.push(&output.text_of(&Kind::Text).replace(MARKDOWN, ""));
                if let Some(finish) = output.finish.take() {
                    self.finish = Some(finish);
                    self.speech.finish();
                }
                Poll::Ready(Some(Ok(output)))
            }
            None => spoken.map(|_| Some(Ok(Output { finish: Some(self.finish.take()?), ..Output::default() }))),
        }
    }
}
