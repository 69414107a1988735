//! Which of the GGUF files in a repository or a folder is meant.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use tokmill_gguf::PartName;

/// What people take when they do not say.
const USUAL: &str = "Q4_K_M";
const EXTENSION: &str = ".gguf";

/// Whether these files are to be read as GGUF when no tag asks for that.
pub fn has_only_gguf(files: &[String]) -> bool {
    !models(files).is_empty() && !files.iter().any(|file| file.ends_with(".safetensors") && !file.contains('/'))
}

/// The files of the one model that `tag` names, in order. Without a tag, it is the only one, or else the usual one.
pub fn choose(files: &[String], tag: Option<&str>) -> Result<Vec<String>> {
    let models = models(files);
    ensure!(!models.is_empty(), "it has no GGUF files of a model; leave out the `:` and what follows it");
    let wanted = tag.unwrap_or(USUAL).to_lowercase();
    let matching = |test: &dyn Fn(&str) -> bool| -> Vec<&str> {
        models.keys().copied().filter(|stem| test(&stem.to_lowercase())).collect()
    };
    let whole = stem(&wanted).unwrap_or(&wanted);
    let mut found = matching(&|stem| stem == whole || tag.is_none() && models.len() == 1);
    if found.is_empty() {
        found = matching(&|stem| has_tag(stem, whole));
    }
    let list = |stems: Vec<&str>| stems.join(", ").escape_debug().to_string();
    let file = match (&found[..], tag) {
        ([stem], _) => models[stem],
        (_, None) => bail!("add `:` and a quantisation or a name, to choose from {}", list(matching(&|_| true))),
        ([], Some(tag)) => bail!("no file is `{tag}`; choose from {}", list(matching(&|_| true))),
        (_, Some(tag)) => bail!("several files are `{tag}`; put one of these after the `:`: {}", list(found)),
    };
    let parts = PartName::parse(file).map_or(vec![file.into()], |name| name.all().collect());
    if let Some(missing) = parts.iter().find(|part| !files.contains(part)) {
        bail!("the part {} is missing", missing.escape_debug());
    }
    if tag.is_none() {
        tracing::info!("using {}; `:` and a quantisation after the model choose another", parts[0].escape_debug());
    }
    Ok(parts)
}

/// The files in a folder and in the folders just below it, as the hub would list them.
pub fn list(folder: &Path) -> Vec<String> {
    let names = |folder: &Path| {
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
    };
    let with_inner = |name: String| {
        let inner: Vec<_> = names(&folder.join(&name)).map(|inner| format!("{name}/{inner}")).collect();
        inner.into_iter().chain([name])
    };
    names(folder).flat_map(with_inner).filter(|name| folder.join(name).is_file()).collect()
}

/// A file of each model, by its stem. Of a model that is there both whole and split, it is the whole one.
fn models(files: &[String]) -> BTreeMap<&str, &str> {
    let is_model = |file: &&String| {
        let name = file.rsplit('/').next().unwrap_or(file).to_lowercase();
        !name.contains("mmproj") && !name.starts_with('.')
    };
    let mut files: Vec<_> = files.iter().filter(is_model).collect();
    files.sort_by_key(|file| PartName::parse(file).is_none());
    files.into_iter().filter_map(|file| Some((stem(file)?, file.as_str()))).collect()
}

/// The name of a GGUF file, without its extension and its part's number.
fn stem(file: &str) -> Option<&str> {
    let (stem, extension) = file.split_at_checked(file.len().checked_sub(EXTENSION.len())?)?;
    extension.eq_ignore_ascii_case(EXTENSION).then(|| PartName::parse(file).map_or(stem, |name| name.stem))
}

/// Whether `tag` is in `stem` as a whole: F16 is not in BF16, nor Q4_K in Q4_K_M.
fn has_tag(stem: &str, tag: &str) -> bool {
    stem.match_indices(tag).any(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + tag.len()..]);
        !before.ends_with(char::is_alphanumeric) && !after.starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}
