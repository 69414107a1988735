//! Structured output. Every constraint becomes a Lark grammar, which llguidance turns into token masks.

mod bare_keys;
mod calls;
mod channels;
mod errors;
mod gbnf;
mod keywords;
mod lark;
mod lark_pattern;
mod matcher;
mod parameters;
mod patterns;
mod rules;
mod schema;
mod set_places;
mod sets;
mod source;
mod spec;
mod spelling;
mod structural_tag;
mod thinking;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use tokmill_program::TokenId;

use crate::formats::ReasoningFormat;
use crate::tokenizer::Tokenizer;
pub use matcher::Matcher;
use rules::Rules;
use sets::Sets;
pub use spec::{Calls, Constraint, Grammar};
use thinking::ThinkingTokens;

/// llguidance recurses once for each link in a chain of rules or references. This covers the longest chain that the
/// size limits in [`lark`] admit, and only the pages that are touched cost memory.
const COMPILER_STACK: usize = 512 << 20;

/// Compiles grammars for one model. The tables that they need are built when the first one arrives.
pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    eos: Vec<TokenId>,
    factory: OnceLock<Result<ParserFactory>>,
    /// By the marker that ends the reasoning.
    thinking: Mutex<HashMap<&'static str, Arc<ThinkingTokens>>>,
}

impl GrammarCompiler {
    /// A matcher allows the `eos` tokens wherever the reply may end.
    pub fn new(tokenizer: Arc<Tokenizer>, eos: &[TokenId]) -> Self {
        let eos = eos.iter().copied().filter(|&token| (token as usize) < tokenizer.vocab_size()).collect();
        Self { tokenizer, eos, factory: OnceLock::new(), thinking: Mutex::default() }
    }

    /// Blocks while it works, so it belongs off the engine's thread.
    pub fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let source = source::source(grammar, &self.tokenizer)?;
        let rules = source.map(|source| self.compile_lark(&source, grammar)).transpose()?;
        let thinking = grammar.reasoning_before().map(|reasoning| {
            self.thinking_tokens(reasoning.format).start(reasoning.is_open, grammar.thinking_budget, rules.is_none())
        });
        let thinking = thinking.transpose()?;
        Ok(Matcher::new(rules, thinking, self.tokenizer.vocab_size()))
    }

    fn thinking_tokens(&self, format: &'static ReasoningFormat) -> Arc<ThinkingTokens> {
        let mut known = self.thinking.lock().unwrap_or_else(PoisonError::into_inner);
        let build = || Arc::new(ThinkingTokens::new(self.tokenizer.clone(), format, &self.eos));
        known.entry(format.closer()).or_insert_with(build).clone()
    }

    fn compile_lark(&self, source: &str, grammar: &Grammar) -> Result<Rules> {
        let factory = self.factory.get_or_init(|| self.factory()).as_ref().map_err(|error| anyhow!("{error}"))?;
        let compile = || {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(source.into()));
            let lexer_bytes = parser.as_ref().map_or(0, |parser| parser.parser.lexer_stats().num_bytes);
            let mut rules = llguidance::Matcher::new(parser);
            // A grammar that admits no text, or is too much work, shows it in its first mask.
            rules.compute_mask_or_eos().map_err(|error| errors::refusal(&error, source, grammar))?;
            Ok(Rules::new(rules, Sets::new(grammar, &self.tokenizer)?, lexer_bytes))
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
