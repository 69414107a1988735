//! A batch's output file. Each result is appended as it arrives, so the file is also the record of what is done.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokmill_server::ApiError;

/// How every result starts.
const OPENING: &[u8] = br#"{"id":"batch_req_"#;

/// Ties a result to its request.
#[derive(Clone)]
pub struct Key {
    /// A digest of all that shaped the result, so that an edited request is answered again.
    id: String,
    custom_id: Option<String>,
}

impl Key {
    pub fn new(custom_id: Option<String>, shaped_by: &[&[u8]]) -> Self {
        Self { id: format!("batch_req_{}", &blake3::hash(&shaped_by.join(&b'\n')).to_hex()[..32]), custom_id }
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    id: String,
    custom_id: Option<String>,
    response: Response,
    error: Option<Value>,
}

#[derive(Serialize, Deserialize)]
struct Response {
    status_code: u16,
    request_id: String,
    body: Box<RawValue>,
}

pub struct Results {
    path: PathBuf,
    file: File,
    length: u64,
    /// Where each id's result is. An earlier run's failures are left out, so that they are tried again.
    places: HashMap<String, Range<u64>>,
}

impl Results {
    /// Creates the file, or takes up one that an earlier run of this batch wrote. Any other is left as it is.
    pub fn open(path: &Path, keys: &[Key]) -> Result<Self> {
        let open = || {
            ensure!(fs::metadata(path).map_or(true, |found| found.is_file()), "it is not a regular file");
            // Windows cannot shorten a file that is open for appending.
            let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            file.try_lock().context("another run is writing it")?;
            let mut results = Self { path: path.canonicalize()?, file, length: 0, places: HashMap::new() };
            results.read(keys).map_err(|error| anyhow!("{error}; move it away, or name another output file"))?;
            // A kill may have cut the last line short.
            results.file.set_len(results.length)?;
            results.file.seek(SeekFrom::End(0))?;
            Ok(results)
        };
        open().with_context(|| format!("cannot write to {}", path.display()))
    }

    fn read(&mut self, keys: &[Key]) -> Result<()> {
        let custom_ids: HashSet<_> = keys.iter().map(|key| &key.custom_id).collect();
        let mut reader = BufReader::new(&self.file);
        for number in 1.. {
            let mut line = Vec::new();
            reader.read_until(b'\n', &mut line)?;
            let ours = line.starts_with(OPENING) || OPENING.starts_with(&line);
            if ours && !line.ends_with(b"\n") {
                break;
            }
            let place = self.length..self.length + line.len() as u64;
            self.length = place.end;
            match serde_json::from_slice::<Record>(&line) {
                Ok(record) if ours && record.error.is_some() => {}
                Ok(record) if ours && custom_ids.contains(&record.custom_id) => {
                    self.places.insert(record.id, place);
                }
                Ok(record) if ours => {
                    bail!("its line {number} answers {}, which is not in the input", json!(record.custom_id))
                }
                _ if line.trim_ascii().is_empty() && line.ends_with(b"\n") => {}
                _ => bail!("its line {number} is not a result of an earlier run"),
            }
        }
        Ok(())
    }

    pub fn has(&self, key: &Key) -> bool {
        self.places.contains_key(&key.id)
    }

    pub fn append(&mut self, key: &Key, answer: Result<Vec<u8>, ApiError>) -> Result<()> {
        let (status_code, body, error) = match answer {
            Ok(body) => (200, RawValue::from_string(String::from_utf8(body)?)?, None),
            Err(error) => (error.status.as_u16(), to_raw_value(&error.openai())?, Some(error.openai()["error"].take())),
        };
        let response = Response { status_code, request_id: key.id.clone(), body };
        let record = Record { id: key.id.clone(), custom_id: key.custom_id.clone(), response, error };
        let mut line = serde_json::to_vec(&record)?;
        line.push(b'\n');
        self.file.write_all(&line).with_context(|| format!("cannot write to {}", self.path.display()))?;
        let start = self.length;
        self.length += line.len() as u64;
        self.places.insert(record.id, start..self.length);
        Ok(())
    }

    /// Replaces the file, in one step, with one result for each key.
    pub fn put_in_order(self, keys: &[Key]) -> Result<()> {
        let ordered = self.path.with_added_extension("tokmill-ordering");
        let replace = || {
            let mut out = BufWriter::new(File::create(&ordered)?);
            out.get_ref().set_permissions(self.file.metadata()?.permissions())?;
            for place in keys.iter().map(|key| &self.places[&key.id]) {
                let mut line = vec![0; (place.end - place.start) as usize];
                (&self.file).seek(SeekFrom::Start(place.start))?;
                (&self.file).read_exact(&mut line)?;
                out.write_all(&line)?;
            }
            out.into_inner()?.sync_all()?;
            fs::rename(&ordered, &self.path)
        };
        replace().with_context(|| format!("{} has every result, but could not be put in order", self.path.display()))
    }
}
