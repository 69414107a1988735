//! Tells a rank where its weights lie, so that it reads its own share of the checkpoint and no more.
//!
//! A program travels without its weights' bytes. The server sends a [`Source`] for each weight first.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_bytes::ByteBuf;
use tokmill_program::{Program, Storage, Weight};

use crate::messages::Source;

/// The folder with a checkpoint's files, spelled as their maps have it.
pub fn folder_of(checkpoint: &Path) -> Result<PathBuf> {
    let folder = if checkpoint.is_file() { checkpoint.parent().unwrap_or(checkpoint) } else { checkpoint };
    folder.join(".").canonicalize().with_context(|| format!("cannot find {}", checkpoint.display()))
}

/// Where another node has the server's folders. It has any other at the same path.
pub struct OtherNode(pub Vec<(PathBuf, PathBuf)>);

impl OtherNode {
    fn path(&self, file: &Path) -> PathBuf {
        let own = self.0.iter().find(|(folder, _)| file.parent() == Some(folder));
        own.zip(file.file_name()).map_or(file.into(), |((_, theirs), name)| theirs.join(name))
    }
}

/// Gives `send` the source of each of the programs' weights.
pub fn describe(
    programs: Vec<&mut Program>,
    node: Option<&OtherNode>,
    mut send: impl FnMut(Source) -> Result<()>,
) -> Result<()> {
    let mut sent = HashMap::new();
    for (index, weight) in programs.into_iter().flat_map(Program::weights_mut).enumerate() {
        send(match (weight.storage().file(), node) {
            (Some(file), None) => Source::File(file.into(), None),
            (Some(file), Some(node)) => {
                let hash = blake3::hash(weight.bytes());
                weight.evict();
                Source::File(node.path(file), Some(hash.into()))
            }
            (None, _) => match *sent.entry(std::ptr::from_ref(weight.bytes())).or_insert(index) {
                first if first == index => Source::Bytes(ByteBuf::from(weight.bytes())),
                first => Source::Earlier(first),
            },
        })?;
    }
    Ok(())
}

/// Gives the weights of programs that have arrived their bytes. Weights that shared theirs do so again.
pub fn attach(programs: Vec<&mut Program>, sources: Vec<Source>) -> Result<()> {
    let mut maps = HashMap::new();
    let mut storages: Vec<Arc<dyn Storage>> = Vec::new();
    for (weight, source) in programs.into_iter().flat_map(Program::weights_mut).zip(sources) {
        let with = |weight: &Weight, bytes| {
            Weight::new(&weight.name, [weight.rows, weight.cols], weight.format.clone(), bytes, 0)
        };
        match source {
            Source::Bytes(bytes) => *weight = with(weight, Arc::new(bytes.into_vec())),
            Source::Earlier(index) => *weight = with(weight, storages[index].clone()),
            Source::File(path, hash) => {
                let map = match maps.entry(path.clone()) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        let map = tokmill_models::map_file(&path);
                        new.insert(map.with_context(|| format!("cannot read its weights in {}", path.display()))?)
                    }
                };
                let is_same =
                    weight.attach(map.clone()) && hash.is_none_or(|hash| blake3::hash(weight.bytes()) == hash);
                ensure!(
                    is_same,
                    "its weights differ from the server's, first at {} in {}; give every node the same files",
                    weight.name,
                    path.display()
                );
                weight.evict();
            }
        }
        storages.push(weight.storage().clone());
    }
    Ok(())
}
