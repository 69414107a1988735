//! What is remembered of a checkpoint that is being served, so that new weights can be checked against it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use tokmill_program::{ExpertActivation, Format, Head, Op, Program, Value, Weight};

use crate::adapter::BaseModel;
use crate::families::Architecture;
use crate::files::{self, FileStamp};
use crate::gguf;
use crate::heads::{self, HeadMethod, TargetModel};
use crate::layers::{Builder, Target};
use crate::tensors::{LentTensor, Tensors, WeightSource};

/// Enough for several saves of the largest models.
const REMEMBERED_FILES: usize = 1024;

/// It maps no file, so its files can be deleted.
#[derive(Clone)]
pub struct Checkpoint {
    /// A folder, or a GGUF file. Lent weights keep that of the ones before them.
    path: PathBuf,
    is_lent: bool,
    architecture: Arc<Architecture>,
    /// Each op's first tensor, and all else about the op but its tensors' names and values.
    outline: Vec<(String, String)>,
    constants: Vec<(String, f32)>,
    targets: Arc<[Target]>,
    /// The residual stream at each layer, which a draft head may read.
    streams: Vec<Value>,
    has_mtp: bool,
    /// The head and the embedding are one weight.
    is_tied: bool,
    files: Vec<FileStamp>,
    /// The files of the weights that were served before, newest first. A trainer may save to a few folders in turn.
    earlier_files: Vec<FileStamp>,
}

impl Checkpoint {
    /// `served` is the checkpoint that this one is to replace.
    pub(crate) fn new(
        path: &Path,
        architecture: Arc<Architecture>,
        tensors: Tensors,
        served: Option<&Self>,
    ) -> Result<(Self, Program)> {
        let Architecture { family, config, .. } = &*architecture;
        let mut builder = Builder::new(config, &tensors);
        builder.keeps_head_apart = served.is_some_and(|served| !served.is_tied);
        (family.build)(config, &mut builder)?;
        let is_tied = builder.is_tied();
        let constants = std::mem::take(&mut builder.constants);
        let targets = std::mem::take(&mut builder.targets).into();
        let streams = std::mem::take(&mut builder.streams);
        let has_mtp = heads::has_mtp(&architecture, &builder);
        let program = builder.finish();
        tensors.check(|name| config.tensors.is_outside_decoder(name))?;
        let earlier_files = served.into_iter().flat_map(Self::known_files).take(REMEMBERED_FILES).cloned().collect();
        let first = Self::of_program(path, architecture, &program, tensors.files);
        Ok((Self { constants, targets, streams, has_mtp, is_tied, earlier_files, ..first }, program))
    }

    /// Of a program that has been built from `files`.
    pub(crate) fn of_program(
        path: &Path,
        architecture: Arc<Architecture>,
        program: &Program,
        files: Vec<FileStamp>,
    ) -> Self {
        let outline = program.ops().iter().map(outline).collect();
        Self {
            path: path.into(),
            is_lent: false,
            architecture,
            outline,
            constants: Vec::new(),
            targets: Arc::default(),
            streams: Vec::new(),
            has_mtp: false,
            is_tied: false,
            files,
            earlier_files: Vec::new(),
        }
    }

    fn known_files(&self) -> impl Iterator<Item = &FileStamp> {
        self.files.iter().chain(&self.earlier_files)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where its weights can be read again, unless they were lent.
    pub fn source(&self) -> Option<WeightSource> {
        (!self.is_lent).then(|| WeightSource::Path(self.path.clone()))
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
            if let Format::Groups(groups) = &weight.format {
                let order = bytemuck::cast_slice(groups.order.as_deref().unwrap_or_default());
                hasher.update(&groups.scales).update(&groups.zero_points).update(&groups.factors).update(order);
            }
            *hasher.update(format!("{:?}", weight.format).as_bytes()).update_rayon(weight.bytes()).finalize().as_bytes()
        };
        let mut all = blake3::Hasher::new();
        self.outline.iter().for_each(|(_, op)| _ = all.update(op.as_bytes()));
        all.update(weights.par_iter().map(hash).collect::<Vec<_>>().as_flattened()).finalize().to_hex()[..32].into()
    }

    /// What reads adapters for `program`, which came with this.
    pub fn base_model(&self, program: &Program) -> BaseModel {
        BaseModel::new(&self.architecture.config.tensors, &self.targets, program)
    }

    pub fn has_mtp(&self) -> bool {
        self.has_mtp
    }

    /// Its own draft head, for `program`, which came with this.
    pub fn mtp(&self, program: &Program) -> Result<Head> {
        ensure!(!self.path.is_file(), "an MTP layer is read from safetensors, and not from a GGUF file");
        let tensors = Tensors::open(&self.path, self.architecture.config.quantization.as_ref())?;
        heads::read_mtp(&self.architecture, &tensors, &self.target_model(program))
    }

