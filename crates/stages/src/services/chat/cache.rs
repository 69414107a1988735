//! What the vision tower made of recent pictures.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::cropper::Layout;
use crate::threads::lock;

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
    /// The picture's entry, which becomes the most recently used.
    pub fn get(&self, digest: blake3::Hash) -> Option<Arc<Entry>> {
        let mut entries = lock(&self.0);
        let entry = remove(&mut entries, digest)?;
        entries.push_back(entry.clone());
        Some(entry)
    }

    /// Then the oldest entries leave until the rest fit in `most_bytes`. This one stays even if it is larger.
    pub fn get_or_insert(&self, new: Entry, most_bytes: usize) -> Arc<Entry> {
        let mut entries = lock(&self.0);
        let entry = remove(&mut entries, new.digest).unwrap_or_else(|| Arc::new(new));
        entries.push_back(entry.clone());
        while entries.len() > 1 && entries.iter().map(|entry| entry.bytes).sum::<usize>() > most_bytes {
            entries.pop_front();
        }
        entry
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

fn remove(entries: &mut VecDeque<Arc<Entry>>, digest: blake3::Hash) -> Option<Arc<Entry>> {
    let index = entries.iter().rposition(|entry| entry.digest == digest)?;
    entries.remove(index)
}

#[cfg(test)]
mod tests {
    use tokmill_models::parts::{Cropping, Processing};

    use super::super::cropper::Cropper;
    use super::*;

    #[test]
    fn the_least_recently_used_picture_leaves_first_and_the_newest_never() {
        let cropping = Cropping::Whole { min_pixels: 1, max_pixels: 1 };
        let processing =
            Processing { cropping, patch: 1, merge: 1, mean: [0.0; 3], std: [1.0; 3], token: 0, frame: None };
        let layout = Cropper::new(&processing).layout([1, 1]).unwrap();
        let cache = PictureCache::default();
        let add = |name: u8, bytes| {
            let digest = blake3::hash(&[name]);
            cache.get_or_insert(Entry { digest, layout, bytes, encoded: OnceCell::new() }, 100);
        };
        let has = |name: u8| cache.get(blake3::hash(&[name])).is_some();
        for name in [0, 1, 0, 2] {
            add(name, 50);
        }
        assert_eq!([0, 1, 2].map(has), [true, false, true]);
        add(3, 200);
        assert_eq!([0, 2, 3].map(has), [false, false, true]);
    }
}
