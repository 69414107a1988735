//! OpenAI's custom tools, which take free text. A model sees each as a function with one string, `input`.

use serde_json::{Value, json};
use tokmill_frontend::function_tool;

/// The function that stands for a custom tool.
pub fn custom_function(name: String, description: Option<String>, format: Option<Value>) -> Value {
    let input = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    let mut function = function_tool(name, description, Some(input), None);
    if let Some(format) = format.filter(|format| format["type"] != "text") {
        function["function"]["format"] = format;
    }
    function
}

/// Reads a custom tool's input out of its call's arguments, `{"input": "..."}`, while they are being written.
#[derive(Default)]
pub struct CustomInput {
    /// The bytes of the string's JSON text that have been read.
    read: usize,
    pub text: String,
}

impl CustomInput {
    /// What is new, given all of the arguments so far.
    pub fn advance(&mut self, arguments: &str) -> &str {
        let known = self.text.len();
        let opened =
            ["{", "\"input\"", ":", "\""].iter().try_fold(arguments, |rest, it| rest.trim_start().strip_prefix(it));
        let unread = opened.map_or("", |string| &string[self.read..]);
        // The end may be the string's closing quote, or part of an escape: a surrogate pair is the longest.
        let mut ends = (unread.len().saturating_sub(12)..=unread.len()).rev();
        let decode = |end| Some((end, serde_json::from_str::<String>(&format!("\"{}\"", unread.get(..end)?)).ok()?));
        if let Some((end, more)) = ends.find_map(decode) {
            self.read += end;
            self.text += &more;
        }
        &self.text[known..]
    }

    /// What is left, once the call has ended. Arguments of another shape are passed on whole.
    pub fn finish(&mut self, arguments: &str) -> String {
        let known = self.text.len();
        match serde_json::from_str::<Value>(arguments) {
            Ok(parsed) => self.text = parsed["input"].as_str().unwrap_or(arguments).into(),
            Err(_) => _ = self.advance(arguments),
        }
        self.text.get(known..).unwrap_or_default().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_tools_input_is_the_same_wherever_its_arguments_are_cut() {
        let arguments = r#"{ "input": "a\n\"é\" \\ \ud83d\ude00}" }"#;
        for cut in (0..arguments.len()).filter(|&cut| arguments.is_char_boundary(cut)) {
            let mut input = CustomInput::default();
            let pieces = [input.advance(&arguments[..cut]).to_owned(), input.advance(arguments).to_owned()];
            assert_eq!((pieces.concat().as_str(), input.finish(arguments).as_str()), ("a\n\"é\" \\ 😀}", ""));
            let cut_off = CustomInput::default().finish(&arguments[..cut]);
            assert_eq!(cut_off, pieces[0]);
        }
        assert_eq!(CustomInput::default().finish(r#"{"patch": 1}"#), r#"{"patch": 1}"#);
    }
}
