//! Seeded random programs match the interpreter and keep their bits, with fusion on and with it off.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_program::{Extent, PAGE_TOKENS, Program};
use tokmill_runtime::{Batching, Embedding, Feature, Fusion, Interpreter, Options, Platform};

use crate::check::NothingToRun;
use crate::checks::accuracy::{Difference, judge};
use crate::checks::encoders;
use crate::driver::{Driver, RequestId, Seen};
use crate::programs::edit::listing;
use crate::programs::model::{POISON, VOCAB};
use crate::programs::random::{self, CONTEXT, DecoderCase};

const SEEDS_VARIABLE: &str = "TOKMILL_SEEDS";
/// The seeds are split over this many checks, which can run at once. Each takes two, unless more are asked for.
const DECODER_CHECKS: u64 = 14;
const ENCODER_CHECKS: u64 = 5;
/// Small, since a platform may compile each program's kernels for each size of step.
const BATCHING: Batching = Batching::new(8, 32, 80);

/// The decoders that the `random_*` checks give a platform with these features, for tests that need no device.
pub fn random_decoders(features: &[Feature]) -> Vec<(Program, Options)> {
    let with_options = |seed| {
        let program = random::decoder(seed, features).program;
        let options = options(&program, seed, features);
        (program, options)
    };
    seeds(DECODER_CHECKS).map(with_options).collect()
}

/// The same for encoders, each with its largest batch.
pub fn random_encoders(features: &[Feature]) -> Vec<(Program, Extent)> {
    let cases = seeds(ENCODER_CHECKS).map(|seed| random::encoder(seed, features));
    cases.map(|case| (case.program.clone(), case.largest())).collect()
}

pub fn decoders(platform: &dyn Platform, share: u64) -> Result<String> {
    each_seed(share, DECODER_CHECKS, |seed| check_random_decoder(platform, seed))
}

pub fn encoders(platform: &dyn Platform, share: u64) -> Result<String> {
    Feature::Encoders.require(platform)?;
    each_seed(share, ENCODER_CHECKS, |seed| check_random_encoder(platform, seed))
}

/// What a `random_decoders_*` check does for one seed.
pub fn check_random_decoder(platform: &dyn Platform, seed: u64) -> Result<String> {
    let case = random::decoder(seed, &platform.features());
    let options = options(&case.program, seed, &platform.features());
    let oracle_options = Options { cache_groups: false, ..options.clone() };
    let expected = Run::new(&Interpreter, &case, &oracle_options)?.alone()?;
    with_and_without_fusion(&case.program, |fusion| {
        Run::new(platform, &case, &Options { fusion, ..options.clone() })?.check(&expected)
    })
}

/// What a `random_encoders_*` check does for one seed.
pub fn check_random_encoder(platform: &dyn Platform, seed: u64) -> Result<String> {
    let case = random::encoder(seed, &platform.features());
    with_and_without_fusion(&case.program, |fusion| encoders::check(platform, &case, fusion))
}

fn seeds(checks: u64) -> Range<u64> {
    let Ok(text) = std::env::var(SEEDS_VARIABLE) else { return 0..2 * checks };
    let range = text.trim().split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.unwrap_or_else(|| panic!("{SEEDS_VARIABLE} is {text:?}; set it to a range, such as 0..100"))
}

/// Runs one check's share of the seeds. A failure does not stop the rest.
fn each_seed(share: u64, checks: u64, check: impl Fn(u64) -> Result<String>) -> Result<String> {
    let mut passes = Vec::new();
    let mut failures = Vec::new();
    for seed in seeds(checks).filter(|seed| seed % checks == share) {
        match check(seed) {
            Ok(measured) => passes.push(format!("\n  seed {seed}: {measured}")),
            Err(error) => failures.push(format!("\nseed {seed} ({SEEDS_VARIABLE}={seed}..{}): {error:#}", seed + 1)),
        }
    }
    ensure!(failures.is_empty(), failures.concat());
    ensure!(!passes.is_empty(), NothingToRun(format!("{SEEDS_VARIABLE} has none of its seeds")));
    Ok(passes.concat())
}

/// Both run even if one fails, since that tells a fusion rule's fault from a kernel's.
fn with_and_without_fusion(program: &Program, check: impl Fn(Fusion) -> Result<String>) -> Result<String> {
    let mut report = String::new();
    let mut has_failed = false;
    for fusion in [Fusion::On, Fusion::Off] {
        let result = catch_unwind(AssertUnwindSafe(|| check(fusion))).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        has_failed |= result.is_err();
        let text = result.unwrap_or_else(|error| format!("FAILED: {error:#}"));
        report += &format!("\n    fusion {fusion:?}: {text}");
    }
    ensure!(!has_failed, "{report}\n{}", listing(program));
    Ok(report)
}

fn options(program: &Program, seed: u64, features: &[Feature]) -> Options {
    Options {
        pages: Some(BATCHING.rows * CONTEXT / PAGE_TOKENS),
        embeddings: program.source_len() > 0,
        cache_groups: features.contains(&Feature::CacheGroups) && !seed.is_multiple_of(4),
        ..Options::new(BATCHING, CONTEXT, VOCAB)
    }
}

/// Picks by their text and position.
type Picks = HashMap<(usize, usize), Seen>;

/// One way to reach the picks.
type Route<R> = fn(&mut R) -> Result<()>;

/// Scores a decoder's texts by several routes.
struct Run<'a> {
    driver: Driver,
    case: &'a DecoderCase,
    /// The text of each request that is not poisoned.
    texts: HashMap<RequestId, usize>,
}

