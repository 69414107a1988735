//! Which answers of earlier runs still hold, and where the others go.
//!
//! The output holds only results for today's requests, model and flags. Any other answer is moved to a second file,
//! `OUT.superseded`, before the first request runs. That file only grows, and an answer comes back from it when its
//! request, model and flags do.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use same_file::is_same_file;
use serde_json::json;
use tokmill_server::ApiError;

use super::file::{Entry, RecordFile, Span};
use super::input::Line;
use super::record::{self, Fingerprint, Record};

/// What an earlier answer is compared with.
pub struct Run<'a> {
    pub fingerprint: &'a Fingerprint,
    /// `MODEL`, as it was typed.
    pub model_argument: String,
    /// What a request may call the model. Answers bear the first.
    pub names: Vec<String>,
    /// A request may also name one of these, which its answer then bears.
    pub adapters: Vec<String>,
}

pub struct Output {
    file: RecordFile,
    /// What the file held when it was opened.
    earlier: Vec<Entry>,
    /// Whoever deletes the output wants new answers, so then none comes back from the superseded ones.
    existed: bool,
    superseded: Option<(RecordFile, Vec<Entry>)>,
    /// Where each input line's result is, by the line's number.
    results: BTreeMap<usize, Span>,
}

impl Output {
    /// Creates the file, or takes up one that an earlier run of this batch wrote. Any other is left as it is.
    pub fn open(path: &Path, input: &Path, lines: &[Line]) -> Result<Self> {
        let check_is_not_input = |path: &Path| {
            // Opening a pipe to compare it would block.
            let is_input = path.is_file() && input.is_file() && is_same_file(path, input)?;
            ensure!(!is_input, "cannot write to {}: it is the input file; name another output file", path.display());
            Ok(())
        };
        check_is_not_input(path)?;
        let existed = path.exists();
        let (file, earlier) = RecordFile::open(path)?;
        check_is_of_this_batch(&earlier, lines).with_context(|| format!("cannot write to {}", path.display()))?;
        let superseded_path = superseded_path(&file);
        check_is_not_input(&superseded_path)?;
        check_is_not_input(&file.temporary_path())?;
        let superseded = superseded_path.exists().then(|| RecordFile::open(&superseded_path)).transpose()?;
        Ok(Self { file, earlier, existed, superseded, results: BTreeMap::new() })
    }

    /// Leaves in the file just the answers that hold for this run. Returns what the user should be told.
    pub fn resume(&mut self, lines: &[Line], run: &Run) -> Result<Vec<String>> {
        let earlier = std::mem::take(&mut self.earlier);
        let requests: HashMap<_, _> =
            lines.iter().filter(|line| line.request.is_ok()).map(|line| (&line.custom_id, line)).collect();
        // Version 1 does not say what made its answers. But if the results beside them show that something has changed
        // since the last run, it has changed for them too.
        let mut fingerprints = earlier.iter().filter_map(|entry| entry.record.fingerprint.as_ref());
        let change_since_last_run = fingerprints.find_map(|old| difference(old, run.fingerprint));

        let mut outdated = Vec::new();
        let mut counts_by_reason = BTreeMap::new();
        let mut unchecked = 0;
        for entry in earlier.iter().filter(|entry| entry.record.is_answer) {
            let record = &entry.record;
            let verdict = match (requests.get(&record.custom_id), change_since_last_run) {
                (None, _) => Err("their lines no longer hold a request"),
                (Some(line), _) if self.has_result(line) => Err("their requests have a second answer"),
                (_, Some(change)) if record.fingerprint.is_none() => Err(change),
                (Some(line), _) => check(record, line, run).map(|()| line.number),
            };
            match verdict {
                Ok(number) => {
                    self.results.insert(number, entry.span.clone());
                    unchecked += usize::from(record.fingerprint.is_none());
                }
                Err(reason) => {
                    outdated.push(entry);
                    *counts_by_reason.entry(reason).or_insert(0) += 1;
                }
            }
        }
        // In this order, every answer is in one of the two files at every moment.
        self.set_aside(&outdated)?;
        if self.results.len() < earlier.len() {
            self.file.keep_only(self.results.values_mut())?;
        }
        let restored = self.restore(&requests, run)?;

        let other_file = superseded_path(&self.file);
        let other_file = other_file.display();
        let moved = |(reason, count)| format!("earlier answers moved to {other_file}, because {reason}: {count}");
        let mut notices: Vec<String> = counts_by_reason.into_iter().map(moved).collect();
        if restored > 0 {
            notices.push(format!("earlier answers taken back from {other_file}, because they hold again: {restored}"));
        }
        if unchecked > 0 {
            notices.push(format!(
                "answers kept from tokmill 0.1.0, whose weights and flags cannot be checked: {unchecked}; \
                 to answer them again, move the output away"
            ));
        }
        Ok(notices)
    }

