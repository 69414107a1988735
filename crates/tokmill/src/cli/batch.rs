//! `tokmill run-batch`.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use tokmill_server::{ATTACHED_BYTES, ApiError, Server};

use super::flags::ModelFlags;
use super::results::{Key, Results};
use crate::load;

const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Args)]
pub struct RunBatch {
    /// JSON lines of {"custom_id", "method", "url", "body"}
    #[arg(short, long, value_name = "FILE")]
    input_file: PathBuf,
    /// One result for each request. Answers that it already holds are kept
    #[arg(short, long, value_name = "FILE")]
    output_file: PathBuf,
    #[command(flatten)]
    model: ModelFlags,
}

/// A line of the input that is not blank.
struct Line<'a> {
    /// From 1, as editors count.
    number: usize,
    key: Key,
    request: Result<Request<'a>, ApiError>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with custom_id, method, url and body")]
struct Request<'a> {
    custom_id: String,
    method: Option<String>,
    url: String,
    #[serde(borrow)]
    body: &'a RawValue,
}

impl RunBatch {
    pub fn run(self) -> Result<()> {
        let mut setup = self.model.setup().in_process();
        // The lines in flight are bounded here, and each may hold many prompts.
        setup.engine.max_waiting = usize::MAX;
        let input = fs::read(&self.input_file).with_context(|| format!("cannot read {}", self.input_file.display()))?;
        let lines = lines(&input, &setup.served.model).with_context(|| self.input_file.display().to_string())?;
        let keys: Vec<_> = lines.iter().map(|line| line.key.clone()).collect();
        let mut results = Results::open(&self.output_file, &keys)?;
        let (kept, total) = (keys.iter().filter(|key| results.has(key)).count(), keys.len());
        let pending: Vec<_> = lines.into_iter().filter(|line| !results.has(&line.key)).collect();

        let mut failed = 0;
        if !pending.is_empty() {
            let server = load::start(vec![setup.find()?.for_text()?], Default::default(), None)?;
            let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {eta} left")?;
            let bar = ProgressBar::new(total as u64).with_style(style).with_position(kept as u64);
            // Twice the rows, so that a row never waits for a line to be tokenized.
            let in_flight = 2 * server.text()?.engine().info().max_num_seqs;
            let room = Semaphore::new(ATTACHED_BYTES);
            let mut answers =
                stream::iter(pending).map(|line| answer(&server, &room, line)).buffer_unordered(in_flight);
            super::block_on(async {
                while let Some((key, answer)) = answers.next().await {
                    server.stages().health().context("the batch stopped; rerun the command to continue")?;
                    if let Err(error) = &answer {
                        failed += 1;
                        bar.suspend(|| eprintln!("{}", error.message.replace(char::is_control, " ")));
                    }
                    results.append(&key, answer)?;
                    bar.inc(1);
                }
                Ok(())
            })?;
            bar.finish_and_clear();
        }
        results.put_in_order(&keys)?;
        eprintln!(
            "{total} requests: {} answered, {kept} kept from an earlier run, {failed} failed",
            total - kept - failed
        );
        Ok(())
    }
}

/// A line waits for `room` for its bytes, where the server would refuse it.
async fn answer(server: &Arc<Server>, room: &Semaphore, line: Line<'_>) -> (Key, Result<Vec<u8>, ApiError>) {
    let answer = match line.request {
        Ok(Request { url, body, .. }) => {
            let _held = room.acquire_many(body.get().len().min(ATTACHED_BYTES) as u32).await;
            server.clone().answer(&url, body.get().into()).await
        }
        Err(error) => Err(error),
    };
    let numbered = |error: ApiError| ApiError { message: format!("line {}: {error}", line.number), ..error };
    (line.key, answer.map_err(numbered))
}

fn lines<'a>(input: &'a [u8], model: &str) -> Result<Vec<Line<'a>>> {
    ensure!(!input.starts_with(b"\xff\xfe") && !input.starts_with(b"\xfe\xff"), "it is UTF-16; save it as UTF-8");
    let is_array = serde_json::from_slice::<Vec<IgnoredAny>>(input.strip_prefix(BOM).unwrap_or(input)).is_ok();
    ensure!(!is_array, "it is one JSON array; put each request on a line of its own, as `jq -c '.[]'` does");
    let mut first_use = HashMap::new();
    let mut lines = Vec::new();
    for (number, text) in (1_usize..).zip(input.split(|&byte| byte == b'\n')) {
        // Files that were joined have a byte-order mark at the start of each.
        let text = text.strip_prefix(BOM).unwrap_or(text).trim_ascii();
        if text.is_empty() {
            continue;
        }
        let request =
            request(text).and_then(|request| match *first_use.entry(request.custom_id.clone()).or_insert(number) {
                first if first == number => Ok(request),
                first => Err(anyhow!("its custom_id is that of line {first}; give each request its own")),
            });
        let key = match &request {
            Ok(request) => Key::new(Some(request.custom_id.clone()), &[model.as_bytes(), text]),
            Err(_) => Key::new(custom_id(text), &[&number.to_le_bytes()]),
        };
        lines.push(Line { number, key, request: request.map_err(ApiError::bad_request) });
    }
    Ok(lines)
}

fn request(text: &[u8]) -> Result<Request<'_>> {
    // The parser sees one line, so its own line number would mislead.
    let request: Request = serde_json::from_slice(text).map_err(|error| {
        anyhow!("not a batch request: {}", error.to_string().replace("at line 1 column", "at column"))
    })?;
    ensure!(request.method.as_deref().is_none_or(|method| method.eq_ignore_ascii_case("POST")), "method must be POST");
    Ok(request)
}

/// Of a line that is wrong in some other way.
fn custom_id(text: &[u8]) -> Option<String> {
    Some(serde_json::from_slice::<serde_json::Value>(text).ok()?["custom_id"].as_str()?.into())
}
