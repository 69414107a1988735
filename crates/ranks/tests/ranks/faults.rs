//! Ranks whose processes live, but whose devices fail.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokmill_program::{Program, TokenId};
use tokmill_ranks::{Layout, Ranks};
use tokmill_runtime::{
    Admission, Batching, Device, Feature, Interpreter, Mask, Options, PageId, Peers, Platform, Runner, Span, Step,
    StepOutput, Unavailable,
};

use crate::{CPU, ranks};

/// The CPU, with this fault on rank 2.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    HasNoMemory,
    Hangs,
    DrawsOtherTokens,
}

impl Platform for Fault {
    fn name(&self) -> &'static str {
        CPU.name()
    }

    fn features(&self) -> Vec<Feature> {
        CPU.features()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        CPU.probe()
    }

    fn compile(&self, _: &Program, _: &Options) -> Result<Box<dyn Runner>> {
        bail!("it runs shards alone")
    }

    fn compile_shard(&self, shard: &Program, options: &Options, peers: Arc<dyn Peers>) -> Result<Box<dyn Runner>> {
        let runner = CPU.compile_shard(shard, options, peers)?;
        match shard.shard().unwrap().rank {
            2 if *self == Fault::HasNoMemory => bail!("it has no memory"),
            2 => Ok(Box::new(Faulty(*self, runner))),
            _ => Ok(runner),
        }
    }
}

struct Faulty(Fault, Box<dyn Runner>);

impl Runner for Faulty {
    fn pages(&self) -> usize {
        self.1.pages()
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        if self.0 == Fault::Hangs {
            std::thread::sleep(Duration::MAX);
        }
        self.1.forward(step)
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        self.1.drafts()
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.1.sample(masks)
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let mut output = self.1.wait()?;
        output.picks[0].token += 1;
        Ok(output)
    }
}

/// The error of a start and one step on four ranks.
fn failure(fault: &'static Fault) -> String {
    let run = || {
        let platform = ranks(fault, Layout { ranks: 4, timeout: Duration::from_secs(3), ..Layout::default() });
        let options = Options { pages: Some(1), ..Options::new(Batching::new(1, 1, 8), 16, 10) };
        let mut runner = platform.compile(&tokmill_conformance::decoders()[0], &options)?;
        let admission = Admission { tokens: vec![1, 2], prompt_len: 2, ..Admission::default() };
        let span = Span { len: 2, picks: 1, new_pages: vec![PageId(0)], ..Span::default() };
        runner.forward(Step { admissions: vec![admission], spans: vec![span], shows_drafts: false })?;
        runner.sample(Vec::new())?;
        runner.wait()
    };
    format!("{:#}", run().unwrap_err())
}

#[test]
fn a_rank_that_cannot_start_is_named_with_its_reason() {
    assert_eq!(failure(&Fault::HasNoMemory), "rank 2 has failed: it has no memory");
}

#[test]
fn a_rank_that_holds_a_step_up_is_named_and_not_those_that_wait_for_it() {
    assert_eq!(failure(&Fault::Hangs), "rank 2 hangs: it has held a step up for 3s");
}

#[test]
fn ranks_that_draw_different_tokens_serve_none() {
    assert!(failure(&Fault::DrawsOtherTokens).starts_with("rank 2 drew other tokens than rank 0"));
}

#[test]
fn a_platform_without_ranks_refuses_them_by_name_and_takes_replicas() {
    let start = |layout| Ranks::new(&Interpreter, layout, Box::new(|_| Ok(None)), Vec::new()).map(drop);
    let error = start(Layout { ranks: 2, ..Layout::default() }).unwrap_err().to_string();
    assert!(error.contains("does not support") && error.contains("--tensor-parallel-size"), "{error}");
    start(Layout { replicas: 2, ..Layout::default() }).unwrap();
}
