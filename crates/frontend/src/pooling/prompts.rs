//! Which of a model's prompts goes before a request's texts.

use tokmill_models::parts::Inputs;

use super::query::PoolingFields;
use crate::error::{Result, invalid, require, shorten};

pub const QUERY: &[&str] = &["query"];
/// In the order in which sentence-transformers looks for them.
pub const DOCUMENT: &[&str] = &["document", "passage", "corpus"];

/// The prompt that a request names, or else the model's for the role `usual`, or without one its default. It may be empty.
pub fn choose<'a>(inputs: &'a Inputs, fields: &'a PoolingFields, usual: Option<&[&str]>) -> Result<&'a str> {
    let PoolingFields { instruction, prompt_name, input_type, .. } = fields;
    require!(
        instruction.is_none() || prompt_name.is_none(),
        "instruction",
        "instruction and prompt_name are both set; give one"
    );
    let known = || match Vec::from_iter(inputs.prompts.keys().map(String::as_str)).join(", ") {
        names if names.is_empty() => "this model has no prompts, so give the text of one as instruction".into(),
        names => format!("this model's prompts are {names}"),
    };
    let default = inputs.default_prompt.as_deref().unwrap_or_default();
    let or_default = |name: &str| inputs.prompts.get(name).map_or(default, String::as_str);
    match (instruction, prompt_name, input_type.as_deref()) {
        (Some(text), ..) => Ok(text),
        (_, Some(name), _) => {
            let unknown = || invalid("prompt_name", format!("prompt_name is {:?}, but {}", shorten(name), known()));
            inputs.prompts.get(name).map(String::as_str).ok_or_else(unknown)
        }
        (.., None) => Ok(usual.map_or(default, |role| for_role(inputs, role))),
        (.., Some(kind)) if inputs.prompts.contains_key(kind) => Ok(for_role(inputs, &[kind])),
        (.., Some("query" | "search_query")) => Ok(for_role(inputs, QUERY)),
        (.., Some("document" | "passage" | "search_document")) => Ok(for_role(inputs, DOCUMENT)),
        (.., Some("classification")) => Ok(or_default("Classification")),
        (.., Some("clustering")) => Ok(or_default("Clustering")),
        (.., Some(other)) => Err(invalid(
            "input_type",
            format!(
                "input_type is {:?}; it must be query, document, classification, clustering or a prompt's name, and {}",
                shorten(other),
                known()
            ),
        )),
    }
}

/// A query or a document never gets the default prompt, which may be made for the other. sentence-transformers saves
/// an empty `query` and `document` for a model that has other names for them.
pub fn for_role<'a>(inputs: &'a Inputs, names: &[&str]) -> &'a str {
    let found = names.iter().filter_map(|&name| inputs.prompts.get(name)).min_by_key(|text| text.is_empty());
    found.map_or("", String::as_str)
}
