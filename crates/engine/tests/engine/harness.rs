//! An engine on the rig, and the requests that tests send it.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokmill_engine::{
    Config, Delta, Engine, Error, Finish, Generation, Logprobs, Prefill, Request, SpeculativeConfig, TokenId, Usage,
};
use tokmill_models::testing::Tiny;
use tokmill_runtime::Feature;
use tokmill_runtime::sampler::noise_key;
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

pub fn random_tokens(seed: u64, length: usize) -> Vec<TokenId> {
    (0..length).map(|position| 1 + (noise_key(seed, position) % 250) as TokenId).collect()
}

/// A request that reports logprobs, so that any change of its bits shows.
pub fn scored(prompt: &[TokenId], max_tokens: usize) -> Request {
    Request { prompt: prompt.to_vec(), logprobs: Some(2), ..ask("", max_tokens) }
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

/// Computes a prompt on one engine and decodes on another, which asks for `needed` pages and gets the first `carried`.
/// Returns the producer's choices and the consumer's reply.
pub fn transfer(
    producer: &Engine,
    consumer: &Engine,
    request: Request,
    carried: usize,
    needed: usize,
) -> (Vec<Choice>, Reply) {
    let mut generation = producer.submit(Request { prefill: Prefill::ForAnother, ..request.clone() }).unwrap();
    let lease = generation.take_lease().unwrap();
    let produced = read(generation).unwrap().choices;

    let (source, fetches) = std::sync::mpsc::channel();
    let generation = consumer.submit(Request { prefill: Prefill::Elsewhere(source), ..request }).unwrap();
    let fetch = fetches.recv().unwrap();
    assert_eq!(fetch.pages, 0..needed);
    let loan = lease.borrow(0..carried, Duration::from_secs(60)).unwrap();
    let mut page = vec![0; producer.identity().unwrap().page_bytes];
    for index in 0..carried {
        loan.read(index, &mut page);
        fetch.write(index, &page);
    }
    drop((fetch, loan, lease));
    (produced, read(generation).unwrap())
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
