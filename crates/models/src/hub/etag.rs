//! The hash of a file's content that the hub gives as its ETag.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

const READ_BYTES: usize = 1 << 20;

/// In hexadecimal: SHA-256 for a file in large file storage, and SHA-1 for one in git.
pub struct ContentHash<'a>(&'a str);

impl<'a> ContentHash<'a> {
    /// `None` for a mirror's own kind of ETag.
    pub fn of_etag(etag: &'a str) -> Option<Self> {
        let is_hash = [40, 64].contains(&etag.len()) && etag.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_hash.then_some(Self(etag))
    }

    pub fn matches(&self, file: &File) -> io::Result<bool> {
        if self.0.len() == 64 {
            return self.is_digest(&SHA256, "", file);
        }
        // Git hashes a heading before the content. A mirror that is no git server hashes the content alone.
        let heading = format!("blob {}\0", file.metadata()?.len());
        Ok(self.is_digest(&SHA1, &heading, file)? || self.is_digest(&SHA1, "", file)?)
    }

    fn is_digest(&self, algorithm: &'static Algorithm, heading: &str, mut file: &File) -> io::Result<bool> {
        let mut context = Context::new(algorithm);
        context.update(heading.as_bytes());
        file.rewind()?;
        let mut reader = BufReader::with_capacity(READ_BYTES, file);
        while !reader.fill_buf()?.is_empty() {
            context.update(reader.buffer());
            reader.consume(reader.buffer().len());
        }
        let digest: String = context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(digest.eq_ignore_ascii_case(self.0))
    }
}
