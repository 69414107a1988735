//! Speech to text with Whisper: an encoder takes a window of 30 s, and an engine decodes from its output.
//!
//! A `transcript` walks through the windows. For each, `fallback` makes attempts with the `decoder`, under its `rules`,
//! until one passes or the window proves to be `silence`. `timestamps` then cuts the text into segments. If their
//! `words` are wanted, the `aligner` times each token.

mod aligner;
mod decoder;
mod fallback;
mod model;
mod options;
mod rules;
mod silence;
mod timestamps;
mod transcript;
mod words;

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::Semaphore;
use tokmill_engine::memory::SHARED;
use tokmill_engine::{Config, Engine, Error, SpeculativeConfig};
use tokmill_media::{Mel, SoundFile, Spectrogram};
use tokmill_models::parts::Whisper;
use tokmill_program::{Extent, Grid, PAGE_TOKENS};

use self::aligner::Aligner;
use self::decoder::Decoder;
use self::model::Model;
pub use self::options::TranscriptionOptions;
pub use self::transcript::{Segment, Transcript, Word};
use crate::memory_plan::{Allocation, Planner};
use crate::spec::ModelSpec;
use crate::threads::off_thread;

/// The windows in one pass of the encoder. On a CPU, more is no faster.
const CPU_BATCH: usize = 1;
const GPU_BATCH: usize = 16;
/// The most sound that open requests have together.
const OPEN_SECONDS: usize = 8 * 3600;

pub struct Transcriber {
    model: Arc<Model>,
    open_seconds: Arc<Semaphore>,
}

impl Transcriber {
    pub(crate) fn plan<'a>(
        spec: &ModelSpec<'a>,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Self> + use<'a>> {
        let Whisper { encoder, frames, bins, tokens, generation, alignment } =
            tokmill_models::parts::whisper(&spec.path)?;
        let batch = if spec.platform.uses_host_memory() { CPU_BATCH } else { GPU_BATCH };
        let capacity = Extent::new(&encoder, vec![vec![Grid::line(frames)]; batch]);
        let encoder = planner.encoder("speech encoder", spec.platform, encoder, capacity)?;
        let engine = planner.engine("speech decoder", spec.platform, &spec.path, &decoder_config(&spec.engine))?;
        let start_aligner = Aligner::plan(alignment, frames / 2, spec.platform, planner)?;
        Ok(move |allocation: &Allocation| {
            let context = engine.prepared.context();
            let encoder = encoder.start(allocation)?;
            let aligner = start_aligner(allocation)?;
            let (engine, residency) = engine.start(allocation)?;
            ensure!(
                engine.info().max_model_len == context,
                "the KV pool cannot hold one window and its text; raise --num-gpu-blocks-override to {}",
                context.div_ceil(PAGE_TOKENS)
            );
            let open_windows = Semaphore::new(engine.info().max_num_seqs + 2 * batch);
            let decoder = Decoder {
                engine,
                residency,
                tokens: tokens.into(),
                generation: generation.into(),
                source_len: frames / 2,
            };
            let model = Model { encoder, decoder, aligner, mel: Mel::new(bins).into(), frames, bins, open_windows };
            Ok(Self { model: model.into(), open_seconds: Semaphore::new(OPEN_SECONDS).into() })
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.model.decoder.engine
    }

    /// What [`Self::transcribe`] would refuse, for whoever has costly work to do first. It tokenizes the prompt.
    pub fn check(&self, options: &TranscriptionOptions) -> Result<(), Error> {
        self.model.check(options)?;
        self.model.prompt_tokens(options).map(drop)
    }

    /// It reads the file through once. An error in it names the field `file`.
    pub async fn transcribe(&self, file: SoundFile, options: TranscriptionOptions) -> Result<Transcript, Error> {
        self.model.check(&options)?;
        let permit = self.open_seconds.clone().try_acquire_many_owned(file.seconds.ceil().max(1.0) as u32);
        let permit = permit.map_err(|_| Error::Overloaded)?;
        let model = self.model.clone();
        let memory = SHARED.for_request(file.file_bytes());
        memory.grow_to(Spectrogram::memory(&file, &model.mel, model.frames)).await;
        off_thread(move || Transcript::new(model, &file, options, permit, memory)).await
    }
}

/// Of the flags for an engine, the ones that apply to Whisper's decoder.
fn decoder_config(flags: &Config) -> Config {
    Config {
        max_num_seqs: flags.max_num_seqs,
        max_num_batched_tokens: flags.max_num_batched_tokens,
        pages: flags.pages,
        seed: flags.seed,
        weights: flags.weights,
        kv: flags.kv,
        speculative: SpeculativeConfig { num_speculative_tokens: Some(0), ..SpeculativeConfig::default() },
        // OpenAI's thresholds are for logprobs after the masks.
        processed_logprobs: true,
        ..Config::default()
    }
}
