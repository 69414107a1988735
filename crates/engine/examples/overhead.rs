//! Measures the step loop's own time, on a device that takes none.
//!
//! `cargo run -p tokmill-engine --example overhead`

use std::collections::VecDeque;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokmill_engine::{Config, Engine, Request, SpeculativeConfig};
use tokmill_models::testing::Tiny;
use tokmill_program::{Program, TokenId};
use tokmill_runtime::{
    Device, Feature, Interpreter, Mask, Options, Pick, Platform, Runner, Step, StepOutput, Unavailable,
};

const OUTPUT: usize = 1000;

/// Reports each step's row count and when it began.
struct Idle {
    steps: Sender<(usize, Instant)>,
    picks: VecDeque<usize>,
}

impl Platform for Idle {
    fn name(&self) -> &'static str {
        "idle"
    }

    fn features(&self) -> Vec<Feature> {
        Interpreter.features()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        Interpreter.probe()
    }

    fn compile(&self, _: &Program, _: &Options) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Self { steps: self.steps.clone(), picks: VecDeque::new() }))
    }
}

impl Runner for Idle {
    fn pages(&self) -> usize {
        1 << 18
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.picks.push_back(step.spans.iter().map(|span| span.picks).sum());
        Ok(self.steps.send((step.spans.len(), Instant::now()))?)
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        anyhow::bail!("there is no drafter")
    }

    fn sample(&mut self, _: Vec<Mask>) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let pick = Pick { token: 97, ..Pick::default() };
        Ok(StepOutput { picks: vec![pick; self.picks.pop_front().unwrap_or(0)], ..StepOutput::default() })
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    Tiny { context: 1 << 16, ..Tiny::default() }.write(folder.path())?;
    for (rows, prompt) in [(1, 128), (64, 128), (64, 32_000), (512, 128)] {
        let (steps, began) = channel();
        let speculative = SpeculativeConfig { num_speculative_tokens: Some(0), ..SpeculativeConfig::default() };
        let config =
            Config { speculative, max_num_seqs: Some(rows), max_num_batched_tokens: Some(8192), ..Config::default() };
        let engine = Engine::start(folder.path(), &Idle { steps, picks: VecDeque::new() }, &config)?;
        let mut readers = Vec::new();
        for _ in 0..rows.div_ceil(64) {
            let request =
                Request { prompt: vec![1; prompt], n: rows.min(64), max_tokens: Some(OUTPUT), ..Request::default() };
            let mut generation = engine.submit(request)?;
            readers.push(tokio::spawn(async move { while generation.next().await.is_some() {} }));
        }
        for reader in readers {
            reader.await?;
        }
        let full: Vec<Instant> = began.try_iter().filter(|step| step.0 == rows).map(|step| step.1).collect();
        let mut times: Vec<Duration> = full.windows(2).map(|pair| pair[1] - pair[0]).collect();
        times.sort();
        println!("{rows} rows after {prompt} tokens: {:.1?} a step (median)", times[times.len() / 2]);
    }
    Ok(())
}
