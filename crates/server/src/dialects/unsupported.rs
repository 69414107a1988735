//! Request fields that vLLM, OpenAI or Anthropic obey, that would change the answer, and that are not implemented.
//! To ignore them would mislead, so they are refused, unless they have a value that asks for nothing.

use serde_json::{Value, json};
use tokmill_frontend::shorten;

use crate::http::error::{ApiError, Result};
use crate::http::json::Members;

/// Whether a value asks for nothing. `null` always counts as unset.
type IsNeutral = fn(&Value) -> bool;

const NEVER: IsNeutral = |_| false;
const EMPTY: IsNeutral = |value| [json!(""), json!([]), json!({})].contains(value);
const OFF: IsNeutral = |value| *value == false || value.as_f64() == Some(0.0);

const STATELESS: &str = "send the whole conversation, or use `previous_response_id` in /v1/responses";
const OWN_TOOLS: &str = "the server runs no tools itself, so declare a function in `tools`";
const WHITESPACE: &str = "white space in JSON is bounded already; for an exact layout, use a regex or a grammar";
const OWN_PICTURES: &str = "the model's own processor settings apply, so scale a picture before sending it";
const NAME_ADAPTER: &str = "give the adapter's name in `model`";
const SHORTEN: &str = "shorten the conversation in the client";

/// Each field's path, in which `*` is every item of a list; its neutral values; and what to do instead.
const FIELDS: &[(&str, IsNeutral, &str)] = &[
    // vLLM's
    ("chat_template", NEVER, "start the server with --chat-template"),
    ("logits_processors", EMPTY, "use `logit_bias` or `structured_outputs`"),
    ("vllm_xargs", EMPTY, "there are no plugins to read it"),
    ("prompt_embeds", NEVER, "send text or token ids in `prompt`"),
    ("use_beam_search", OFF, "sample `n` choices"),
    ("logprob_token_ids", EMPTY, "ask for up to 20 alternatives, or score each token with `prompt_logprobs`"),
    ("repetition_detection.max_pattern_size", OFF, "use `repetition_penalty` or `max_tokens`"),
    ("watermarking", OFF, "replies are never watermarked"),
    ("mm_processor_kwargs", EMPTY, OWN_PICTURES),
    ("media_io_kwargs", EMPTY, OWN_PICTURES),
    ("routed_experts_prompt_start", OFF, "drop the first rows of `routed_experts` in the client"),
    ("return_prompt_text", OFF, "use /tokenize and /detokenize"),
    ("return_token_offsets", OFF, "use `return_token_strs` in /tokenize"),
    ("previous_input_messages", EMPTY, "put them in `input`"),
    ("enable_response_messages", OFF, "read the items of `output`"),
    ("guided_whitespace_pattern", NEVER, WHITESPACE),
    ("structured_outputs.whitespace_pattern", NEVER, WHITESPACE),
    ("structured_outputs.disable_any_whitespace", OFF, WHITESPACE),
    ("structured_outputs.disable_additional_properties", OFF, "set `additionalProperties` to false in the schema"),
    // SGLang's and llama.cpp's
    ("lora_path", EMPTY, NAME_ADAPTER),
    ("lora", EMPTY, NAME_ADAPTER),
    // OpenAI's
    ("suffix", EMPTY, "put the model's infill markers in `prompt`"),
    ("functions", EMPTY, "use `tools`"),
    ("function_call", |value| value == "none" || value == "auto", "use `tool_choice`"),
    ("messages.*.function_call", NEVER, "use `tool_calls`"),
    ("web_search_options", NEVER, OWN_TOOLS),
    ("moderation", NEVER, "the server has no moderation model"),
    ("previous_response_id", NEVER, "only /v1/responses stores replies, and not in a batch"),
    ("conversation", NEVER, STATELESS),
    ("background", OFF, "wait for the reply, or stream it"),
    ("prompt_cache_options.prewarm", OFF, "ask for one token to fill the cache"),
    ("reasoning.mode", |value| value == "standard", "use `reasoning.effort`"),
    ("reasoning.context", |value| value == "auto", "the chat template decides which earlier reasoning is read"),
    ("reasoning.experimental", EMPTY, "use `reasoning.effort`"),
    ("context_management.*", NEVER, SHORTEN),
    ("tools.*.allowed_callers", calls_directly, "the model calls every tool directly"),
    // Anthropic's
    ("context_management.edits.*", keeps_all, SHORTEN),
    ("compaction", NEVER, SHORTEN),
    ("thread", NEVER, STATELESS),
    ("container", NEVER, OWN_TOOLS),
    ("mcp_servers", EMPTY, OWN_TOOLS),
    ("output_config.task_budget", NEVER, "use `max_tokens` and `thinking.budget_tokens`"),
    ("messages.*.content.*.citations.enabled", OFF, "ask for quotations in the prompt"),
    ("messages.*.content.*.transformations", EMPTY, OWN_PICTURES),
];

fn calls_directly(callers: &Value) -> bool {
    callers.as_array().is_some_and(|callers| callers.contains(&"direct".into()))
}

/// Claude Code sends such an edit with every request.
fn keeps_all(edit: &Value) -> bool {
    edit["keep"] == "all" || edit["keep"]["type"] == "all"
}

pub fn check(members: &Members) -> Result<()> {
    for (path, is_neutral, remedy) in FIELDS {
        let steps: Vec<_> = path.split('.').collect();
        // Long members such as `messages` are parsed here only if they mention the field.
        let name = steps[1..].iter().rfind(|step| **step != "*").unwrap_or(&"");
        let Some(text) = members.get(steps[0]).map(|member| member.get()).filter(|text| text.contains(name)) else {
            continue;
        };
        let member: Value = serde_json::from_str(text)
            .map_err(|error| ApiError::invalid(steps[0], format!("{} is not valid JSON: {error}", steps[0])))?;
        if let Some(value) = find_set(&member, &steps[1..], *is_neutral) {
            let field = path.trim_end_matches(".*").replace(".*", "[]");
            let value = shorten(&value.to_string());
            return Err(ApiError::invalid(&field, format!("{field} is not supported (it has {value}); {remedy}")));
        }
    }
    Ok(())
}

/// The first value at the path that asks for something.
fn find_set<'a>(value: &'a Value, steps: &[&str], is_neutral: IsNeutral) -> Option<&'a Value> {
    match steps {
        [] => Some(value).filter(|value| !value.is_null() && !is_neutral(value)),
        ["*", rest @ ..] => value.as_array()?.iter().find_map(|item| find_set(item, rest, is_neutral)),
        [name, rest @ ..] => find_set(value.get(name)?, rest, is_neutral),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_api_page_names_every_refused_field() {
        let page = include_str!("../../../../docs/api.md");
        let names = super::FIELDS.iter().filter_map(|field| field.0.rsplit('.').find(|step| *step != "*"));
        assert_eq!(names.filter(|name| !page.contains(&format!("{name}`"))).collect::<Vec<_>>(), [""; 0]);
    }
}
