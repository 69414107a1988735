//! One repository in the Hugging Face cache.
//!
//! `blobs/ETAG` holds a file's content, `snapshots/COMMIT/FILE` links to it, and `refs/REVISION` names a commit.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The snapshot of a branch, a tag or a commit.
    pub fn find(&self, revision: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).unwrap_or(revision.into());
        Some(self.snapshot(commit.trim())).filter(|folder| folder.is_dir())
    }

    /// Records the commit that a branch or a tag names. Writes nothing if that is known: caches can be read-only.
    pub fn point(&self, revision: &str, commit: &str) -> Result<()> {
        if self.find(revision) != Some(self.snapshot(commit)) {
            fs::write(with_parent(self.root.join("refs").join(revision))?, commit)?;
        }
        Ok(())
    }

    /// Adds a file to a snapshot. Unless its content is here, `fill` completes a file that may hold the start of it.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        size: u64,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let lock = File::create(with_parent(self.locks.join(format!("{etag}.lock")))?)?;
        lock.lock().context("cannot lock the cache")?;
        let blob = with_parent(self.root.join("blobs").join(etag))?;
        if !blob.metadata().is_ok_and(|blob| blob.len() == size) {
            let partial = blob.with_added_extension("incomplete");
            // Windows cannot shorten a file that is open for appending.
            let handle = File::options().read(true).write(true).create(true).truncate(false).open(&partial)?;
            fill(&handle)?;
            handle.sync_data()?;
            fs::rename(partial, &blob)?;
        }
        let link = with_parent(self.snapshot(commit).join(file))?;
        let target = format!("{}blobs/{etag}", "../".repeat(2 + file.matches('/').count()));
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(target, &link);
        #[cfg(not(unix))]
        let linked = fs::hard_link(link.with_file_name(target), &link);
        match linked {
            // Another process got there first, or the link outlived a blob that is now back.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            other => other.with_context(|| format!("cannot create {}", link.display())),
        }
    }
}

/// Creates the folder that is to hold `path`.
fn with_parent(path: PathBuf) -> Result<PathBuf> {
    let parent = path.parent().unwrap_or(&path);
    fs::create_dir_all(parent).with_context(|| {
        format!("cannot create {}; choose another cache with --download-dir or HF_HOME", parent.display())
    })?;
    Ok(path)
}
