//! Hashes the files that shape answers. Only their contents count, so a copy or a `touch` changes nothing.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tokmill_engine::LoraConfig;
use tokmill_gguf::PartName;
use tokmill_models::parts::module_folders;

/// Every file of these kinds in a model's folder counts, whether or not today's loader reads it.
const SETTINGS_ENDINGS: [&str; 6] = [".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt"];
/// But for these, which trainers write beside the weights.
const TRAINING_LOG_ENDINGS: [&str; 2] = ["trainer_state.json", "results.json"];
/// The model's folder, and the one folder in it that is read beside those of sentence-transformers' modules.
const FOLDERS: [&str; 2] = ["", "additional_chat_templates"];

/// Large enough for all cores to share the hashing.
const CHUNK_BYTES: u64 = 16 << 20;

pub struct ModelDigests {
    pub weights: String,
    pub settings: String,
}

pub struct FileHasher {
    /// The batch's own files, which may lie in the model's folder.
    excluded: Vec<PathBuf>,
    /// Each file that was hashed, as it was before.
    hashed: Vec<(PathBuf, Stamp)>,
}

type Stamp = (u64, Option<SystemTime>);

pub fn short(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..16].into()
}

impl FileHasher {
    pub fn new(excluded: &[&Path]) -> Self {
        Self { excluded: excluded.iter().filter_map(|path| path.canonicalize().ok()).collect(), hashed: Vec::new() }
    }

    /// `model` is a folder, or a GGUF file, which holds its own settings. So is `tokenizer`.
    pub fn model(&mut self, model: &Path, tokenizer: Option<&Path>) -> Result<ModelDigests> {
        let mut weights = blake3::Hasher::new();
        self.add_gguf(&mut weights, model)?;
        self.add_folder(&mut weights, model, |name| name.ends_with(".safetensors"))?;
        let mut settings = blake3::Hasher::new();
        self.add_folder(&mut settings, model, holds_settings)?;
        if let Some(tokenizer) = tokenizer {
            self.add_gguf(&mut settings, tokenizer)?;
            self.add_folder(&mut settings, tokenizer, holds_settings)?;
        }
        Ok(ModelDigests { weights: short(&weights), settings: short(&settings) })
    }

    /// Makes the weights' digest depend on each adapter's name and files.
    pub fn add_adapters(&mut self, digests: &mut ModelDigests, lora: &LoraConfig) -> Result<()> {
        let mut named: Vec<_> = lora.modules.iter().map(|source| (source.name.as_str(), &source.path)).collect();
        named.extend(lora.default.iter().map(|source| ("", &source.path)));
        named.sort_unstable();
        for (name, folder) in named {
            let mut hasher = blake3::Hasher::new();
            hasher.update(digests.weights.as_bytes()).update(blake3::hash(name.as_bytes()).as_bytes());
            // One that is served by itself may bring the chat template.
            let counts = |file: &str| file.starts_with("adapter_") || name.is_empty() && holds_settings(file);
            self.add_folder(&mut hasher, folder, counts)?;
            digests.weights = short(&hasher);
        }
        Ok(())
    }

    /// Adds nothing if `path` is a folder.
    fn add_gguf(&mut self, hasher: &mut blake3::Hasher, path: &Path) -> Result<()> {
        for part in gguf_parts(path).iter().filter(|part| part.is_file()) {
            hasher.update(self.file(part)?.as_bytes());
        }
        Ok(())
    }

    /// Adds nothing if `path` is a file.
    fn add_folder(&mut self, hasher: &mut blake3::Hasher, path: &Path, counts: impl Fn(&str) -> bool) -> Result<()> {
        let names = self.names_in(path).with_context(|| format!("cannot read {}", path.display()))?;
        for name in names.iter().filter(|name| counts(name)) {
            hasher.update(name.as_bytes());
            hasher.update(self.file(&path.join(name))?.as_bytes());
        }
        Ok(())
    }

    /// The files of a model's folder, relative to it and sorted. Hidden ones are left out.
    fn names_in(&self, model: &Path) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        // Whoever loads the model reports a bad list of modules.
        let modules = module_folders(model).unwrap_or_default();
        for folder in
            FOLDERS.into_iter().chain(modules.iter().map(String::as_str)).filter(|folder| model.join(folder).is_dir())
        {
            for entry in fs::read_dir(model.join(folder))? {
                let entry = entry?;
                let Ok(name) = entry.file_name().into_string() else { continue };
                let counts = entry.path().canonicalize().is_ok_and(|path| !self.excluded.contains(&path));
                if counts && entry.path().is_file() && !name.starts_with('.') {
                    names.push(if folder.is_empty() { name } else { format!("{folder}/{name}") });
                }
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    pub fn file(&mut self, path: &Path) -> Result<blake3::Hash> {
        let mut hash = || -> io::Result<_> {
            self.hashed.push((path.into(), stamp(path)?));
            let file = File::open(path)?;
            let mut hasher = blake3::Hasher::new();
            let mut chunk = Vec::new();
            while (&file).take(CHUNK_BYTES).read_to_end(&mut chunk)? > 0 {
                hasher.update_rayon(&chunk);
                chunk.clear();
            }
            Ok(hasher.finalize())
        };
        hash().with_context(|| format!("cannot read {}", path.display()))
    }

    /// For after the model has loaded: what was loaded must be what was hashed.
    pub fn check_unchanged(&self) -> Result<()> {
        for (path, before) in &self.hashed {
            let is_same = stamp(path).is_ok_and(|now| now == *before);
            ensure!(is_same, "{} changed while the model was loading; rerun the command", path.display());
        }
        Ok(())
    }
}

fn holds_settings(name: &str) -> bool {
    let ends_with_any = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    ends_with_any(&SETTINGS_ENDINGS) && !ends_with_any(&TRAINING_LOG_ENDINGS)
}

fn stamp(path: &Path) -> io::Result<Stamp> {
    let metadata = fs::metadata(path)?;
    Ok((metadata.len(), metadata.modified().ok()))
}

/// Whether or not they are there. A missing one is left for the loader to report.
fn gguf_parts(file: &Path) -> Vec<PathBuf> {
    match file.file_name().and_then(|name| PartName::parse(name.to_str()?)) {
        Some(name) => name.all().map(|part| file.with_file_name(part)).collect(),
        None => vec![file.into()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_a_split_gguf_file_counts_and_no_file_beside_it() {
        let folder = tempfile::tempdir().unwrap();
        let first = folder.path().join("m-00001-of-00002.gguf");
        let after_writing = |name: &str, contents: &str| {
            fs::write(folder.path().join(name), contents).unwrap();
            let ModelDigests { weights, settings } = FileHasher::new(&[]).model(&first, None).unwrap();
            weights + &settings
        };
        fs::write(&first, "a").unwrap();
        let before = after_writing("m-00002-of-00002.gguf", "b");
        assert_eq!(after_writing("other.gguf", "c"), before);
        assert_eq!(after_writing("config.json", "{}"), before);
        assert_ne!(after_writing("m-00002-of-00002.gguf", "c"), before);
    }

    #[test]
    fn a_file_that_changes_after_it_was_hashed_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut hasher = FileHasher::new(&[]);
        hasher.file(file.path()).unwrap();
        hasher.check_unchanged().unwrap();
        fs::write(file.path(), "new").unwrap();
        assert!(hasher.check_unchanged().unwrap_err().to_string().contains("changed while the model was loading"));
    }
}
