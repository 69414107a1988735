//! `--hf-overrides`: keys that replace those of `config.json`.

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::files::Json;

/// What a multimodal config decides at its top for its text model too.
const WHOLE_MODEL_KEYS: [&str; 5] =
    ["architectures", "model_type", "quantization_config", "tie_word_embeddings", "eos_token_id"];

/// The settings of a rope that newer configs keep inside `rope_parameters`, though they are no part of its scaling.
const ROPE_BASICS: [&str; 2] = ["rope_theta", "partial_rotary_factor"];

/// Only a text decoder has these, so at the top of a multimodal config they are meant for its `text_config`.
const POSITION_KEYS: [&str; 5] =
    ["rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor", "max_position_embeddings"];

/// As in vLLM, a value replaces the config's whole, but `text_config` is updated key by key.
#[derive(Clone, Debug, Default)]
pub struct ConfigOverrides(pub Map<String, Value>);

impl ConfigOverrides {
    /// A key that may change more of a multimodal model than its text decoder.
    pub fn key_beyond_decoder(&self) -> Option<&str> {
        self.0.keys().map(String::as_str).find(|key| *key != "text_config" && !POSITION_KEYS.contains(key))
    }

    pub(crate) fn apply(&self, mut config: Json) -> Result<Json> {
        update(config.fields_mut(), &self.0)?;
        Ok(config)
    }
}

fn update(config: &mut Map<String, Value>, overrides: &Map<String, Value>) -> Result<()> {
    let has_text_config = config.get("text_config").is_some_and(Value::is_object);
    let (for_decoder, overrides): (Map<_, _>, Map<_, _>) =
        overrides.clone().into_iter().partition(|(key, _)| has_text_config && POSITION_KEYS.contains(&key.as_str()));
    match config.get_mut("text_config") {
        Some(Value::Object(inner)) => update(inner, &for_decoder)?,
        _ => prepare_rope(config, &overrides)?,
    }
    for (key, value) in &overrides {
        if key == "text_config" {
            ensure!(has_text_config, "--hf-overrides has text_config, but the model has none; give its keys directly");
        } else {
            ensure!(
                !has_text_config || WHOLE_MODEL_KEYS.contains(&key.as_str()),
                "--hf-overrides has {key}, which would not reach this model's text decoder; put it inside text_config"
            );
        }
        match (key.as_str(), config.get_mut(key), value) {
            ("text_config", Some(Value::Object(inner)), Value::Object(value)) => update(inner, value)?,
            ("rope_parameters", Some(Value::Object(kept)), Value::Object(value)) => merge(kept, value),
            ("rope_parameters", Some(_), Value::Null) => {}
            _ => drop(config.insert(key.clone(), value.clone())),
        }
    }
    Ok(())
}

/// A rope has two spellings, and the overrides may use either. This takes out of the config whatever would hide them,
/// and leaves the rope's base where they do not name one.
fn prepare_rope(config: &mut Map<String, Value>, overrides: &Map<String, Value>) -> Result<()> {
    let replaces_scaling = overrides.contains_key("rope_scaling") || overrides.contains_key("rope_parameters");
    if replaces_scaling {
        config.remove("rope_scaling");
    }
    let Some(Value::Object(parameters)) = config.get_mut("rope_parameters") else { return Ok(()) };
    let new = overrides.get("rope_parameters").and_then(Value::as_object);
    let is_by_layer = |object: &Map<String, Value>| object.keys().any(|key| key.ends_with("_attention"));
    let clear = |rope: &mut Map<String, Value>, scaling_too: bool| {
        rope.retain(
            |key, _| if ROPE_BASICS.contains(&key.as_str()) { !overrides.contains_key(key) } else { !scaling_too },
        );
    };
    if !is_by_layer(parameters) {
        clear(parameters, replaces_scaling);
        return Ok(());
    }
    ensure!(
        new.is_none_or(is_by_layer),
        "this model has a rope for each kind of layer; in --hf-overrides, put rope_parameters' keys inside full_attention"
    );
    for (kind, rope) in parameters.iter_mut().filter_map(|(kind, rope)| Some((kind, rope.as_object_mut()?))) {
        // The older keys are for the full layers.
        if kind == "full_attention" {
            clear(rope, overrides.contains_key("rope_scaling"));
        }
        if new.is_some_and(|new| new.contains_key(kind)) {
            rope.retain(|key, _| ROPE_BASICS.contains(&key.as_str()));
        }
    }
    Ok(())
}

fn merge(target: &mut Map<String, Value>, source: &Map<String, Value>) {
    for (key, value) in source {
        match (target.get_mut(key), value) {
            (Some(Value::Object(inner)), Value::Object(value)) => merge(inner, value),
            _ => drop(target.insert(key.clone(), value.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn updated(mut config: Value, overrides: Value) -> Result<Value> {
        update(config.as_object_mut().unwrap(), overrides.as_object().unwrap()).map(|()| config)
    }

    #[test]
    fn a_new_scaling_in_either_spelling_replaces_the_old_and_keeps_the_base() {
        let yarn = json!({"type": "yarn", "factor": 4});
        let newer = json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5}});
        let older = json!({"rope_scaling": {"rope_type": "linear", "factor": 2}, "rope_theta": 5});
        assert_eq!(
            updated(newer.clone(), json!({"rope_parameters": yarn})).unwrap(),
            json!({"rope_parameters": {"type": "yarn", "factor": 4, "rope_theta": 5}})
        );
        assert_eq!(
            updated(newer, json!({"rope_scaling": null, "rope_theta": 7})).unwrap(),
            json!({"rope_parameters": {}, "rope_scaling": null, "rope_theta": 7})
        );
        assert_eq!(
            updated(older, json!({"rope_parameters": yarn})).unwrap(),
            json!({"rope_parameters": yarn, "rope_theta": 5})
        );
    }

    #[test]
    fn a_rope_at_the_top_of_a_multimodal_config_goes_to_its_decoder() {
        let config = json!({"text_config": {"rope_scaling": {"rope_type": "default"}, "rope_theta": 5}});
        let overrides = json!({"rope_scaling": {"rope_type": "yarn", "factor": 3}, "max_position_embeddings": 8});
        let mut wanted = json!({"text_config": overrides});
        wanted["text_config"]["rope_theta"] = json!(5);
        assert_eq!(updated(config, overrides).unwrap(), wanted);
    }

    #[test]
    fn a_key_that_would_not_reach_the_decoder_is_refused() {
        let by_layer = json!({"full_attention": {"rope_theta": 5}, "sliding_attention": {"rope_theta": 3}});
        let config = json!({"text_config": {"vocab_size": 9, "rope_parameters": by_layer}});
        let error = |overrides| updated(config.clone(), overrides).unwrap_err().to_string();
        assert!(error(json!({"vocab_size": 8})).contains("inside text_config"));
        assert!(error(json!({"text_config": {"rope_parameters": {"factor": 2}}})).contains("inside full_attention"));

        let overrides = json!({"text_config": {"rope_parameters": {"full_attention": {"factor": 2}}}});
        let mut wanted = config.clone();
        wanted["text_config"]["rope_parameters"]["full_attention"]["factor"] = json!(2);
        assert_eq!(updated(config, overrides).unwrap(), wanted);
    }
}
