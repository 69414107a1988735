//! Structured output. Every constraint becomes a Lark grammar, which llguidance turns into token masks.

mod bare_keys;
mod calls;
mod channels;
mod errors;
mod factory;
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
#[cfg_attr(not(all(target_os = "linux", target_env = "gnu")), path = "no_trial.rs")]
mod trial;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;

use anyhow::{Context, Result, anyhow};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use tokmill_program::TokenId;

use crate::formats::ReasoningFormat;
use crate::tokenizer::Tokenizer;
pub use matcher::Matcher;
use rules::Rules;
use sets::Sets;
pub use spec::{Allowance, Calls, Constraint, Grammar};
use thinking::ThinkingTokens;
use trial::Trials;
pub use trial::host_grammar_trials;

/// llguidance recurses once for each link in a chain of rules or references. This covers the longest chain that the
/// size limits in [`lark`] admit, and only the pages that are touched cost memory.
const COMPILER_STACK: usize = 512 << 20;

/// Compiles grammars for one model. The tables that they need are built when the first one arrives.
pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    eos: Vec<TokenId>,
    tables: OnceLock<Result<Tables>>,
    /// By the marker that ends the reasoning.
    thinking: Mutex<HashMap<&'static str, Arc<ThinkingTokens>>>,
}

struct Tables {
    factory: ParserFactory,
    trials: Trials,
}

impl GrammarCompiler {
    /// A matcher allows the `eos` tokens wherever the reply may end.
    pub fn new(tokenizer: Arc<Tokenizer>, eos: &[TokenId]) -> Self {
        let eos = eos.iter().copied().filter(|&token| (token as usize) < tokenizer.vocab_size()).collect();
        Self { tokenizer, eos, tables: OnceLock::new(), thinking: Mutex::default() }
    }

    /// Tries [`Self::compile`] in a child process, and blocks. It gives the bytes that the grammar kept there, or `None`
    /// if the allowance was too small.
    pub fn trial(&self, grammar: &Grammar, allowance: Allowance) -> Result<Option<usize>> {
        // The compile reports these errors, before it takes any memory.
        let Ok(Some(source)) = source::source(grammar, &self.tokenizer) else { return Ok(Some(0)) };
        let Ok(tables) = self.tables() else { return Ok(Some(0)) };
        tables.trials.run(source, allowance)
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
        let factory = &self.tables()?.factory;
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

    fn tables(&self) -> Result<&Tables> {
        let build = || {
            let words = factory::words(&self.tokenizer, &self.eos);
            let factory = factory::new(&words, &self.eos, &SlicedBiasComputer::general_slices())?;
            Ok(Tables { factory, trials: Trials::new(&words, &self.eos) })
        };
        self.tables.get_or_init(build).as_ref().map_err(|error| anyhow!("{error}"))
    }
}
