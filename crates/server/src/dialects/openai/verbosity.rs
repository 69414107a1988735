//! OpenAI's `verbosity`. Open models have no such setting, so they are told in words.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verbosity {
    Low,
    #[default]
    Medium,
    High,
}

impl Verbosity {
    /// The instruction follows those that open the conversation, so that it is cached with them.
    pub fn add_to(self, messages: &mut Vec<Value>) {
        let instruction = match self {
            Self::Low => "Keep your answers brief.",
            Self::Medium => return,
            Self::High => "Give thorough, detailed answers.",
        };
        let is_instruction = |message: &&Value| message["role"] == "system" || message["role"] == "developer";
        let opening = messages.iter().take_while(is_instruction).count();
        messages.insert(opening, json!({"role": "system", "content": instruction}));
    }
}
