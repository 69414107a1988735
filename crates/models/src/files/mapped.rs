//! A checkpoint's file, mapped into memory while its weights are loaded.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::bail;
use memmap2::Mmap;
use tokmill_program::Storage;

/// Tells whether a file has been written to since.
#[derive(Clone, PartialEq)]
pub struct FileStamp {
    pub path: PathBuf,
    len: u64,
    modified: SystemTime,
}

impl FileStamp {
    pub fn new(path: PathBuf, metadata: &Metadata) -> io::Result<Self> {
        Ok(Self { path, len: metadata.len(), modified: metadata.modified()? })
    }

    /// A file that has been deleted has not: its map keeps its bytes.
    fn has_changed(&self) -> bool {
        let now = self.path.metadata().and_then(|metadata| Self::new(self.path.clone(), &metadata));
        now.is_ok_and(|now| now != *self)
    }
}

pub struct Mapped {
    /// It is dropped before the map, whose addresses may then be used again. Windows lets no one truncate a mapped file.
    #[cfg(unix)]
    guard: super::bus_errors::Guard,
    map: Mmap,
    stamp: FileStamp,
}

impl Mapped {
    pub fn new(file: &File, stamp: FileStamp) -> io::Result<Self> {
        // SAFETY: the map is only read, and only until a platform has copied the weights. It is sound unless the file
        // is rewritten in those seconds. If it is, the load ends in `check_unchanged`, and what was read is dropped.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self {
            #[cfg(unix)]
            guard: super::bus_errors::Guard::new(&map)?,
            map,
            stamp,
        })
    }
}

/// For weights whose place in the file another process has found.
pub fn map_file(path: &Path) -> io::Result<Arc<dyn Storage>> {
    let file = File::open(path)?;
    Ok(Arc::new(Mapped::new(&file, FileStamp::new(path.into(), &file.metadata()?)?)?))
}

/// For whoever has finished reading from these.
pub fn check_unchanged<'a>(storages: impl IntoIterator<Item = &'a dyn Storage>) -> anyhow::Result<()> {
    let mut seen = HashSet::new();
    let mut distinct = storages.into_iter().filter(|&storage| seen.insert(std::ptr::from_ref(storage).addr()));
    match distinct.find_map(Storage::changed_file) {
        Some(path) => {
            bail!("{} was written to while it was being loaded, or could not be read; try again", path.display())
        }
        None => Ok(()),
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Storage for Mapped {
    fn file(&self) -> Option<&Path> {
        Some(&self.stamp.path)
    }

    fn changed_file(&self) -> Option<&Path> {
        #[cfg(unix)]
        if self.guard.has_faulted() {
            return Some(&self.stamp.path);
        }
        self.stamp.has_changed().then_some(&self.stamp.path)
    }

    #[cfg(unix)]
    fn evict(&self, range: std::ops::Range<usize>) {
        // SAFETY: the pages of a shared map of a file are read from it again at their next use, so no byte changes.
        _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    }
}
