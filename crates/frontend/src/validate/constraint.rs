//! The three spellings of structured output, reduced to one constraint.

use tokmill_text::Constraint;

use crate::error::{Result, require};
use crate::query::{Fields, ResponseFormat, StructuredOutputs};

/// Moves the request's constraint, if it has one, out of its fields.
pub fn take(fields: &mut Fields) -> Result<Option<Constraint>> {
    let mut found = list(StructuredOutputs {
        json: fields.guided_json.take(),
        json_object: None,
        regex: fields.guided_regex.take(),
        choice: fields.guided_choice.take(),
        grammar: fields.guided_grammar.take(),
        structural_tag: fields.structural_tag.take(),
    });
    if let Some(outputs) = fields.structured_outputs.take() {
        let members = list(outputs);
        require!(
            !members.is_empty(),
            "structured_outputs",
            "structured_outputs needs one of json, json_object, regex, choice, grammar and structural_tag"
        );
        found.extend(members);
    }
    match fields.response_format.take() {
        Some(ResponseFormat::JsonSchema { json_schema }) => found.push(Constraint::Json(json_schema.schema)),
        Some(ResponseFormat::StructuralTag { structures, triggers, format }) => {
            let members = [("structures", structures), ("triggers", triggers), ("format", format)];
            let given = members.into_iter().filter_map(|(name, value)| Some((name, value?)));
            found.push(Constraint::StructuralTag(given.collect()));
        }
        // A schema beside it says which object.
        Some(ResponseFormat::JsonObject) if !matches!(found[..], [Constraint::Json(_)]) => {
            found.push(Constraint::JsonObject);
        }
        _ => {}
    }
    require!(
        found.len() <= 1,
        "structured_outputs",
        "the request has {} constraints among response_format, structured_outputs and the guided fields; give one",
        found.len()
    );
    Ok(found.pop())
}

fn list(outputs: StructuredOutputs) -> Vec<Constraint> {
    let members = [
        outputs.json.map(Constraint::Json),
        (outputs.json_object == Some(true)).then_some(Constraint::JsonObject),
        outputs.regex.map(Constraint::Regex),
        outputs.choice.map(Constraint::Choice),
        outputs.grammar.map(Constraint::Grammar),
        outputs.structural_tag.map(Constraint::StructuralTag),
    ];
    members.into_iter().flatten().collect()
}
