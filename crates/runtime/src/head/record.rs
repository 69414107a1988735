//! A record of each draft, for checking a head against its authors' code. It is apart from the log, which holds no reply.

use std::env;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};

use crate::Pick;

const VARIABLE: &str = "TOKMILL_DRAFTS_FILE";

/// It does nothing unless the environment names a file.
#[derive(Default)]
pub struct Record(Option<File>);

impl Record {
    pub fn open() -> Result<Self> {
        let Some(path) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) else { return Ok(Self(None)) };
        let file = File::options().create(true).append(true).open(&path);
        Ok(Self(Some(file.with_context(|| format!("cannot write to {}, which {VARIABLE} names", path.display()))?)))
    }

    pub fn is_kept(&self) -> bool {
        self.0.is_some()
    }

    /// Adds a line of JSON for the draft at `position`, which follows `earlier` others of its step.
    pub fn add(&self, position: usize, earlier: usize, pick: &Pick) {
        let Some(mut file) = self.0.as_ref() else { return };
        let top = pick.logprobs.iter().flat_map(|logprobs| &logprobs.top);
        let top: Vec<String> = top.map(|(token, logprob)| format!("[{token}, {logprob}]")).collect();
        let (token, top) = (pick.token, top.join(", "));
        let line =
            format!("{{\"position\": {position}, \"draft\": {earlier}, \"token\": {token}, \"top\": [{top}]}}\n");
        // A full disk must not stop the server.
        let _ = file.write_all(line.as_bytes());
    }
}
