//! Finds one of NVIDIA's libraries wherever the user has it.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libloading::Library;

pub struct Search {
    /// Where this names a file, no other is tried.
    pub variable: &'static str,
    /// The library's folder among Python's packages.
    pub package: &'static str,
    pub file: &'static str,
}

pub fn open(path: &Path) -> Option<Library> {
    // SAFETY: loading NVIDIA's libraries has no preconditions.
    unsafe { Library::new(path) }.ok()
}

impl Search {
    /// Returns its path too.
    pub fn open(&self) -> Result<(Library, PathBuf)> {
        let candidates = self.candidates();
        let found = candidates.iter().find_map(|path| Some((open(path)?, path.clone())));
        found.with_context(|| format!("could not be loaded from {candidates:?}"))
    }

    /// The Python environment that holds this executable or is active, the system's library path, and the toolkit's usual folder.
    fn candidates(&self) -> Vec<PathBuf> {
        if let Some(path) = env::var_os(self.variable) {
            return vec![path.into()];
        }
        let own = env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.to_owned()));
        let environments = own.into_iter().chain(env::var_os("VIRTUAL_ENV").map(PathBuf::from));
        let pythons = environments.filter_map(|root| root.join("lib").read_dir().ok()).flatten().flatten();
        // Debian's own Python has the second.
        let packages =
            pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)));
        let packaged = packages.map(|packages| packages.join(self.package).join(self.file));
        let others = [self.file.into(), Path::new("/usr/local/cuda/lib64").join(self.file)];
        packaged.filter(|path| path.exists()).chain(others).collect()
    }
}
