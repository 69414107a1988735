//! Loads a model's vision tower, and new weights for it.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::config::{TensorNames, processor, quantization};
use crate::families::{self, Processing, Tower, VisionFamily};
use crate::files::Json;
use crate::tensors::{Tensors, WeightSource};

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
        let tower = vision.tower(&WeightSource::Path(folder.into()))?.with_context(|| {
            format!("the vision tower ({}) is missing; add --language-model-only", names.encoder.join(", "))
        })?;
        Ok((vision, tower))
    }

    /// The tower that these weights have for this config, unless they leave the tower out.
    pub fn tower(&self, source: &WeightSource) -> Result<Option<Tower>> {
        let quantization = quantization::read(&self.config)?;
        let tensors = match source {
            WeightSource::Path(path) if path.is_file() => return Ok(None),
            WeightSource::Path(folder) => Tensors::open(folder, quantization.as_ref())?,
            WeightSource::Lent(lent) => Tensors::of_lent(lent, quantization.as_ref())?,
        };
        if !tensors.has_any(|name| self.names.is_of_encoder(name)) {
            return Ok(None);
        }
        let tower = (self.family.tower)(&self.config, &tensors)?;
        tensors.check(|name| !self.names.is_of_encoder(name))?;
        Ok(Some(tower))
    }
}
