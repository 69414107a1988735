//! One file for each model family, and the table that finds it.

mod bert;
mod deepseek_v3;
mod family;
mod gemma3;
mod gemma3_vision;
pub mod gemma4;
mod gemma4_vision;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod granite_moe;
mod granite_moe_hybrid;
mod idefics3;
mod lfm2;
mod llama;
mod mistral;
mod mixtral;
mod modernbert;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod qwen_vision;
mod roberta;
mod smollm3;
mod vae;
pub mod whisper;
pub mod whisper_alignment;
pub mod z_image;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::family::Family;
pub use self::family::{
    Cropping, EncoderFamily, Frame, LearnedPositions, Multimodal, PatchPositions, Processing, Tower, VisionFamily,
};
use crate::config::{Config, ConfigOverrides, quantization};
use crate::files::{Json, folder};

const FAMILIES: &[Family] = &[
    deepseek_v3::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    glm4_moe::FAMILY,
    glm4_moe_lite::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    granite_moe::FAMILY,
    granite_moe_hybrid::FAMILY,
    lfm2::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    nemotron_h::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen3_vl::FAMILY,
    qwen3_vl::MOE_FAMILY,
    smollm3::FAMILY,
    whisper::FAMILY,
];

const MULTIMODAL: &[Multimodal] = &[
    gemma3::MULTIMODAL,
    gemma4::MULTIMODAL,
    idefics3::MULTIMODAL,
    qwen3_5::MULTIMODAL,
    qwen3_5_moe::MULTIMODAL,
    qwen3_vl::MULTIMODAL,
    qwen3_vl::MOE_MULTIMODAL,
    whisper::MULTIMODAL,
];

const ENCODERS: &[EncoderFamily] = &[bert::FAMILY, modernbert::FAMILY, roberta::FAMILY, roberta::XLM_FAMILY];

/// By its `model_type`.
pub fn encoder(name: &str) -> Option<&'static EncoderFamily> {
    ENCODERS.iter().find(|family| family.name == name)
}

/// By its `model_type`.
pub fn multimodal(name: &str) -> Option<&'static Multimodal> {
    MULTIMODAL.iter().find(|model| model.name == name)
}

/// A decoder without its weights.
pub struct Architecture {
    pub family: &'static Family,
    pub config: Config,
    /// What was changed in the config. It is changed in that of new weights too.
    pub overrides: ConfigOverrides,
}

impl Architecture {
    /// Refuses whatever tokmill cannot run faithfully. It needs no weights, so it can precede their download.
    pub fn read(folder: &Path, overrides: &ConfigOverrides) -> Result<Self> {
        folder::refuse_adapters(&folder::list(folder)?)?;
        Ok(Self { overrides: overrides.clone(), ..Self::new(Self::config_in(folder, overrides)?)? })
    }

    pub fn config_in(folder: &Path, overrides: &ConfigOverrides) -> Result<Json> {
        let mut json = overrides.apply(Json::read(&folder.join("config.json"))?)?;
        quantization::add_modelopt_file(&mut json, folder)?;
        Ok(json)
    }

    pub fn new(json: Json) -> Result<Self> {
        // It names other files to read in place of the usual ones.
        json.expect("transformers_weights", ())?;
        let name: String = json.require("model_type")?;
        let (json, tensors) = match multimodal(&name) {
            Some(model) => ((model.text_config)(json)?, Some(model.tensors)),
            None => (json, None),
        };
        let family = find(&json)?;
        check_classes(&json, family)?;
        let defaults = (family.defaults)();
        let mut json = json.with_defaults(&defaults);
        (family.respell)(&mut json)?;
        let config = Config::new(json, &defaults, tensors.unwrap_or(family.tensors))?;
        Ok(Self { family, config, overrides: ConfigOverrides::default() })
    }
}

fn find(config: &Json) -> Result<&'static Family> {
    let name: String = config.require("model_type")?;
    ensure!(encoder(&name).is_none(), "{} is `{name}`, which encodes text and writes none", config.name("model_type"));
    FAMILIES.iter().find(|family| family.name == name).with_context(|| {
        let others = MULTIMODAL.iter().map(|model| model.name).chain(ENCODERS.iter().map(|family| family.name));
        let mut names: Vec<_> = FAMILIES.iter().map(|family| family.name).chain(others).collect();
        names.sort_unstable();
        names.dedup();
        format!("{} is `{name}`, but the supported families are {}", config.name("model_type"), names.join(", "))
    })
}

fn check_classes(config: &Json, family: &Family) -> Result<()> {
    // A classifier or an embedding model has the same `model_type`, and with a tied head it would load and babble.
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    ensure!(
        classes.is_empty() || classes.iter().any(|class| class.ends_with("ForCausalLM")),
        "{} is `{}`, but a model that generates text is a `...ForCausalLM`",
        config.name("architectures"),
        classes.join(", ")
    );
    // A repository's own code may compute anything, unless it is its copy of the family's class.
    let code = config.object("auto_map")?.unwrap_or_default();
    if let Some(class) = code.get::<String>("AutoModelForCausalLM")? {
        let own = format!(".{}forcausallm", family.name.replace('_', ""));
        ensure!(
            class.to_lowercase().ends_with(&own),
            "{} is `{class}`, but code in a repository is never run; remove auto_map if the model is a plain {}",
            code.name("AutoModelForCausalLM"),
            family.name
        );
    }
    Ok(())
}