impl<'a> Run<'a> {
    fn new(platform: &dyn Platform, case: &'a DecoderCase, options: &Options) -> Result<Self> {
        Ok(Self { driver: Driver::new(platform, &case.program, options)?, case, texts: HashMap::new() })
    }

    fn check(&mut self, expected: &Picks) -> Result<String> {
        let alone = self.alone()?;
        let mut picks: Vec<_> = alone.iter().collect();
        picks.sort_by_key(|(place, _)| **place);
        let differences = picks.into_iter().map(|(place, seen)| Difference::new(seen, expected[place].logprobs()?));
        let measured = judge(&differences.collect::<Result<Vec<_>>>()?, self.case.tolerance)?;

        let routes: [(&str, Route<Self>); 5] = [
            ("token by token", |run| run.together(1)),
            ("in short spans", |run| run.together(5)),
            ("in long spans", |run| run.together(2 * BATCHING.step_tokens)),
            ("on and beside pages of NaN", Self::beside_poison),
            ("over shared pages", Self::over_shared_pages),
        ];
        for (name, route) in routes {
            route(self)
                .and_then(|()| self.expect_bits_of(&alone))
                .with_context(|| format!("{measured}, but {name}"))?;
        }
        Ok(measured)
    }

    /// Every pick of every text, with one text in a step.
    fn alone(&mut self) -> Result<Picks> {
        for text in 0..self.case.texts.len() {
            let id = self.add(text);
            while self.driver.unscored(id) > 0 {
                let len = self.driver.unscored(id).min(BATCHING.picks);
                self.driver.step(vec![id.work(len, self.in_text(id, len))])?;
            }
            self.driver.release(id);
        }
        let picks = self.driver.finish()?;
        Ok(picks.into_iter().map(|seen| ((self.texts[&seen.request], seen.position), seen)).collect())
    }

    fn together(&mut self, longest_span: usize) -> Result<()> {
        let ids = (0..self.case.texts.len()).map(|text| self.add(text)).collect();
        self.finish(ids, longest_span)
    }

    fn beside_poison(&mut self) -> Result<()> {
        let soilers = (0..BATCHING.rows).map(|_| self.add_poison(0)).collect();
        self.finish(soilers, BATCHING.step_tokens)?;
        let ids = (0..self.case.texts.len()).flat_map(|text| [self.add(text), self.add_poison(text)]).collect();
        self.finish(ids, 12)
    }

    /// Three requests go on from pages that another fills in the step before.
    fn over_shared_pages(&mut self) -> Result<()> {
        let owner = self.add(0);
        self.driver.keep_pages(owner);
        self.driver.step(vec![owner.work(BATCHING.step_tokens, 0)])?;
        let mut ids = vec![owner];
        for places in [5, 5, 3] {
            ids.push(self.add(0));
            self.driver.share(ids[ids.len() - 1], owner, places);
        }
        self.finish(ids, 2)
    }

    /// Runs the requests to their ends, in spans of random lengths and in random order, with as many picks as fit.
    fn finish(&mut self, mut ids: Vec<RequestId>, longest_span: usize) -> Result<()> {
        while !ids.is_empty() {
            let Batching { step_tokens: mut tokens_left, picks: mut picks_left, .. } = BATCHING;
            let mut work = Vec::new();
            for id in self.driver.random.shuffled(ids.iter().copied()) {
                let len = self.driver.random.within(1..longest_span + 1).min(self.driver.unscored(id)).min(tokens_left);
                let picks = self.in_text(id, len).min(picks_left);
                work.extend((len > 0).then(|| id.work(len, picks)));
                tokens_left -= len;
                picks_left -= picks;
            }
            self.driver.step(work)?;
            let done: Vec<_> = ids.extract_if(.., |id| self.driver.unscored(*id) == 0).collect();
            for id in done {
                self.driver.release(id);
            }
        }
        Ok(())
    }

    fn expect_bits_of(&mut self, alone: &Picks) -> Result<()> {
        for seen in self.driver.finish()? {
            let Some(&text) = self.texts.get(&seen.request) else { continue };
            let first = &alone[&(text, seen.position)];
            let got = seen.logprobs()?;
            let expected = first.logprobs()?;
            ensure!(got == expected, "the bits differ: {seen}\n      {got:?}\n    against {first}\n      {expected:?}");
        }
        Ok(())
    }

    /// How many of a request's next `len` positions are text, and so may pick.
    fn in_text(&self, id: RequestId, len: usize) -> usize {
        (self.driver.computed(id) + len).saturating_sub(self.case.program.text_start()).min(len)
    }

    fn add(&mut self, text: usize) -> RequestId {
        let id = self.admit(text, false);
        self.texts.insert(id, text);
        id
    }

    /// A request as long as a text, with NaN for its source and its embeddings.
    fn add_poison(&mut self, text: usize) -> RequestId {
        self.admit(text, true)
    }

    fn admit(&mut self, text: usize, is_poisoned: bool) -> RequestId {
        let program = &self.case.program;
        let mut tokens = vec![0; program.text_start()];
        tokens.extend(self.case.texts[text].iter().map(|&token| if is_poisoned { POISON } else { token }));
        let id = self.driver.add_text(&tokens);
        if let Some(source) = &self.case.sources[text] {
            let values = if is_poisoned { vec![f32::NAN; source.values.len()].into() } else { source.values.clone() };
            self.driver.embed(id, &[Embedding::new(0..program.source_len(), values, [0; 32])]);
        }
        id
    }
}
