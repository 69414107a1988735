//! Which files of a folder or a repository hold the weights, and whether they are those of one save.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::json::Json;

const EXTENSION: &str = ".safetensors";
/// What transformers and diffusers call the weights.
const STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];
pub const INDEX: &str = "model.safetensors.index.json";

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// What PEFT, MLX and diffusers call an adapter's files.
const ADAPTER_FILES: [&str; 6] = [
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    "adapter_model.bin",
    "adapters.safetensors",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
];

/// How an error about files that do not belong together ends.
pub const MIXED: &str = "so the files mix two saves; remove the stale ones, or save to an empty folder";

pub struct WeightFiles {
    pub names: BTreeSet<String>,
    pub index: Option<Index>,
    stem: &'static str,
}

pub struct Index {
    pub name: String,
    /// The file of each tensor.
    pub places: BTreeMap<String, String>,
}

/// The names in a folder, in order.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    Ok(Vec::from_iter(names.collect::<Result<BTreeSet<_>>>()?))
}

/// A model without its adapter would give other answers than its maker's.
pub fn refuse_adapters(files: &[String]) -> Result<()> {
    let found: Vec<_> = ADAPTER_FILES.into_iter().filter(|name| files.iter().any(|file| file == name)).collect();
    ensure!(
        found.is_empty(),
        "it has an adapter ({}) where a model's own weights are expected; serve the adapter from a folder of its own, \
         merge it into the weights, or serve a copy without those files if it is merged already",
        found.join(", ")
    );
    Ok(())
}

/// Whether these are the files of an adapter, and not those of a model with an adapter beside it.
pub fn has_only_adapter(files: &[String]) -> bool {
    let is_of_model = |file: &String| STEMS.iter().any(|stem| file.starts_with(stem)) && file.ends_with(EXTENSION);
    files.iter().any(|file| file == ADAPTER_CONFIG) && !files.iter().any(is_of_model)
}

pub fn require_adapter(files: &[String]) -> Result<()> {
    let has = |name: &str| files.iter().any(|file| file == name);
    ensure!(has(ADAPTER_CONFIG), "it has no {ADAPTER_CONFIG}; name what PEFT's `save_pretrained` wrote");
    ensure!(
        has(ADAPTER_WEIGHTS),
        "it has no {ADAPTER_WEIGHTS}; load and save it again with PEFT if it has adapter_model.bin, which is not read"
    );
    Ok(())
}

impl WeightFiles {
    /// Those of a folder, which must have no other weights of the same name.
    pub fn of(folder: &Path) -> Result<Self> {
        let files = list(folder)?;
        refuse_adapters(&files)?;
        let chosen = Self::choose(folder, &files)?;
        let mut others = files.iter().filter(|file| !chosen.names.contains(*file));
        if let Some(stray) = others.find(|file| is_shard(file, chosen.stem)) {
            match &chosen.index {
                Some(index) => bail!("{} does not list {stray}, {MIXED}", index.name),
                None => bail!("{stray} is beside {}{EXTENSION}, {MIXED}", chosen.stem),
            }
        }
        Ok(chosen)
    }

    /// Among `files`. If an index is one of them, it must be in `folder`.
    pub fn choose(folder: &Path, files: &[String]) -> Result<Self> {
        let plain = files.iter().filter(|file| file.ends_with(EXTENSION) && !file.contains(['/', '\\']));
        // macOS puts a hidden `._NAME` beside each file on a foreign disk.
        let present: BTreeSet<String> = plain.filter(|file| !file.starts_with('.')).cloned().collect();
        ensure!(
            !present.is_empty(),
            "there are no .safetensors files; name a GGUF file itself, and convert other formats with transformers' `save_pretrained`"
        );
        for stem in STEMS {
            let single = format!("{stem}{EXTENSION}");
            let name = format!("{single}.index.json");
            let has_single = present.contains(&single);
            if files.contains(&name) {
                let places: BTreeMap<String, String> = Json::read(&folder.join(&name))?.require("weight_map")?;
                let shards: BTreeSet<String> = places.values().cloned().collect();
                if !has_single || shards.contains(&single) {
                    if let Some(shard) = shards.difference(&present).next() {
                        bail!("{shard} is missing, though {name} lists it");
                    }
                    return Ok(Self { names: shards, index: Some(Index { name, places }), stem });
                }
                // An index with none of its shards is what transformers leaves when it saves one file over several.
                if let Some(shard) = shards.intersection(&present).next() {
                    bail!("{single} is beside {shard}, which {name} lists, {MIXED}");
                }
            }
            if has_single {
                return Ok(Self { names: [single].into(), index: None, stem });
            }
        }
        let mut counted = present.iter().filter_map(|file| Some((file, file.rsplit_once("-of-")?.1)));
        if let Some((first, count)) = counted.next()
            && let Some((other, _)) = counted.find(|(_, other)| *other != count)
        {
            bail!("{first} is beside {other}, {MIXED}");
        }
        Ok(Self { names: present, index: None, stem: STEMS[0] })
    }
}

/// Such as `model-00001-of-00002.safetensors`.
fn is_shard(file: &str, stem: &str) -> bool {
    let number = file.strip_prefix(stem).and_then(|rest| rest.strip_prefix('-'));
    file.ends_with(EXTENSION) && number.is_some_and(|number| number.starts_with(|c: char| c.is_ascii_digit()))
}
