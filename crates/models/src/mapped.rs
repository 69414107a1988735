//! A checkpoint's file, mapped into memory.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Deref;

use memmap2::Mmap;
use tokmill_program::Storage;

pub struct Mapped(Mmap);

impl Mapped {
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the map is only read. It is sound while no one rewrites the file in place, which docs/models.md
        // asks of users; a download never does, since it renames a finished file into the cache.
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
