//! The crate's tests, in one binary so that they link once.

mod calls;
mod channels;
mod constraints;
mod detokenizer;
mod ends;
mod families;
mod fitting;
mod limits;
mod markers;
mod replies;
mod round_trips;
mod sets;
mod structural_tags;
mod templates;
mod tokenizer;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokmill_text::testing::{self, EOS};
use tokmill_text::{
    Chat, ChatRenderer, ChatTemplate, Constraint, Formats, Grammar, GrammarCompiler, Matcher, Tokenizer,
};

/// A model folder with the test tokenizer.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    testing::write_tokenizer(folder.path()).unwrap();
    folder
}

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// The test tokenizer with more tokens, from `VOCAB_SIZE` up.
fn tokenizer_with(tokens: &[&str], special: bool) -> Arc<Tokenizer> {
    let folder = folder();
    let added = tokens.iter().zip(testing::VOCAB_SIZE..).map(|(content, id)| {
        let flags = json!({
            "content": content, "special": special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        (id.to_string(), flags)
    });
    edit(&folder.path().join("tokenizer_config.json"), |config| config["added_tokens_decoder"] = added.collect());
    Arc::new(Tokenizer::load(folder.path()).unwrap())
}

fn template(source: &str) -> ChatTemplate {
    ChatTemplate::load(folder().path(), Some(source)).unwrap().unwrap()
}

fn renderer(source: &str, tokenizer: &Tokenizer) -> ChatRenderer {
    let template = template(source);
    let formats = Formats::new(Some(&template), None, None).unwrap();
    ChatRenderer::new(template, tokenizer, &formats).unwrap()
}

fn chat(messages: Value) -> Chat {
    Chat { messages: messages.as_array().unwrap().clone(), ..Chat::default() }
}

fn hello() -> Chat {
    chat(json!([{"role": "user", "content": "Hello"}]))
}

#[track_caller]
fn assert_error<T>(result: Result<T>, expected: &str) {
    let error = format!("{:#}", result.err().unwrap_or_else(|| panic!("no error; expected {expected:?}")));
    assert!(error.contains(expected), "{error:?} lacks {expected:?}");
}

/// A tokenizer, and the means to play a model that uses it.
struct Model {
    tokenizer: Arc<Tokenizer>,
    compiler: GrammarCompiler,
}

impl Model {
    fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self { compiler: GrammarCompiler::new(tokenizer.clone(), &[EOS]), tokenizer }
    }

    fn plain() -> Self {
        Self::new(tokenizer_with(&[], false))
    }

    fn compile(&self, constraint: Constraint) -> Result<Matcher> {
        self.compiler.compile(&Grammar::from(constraint))
    }

    /// The matcher after `text`, if every mask on the way allowed it.
    fn follow(&self, matcher: &Matcher, text: &str) -> Option<Matcher> {
        let mut matcher = matcher.clone();
        for token in self.tokenizer.encode(text, false).unwrap() {
            allowed(&mut matcher).contains(&token).then(|| matcher.advance(token).unwrap())?;
        }
        Some(matcher)
    }

    #[track_caller]
    fn check(&self, matcher: &Matcher, good: &[&str], bad: &[&str]) {
        let admits = |text| self.follow(matcher, text).is_some_and(|mut end| allowed(&mut end).contains(&EOS));
        for text in good {
            assert!(admits(text), "refused {text:?}");
        }
        for text in bad {
            assert!(!admits(text), "admitted {text:?}");
        }
    }

    /// Lets `choose` pick from each mask until it picks the end.
    fn generate(&self, matcher: &Matcher, mut choose: impl FnMut(&[u32]) -> u32) -> Vec<u32> {
        let (mut matcher, mut tokens) = (matcher.clone(), Vec::new());
        while tokens.last() != Some(&EOS) {
            assert!(tokens.len() < 2000, "no end to {:?}", self.tokenizer.decode(&tokens, false));
            let token = choose(&allowed(&mut matcher));
            matcher.advance(token).unwrap();
            tokens.push(token);
        }
        tokens
    }
}

fn allowed(matcher: &mut Matcher) -> Vec<u32> {
    let mask = matcher.mask().unwrap();
    (0..32 * mask.len() as u32).filter(|&token| mask[token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

/// A repeatable stream of numbers below a bound.
fn random(mut state: u64) -> impl FnMut(usize) -> usize {
    move |bound| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    }
}
