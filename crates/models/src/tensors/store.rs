//! The tensors of a checkpoint's mapped safetensors or GGUF files, or those that a trainer lends, handed out as [`Weight`]s.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use half::bf16;
use safetensors::{Dtype, SafeTensors};
use tokmill_gguf::Part;
use tokmill_program::{Format, Storage, Weight};

use super::finite::{self, Stored};
use super::fp8::{SCALE_SUFFIXES, Scales};
use super::gguf_layout::GgufLayout;
use super::harmless::{is_harmless, is_neutral};
use super::lent::{LENDER, LentTensor};
use super::packed::Packed;
use super::tensor::Tensor;
use crate::config::quantization::Quantization;
use crate::files::folder::{Index, MIXED, WeightFiles};
use crate::files::{FileStamp, Mapped, check_unchanged};

/// How many tensors an error names.
const NAMED: usize = 4;

pub struct Tensors {
    /// Lent tensors have none.
    folder: Option<PathBuf>,
    by_name: BTreeMap<String, Tensor>,
    quantization: Option<Quantization>,
    gguf: Option<GgufLayout>,
    pub files: Vec<FileStamp>,
}

impl Tensors {
    fn new(folder: Option<&Path>, quantization: Option<&Quantization>, gguf: Option<GgufLayout>) -> Self {
        Self {
            folder: folder.map(PathBuf::from),
            by_name: BTreeMap::new(),
            quantization: quantization.cloned(),
            gguf,
            files: Vec::new(),
        }
    }

    pub fn open(folder: &Path, quantization: Option<&Quantization>) -> Result<Self> {
        let files = WeightFiles::of(folder)?;
        let mut tensors = Self::new(Some(folder), quantization, None);
        for file in &files.names {
            tensors.add(folder, file.as_str().into()).with_context(|| format!("cannot read {file}"))?;
        }
        if let Some(index) = &files.index {
            tensors.check_index(index)?;
        }
        Ok(tensors)
    }

    /// Those of one safetensors file.
    pub fn of_file(folder: &Path, file: &str) -> Result<Self> {
        let mut tensors = Self::new(Some(folder), None, None);
        tensors.add(folder, file.into()).with_context(|| format!("cannot read {file}"))?;
        Ok(tensors)
    }

    /// `path` is that of one of the parts.
    pub fn of_gguf(path: &Path, parts: &[Part], layout: GgufLayout) -> Result<Self> {
        let folder = &path.with_file_name("");
        let mut tensors = Self::new(Some(folder), None, Some(layout));
        for part in parts {
            let file: Arc<str> = part.name.as_str().into();
            let map = tensors.map(folder, &file, &part.file)?;
            for tokmill_gguf::Tensor { name, shape, format, offset } in &part.header.tensors {
                let start = *offset as usize;
                let bytes = start..start + format.bytes(shape.iter().product());
                let tensor = Tensor::new(&file, &map, bytes, Ok(format.clone()), shape);
                ensure!(tensors.by_name.insert(name.clone(), tensor).is_none(), "it has the tensor {name} twice");
            }
        }
        Ok(tensors)
    }

    pub fn of_lent(lent: &[LentTensor], quantization: Option<&Quantization>) -> Result<Self> {
        let mut tensors = Self::new(None, quantization, None);
        let file = LENDER.into();
        for LentTensor { name, dtype, shape, storage } in lent {
            let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            ensure!(bytes == storage.size(), "the tensor {name} has {} bytes, and needs {bytes}", storage.size());
            let tensor = Tensor::new(&file, storage, 0..bytes, format_of(*dtype), shape);
            ensure!(tensors.by_name.insert(name.clone(), tensor).is_none(), "the tensor {name} is given twice");
        }
        Ok(tensors)
    }

    fn map(&mut self, folder: &Path, file: &str, handle: &File) -> Result<Arc<dyn Storage>> {
        // One spelling for each folder. The file may be a link, which several snapshots in the hub's cache share.
        let path = folder.join(".").canonicalize()?.join(file);
        let stamp = FileStamp::new(path, &handle.metadata()?)?;
        self.files.push(stamp.clone());
        Ok(Arc::new(Mapped::new(handle, stamp)?))
    }

