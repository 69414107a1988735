//! What a model has beside a decoder, or in place of one.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

pub use super::pooling::{Conversion, Inputs, Network, Output, Pooling, TokenRows};
pub use super::vision::Vision;
use crate::config::ConfigOverrides;
pub use crate::config::Schedule;
pub use crate::config::classes::{Classes, Squash};
pub use crate::config::modules::module_folders;
pub use crate::config::whisper_generation::{WhisperGeneration, WhisperTokens, language_code};
pub use crate::families::whisper::Whisper;
pub use crate::families::whisper_alignment::WhisperAlignment;
pub use crate::families::z_image::{Vae, ZImage};
pub use crate::families::{Cropping, Frame, LearnedPositions, PatchPositions, Processing, Tower};
use crate::families::{whisper, z_image};
use crate::files::{Json, folder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    /// Text, with pictures in.
    Vision,
    Whisper,
    /// A Piper voice.
    Voice,
    ZImage,
    /// An embedder, a reranker or a classifier.
    Pooling,
}

impl Kind {
    /// Of what [`crate::resolve`] gave. It reads no weights.
    pub fn of(path: &Path, overrides: &ConfigOverrides, conversion: Conversion) -> Result<Self> {
        if path.is_file() {
            return Ok(match conversion {
                _ if is_voice(path) => Self::Voice,
                Conversion::Auto | Conversion::Generate => Self::Text,
                _ => Self::Pooling,
            });
        }
        loading(path, folder::list(path).and_then(|files| folder::refuse_adapters(&files)))?;
        if path.join(z_image::INDEX).exists() {
            return Ok(Self::ZImage);
        }
        let config = loading(path, Json::read(&path.join("config.json")))?;
        // Whoever loads the model reports overrides that do not fit it.
        let overridden = overrides.apply(config.clone()).unwrap_or_else(|_| config.clone());
        Ok(match config.get::<String>("model_type").ok().flatten() {
            Some(name) if name == whisper::MULTIMODAL.name => Self::Whisper,
            _ if Pooling::is_in(path, &overridden, conversion) => Self::Pooling,
            Some(name) if loading(path, Vision::is_in(path, &name))? => Self::Vision,
            _ => Self::Text,
        })
    }
}

pub(crate) fn is_voice(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

pub(crate) fn loading<T>(path: &Path, read: Result<T>) -> Result<T> {
    read.with_context(|| format!("cannot load the model in {}", path.display()))
}

/// `processor_overrides` are those of `--mm-processor-kwargs`.
pub fn vision(folder: &Path, processor_overrides: &Map<String, Value>) -> Result<(Vision, Tower)> {
    loading(folder, Vision::read(folder, processor_overrides))
}

pub fn whisper(folder: &Path) -> Result<Whisper> {
    loading(folder, whisper::read(folder))
}

pub fn z_image(folder: &Path) -> Result<ZImage> {
    loading(folder, z_image::read(folder))
}
