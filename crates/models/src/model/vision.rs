//! Loads a model's vision tower, and new weights for it.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::config::{TensorNames, processor, quantization};
use crate::families::{self, Processing, Tower, VisionFamily};
use crate::files::Json;
use crate::tensors::Tensors;

/// All but the tower's weights.
pub struct Vision {
    pub processing: Processing,
    config: Json,
    family: VisionFamily,
    names: TensorNames,
}

impl Vision {
    /// Whether the model takes pictures. Fine-tunes on text are often saved without an image processor, and take none.
    pub(super) fn is_in(folder: &Path, model_type: &str) -> Result<bool> {
        let has_tower = families::multimodal(model_type).is_some_and(|model| model.vision.is_some());
        Ok(has_tower && processor::settings(folder, "image_processor")?.is_some())
    }

    /// `overrides` replace settings of the image processor.
    pub(super) fn read(folder: &Path, overrides: &Map<String, Value>) -> Result<(Self, Tower)> {
        let config = Json::read(&folder.join("config.json"))?;
        let model = families::multimodal(&config.require::<String>("model_type")?);
        let (family, names) =
            model.and_then(|model| Some((model.vision?, model.tensors))).context("it takes no pictures")?;
        let mut settings =
            processor::settings(folder, "image_processor")?.context("preprocessor_config.json is missing")?;
        processor::apply(&mut settings, overrides);
        let vision = Self { processing: (family.processing)(&config, &settings)?, config, family, names };
        let tower = vision.tower(folder)?.with_context(|| {
            format!("the vision tower ({}) is missing; add --language-model-only", names.encoder.join(", "))
        })?;
        Ok((vision, tower))
    }

    /// The tower that a folder or a GGUF file of weights has for this config, unless it leaves the tower out.
    pub fn tower(&self, path: &Path) -> Result<Option<Tower>> {
        if path.is_file() {
            return Ok(None);
        }
        let tensors = Tensors::open(path, quantization::read(&self.config)?.as_ref())?;
        if !tensors.has_any(|name| self.names.is_of_encoder(name)) {
            return Ok(None);
        }
        let tower = (self.family.tower)(&self.config, &tensors)?;
        tensors.check(|name| !self.names.is_of_encoder(name))?;
        Ok(Some(tower))
    }
}
