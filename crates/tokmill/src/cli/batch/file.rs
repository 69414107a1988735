//! A locked file of records. It changes in two ways only, and a kill or a full disk during either loses no record: a
//! line is appended, or the whole file is replaced in one step.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use same_file::Handle;
use serde::de::IgnoredAny;

use super::input::BOM;
use super::record::{OPENING, Record};

/// The bytes of a record in its file, without the line end.
pub type Span = Range<u64>;

pub struct Entry {
    /// The line's number, from 1.
    pub number: usize,
    pub span: Span,
    /// Of the bytes in `span`.
    pub hash: blake3::Hash,
    pub record: Record,
}

pub struct RecordFile {
    path: PathBuf,
    file: File,
    /// Where the last whole record ends. What follows is its line end, and maybe a record that a kill cut short.
    end: u64,
    /// Whether just a line end follows.
    is_clean: bool,
}

impl RecordFile {
    /// Creates the file if it is missing, and reads it. A file that holds anything but records is refused.
    pub fn open(path: &Path) -> Result<(Self, Vec<Entry>)> {
        let open = || {
            ensure!(fs::metadata(path).map_or(true, |found| found.is_file()), "it is not a regular file");
            // Windows cannot shorten a file that is open for appending.
            let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            file.try_lock().context("another run is writing it")?;
            // Between the opening and the locking, another run may have replaced the file and let go of the old one.
            ensure!(Handle::from_file(file.try_clone()?)? == Handle::from_path(path)?, "another run is writing it");
            let entries = read(&file).map_err(|error| anyhow!("{error}; move it away, or name another output file"))?;
            let end = entries.last().map_or(0, |entry| entry.span.end);
            Ok((Self { path: path.canonicalize()?, file, end, is_clean: false }, entries))
        };
        open().with_context(|| format!("cannot write to {}", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where a replacement is written before it takes the file's place.
    pub fn temporary_path(&self) -> PathBuf {
        self.path.with_added_extension("tokmill-ordering")
    }

    /// The record, with a line end.
    pub fn line(&self, span: &Span) -> Result<Vec<u8>> {
        let mut line = vec![b'\n'; (span.end - span.start) as usize + 1];
        let record_bytes = line.len() - 1;
        let mut file = &self.file;
        file.seek(SeekFrom::Start(span.start))
            .and_then(|_| file.read_exact(&mut line[..record_bytes]))
            .with_context(|| format!("cannot read {}", self.path.display()))?;
        Ok(line)
    }

    /// `line` is a record with its line end.
    pub fn append(&mut self, line: &[u8]) -> Result<Span> {
        let start = if self.end == 0 { 0 } else { self.end + 1 };
        let mut write = || {
            if !self.is_clean {
                self.file.set_len(self.end)?;
                self.file.seek(SeekFrom::End(0))?;
                self.file.write_all(if self.end == 0 { b"" } else { b"\n" })?;
            }
            self.file.seek(SeekFrom::Start(start))?;
            self.file.write_all(line)
        };
        write().with_context(|| format!("cannot write to {}", self.path.display()))?;
        self.is_clean = true;
        self.end = start + line.len() as u64 - 1;
        Ok(start..self.end)
    }

    /// Makes what was appended, and the file's name, outlast a loss of power.
    pub fn sync(&self) -> Result<()> {
        // Not every system can sync a folder.
        if let Some(folder) = self.path.parent() {
            File::open(folder).and_then(|folder| folder.sync_all()).ok();
        }
        self.file.sync_all().with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// Lets no one read this file who cannot read `other`.
    pub fn copy_permissions(&self, other: &Self) -> Result<()> {
        Ok(self.file.set_permissions(other.file.metadata()?.permissions())?)
    }

    /// Replaces the file with one that holds just these records of it, in this order, and updates their spans.
    pub fn keep_only<'a>(&mut self, spans: impl Iterator<Item = &'a mut Span>) -> Result<()> {
        let temporary = self.temporary_path();
        let result = self.replace(spans, &temporary);
        if result.is_err() {
            fs::remove_file(&temporary).ok();
        }
        result.with_context(|| format!("cannot rewrite {}, which is left as it was", self.path.display()))
    }

    fn replace<'a>(&mut self, spans: impl Iterator<Item = &'a mut Span>, temporary: &Path) -> Result<()> {
        // A kill may have left one. It is removed, and not overwritten, since a link could lead anywhere.
        fs::remove_file(temporary).ok();
        let file = File::options().read(true).write(true).create_new(true).open(temporary)?;
        file.set_permissions(self.file.metadata()?.permissions())?;
        // It is locked before it gets the name, so that no other run can slip in.
        file.try_lock()?;
        let mut writer = BufWriter::new(file);
        let mut length = 0;
        for span in spans {
            let line = self.line(span)?;
            writer.write_all(&line)?;
            *span = length..length + (span.end - span.start);
            length += line.len() as u64;
        }
        let file = writer.into_inner().map_err(io::IntoInnerError::into_error)?;
        file.sync_all()?;
        fs::rename(temporary, &self.path)?;
        self.file = file;
        self.end = length.saturating_sub(1);
        self.is_clean = true;
        Ok(())
    }
}

fn read(file: &File) -> Result<Vec<Entry>> {
    let mut reader = BufReader::new(file);
    let mut entries = Vec::new();
    let mut line = Vec::new();
    let mut line_end = 0;
    for number in 1.. {
        line.clear();
        if reader.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        line_end += line.len() as u64;
        ensure!(!line.starts_with(b"\xff\xfe") && !line.starts_with(b"\xfe\xff"), "it was saved as UTF-16, not UTF-8");
        let rest = line.strip_prefix(BOM).unwrap_or(&line).trim_ascii_start();
        let text = rest.trim_ascii_end();
        let start = line_end - rest.len() as u64;
        match Record::parse(text)? {
            Some(record) => {
                let span = start..start + text.len() as u64;
                entries.push(Entry { number, span, hash: blake3::hash(text), record });
            }
            None if text.is_empty() || is_cut_short(&line) => {}
            None => bail!("its line {number} is not a result of an earlier run"),
        }
    }
    Ok(entries)
}

/// Whether a line is what a kill in the middle of a write leaves: the start of one record, and nothing else.
fn is_cut_short(line: &[u8]) -> bool {
    let starts_as_a_record = line.starts_with(OPENING) || OPENING.starts_with(line);
    let first_value = serde_json::Deserializer::from_slice(line).into_iter::<IgnoredAny>().next();
    starts_as_a_record && !line.ends_with(b"\n") && !matches!(first_value, Some(Ok(_)))
}