    fn add(&mut self, folder: &Path, file: Arc<str>) -> Result<()> {
        let map = self.map(folder, &file, &File::open(folder.join(&*file))?)?;
        let contents = (*map).as_ref();
        ensure!(!contents.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
        let (header, metadata) =
            SafeTensors::read_metadata(contents).context("it is damaged or cut short; download or copy it again")?;
        let start = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
            let tensor = Tensor::new(&file, &map, bytes, format_of(info.dtype), &info.shape);
            if let Some(other) = self.by_name.insert(name.clone(), tensor) {
                bail!("the tensor {name} is in {} too, {MIXED}", other.file);
            }
        }
        Ok(())
    }

    /// Refuses an index that was written for other shards than these.
    fn check_index(&self, index: &Index) -> Result<()> {
        for name in self.by_name.keys().chain(index.places.keys()).filter(|name| !is_harmless(name)) {
            let found = self.by_name.get(name).map(|tensor| &*tensor.file);
            match (index.places.get(name), found) {
                // Some savers index a tied head, and then leave it out.
                (Some(_), None) if name.ends_with("lm_head.weight") => {}
                (Some(listed), found) if found != Some(listed) => {
                    bail!("{} puts the tensor {name} in {listed}, where it is not, {MIXED}", index.name)
                }
                (None, Some(found)) => bail!("{} lacks the tensor {name} of {found}, {MIXED}", index.name),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// Families ask for a tensor by transformers' name.
    fn stored_name(&self, name: &str) -> String {
        self.gguf.map_or(name.into(), |layout| layout.name(name))
    }

    pub fn has(&self, name: &str) -> bool {
        let name = &self.stored_name(name);
        self.by_name.contains_key(name) || Packed::find(&self.by_name, name).is_some()
    }

    pub fn is_packed(&self, name: &str) -> bool {
        Packed::find(&self.by_name, &self.stored_name(name)).is_some()
    }

    /// Counts the tensors of a module as read.
    pub fn pass_over(&self, module: &str) {
        let weight = self.stored_name(&format!("{module}.weight"));
        let start = weight.strip_suffix("weight").unwrap_or(&weight);
        let tensors = self.by_name.range(start.to_owned()..).take_while(|(name, _)| name.starts_with(start));
        tensors.for_each(|(_, tensor)| tensor.is_unpacked.set(true));
    }

    /// Once a family has taken what it needs: refuses a tensor that is left over, and a value that is not finite.
    /// `is_elsewhere` tells the tensors of the model's other parts, which are read separately or not served.
    pub fn check(&self, is_elsewhere: impl Fn(&str) -> bool) -> Result<()> {
        let is_elsewhere = |name| is_elsewhere(name) || self.gguf.is_some_and(|layout| layout.is_of_draft_head(name));
        let mut read = Vec::new();
        let mut unread = Vec::new();
        for (name, tensor) in &self.by_name {
            if let Some(format) = tensor.read_as.get() {
                read.push(Stored {
                    name,
                    file: &tensor.file,
                    storage: &*tensor.map,
                    bytes: tensor.bytes.clone(),
                    format,
                });
            } else if !(tensor.is_unpacked.get()
                || is_elsewhere(name)
                || is_harmless(name)
                || is_neutral(name, tensor.data()))
            {
                unread.push(name.escape_debug().to_string());
            }
        }
        if let Some((first, others)) = unread.split_first() {
            let more = match others.len() {
                0 => String::new(),
                1..NAMED => format!(" (likewise {})", others.join(", ")),
                count => format!(" (likewise {} and {} more)", others[..NAMED - 1].join(", "), count + 1 - NAMED),
            };
            bail!(
                "the tensor {first} is no part of a model of this family and config{more}; without it, the answers \
                 could be another model's"
            );
        }
        check_unchanged(self.by_name.values().map(|tensor| &*tensor.map))?;
        match &self.folder {
            Some(folder) => finite::check(folder, &read),
            None => finite::check_lent(&read),
        }
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.by_name.get(&self.stored_name(name)).map(|tensor| &tensor.shape[..])
    }

    /// As they are stored.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    pub fn has_any(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.by_name.keys().any(|name| is_wanted(name))
    }

    /// A vector or a matrix.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let rows = if let [rows, _] = shape { *rows } else { 1 };
        let weight = self.slices(name, shape, &[rows])?.remove(0);
        Ok(if let Some(layout) = self.gguf { layout.restore(weight) } else { weight })
    }

    /// Each matrix of a tensor, cut into runs of so many rows. They add up to a matrix's rows.
    pub fn slices(&self, name: &str, shape: &[usize], runs: &[usize]) -> Result<Vec<Weight>> {
        let name = &self.stored_name(name);
        if let Some(packed) = Packed::find(&self.by_name, name) {
            return packed.slices(self.quantization.as_ref(), shape, runs);
        }
        let tensor = self.take(name, shape)?;
        let mut stack = [1; 3];
        stack[3 - shape.len()..].copy_from_slice(shape);
        let [count, rows, cols] = stack;
        let scales = (tensor.format == Err(Dtype::F8_E4M3)).then(|| self.scales(name, stack)).transpose()?;
        let mut slices = Vec::new();
        for matrix in 0..count {
            let mut start = 0;
            for &run in runs {
                let format = match &scales {
                    Some(scales) => Format::Fp8(scales.of(matrix, start..start + run)),
                    None => tensor.format(name)?,
                };
                let name = if count * runs.len() == 1 { name.into() } else { format!("{name}[{}]", slices.len()) };
                slices.push(tensor.read(&name, [run, cols], format, matrix * rows + start));
                start += run;
            }
        }
        Ok(slices)
    }

    /// A tensor of any rank, with a row for each index of its first axis.
    pub fn flat(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let name = &self.stored_name(name);
        let (tensor, size) = (self.take(name, shape)?, [shape[0], shape[1..].iter().product()]);
        Ok(tensor.read(name, size, tensor.format(name)?, 0))
    }

    /// A single number that limits others. It alone may be infinite, and is then the furthest that bf16 has.
    pub fn bound(&self, name: &str) -> Result<f32> {
        let tensor = self.take(name, &[])?;
        tensor.is_unpacked.set(true);
        let value = Weight::new(name, [1, 1], tensor.format(name)?, tensor.map.clone(), tensor.bytes.start).row(0)[0];
        Ok(value.clamp(bf16::MIN.into(), bf16::MAX.into()))
    }

    /// A vector of indices.
    pub fn integers(&self, name: &str, len: usize) -> Result<Vec<i64>> {
        let tensor = self.take(name, &[len])?;
        tensor.is_unpacked.set(true);
        match tensor.dtype() {
            Dtype::I64 => Ok(tensor.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()),
            Dtype::I32 => {
                Ok(tensor.data().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect())
            }
            other => bail!("the tensor {name} in {} is {other}, but must be I64 or I32", tensor.file),
        }
    }

    fn take(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.by_name.get(name).with_context(|| format!("the tensor {name} is missing"))?;
        // llama.cpp's converter drops axes of one.
        let is_squeezed = self.is_gguf() && tensor.shape.iter().eq(shape.iter().filter(|&&len| len != 1));
        if !is_squeezed {
            tensor.expect_shape(name, shape)?;
        }
        Ok(tensor)
    }

    fn scales(&self, weight: &str, stack: [usize; 3]) -> Result<Scales> {
        let names = SCALE_SUFFIXES.map(|suffix| format!("{weight}{suffix}"));
        let Some((name, tensor)) = names.iter().find_map(|name| self.by_name.get_key_value(name)) else {
            bail!("the tensor {weight} is FP8, but its scales ({}) are missing", names.join(" or "));
        };
        let shape = [1, tensor.shape.iter().product()];
        let values = tensor.read(name, shape, tensor.format(name)?, 0).row(0);
        Scales::new(values, &tensor.shape, stack, self.quantization.as_ref().and_then(|scheme| scheme.fp8_block))
            .with_context(|| format!("cannot use the tensor {name} in {}", tensor.file))
    }
}

fn format_of(dtype: Dtype) -> Result<Format, Dtype> {
    match dtype {
        Dtype::BF16 => Ok(Format::Bf16),
        Dtype::F16 => Ok(Format::F16),
        Dtype::F32 => Ok(Format::F32),
        other => Err(other),
    }
}
