//! Turns a rhai script into a [`Policy`]. The script runs once, at load, over symbols that record what is done to them.

mod functions;
mod trace;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokmill_program::Attention;
use tokmill_program::sparse::Policy;

const MOST_BYTES: usize = 64 << 10;

macro_rules! built_in {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../policies/", $name, ".rhai")))),*] };
}

/// Each one's name and text.
pub const BUILT_IN: &[(&str, &str)] = built_in![
    "centroid",
    "softmax-centroid",
    "quest",
    "quest-subpage",
    "centroid-subpage",
    "quest-masked",
    "centroid-value-norm",
    "running-average"
];

#[derive(Clone, Debug)]
pub struct Script {
    /// What requests call it.
    pub name: String,
    /// What errors call it.
    pub file: String,
    pub text: String,
}

impl Script {
    /// A built-in policy, or else a file, which is named for its stem.
    pub fn find(name_or_file: &str) -> Result<Self> {
        if let Some((name, text)) = BUILT_IN.iter().find(|(name, _)| *name == name_or_file) {
            return Ok(Self { name: name.to_string(), file: format!("{name}.rhai"), text: text.to_string() });
        }
        let mut bytes = Vec::new();
        let read = File::open(name_or_file).and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.with_context(|| {
            let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
            format!("the sparse policy {name_or_file:?} is not built in ({}), and cannot be read", names.join(", "))
        })?;
        ensure!(bytes.len() <= MOST_BYTES, "{name_or_file} is longer than a policy's limit of {MOST_BYTES} bytes");
        let text = String::from_utf8(bytes).with_context(|| format!("{name_or_file} must be saved as UTF-8"))?;
        let name = Path::new(name_or_file).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, file: name_or_file.into(), text: text.trim_start_matches('\u{feff}').into() })
    }

    /// For this shape of attention, and rows of up to `context` tokens.
    pub fn trace(&self, shape: &Attention, context: usize) -> Result<Policy> {
        trace::trace(self, shape, context)
    }
}