    /// Appends these answers to the superseded ones, unless they are there already.
    fn set_aside(&mut self, outdated: &[&Entry]) -> Result<()> {
        if outdated.is_empty() {
            return Ok(());
        }
        let (superseded, entries) = match &mut self.superseded {
            Some(opened) => opened,
            missing => {
                let created = RecordFile::open(&superseded_path(&self.file))?;
                created.0.copy_permissions(&self.file)?;
                missing.insert(created)
            }
        };
        let present: HashSet<_> = entries.iter().map(|entry| entry.hash).collect();
        for entry in outdated.iter().filter(|entry| !present.contains(&entry.hash)) {
            superseded.append(&self.file.line(&entry.span)?)?;
        }
        superseded.sync()
    }

    /// Copies back the newest superseded answer that holds, for each request that has none. Returns their count.
    fn restore(&mut self, requests: &HashMap<&Option<String>, &Line>, run: &Run) -> Result<usize> {
        let Some((superseded, entries)) = self.superseded.as_ref().filter(|_| self.existed) else { return Ok(0) };
        let before = self.results.len();
        for entry in entries.iter().rev().filter(|entry| entry.record.is_answer && entry.record.fingerprint.is_some()) {
            if let Some(line) = requests.get(&entry.record.custom_id)
                && !self.results.contains_key(&line.number)
                && check(&entry.record, line, run).is_ok()
            {
                let span = self.file.append(&superseded.line(&entry.span)?)?;
                self.results.insert(line.number, span);
            }
        }
        Ok(self.results.len() - before)
    }

    pub fn has_result(&self, line: &Line) -> bool {
        self.results.contains_key(&line.number)
    }

    pub fn append(&mut self, line: &Line, fingerprint: &Fingerprint, answer: Result<Vec<u8>, ApiError>) -> Result<()> {
        let record = record::write(line.custom_id.clone(), &line.digest, fingerprint, answer)?;
        let span = self.file.append(&record).context("the batch stopped; rerun the command to continue")?;
        self.results.insert(line.number, span);
        Ok(())
    }

    /// Puts the results in the input's order.
    pub fn finish(mut self) -> Result<()> {
        self.file.keep_only(self.results.values_mut()).context("the output has every result, but is not in order")
    }
}

fn superseded_path(output: &RecordFile) -> PathBuf {
    output.path().with_added_extension("superseded")
}

/// An answer to a `custom_id` that the input lacks suggests that the wrong file was named.
fn check_is_of_this_batch(entries: &[Entry], lines: &[Line]) -> Result<()> {
    let mut known: HashSet<_> = lines.iter().map(|line| &line.custom_id).collect();
    // Each line that an edit has made unreadable may account for one.
    let mut unreadable = lines.iter().filter(|line| line.custom_id.is_none()).count();
    for Entry { number, record, .. } in entries.iter().filter(|entry| entry.record.is_answer) {
        if known.insert(&record.custom_id) {
            if unreadable == 0 {
                bail!(
                    "its line {number} answers {}, which is not in the input; \
                     put that request back, delete that line, or name another output file",
                    json!(record.custom_id)
                );
            }
            unreadable -= 1;
        }
    }
    Ok(())
}

/// Whether an answer holds for this line in this run, and if not, why.
fn check(record: &Record, line: &Line, run: &Run) -> Result<(), &'static str> {
    check_digests(record, line, run)?;
    let asked = line.request.as_ref().ok().and_then(|request| request.model());
    let answering = match &asked {
        Some(name) if !run.names.contains(name) => run.adapters.iter().find(|adapter| *adapter == name),
        _ => run.names.first(),
    };
    if answering.is_none() || record.model.as_ref() != answering {
        return Err("the model's name, which is --served-model-name or else MODEL, has changed");
    }
    Ok(())
}

fn check_digests(record: &Record, line: &Line, run: &Run) -> Result<(), &'static str> {
    let Some(old) = &record.fingerprint else {
        let is_same = record.request_digest == record::version_1_digest(&run.model_argument, line.text);
        return if is_same { Ok(()) } else { Err("their requests or MODEL have changed") };
    };
    if record.request_digest != line.digest {
        return Err("their requests have changed");
    }
    if let Some(change) = difference(old, run.fingerprint) {
        return Err(change);
    }
    // A smaller KV pool can shorten the context, which changes only the answers that come up against it.
    let context = run.fingerprint.context;
    let reaches_the_limit = || {
        record.tokens >= old.context.min(context) as u64
            || line.request.as_ref().is_ok_and(|request| request.asks_for_truncation())
    };
    if old.context != context && reaches_the_limit() {
        return Err("the length of the context has changed");
    }
    Ok(())
}

/// A change that bears on every answer.
fn difference(old: &Fingerprint, new: &Fingerprint) -> Option<&'static str> {
    if old.weights != new.weights {
        Some("the weights have changed")
    } else if old.settings != new.settings {
        Some("the model's config, tokenizer or template has changed")
    } else if old.flags != new.flags {
        Some("a flag that shapes answers, a file that it names, or the platform has changed")
    } else {
        None
    }
}
