//! Reads a LoRA adapter in PEFT's format, as updates to a program's matrices.

mod base;
mod config;
mod layers;
mod selection;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use tokmill_program::{Adapter, Factor, LowRank, Site};

pub use self::base::BaseModel;
pub use self::config::AdapterConfig;
use self::layers::Stored;
use crate::files::{check_unchanged, folder};
use crate::layers::{Part, Role};
use crate::tensors::Tensors;

/// Whether this is a folder with an adapter, and no model.
pub fn is_adapter(path: &Path) -> bool {
    folder::list(path).is_ok_and(|files| folder::has_only_adapter(&files))
}

impl BaseModel {
    /// Reads the adapter in a folder, whose files may then be overwritten. None of its ranks may be above `most_rank`.
    pub fn read_adapter(&self, path: &Path, most_rank: usize) -> Result<Adapter> {
        let read = || {
            folder::require_adapter(&folder::list(path)?)?;
            let config = AdapterConfig::read(path)?;
            let tensors = Tensors::of_file(path, folder::ADAPTER_WEIGHTS)?;
            let stored = layers::find(&tensors, &config, self)?;
            let widest = stored.iter().max_by_key(|stored| stored.rank()).expect("it updates a layer");
            let (name, rank) = (widest.name, widest.rank());
            ensure!(rank <= most_rank, "{name} has rank {rank}, but --max-lora-rank is {most_rank}; raise that");
            let adapter = assemble(&stored)?;
            check_unchanged([&**widest.a.storage()])?;
            Ok(adapter)
        };
        read().with_context(|| format!("cannot use the adapter in {}", path.display()))
    }
}

fn assemble(stored: &[Stored]) -> Result<Adapter> {
    let converted: Vec<_> = stored.par_iter().map(Stored::updates).collect::<Result<_>>()?;
    let mut updates = BTreeMap::new();
    for (stored, own) in stored.iter().zip(converted) {
        for (site, update) in own {
            ensure!(updates.insert(site, update).is_none(), "{} updates a layer that another tensor does", stored.name);
        }
    }
    let hashes: Vec<_> = updates.par_iter().map(|(site, update)| hash(site, update)).collect();
    Ok(Adapter { updates, digest: blake3::hash(hashes.as_flattened()).into() })
}

fn hash(site: &Site, update: &LowRank) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    let header = [site.op.0, site.matrix, update.rank(), update.scale.to_bits() as usize];
    hasher.update(header.map(|number| (number as u64).to_le_bytes()).as_flattened());
    hasher.update(bytemuck::cast_slice(update.a.values())).update(bytemuck::cast_slice(update.b.values()));
    hasher.finalize().into()
}

impl Stored<'_> {
    fn rank(&self) -> usize {
        self.a.rows / self.experts.len()
    }

    /// Cut up and reordered as the target's weights were.
    fn updates(&self) -> Result<Vec<(Site, LowRank)>> {
        let Self { name, target, experts, a, b, scale } = self;
        let is_finite = [a, b].iter().all(|factor| factor.format.all_finite(factor.bytes()));
        ensure!(is_finite, "{name} or its B holds NaN or infinity");
        let (rank, values_of_b) = (self.rank(), b.bf16_values(0..b.rows));
        let matrices = if let Role::Experts { matrices, .. } = target.role { matrices } else { 0 };
        let mut updates = Vec::new();
        for (index, expert) in experts.clone().enumerate() {
            let stored = LowRank {
                a: Factor::of_rows(a.bf16_values(index * rank..(index + 1) * rank), a.cols),
                b: Factor::of_columns(&values_of_b, b.cols, index, experts.len()),
                scale: *scale,
            };
            // PEFT treats a table as a layer from tokens to channels.
            let whole = if target.role == Role::Table { stored.transposed() } else { stored };
            for Part { site, rows, is_transposed } in &target.parts {
                let b = rows.as_ref().map_or_else(|| whole.b.clone(), |rows| whole.b.select(rows));
                let part = LowRank { b, ..whole.clone() };
                let site = Site { matrix: site.matrix + expert * matrices, ..*site };
                updates.push((site, if *is_transposed { part.transposed() } else { part }));
            }
        }
        Ok(updates)
    }
}
