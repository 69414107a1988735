//! `tokmill run-batch`.
//!
//! `input` reads the requests. `fingerprint` hashes the model's files and the `flags` that shape answers, and each
//! result's `record` carries those hashes. With them, `output` decides which answers of an earlier run still hold.
//! `file` does the reading and writing, so that a kill at any moment loses nothing.

mod file;
mod fingerprint;
mod flags;
mod input;
mod output;
mod record;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, Command};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::Semaphore;
use tokmill_frontend::limits::ATTACHED_BYTES;
use tokmill_server::{ApiError, Server};
use tokmill_stages::Kind;

use self::fingerprint::FileHasher;
use self::input::Line;
use self::output::{Output, Run};
use self::record::Fingerprint;
use super::flags::ModelFlags;
use super::log;
use crate::load;

#[derive(Args)]
pub struct RunBatch {
    /// JSON lines of {"custom_id", "method", "url", "body"}
    #[arg(short, long, value_name = "FILE")]
    input_file: PathBuf,
    /// One result for each request. Answers that it already holds are kept, unless they are out of date
    #[arg(short, long, value_name = "FILE")]
    output_file: PathBuf,
    #[command(flatten)]
    model: ModelFlags,
}

impl RunBatch {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let mut setup = self.model.setup().in_process();
        // The lines in flight are bounded here, and each may hold many prompts.
        setup.engine.max_waiting = usize::MAX;
        let seed = setup.engine.seed;

        let input = fs::read(&self.input_file).with_context(|| format!("cannot read {}", self.input_file.display()))?;
        let lines = input::parse(&input).with_context(|| self.input_file.display().to_string())?;
        let mut output = Output::open(&self.output_file, &self.input_file, &lines)?;

        let model = setup.find()?;
        let model = if model.kind == Kind::Pooling { model } else { model.for_text()? };
        let model_argument = model.served.model.clone();
        let names = model.served.names().to_vec();
        let mut hasher = FileHasher::new(&[&self.input_file, &self.output_file]);
        let mut files = hasher.model(&model.path, model.engine.tokenizer.as_deref())?;
        let lora = model.engine.lora.clone().unwrap_or_default();
        hasher.add_adapters(&mut files, &lora)?;
        let adapters = lora.modules.into_iter().map(|source| source.name).collect();
        let definition = Self::augment_args(Command::new("run-batch"));
        let flags = flags::digest(&definition, matches, &model, &mut hasher)?;
        let server = load::start(vec![model], Default::default(), None)?;
        hasher.check_unchanged()?;
        let (context, rows) = match server.stages().poolers.first() {
            Some(pooler) => (pooler.max_tokens, pooler.max_sequences()),
            None => server
                .text()
                .map(|text| text.engine().info())
                .map(|info| (info.max_model_len, info.replicas * info.max_num_seqs))?,
        };
        let fingerprint = Fingerprint { weights: files.weights, settings: files.settings, flags, context };

        // Nothing has been written so far, so a model that does not load leaves the output as it was.
        for notice in output.resume(&lines, &Run { fingerprint: &fingerprint, model_argument, names, adapters })? {
            log::print(&notice);
        }
        let pending: Vec<&Line> = lines.iter().filter(|line| !output.has_result(line)).collect();
        let total = lines.len();
        let kept = total - pending.len();

        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {eta} left")?;
        let bar = ProgressBar::new(total as u64).with_style(style).with_position(kept as u64);
        // Twice the rows, so that a row never waits for a line to be tokenized.
        let in_flight = 2 * rows;
        let body_bytes = Semaphore::new(ATTACHED_BYTES);
        let mut answers = stream::iter(pending)
            .map(async |line| (line, answer(&server, &body_bytes, line, seed).await))
            .buffer_unordered(in_flight);
        let mut failed = 0;
        super::block_on(async {
            while let Some((line, answer)) = answers.next().await {
                if let Err(error) = &answer {
                    server.stages().health().context("the batch stopped; rerun the command to continue")?;
                    failed += 1;
                    bar.suspend(|| log::print(&error.message));
                }
                output.append(line, &fingerprint, answer)?;
                bar.inc(1);
            }
            Ok(())
        })?;
        bar.finish_and_clear();
        output.finish()?;

        let answered = total - kept - failed;
        let summary =
            format!("{total} requests: {answered} answered, {kept} kept from an earlier run, {failed} failed");
        ensure!(failed == 0, summary);
        log::print(&summary);
        Ok(())
    }
}

/// A line waits until `body_bytes` has capacity for it, where the server would refuse it.
async fn answer(
    server: &Arc<Server>,
    body_bytes: &Semaphore,
    line: &Line<'_>,
    seed: Option<u64>,
) -> Result<Vec<u8>, ApiError> {
    let answer = match &line.request {
        Ok(request) => {
            let _permit = body_bytes.acquire_many(request.body.get().len().min(ATTACHED_BYTES) as u32).await;
            server.clone().answer(&request.url, request.seeded_body(seed)).await
        }
        Err(error) => Err(ApiError::bad_request(error)),
    };
    answer.map_err(|error| ApiError { message: format!("line {}: {error}", line.number), ..error })
}
