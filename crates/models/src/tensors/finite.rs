//! Looks for NaN and infinity in a checkpoint's tensors, on all cores.
//!
//! It reads the files into small buffers. Through their maps, the whole checkpoint would count as the process's memory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use tokmill_program::{Format, Storage};

/// The values of one read: whole blocks of any format, and few enough to stay in a core's cache.
const READ_VALUES: usize = 1 << 17;
/// The reads of one task: enough to pay for opening the file, and few enough that cores share a large tensor.
const TASK_READS: usize = 64;

pub struct Stored<'a> {
    pub name: &'a str,
    pub file: &'a str,
    pub storage: &'a dyn Storage,
    pub bytes: Range<usize>,
    pub format: &'a Format,
}

/// The error names the first tensor that has such a value.
pub fn check(folder: &Path, tensors: &[Stored]) -> Result<()> {
    let mut tasks = Vec::new();
    for tensor in tensors {
        let step = TASK_READS * tensor.format.bytes(READ_VALUES);
        let starts = tensor.bytes.clone().step_by(step);
        tasks.extend(starts.map(|start| (tensor, start..tensor.bytes.end.min(start + step))));
    }
    let failure = tasks.into_par_iter().find_map_first(|(tensor, bytes)| check_part(folder, tensor, bytes).err());
    failure.map_or(Ok(()), Err)
}

/// The same for tensors that each fill a storage, which looks at them where they are.
pub fn check_lent(tensors: &[Stored]) -> Result<()> {
    let check = |Stored { name, file, storage, format, .. }: &Stored| {
        let is_finite = storage.all_finite(format).with_context(|| format!("cannot read the tensor {name}"))?;
        ensure!(is_finite, "the tensor {name} in {file} holds NaN or infinity");
        Ok(())
    };
    tensors.par_iter().find_map_first(|tensor| check(tensor).err()).map_or(Ok(()), Err)
}

fn check_part(folder: &Path, tensor: &Stored, bytes: Range<usize>) -> Result<()> {
    let Stored { name, file, format, .. } = tensor;
    let cannot_read = || format!("cannot read {file}");
    let mut handle = File::open(folder.join(file)).with_context(cannot_read)?;
    handle.seek(SeekFrom::Start(bytes.start as u64))?;
    let step = format.bytes(READ_VALUES);
    let mut buffer = vec![0; step.min(bytes.len())];
    for start in bytes.clone().step_by(step) {
        let part = &mut buffer[..step.min(bytes.end - start)];
        handle.read_exact(part).with_context(cannot_read)?;
        ensure!(format.all_finite(part), "the tensor {name} in {file} holds NaN or infinity");
    }
    Ok(())
}