    /// The same for the head in a folder. It must be of `method`, if that is given.
    pub fn head(&self, program: &Program, folder: &Path, method: Option<HeadMethod>) -> Result<Head> {
        heads::read(folder, method, &self.target_model(program))
    }

    fn target_model<'a>(&'a self, program: &'a Program) -> TargetModel<'a> {
        TargetModel { config: &self.architecture.config, program, streams: &self.streams }
    }

    /// Other weights for the same model. A folder of them needs no `config.json`.
    pub fn successor(&self, path: &Path) -> Result<(Self, Program)> {
        let read = || {
            let (architecture, tensors) = if path.is_file() {
                gguf::open(path).map(|(architecture, tensors, _)| (architecture.into(), tensors))?
            } else {
                let has_config = path.join("config.json").exists();
                let architecture = if has_config {
                    Architecture::read(path, &self.architecture.overrides)?.into()
                } else {
                    self.architecture.clone()
                };
                let tensors = Tensors::open(path, architecture.config.quantization.as_ref())?;
                (architecture, tensors)
            };
            let (new, program) = Self::new(path, architecture, tensors, Some(self))?;
            self.check(&new).map(|()| (new, program))
        };
        read().with_context(|| format!("cannot take the weights in {}", path.display()))
    }

    /// The same from a trainer's tensors. An MTP layer among them is not read.
    pub fn lent_successor(&self, lent: &[LentTensor]) -> Result<(Self, Program)> {
        let tensors = Tensors::of_lent(lent, self.architecture.config.quantization.as_ref())?;
        let (new, program) = Self::new(&self.path, self.architecture.clone(), tensors, Some(self))?;
        self.check(&new)?;
        Ok((Self { is_lent: true, has_mtp: false, ..new }, program))
    }

    fn check(&self, new: &Self) -> Result<()> {
        let names = new.architecture.config.tensors;
        let layers = [new, self].map(|checkpoint| checkpoint.architecture.config.layers);
        ensure!(layers[0] == layers[1], "they have {} layers, and the served model has {}", layers[0], layers[1]);
        if let Some(((name, got), (_, wanted))) = new.constants.iter().zip(&self.constants).find(|(a, b)| a.1 != b.1) {
            bail!(
                "their {name} is {got}, but the served model's is {wanted} and cannot change; start a new server on them"
            );
        }
        if let Some(((name, got), (_, wanted))) = new.outline.iter().zip(&self.outline).find(|(a, b)| a.1 != b.1) {
            bail!("they are another model's: where the served one has {wanted:.200}, they have {got:.200}{name}");
        }
        ensure!(
            new.is_tied == self.is_tied,
            "the served model's head is its embedding (tie_word_embeddings), but theirs is a tensor of its own, {}; \
             start a new server on them",
            names.heads[0]
        );
        // A save over an earlier one that is still going on, or that broke off, has only some new shards.
        let (kept, written): (Vec<_>, Vec<_>) =
            new.files.iter().partition(|file| self.known_files().any(|known| known == *file));
        if let Some((kept, written)) = kept.first().zip(written.first()) {
            bail!(
                "{} is new, but {} is still that of weights that were served, so the files mix two saves; write all of them",
                written.path.display(),
                kept.path.display()
            );
        }
        Ok(())
    }
}

/// For when a platform has copied a program's weights, which are of no use if someone wrote to their files meanwhile.
pub fn check_unchanged(program: &Program) -> Result<()> {
    files::check_unchanged(program.ops().iter().flat_map(Op::weights).map(|weight| &**weight.storage()))
}

fn outline(op: &Op) -> (String, String) {
    let weights = op.weights();
    let Some(first) = weights.first() else { return (String::new(), format!("{op:?}")) };
    let shapes: Vec<_> = weights.iter().map(|weight| [weight.rows, weight.cols]).collect();
    let settings = match op {
        Op::Norm { eps, .. } => format!(" with eps {eps}"),
        Op::Attention { shape, .. } => format!(" with {shape:?}"),
        Op::Experts { activation, .. } if *activation != ExpertActivation::SWIGLU => format!(" with {activation:?}"),
        Op::Route { top_k, normalize, router, .. } => {
            format!(" with {:?}", (top_k, normalize, router.scoring, router.groups))
        }
        Op::GatedDelta { rule, .. } | Op::Mamba { rule, .. } => format!(" with {:?}", rule.shape),
        _ => String::new(),
    };
    (format!(" ({})", first.name), format!("{} {shapes:?}{settings}", op.name()))
}
