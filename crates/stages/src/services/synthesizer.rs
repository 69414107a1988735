//! Text to speech with a Piper voice, one sentence at a time.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use tokio::sync::Semaphore;
use tokmill_engine::Error;
use tokmill_media::Sound;
use tokmill_piper::{SynthesisOptions, TooManyPhonemes, Voice};

use crate::execution::{StageStats, Supervisor};
use crate::threads::{lock, off_thread};

/// A sentence keeps about this many cores busy.
const CORES_PER_SENTENCE: usize = 4;

pub struct Synthesizer {
    pub voice: Arc<Voice>,
    /// Sentences wait here in order, so that requests alternate.
    queue: Arc<Semaphore>,
    stats: Arc<Mutex<StageStats>>,
    supervisor: Arc<Supervisor>,
}

impl Synthesizer {
    pub(crate) fn load(path: &Path, supervisor: &Arc<Supervisor>) -> Result<Self> {
        let at_once = thread::available_parallelism().map_or(1, usize::from).div_ceil(CORES_PER_SENTENCE);
        Ok(Self {
            voice: Voice::load(path)?.into(),
            queue: Semaphore::new(at_once).into(),
            stats: supervisor.register("voice"),
            supervisor: supervisor.clone(),
        })
    }

    pub async fn synthesize(&self, sentence: String, options: SynthesisOptions) -> Result<Sound, Error> {
        let voice = self.voice.clone();
        let stats = self.stats.clone();
        let synthesize = async {
            let permit = self.queue.clone().acquire_owned().await;
            let sound = off_thread(move || {
                // A client that hangs up does not stop this thread, so the thread keeps the permit.
                let _permit = permit;
                lock(&stats).running += 1;
                let sound = voice.synthesize(&sentence, &options);
                let mut stats = lock(&stats);
                stats.running -= 1;
                stats.passes += 1;
                stats.items += 1;
                sound
            });
            sound.await.map_err(|error| match error.downcast::<TooManyPhonemes>() {
                Ok(error) => Error::invalid("input", error.to_string()),
                Err(error) => Error::Failed(format!("{error:#}")),
            })
        };
        self.supervisor.unless_stopped(synthesize).await
    }
}
