//! The tensors of a checkpoint's safetensors or GGUF files, mapped into memory and handed out as [`Weight`]s.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, SafeTensors};
use tokmill_gguf::Part;
use tokmill_program::{Format, Weight};

use crate::fp8::{SCALE_SUFFIXES, Scales};
use crate::gguf::layout::{self, Layout};
use crate::json::Json;
use crate::mapped::Mapped;

const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// Which of a checkpoint's `files` hold its weights. If the index is among them, it must be in `folder`.
pub fn weight_files(folder: &Path, files: &[String]) -> Result<BTreeSet<String>> {
    let has = |name: &str| files.iter().any(|file| file == name);
    let plain = files.iter().filter(|file| file.ends_with(".safetensors") && !file.contains(['/', '\\']));
    let present: BTreeSet<String> = plain.cloned().collect();
    ensure!(
        !present.is_empty(),
        "there are no .safetensors files; name a GGUF file itself, and convert other formats with transformers' `save_pretrained`"
    );
    if has(SINGLE) {
        return Ok([SINGLE.into()].into());
    }
    if !has(INDEX) {
        return Ok(present);
    }
    let places: BTreeMap<String, String> = Json::read(&folder.join(INDEX))?.require("weight_map")?;
    let shards: BTreeSet<String> = places.into_values().collect();
    match shards.difference(&present).next() {
        Some(shard) => bail!("{shard} is missing, though {INDEX} lists it"),
        None => Ok(shards),
    }
}

struct Tensor {
    file: Arc<str>,
    map: Arc<Mapped>,
    offset: usize,
    /// Or the type of one that cannot be read by itself.
    format: Result<Format, Dtype>,
    shape: Vec<usize>,
    used: Cell<bool>,
}

/// A file's name and size, and when it was written.
pub type FileStamp = (Arc<str>, u64, SystemTime);

pub struct Tensors {
    by_name: HashMap<String, Tensor>,
    fp8_block: Option<[usize; 2]>,
    gguf: Option<Layout>,
    pub files: Vec<FileStamp>,
}

impl Tensors {
    pub fn open(folder: &Path, fp8_block: Option<[usize; 2]>) -> Result<Self> {
        let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut tensors = Self { by_name: HashMap::new(), fp8_block, gguf: None, files: Vec::new() };
        for file in weight_files(folder, &names.collect::<Result<Vec<_>>>()?)? {
            tensors.add(folder, file.as_str().into()).with_context(|| format!("cannot read {file}"))?;
        }
        Ok(tensors)
    }

    pub fn of_gguf(parts: &[Part], layout: Layout) -> Result<Self> {
        let mut tensors = Self { by_name: HashMap::new(), fp8_block: None, gguf: Some(layout), files: Vec::new() };
        for part in parts {
            let file: Arc<str> = part.name.as_str().into();
            let map = tensors.map(&file, &part.file)?;
            for tokmill_gguf::Tensor { name, shape, format, offset } in &part.header.tensors {
                let (offset, format, shape) = (*offset as usize, Ok(format.clone()), shape.clone());
                let tensor = Tensor { file: file.clone(), map: map.clone(), offset, format, shape, used: false.into() };
                ensure!(tensors.by_name.insert(name.clone(), tensor).is_none(), "it has the tensor {name} twice");
            }
        }
        Ok(tensors)
    }

    fn map(&mut self, file: &Arc<str>, handle: &File) -> Result<Arc<Mapped>> {
        self.files.push((file.clone(), handle.metadata()?.len(), handle.metadata()?.modified()?));
        Ok(Arc::new(Mapped::new(handle)?))
    }

