//! A tiny tokenizer and chat template, so that tests need no download.

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value, json};
use tokmill_program::TokenId;

use crate::tokenizer::byte_alphabet;

pub const BOS: TokenId = 256;
pub const IM_START: TokenId = 257;
pub const EOS: TokenId = 258;
pub const THINK: TokenId = 259;
pub const THINK_END: TokenId = 260;
pub const TOOL_CALL: TokenId = 261;
pub const TOOL_CALL_END: TokenId = 262;
pub const VOCAB_SIZE: usize = 263;

/// As in Qwen3, the markers of reasoning and tool calls are single tokens, but not special ones.
const ADDED: [&str; 7] = ["<s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"];

/// ChatML with Hermes tool calls. The reasoning marker is written in two halves so that it is not detected.
const TEMPLATE: &str = r#"{{ bos_token }}
{%- if tools %}
<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}
<|im_start|>assistant
{{ '<' ~ 'think>\n' if enable_thinking else '' }}
{%- endif %}"#;

/// Writes a tokenizer whose ids below 256 are the bytes. It adds BOS, which its chat template prints too.
pub fn write_tokenizer(folder: &Path) -> io::Result<()> {
    let vocab: Map<String, Value> = byte_alphabet().zip(0..).map(|(c, id)| (c.into(), json!(id))).collect();
    let added = ADDED.iter().zip(BOS..).map(|(content, id)| {
        json!({
            "id": id, "content": content, "special": id <= EOS,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let framed = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": bytes,
        "post_processor": {
            "type": "TemplateProcessing", "single": framed, "pair": framed,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    let config = json!({"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
    fs::write(folder.join("tokenizer_config.json"), config.to_string())
}
