//! The modules that `adapter_config.json` selects. PEFT ignores a tensor for any other.

use anyhow::{Context, Result};
use fancy_regex::Regex;
use serde_json::Value;

use crate::files::Json;
use crate::layers::Role;

pub struct Selection {
    targets: Modules,
    excluded: Modules,
    /// `layers_to_transform`, and what finds a module's layer.
    layers: Vec<usize>,
    layer_finders: Vec<Regex>,
    /// PEFT then gives the head the embedding's update, and saves that under both names.
    is_tied: bool,
}

enum Modules {
    AllLinear,
    /// Of whole names. Those that trainers write often have a look-ahead.
    Pattern(Regex),
    /// Whole names, or their last parts.
    Names(Vec<String>),
}

fn regex(pattern: &str, json: &Json, key: &str) -> Result<Regex> {
    Regex::new(pattern).with_context(|| format!("{} is not a supported regular expression", json.name(key)))
}

/// A field that may have one value in place of a list.
fn one_or_more<T: serde::de::DeserializeOwned>(json: &Json, key: &str) -> Result<Vec<T>> {
    if let Some(Value::Array(_)) = json.get(key)? { json.require(key) } else { Ok(Vec::from_iter(json.get(key)?)) }
}

pub fn has_ending(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

impl Modules {
    fn read(json: &Json, key: &str) -> Result<Self> {
        Ok(match json.get(key)? {
            Some(Value::String(text)) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Some(Value::String(pattern)) => Self::Pattern(regex(&format!("^(?:{pattern})$"), json, key)?),
            _ => Self::Names(json.get(key)?.unwrap_or_default()),
        })
    }

    fn has(&self, module: &str, role: Role) -> Result<bool> {
        Ok(match self {
            Self::AllLinear => !matches!(role, Role::Table | Role::Head),
            Self::Pattern(pattern) => pattern.is_match(module)?,
            Self::Names(names) => names.iter().any(|name| has_ending(module, name)),
        })
    }
}

impl Selection {
    pub fn read(json: &Json) -> Result<Self> {
        let key = "layers_pattern";
        let mut lists: Vec<String> = one_or_more(json, key)?;
        lists.retain(|list| !list.is_empty());
        if lists.is_empty() {
            lists.push("[^.]*".into());
        }
        let finder = |list: &String| regex(&format!(r"^(?:.*?\.)??(?:{list})\.(?P<layer>\d+)\."), json, key);
        Ok(Self {
            targets: Modules::read(json, "target_modules")?,
            excluded: Modules::read(json, "exclude_modules")?,
            layers: one_or_more(json, "layers_to_transform")?,
            layer_finders: lists.iter().map(finder).collect::<Result<_>>()?,
            is_tied: json.flag("ensure_weight_tying")?,
        })
    }

    /// The key that leaves a module out, if one does. `aliases` are its names in other versions of transformers.
    pub fn left_out_by(&self, module: &str, aliases: &[String], role: Role) -> Result<Option<&'static str>> {
        if self.excluded.has(module, role)? {
            return Ok(Some("exclude_modules"));
        }
        let mut is_targeted = self.targets.has(module, role)?;
        for alias in aliases {
            is_targeted = is_targeted || self.targets.has(alias, role)?;
        }
        if !is_targeted {
            let follows_the_other = self.is_tied && matches!(role, Role::Table | Role::Head);
            return Ok((!follows_the_other).then_some("target_modules"));
        }
        // A whole name counts in any layer.
        let is_by_ending = matches!(&self.targets, Modules::Names(names) if names.iter().all(|name| name != module));
        let is_limited = is_by_ending && !self.layers.is_empty();
        let is_in_layers = !is_limited || self.layer_of(module)?.is_some_and(|layer| self.layers.contains(&layer));
        Ok((!is_in_layers).then_some("layers_to_transform"))
    }

    fn layer_of(&self, module: &str) -> Result<Option<usize>> {
        for finder in &self.layer_finders {
            if let Some(found) = finder.captures(module)? {
                return Ok(found["layer"].parse().ok());
            }
        }
        Ok(None)
    }
}
