//! What to serve.

use std::path::PathBuf;

use serde_json::{Map, Value};
use tokmill_engine::Config;
use tokmill_models::parts::{Conversion, Kind};
use tokmill_runtime::Platform;

/// One model to serve.
pub struct ModelSpec<'a> {
    /// As [`tokmill_models::resolve`] gave it.
    pub path: PathBuf,
    /// A model that takes pictures is served without its vision tower if this is [`Kind::Text`].
    pub kind: Kind,
    /// What a pooling model is to be served as.
    pub conversion: Conversion,
    /// Changes to the settings of its image processor.
    pub processor_overrides: Map<String, Value>,
    /// A voice runs on the CPU, whatever this is.
    pub platform: &'a dyn Platform,
    /// For its autoregressive stage, if it has one.
    pub engine: Config,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Of each device, for all its stages together.
    pub memory_share: f64,
    /// The largest picture that can be asked for. Unset, it is 2048x2048, or less if the platform's limits need that.
    pub max_image_pixels: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { memory_share: Config::default().memory_share, max_image_pixels: None }
    }
}
