//! Files that are attached to a message. The model reads one that is plain text.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::http::error::{ApiError, Result};

/// The text of a file in base64 or in a data URL, unless it is a PDF or other binary data.
pub fn text(data: &str) -> Option<String> {
    let encoded = data.split_once(";base64,").map_or(data, |(_, encoded)| encoded);
    let text = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    (!text.starts_with("%PDF-") && !text.contains('\0')).then_some(text)
}

/// Turns OpenAI's `file` and `input_file` parts into text: the file's name, and then its lines. `field` has the messages.
pub fn inline(messages: &mut [Value], field: &str) -> Result<()> {
    let parts = messages.iter_mut().filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten();
    for part in parts.filter(|part| part["type"] == "file" || part["type"] == "input_file") {
        let file = part.get("file").unwrap_or(part);
        let Some(text) = file["file_data"].as_str().and_then(text) else {
            let message =
                "a file must be UTF-8 text, in base64 in `file_data`; of a PDF or a stored file, send the text";
            return Err(ApiError::invalid(field, message));
        };
        let name = file["filename"].as_str().map(|name| format!("{name}\n")).unwrap_or_default();
        *part = json!({"type": "text", "text": name + &text});
    }
    Ok(())
}
