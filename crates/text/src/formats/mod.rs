//! How a model writes its reasoning and its tool calls, and how that is learnt from its chat template.

mod body;
mod calls;
pub mod channels;
mod reasoning;
mod tool;

use anyhow::{Result, bail, ensure};

use crate::template::ChatTemplate;
pub use body::{Body, CALL_PREFIX, KEY_TAGS, QUOTE, VALUE_ENDS, VALUE_TAGS, is_bare_key};
use calls::TOOL_FORMATS;
pub use calls::{HERMES, MISTRAL_OPENER, ToolFormat};
use reasoning::REASONING_FORMATS;
pub use reasoning::{Reasoning, ReasoningFormat};
pub use tool::{INPUT, InputGrammar, Tool, is_free_text, other_keyword};

#[derive(Clone, Copy, Debug, Default)]
pub struct Formats {
    pub(crate) tools: Option<&'static ToolFormat>,
    pub(crate) reasoning: Option<&'static ReasoningFormat>,
}

impl Formats {
    /// The two names override what the template shows.
    pub fn new(
        template: Option<&ChatTemplate>,
        tool_call_parser: Option<&str>,
        reasoning_parser: Option<&str>,
    ) -> Result<Self> {
        let shows = |signs: &[&str]| template.is_some_and(|template| signs.iter().all(|sign| template.mentions(sign)));
        let tools = choose(TOOL_FORMATS, |row| (row.names, shows(row.signs)), "--tool-call-parser", tool_call_parser)?;
        // If the template has no place for tools, we describe them to the model, and the format with them.
        let tools = tools.or(template.filter(|template| !template.prints_tools()).map(|_| &HERMES));
        let reasoning = match reasoning_parser {
            Some("none") => None,
            name => choose(REASONING_FORMATS, |row| (row.names, shows(row.signs)), "--reasoning-parser", name)?,
        };
        let formats = Self { tools, reasoning };
        if !tools.is_some_and(|format| format.in_channels) && !formats.in_channels() {
            return Ok(formats);
        }
        // One parser reads both from the channels, so either format brings the other.
        let agrees = |name: Option<&str>, names: &[&str]| name.is_none_or(|it| it.is_empty() || names.contains(&it));
        ensure!(
            agrees(tool_call_parser, calls::HARMONY.names) && agrees(reasoning_parser, reasoning::HARMONY.names),
            "a model that writes Harmony needs both --tool-call-parser openai and --reasoning-parser openai_gptoss; \
             leave them out"
        );
        Ok(Self { tools: Some(&calls::HARMONY), reasoning: Some(&reasoning::HARMONY) })
    }

    /// Whether the model has a known way to write a call.
    pub fn has_tools(&self) -> bool {
        self.tools.is_some()
    }

    /// Whether replies are written in [`channels`].
    pub(crate) fn in_channels(&self) -> bool {
        self.reasoning.is_some_and(|format| format.in_channels)
    }

    /// An id for a tool call, made from a random number.
    pub fn call_id(&self, random: u64) -> String {
        if self.tools.is_some_and(|format| format.short_ids) { short_id(random) } else { format!("call_{random:016x}") }
    }

    /// The format of forced calls: a grammar can lead a model through one that it has never seen.
    pub(crate) fn tools_or_hermes(&self) -> &'static ToolFormat {
        self.tools.unwrap_or(&HERMES)
    }
}

/// Nine letters and digits.
pub fn short_id(number: u64) -> String {
    format!("{:09x}", number & 0xF_FFFF_FFFF)
}

/// The first row that the template shows. With a name, only rows of that name count, and the last of them is the
/// default. `describe` gives a row's names, and whether the template shows it.
fn choose<T>(
    table: &'static [T],
    describe: impl Fn(&T) -> (&'static [&'static str], bool),
    flag: &str,
    name: Option<&str>,
) -> Result<Option<&'static T>> {
    let is_shown = |row: &&T| describe(row).1;
    // The empty name is vLLM's default.
    let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(table.iter().find(is_shown)) };
    let named = || table.iter().filter(|row| describe(row).0.contains(&name));
    let Some(row) = named().find(is_shown).or(named().next_back()) else {
        let mut names: Vec<_> = table.iter().flat_map(|row| describe(row).0).copied().collect();
        names.sort_unstable();
        names.dedup();
        bail!("{flag} {name:?} is unknown; use one of {}", names.join(", "));
    };
    Ok(Some(row))
}
