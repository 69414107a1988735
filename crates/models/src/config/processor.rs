//! The settings that turn a picture or a sound into a model's input.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::files::Json;

/// Since transformers 5, a saved processor has them inside its own file, under the name of that `part`.
pub fn settings(folder: &Path, part: &str) -> Result<Option<Json>> {
    let read = |name: &str| Some(folder.join(name)).filter(|file| file.exists()).map(|file| Json::read(&file));
    match read("processor_config.json").transpose()?.unwrap_or_default().object(part)? {
        Some(nested) => Ok(Some(nested)),
        None => read("preprocessor_config.json").transpose(),
    }
}

/// Replaces settings with those of `--mm-processor-kwargs`. Its `size` is updated key by key, and hides the older names for that.
pub fn apply(settings: &mut Json, overrides: &Map<String, Value>) {
    let fields = settings.fields_mut();
    for (older, edge) in [("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")] {
        if overrides.get("size").is_some_and(|size| size.get(edge).is_some()) {
            fields.remove(older);
        }
    }
    for (key, value) in overrides {
        match (fields.get_mut(key), value) {
            (Some(Value::Object(own)), Value::Object(value)) => own.extend(value.clone()),
            _ => drop(fields.insert(key.clone(), value.clone())),
        }
    }
    if let Some(Value::Object(for_pictures)) = overrides.get("images_kwargs") {
        apply(settings, for_pictures);
    }
}

/// The mean and the standard deviation of each channel. `defaults` are those of the processor's class.
pub fn normalization(processor: &Json, defaults: [[f32; 3]; 2]) -> Result<[[f32; 3]; 2]> {
    processor.expect("do_normalize", true)?;
    check_rescaling(processor)?;
    Ok([processor.get("image_mean")?.unwrap_or(defaults[0]), processor.get("image_std")?.unwrap_or(defaults[1])])
}

/// Levels must be scaled to the range from 0 to 1.
pub fn check_rescaling(processor: &Json) -> Result<()> {
    processor.expect("do_rescale", true)?;
    let factor = processor.optional_positive("rescale_factor")?.unwrap_or(1.0 / 255.0);
    ensure!((255.0 * factor - 1.0).abs() < 1e-6, "{} is {factor}, but must be 1/255", processor.name("rescale_factor"));
    Ok(())
}
