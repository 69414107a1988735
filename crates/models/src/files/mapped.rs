//! A checkpoint's file, mapped into memory while its weights are loaded.

#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::io;
use std::ops::Deref;
use std::path::PathBuf;
use std::time::SystemTime;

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
    pub fn has_changed(&self) -> bool {
        let now = self.path.metadata().and_then(|metadata| Self::new(self.path.clone(), &metadata));
        now.is_ok_and(|now| now != *self)
    }
}

pub struct Mapped(Mmap);

impl Mapped {
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the map is only read, and only until a platform has copied the weights. It is sound unless the file
        // is rewritten in those seconds; a download never does that, since it renames a finished file into the cache.
        unsafe { Mmap::map(file) }.map(Self)
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Storage for Mapped {
    #[cfg(unix)]
    fn evict(&self, range: std::ops::Range<usize>) {
        // SAFETY: the pages of a shared map of a file are read from it again at their next use, so no byte changes.
        _ = unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    }
}
