//! Speech out: a Piper voice, which says one sentence at a time.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use tokio::sync::Semaphore;
use tokmill_engine::Error;
use tokmill_media::Sound;
use tokmill_piper::{Delivery, Overlong, Voice};

use crate::stage::{Life, StageStats};
use crate::{lock, off_thread};

/// A sentence keeps about this many cores busy.
const CORES_EACH: usize = 4;

pub struct Speaker {
    pub voice: Arc<Voice>,
    /// Sentences wait here in order, so that requests alternate.
    queue: Arc<Semaphore>,
    stats: Arc<Mutex<StageStats>>,
    life: Arc<Life>,
}

impl Speaker {
    pub(crate) fn load(path: &Path, life: &Arc<Life>) -> Result<Self> {
        let at_once = thread::available_parallelism().map_or(1, usize::from).div_ceil(CORES_EACH);
        Ok(Self {
            voice: Voice::load(path)?.into(),
            queue: Semaphore::new(at_once).into(),
            stats: life.add("voice"),
            life: life.clone(),
        })
    }

    pub async fn speak(&self, sentence: String, delivery: Delivery) -> Result<Sound, Error> {
        let (voice, stats) = (self.voice.clone(), self.stats.clone());
        let speak = async {
            let permit = self.queue.clone().acquire_owned().await;
            let spoken = off_thread(move || {
                lock(&stats).running += 1;
                let (sound, mut stats) = (voice.speak(&sentence, &delivery), lock(&stats));
                (stats.running, stats.passes, stats.items) = (stats.running - 1, stats.passes + 1, stats.items + 1);
                drop(permit);
                sound
            });
            spoken.await.map_err(|error| match error.downcast::<Overlong>() {
                Ok(overlong) => Error::invalid("input", overlong.to_string()),
                Err(error) => Error::Failed(format!("{error:#}")),
            })
        };
        self.life.unless_ended(speak).await
    }
}
