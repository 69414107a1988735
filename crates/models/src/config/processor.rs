//! The settings that turn a picture or a sound into a model's input.

use std::path::Path;

use anyhow::Result;

use crate::files::Json;

/// Since transformers 5, a saved processor has them inside its own file, under the name of that `part`.
pub fn settings(folder: &Path, part: &str) -> Result<Option<Json>> {
    let read = |name: &str| Some(folder.join(name)).filter(|file| file.exists()).map(|file| Json::read(&file));
    match read("processor_config.json").transpose()?.unwrap_or_default().object(part)? {
        Some(nested) => Ok(Some(nested)),
        None => read("preprocessor_config.json").transpose(),
    }
}
