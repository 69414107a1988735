//! What is remembered of a checkpoint that is being served, so that new weights can be checked against it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use tokmill_program::{Op, Program, Weight};

use crate::builder::Builder;
use crate::config::Config;
use crate::gguf;
use crate::tensors::{FileStamp, Tensors};

/// It maps no file, so its files can be deleted.
#[derive(Clone)]
pub struct Checkpoint {
    /// A folder, or a GGUF file.
    path: PathBuf,
    config: Arc<Config>,
    /// Each op's first tensor, and all else about the op but its tensors' names and values.
    outline: Vec<(String, String)>,
    unused: BTreeSet<String>,
    files: Vec<FileStamp>,
}

impl Checkpoint {
    pub(crate) fn new(path: &Path, config: Arc<Config>, tensors: Tensors) -> Result<(Self, Program)> {
        let mut builder = Builder::new(&config, &tensors);
        (config.family.build)(&config, &mut builder)?;
        let program = builder.finish();
        let (outline, unused) = (program.ops().iter().map(outline).collect(), tensors.unused());
        // A converter keeps only what the model computes with.
        if let Some(name) = unused.first().filter(|_| tensors.is_gguf()) {
            bail!("the tensor {name} has no place in a model of this family and size");
        }
        Ok((Self { path: path.into(), config, outline, unused, files: tensors.files }, program))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// As far as their sizes and times tell.
    pub fn has_same_files(&self, other: &Self) -> bool {
        self.files == other.files
    }

    /// A hash of all that `program`, which came with this, computes: its ops and every byte of its weights.
    pub fn digest(&self, program: &Program) -> String {
        let weights: Vec<_> = program.ops().iter().flat_map(Op::weights).collect();
        let hash = |weight: &&Weight| {
            let mut hasher = blake3::Hasher::new();
            *hasher.update(format!("{:?}", weight.format).as_bytes()).update_rayon(weight.bytes()).finalize().as_bytes()
        };
        let mut all = blake3::Hasher::new();
        self.outline.iter().for_each(|(_, op)| _ = all.update(op.as_bytes()));
        all.update(weights.par_iter().map(hash).collect::<Vec<_>>().as_flattened()).finalize().to_hex()[..32].into()
    }

    /// Other weights for the same model. A folder of them needs no `config.json`.
    pub fn successor(&self, path: &Path) -> Result<(Self, Program)> {
        let read = || {
            let (config, tensors) = if path.is_file() {
                gguf::open(path).map(|(config, tensors, _)| (config.into(), tensors))?
            } else {
                let has_config = path.join("config.json").exists();
                let config = if has_config { Config::read(path)?.into() } else { self.config.clone() };
                Tensors::open(path, config.fp8_block).map(|tensors| (config, tensors))?
            };
            let (new, program) = Self::new(path, config, tensors)?;
            self.check(&new).map(|()| (new, program))
        };
        read().with_context(|| format!("cannot take the weights in {}", path.display()))
    }

    fn check(&self, new: &Self) -> Result<()> {
        let layers = [new.config.layers, self.config.layers];
        ensure!(layers[0] == layers[1], "they have {} layers, and the served model has {}", layers[0], layers[1]);
        if let Some(((name, got), (_, wanted))) = new.outline.iter().zip(&self.outline).find(|(a, b)| a.1 != b.1) {
            bail!("they are another model's: where the served one has {wanted:.200}, they have {got:.200}{name}");
        }
        ensure!(new.config.tied == self.config.tied, "tie_word_embeddings differs from the served model's");
        // Trainers often save a tied head, and quantisers scales of their own.
        let is_harmless = |name: &&String| *name == "lm_head.weight" || name.contains("scale");
        match new.unused.difference(&self.unused).find(|name| !is_harmless(name)) {
            Some(name) => bail!("the tensor {name} is no part of the served model"),
            None => Ok(()),
        }
    }
}

fn outline(op: &Op) -> (String, String) {
    let weights = op.weights();
    let Some(first) = weights.first() else { return (String::new(), format!("{op:?}")) };
    let shapes: Vec<_> = weights.iter().map(|weight| [weight.rows, weight.cols]).collect();
    let settings = if let Op::Norm { eps, .. } = op { format!(" with eps {eps}") } else { String::new() };
    (format!(" ({})", first.name), format!("{} {shapes:?}{settings}", op.name()))
}
