//! What the vision tower made of recent pictures.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::cropper::Layout;
use crate::threads::lock;

/// Of host memory.
const CACHE_BYTES: usize = 512 << 20;

/// The least recently used first.
#[derive(Default)]
pub struct PictureCache(Mutex<VecDeque<Arc<Entry>>>);

pub struct Entry {
    /// Of the file, and the request's salt.
    pub digest: blake3::Hash,
    pub layout: Layout,
    /// What its vectors take, once it has them.
    pub bytes: usize,
    pub encoded: OnceCell<Encoded>,
}

pub struct Encoded {
    /// How often the tower's weights had been replaced.
    pub weights_version: usize,
    pub crops: Vec<Arc<Vec<f32>>>,
}

impl PictureCache {
    /// The picture's entry, which becomes the most recently used. If there is none, `if_missing` is inserted.
    pub fn get(&self, digest: blake3::Hash, if_missing: Option<Entry>) -> Option<Arc<Entry>> {
        let mut entries = lock(&self.0);
        let known = entries.iter().rposition(|entry| entry.digest == digest).and_then(|index| entries.remove(index));
        let entry = known.or_else(|| if_missing.map(Arc::new))?;
        entries.push_back(entry.clone());
        while entries.iter().map(|entry| entry.bytes).sum::<usize>() > CACHE_BYTES {
            entries.pop_front();
        }
        Some(entry)
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}
