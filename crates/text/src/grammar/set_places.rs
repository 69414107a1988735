//! Finds the sets in a grammar's schemas, and the text that a reply has just before each.
//!
//! A set is known by the name of the property that holds it, which stands before its `[` in every format.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::keywords::{SetItems, set_items};
use super::spec::{Constraint, Grammar};
use crate::formats::{Body, KEY_TAGS, VALUE_TAGS};

pub const MAX_OPENER_BYTES: usize = 256;

/// Each set's items, by the text before its `[`, without whitespace. An empty text is the start of the reply.
pub type Openers = HashMap<Vec<u8>, Arc<SetItems>>;

/// It refuses a set that could not be told from another list.
pub fn openers(grammar: &Grammar) -> Result<Openers> {
    let mut lists = Lists::default();
    match grammar.answer.as_deref() {
        Some(Constraint::Json(schema)) => lists.add_root(&parsed(schema), Place::Start)?,
        Some(Constraint::StructuralTag(tag)) => lists.add_tag(&parsed(tag))?,
        _ => {}
    }
    if let Some(calls) = &grammar.calls {
        for tool in calls.tools.iter().filter(|tool| tool.strict || !calls.among_text) {
            lists.add_root(&tool.parameters, Place::Other)?;
        }
    }

    let mut openers = Openers::new();
    for (place, kinds) in lists.0 {
        let Some(items) = kinds.iter().flatten().next().cloned().map(Arc::new) else { continue };
        let name = if let Place::Property(name) = &place { name } else { "the reply" };
        ensure!(
            kinds.iter().all(|other| other.as_ref() == Some(&items)),
            "{name:.64} is a list with uniqueItems in one place and another list elsewhere; rename one"
        );
        let parameter = match grammar.calls.as_ref().map(|calls| calls.format.body) {
            Some(Body::Tagged) => Some(format!("<parameter={name}>")),
            Some(Body::Keyed { .. }) => Some([KEY_TAGS[0], name, KEY_TAGS[1], VALUE_TAGS[0]].concat()),
            Some(Body::BareKeys) => Some(format!("{name}:")),
            Some(Body::Python) => Some(format!("{name}=")),
            _ => None,
        };
        let texts = match place {
            Place::Start => vec![String::new()],
            _ => parameter.into_iter().chain([format!("{}:", Value::from(name))]).collect(),
        };
        for text in texts {
            ensure!(text.len() <= MAX_OPENER_BYTES, "the name {name:.64} is too long for a list with uniqueItems");
            openers.insert(text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect(), items.clone());
        }
    }
    Ok(openers)
}

/// A constraint may be the text of its JSON.
fn parsed(constraint: &Value) -> Value {
    constraint.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| constraint.clone())
}

/// Where a value stands in a reply.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Start,
    Property(String),
    Other,
}

/// The lists in a grammar's schemas, by place. One that is not a set has no items here.
#[derive(Default)]
struct Lists(BTreeMap<Place, Vec<Option<SetItems>>>);

impl Lists {
    fn add_tag(&mut self, tag: &Value) -> Result<()> {
        tag.as_array().into_iter().flatten().try_for_each(|part| self.add_tag(part))?;
        tag.as_object().into_iter().flatten().try_for_each(|(key, member)| match key.as_str() {
            "schema" | "json_schema" => self.add_root(member, Place::Other),
            _ => self.add_tag(member),
        })
    }

    fn add_root(&mut self, root: &Value, place: Place) -> Result<()> {
        let mut pending = vec![(root, place)];
        let mut followed = BTreeSet::new();
        let mut has_other_references = false;
        while let Some((schema, place)) = pending.pop() {
            pending.extend(schema.as_array().into_iter().flatten().map(|one| (one, place.clone())));
            if schema["type"] == "array" || schema.get("items").is_some() {
                let items = schema.as_object().and_then(|schema| set_items(schema, root));
                ensure!(
                    items.is_none() || place != Place::Other,
                    "uniqueItems on strings or integers is enforced only for a list that is the value of a named \
                     property, or the whole reply"
                );
                let kinds = self.0.entry(place.clone()).or_default();
                if !kinds.contains(&items) {
                    kinds.push(items);
                }
            }
            for (keyword, member) in schema.as_object().into_iter().flatten() {
                let members = || member.as_object().into_iter().flatten();
                match keyword.as_str() {
                    "properties" => pending.extend(members().map(|(name, it)| (it, Place::Property(name.clone())))),
                    "patternProperties" => pending.extend(members().map(|(_, it)| (it, Place::Other))),
                    "items" | "prefixItems" | "additionalItems" | "additionalProperties" => {
                        pending.push((member, Place::Other));
                    }
                    "anyOf" | "oneOf" | "allOf" => pending.push((member, place.clone())),
                    "$ref" if followed.insert((member.as_str(), place.clone())) => {
                        let target = member.as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
                        has_other_references |= target.is_none();
                        pending.extend(target.map(|target| (target, place.clone())));
                    }
                    _ => {}
                }
            }
        }
        ensure!(
            !has_other_references || !root.to_string().contains(r#""uniqueItems":true"#),
            "in a schema with uniqueItems, each $ref must be a plain path such as #/$defs/name"
        );
        Ok(())
    }
}