    fn add(&mut self, folder: &Path, file: Arc<str>) -> Result<()> {
        let map = self.map(&file, &File::open(folder.join(&*file))?)?;
        ensure!(!map.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
        let (header, metadata) =
            SafeTensors::read_metadata(&map).context("it is damaged or cut short; download or copy it again")?;
        for (name, info) in metadata.tensors() {
            let offset = size_of::<u64>() + header + info.data_offsets.0;
            let format = match info.dtype {
                Dtype::BF16 => Ok(Format::Bf16),
                Dtype::F16 => Ok(Format::F16),
                Dtype::F32 => Ok(Format::F32),
                other => Err(other),
            };
            let shape = info.shape.clone();
            let tensor = Tensor { file: file.clone(), map: map.clone(), offset, format, shape, used: false.into() };
            if let Some(other) = self.by_name.insert(name.clone(), tensor) {
                bail!("the tensor {name} is in {} too; remove the file that does not belong", other.file);
            }
        }
        Ok(())
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// Families ask for a tensor by transformers' name.
    fn stored_name(&self, name: &str) -> String {
        if self.is_gguf() { layout::name(name) } else { name.into() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(&self.stored_name(name))
    }

    /// Those that no one has asked for.
    pub fn unused(&self) -> BTreeSet<String> {
        self.by_name.iter().filter(|(_, tensor)| !tensor.used.get()).map(|(name, _)| name.clone()).collect()
    }

    /// A vector or a matrix.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let weight = self.slices(name, shape, 1)?.remove(0);
        Ok(if let Some(layout) = self.gguf { layout.restore(weight) } else { weight })
    }

    /// Each matrix of a tensor, cut into `runs` equal runs of rows.
    pub fn slices(&self, name: &str, shape: &[usize], runs: usize) -> Result<Vec<Weight>> {
        let name = &self.stored_name(name);
        let tensor = self.take(name, shape)?;
        let mut stack = [1; 3];
        stack[3 - shape.len()..].copy_from_slice(shape);
        let [count, rows, cols] = [stack[0], stack[1] / runs, stack[2]];
        let scales = (tensor.format == Err(Dtype::F8_E4M3)).then(|| self.scales(name, stack)).transpose()?;
        let slice = |index: usize| {
            let format = match &scales {
                Some(scales) => Format::Fp8(scales.of(index / runs, index % runs, rows, runs)),
                None => tensor.format(name)?,
            };
            let name = if count * runs == 1 { name.into() } else { format!("{name}[{index}]") };
            let offset = tensor.offset + index * rows * format.bytes(cols);
            Ok(Weight::new(&name, [rows, cols], format, tensor.map.clone(), offset))
        };
        (0..count * runs).map(slice).collect()
    }

    /// A tensor of any rank, with a row for each index of its first axis.
    pub fn flat(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let (tensor, size) = (self.take(name, shape)?, [shape[0], shape[1..].iter().product()]);
        Ok(Weight::new(name, size, tensor.format(name)?, tensor.map.clone(), tensor.offset))
    }

    fn take(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.by_name.get(name).with_context(|| format!("the tensor {name} is missing"))?;
        ensure!(
            tensor.shape == shape,
            "the tensor {name} in {} has shape {:?}, but the config implies {shape:?}",
            tensor.file,
            tensor.shape
        );
        tensor.used.set(true);
        Ok(tensor)
    }

    fn scales(&self, weight: &str, stack: [usize; 3]) -> Result<Scales> {
        let names = SCALE_SUFFIXES.map(|suffix| format!("{weight}{suffix}"));
        let Some((name, tensor)) = names.iter().find_map(|name| self.by_name.get_key_value(name)) else {
            bail!("the tensor {weight} is FP8, but its scales ({}) are missing", names.join(" or "));
        };
        let shape = [1, tensor.shape.iter().product()];
        let values = Weight::new(name, shape, tensor.format(name)?, tensor.map.clone(), tensor.offset).row(0);
        Scales::new(values, &tensor.shape, stack, self.fp8_block)
            .with_context(|| format!("cannot use the tensor {name} in {}", tensor.file))
    }
}

impl Tensor {
    fn format(&self, name: &str) -> Result<Format> {
        match &self.format {
            Ok(format) => Ok(format.clone()),
            Err(other) => bail!(
                "the tensor {name} in {} is {other}; supported are BF16, F16, F32, and F8_E4M3 with scales in those",
                self.file
            ),
        }
    }
}
