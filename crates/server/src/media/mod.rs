//! OpenAI's routes for speech in, speech out and pictures out.

mod form;
pub mod images;
pub mod speech;
mod subtitles;
pub mod transcriptions;
pub mod unsupported;

use std::time::Instant;

use crate::http::error::{Result, require};

/// `truncate_prompt_tokens` as a count. -1 keeps all that fit.
fn kept_prompt_tokens(asked: Option<i64>) -> Result<Option<usize>> {
    let Some(count) = asked else { return Ok(None) };
    require!(
        count == -1 || count > 0,
        "truncate_prompt_tokens",
        "truncate_prompt_tokens is {count}; it must be -1, or at least 1"
    );
    Ok(Some(usize::try_from(count).unwrap_or(usize::MAX)))
}

/// Writes a request's line in the log when it is dropped.
pub struct RequestLog {
    job: &'static str,
    started: Instant,
    finished: bool,
}

impl RequestLog {
    pub fn new(job: &'static str) -> Self {
        Self { job, started: Instant::now(), finished: false }
    }

    pub fn finish(&mut self) {
        self.finished = true;
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        tracing::info!(
            job = self.job,
            finished = self.finished,
            ms = self.started.elapsed().as_millis() as u64,
            "request"
        );
    }
}
