//! An engine on the rig, and the requests that tests send it.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokmill_engine::{
    Config, Delta, Engine, Error, Finish, Generation, Logprobs, Request, SpeculativeConfig, TokenId, Usage,
};
use tokmill_models::testing::Tiny;
use tokmill_runtime::Feature;
use tokmill_text::Constraint;

pub use crate::rig::*;

pub fn try_start(config: Config) -> Result<(Engine, Rig)> {
    try_start_lacking(&[], config)
}

pub fn try_start_lacking(features: &[Feature], config: Config) -> Result<(Engine, Rig)> {
    let (folder, rig) = (tempfile::tempdir()?, Rig::default());
    rig.controls().lacks = features.into();
    Tiny { layers: 1, ..Tiny::default() }.write(folder.path())?;
    tokmill_text::testing::write_tokenizer(folder.path())?;
    Ok((Engine::start(folder.path(), &rig, &config)?, rig))
}

pub fn start(config: Config) -> (Engine, Rig) {
    try_start(config).unwrap()
}

pub fn no_drafts() -> SpeculativeConfig {
    SpeculativeConfig { num_speculative_tokens: Some(0), ..SpeculativeConfig::default() }
}

pub fn engine() -> Engine {
    start(Config::default()).0
}

/// A seeded request for exactly `max_tokens` tokens.
pub fn ask(prompt: &str, max_tokens: usize) -> Request {
    let prompt = prompt.bytes().map(TokenId::from).collect();
    Request { prompt, max_tokens: Some(max_tokens), seed: Some(1), ignore_eos: true, ..Request::default() }
}

/// A request whose reply can only be `text`.
pub fn say(text: &str) -> Request {
    Request { grammar: Some(Constraint::Choice(vec![text.into()]).into()), ignore_eos: false, ..ask("say", 100) }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub text: String,
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<Logprobs>,
    pub finish: Option<Finish>,
}

#[derive(Debug)]
pub struct Reply {
    pub choices: Vec<Choice>,
    pub prompt_logprobs: Vec<Logprobs>,
    pub usage: Usage,
}

pub fn read(mut generation: Generation) -> Result<Reply, Error> {
    let (mut choices, mut prompt_logprobs) = (Vec::<Choice>::new(), None);
    while let Some(Delta { choice, text, token, logprobs, finish }) = generation.blocking_next().transpose()? {
        prompt_logprobs.get_or_insert_with(|| generation.prompt_logprobs().to_vec());
        choices.resize(choices.len().max(choice + 1), Choice::default());
        let choice = &mut choices[choice];
        assert_eq!(std::mem::replace(&mut choice.finish, finish), None, "a delta follows the last");
        choice.text += &text;
        choice.tokens.extend(token);
        choice.logprobs.extend(logprobs);
    }
    Ok(Reply { choices, prompt_logprobs: prompt_logprobs.unwrap(), usage: generation.usage() })
}

pub fn run(engine: &Engine, request: Request) -> Reply {
    read(engine.submit(request).unwrap()).unwrap()
}

pub fn first(engine: &Engine, request: Request) -> Choice {
    run(engine, request).choices.remove(0)
}

pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(30), "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn is_empty(engine: &Engine) -> bool {
    let stats = engine.stats();
    (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0.0)
}

/// The field that an error blames.
pub fn blamed<T>(result: Result<T, Error>) -> &'static str {
    match result.err() {
        Some(Error::Invalid { field, .. }) => field,
        other => panic!("expected an invalid request, got {other:?}"),
    }
}
