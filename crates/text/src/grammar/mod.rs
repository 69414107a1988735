//! Structured output. Every constraint becomes a Lark grammar, which llguidance turns into token masks.

mod calls;
mod errors;
mod gbnf;
mod lark;
mod matcher;
mod numbers;
mod thinking;

use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::Value;
use tokmill_program::TokenId;

use crate::Tokenizer;
use crate::reply::{Reasoning, THINK};
pub use calls::Calls;
pub use matcher::Matcher;
use thinking::ThinkingTokens;

/// llguidance recurses once for each link in a chain of rules or references. This covers the longest chain that the
/// size limits in [`lark`] admit, and only the pages that are touched cost memory.
const COMPILER_STACK: usize = 512 << 20;

/// What a client asks of a reply's text.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    /// A JSON Schema, or a string that holds one.
    Json(Value),
    JsonObject,
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or GBNF.
    Grammar(String),
}

impl Constraint {
    pub(crate) fn is_json(&self) -> bool {
        matches!(self, Self::Json(_) | Self::JsonObject)
    }

    fn spells_reasoning(&self) -> bool {
        match self {
            Self::Regex(text) | Self::Grammar(text) => text.contains(THINK),
            Self::Choice(choices) => choices.iter().any(|choice| choice.contains(THINK)),
            Self::Json(_) | Self::JsonObject => false,
        }
    }
}

/// Everything that limits which tokens a reply may have. It is checked when it is compiled.
#[derive(Clone, Debug)]
pub struct Grammar {
    /// With both an answer and calls, the reply may be either.
    pub(crate) answer: Option<Constraint>,
    pub(crate) calls: Option<Calls>,
    pub(crate) reasoning: Reasoning,
    pub(crate) thinking_budget: Option<usize>,
}

impl From<Constraint> for Grammar {
    fn from(constraint: Constraint) -> Self {
        Self { answer: Some(constraint), calls: None, reasoning: Reasoning::Off, thinking_budget: None }
    }
}

/// Compiles grammars for one model. The tables that they need are built when the first one arrives.
pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    eos: Vec<TokenId>,
    factory: OnceLock<Result<ParserFactory>>,
    thinking: OnceLock<Arc<ThinkingTokens>>,
}

impl GrammarCompiler {
    /// A matcher allows the `eos` tokens wherever the reply may end.
    pub fn new(tokenizer: Arc<Tokenizer>, eos: &[TokenId]) -> Self {
        let eos = eos.iter().copied().filter(|&token| (token as usize) < tokenizer.vocab_size()).collect();
        Self { tokenizer, eos, factory: OnceLock::new(), thinking: OnceLock::new() }
    }

    /// Blocks while it works, so it belongs off the engine's thread.
    pub fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let source = lark::source(grammar, &self.tokenizer)?;
        // A constraint that spells the reasoning out governs it too.
        let spelled_out = grammar.calls.is_none() && grammar.answer.as_ref().is_some_and(Constraint::spells_reasoning);
        let reasoning = if spelled_out { Reasoning::Off } else { grammar.reasoning };
        let rules = source.map(|source| self.compile_lark(&source, grammar)).transpose()?;
        let thinking = (reasoning != Reasoning::Off).then(|| {
            let tokens = self.thinking.get_or_init(|| Arc::new(ThinkingTokens::new(self.tokenizer.clone(), &self.eos)));
            tokens.start(reasoning, grammar.thinking_budget)
        });
        Ok(Matcher::new(rules, thinking.transpose()?, self.tokenizer.vocab_size()))
    }

    fn compile_lark(&self, source: &str, grammar: &Grammar) -> Result<llguidance::Matcher> {
        let factory = self.factory.get_or_init(|| self.factory()).as_ref().map_err(|error| anyhow!("{error}"))?;
        let compile = || {
            let mut rules = llguidance::Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(source.into())));
            // A grammar that admits no text, or is too much work, shows it in its first mask.
            rules.compute_mask_or_eos().map_err(|error| errors::refusal(&error, source, grammar))?;
            Ok(rules)
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile)?;
            compiler.join().ok().context("the constraint could not be compiled")?
        })
    }

    fn factory(&self) -> Result<ParserFactory> {
        ensure!(!self.eos.is_empty(), "structured output needs a model with an end-of-sequence token");
        let size = self.tokenizer.vocab_size() as TokenId;
        let word = |token| match self.tokenizer.token_bytes(token) {
            // To llguidance this byte, which UTF-8 never uses, starts a token that no text matches.
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes if self.tokenizer.is_special(token) || self.eos.contains(&token) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..size).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, self.eos[0]), &words).with_eos_tokens(&self.eos);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens)?;
        // Logs and errors must not carry the reply's text.
        factory.quiet().limits_mut().verbose_errors = false;
        // The default is too few for an object with the most properties that we admit, all of them optional.
        factory.limits_mut().max_items_in_row = 10_000;
        Ok(factory)
    }
}
