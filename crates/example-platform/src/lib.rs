//! A platform that uses nothing but tokmill's public API. Its "device" is the plain loops in `device.rs`, which a
//! vendor would replace with calls to their own.
//!
//! It leaves rows, drafts and sampling to [`Host`], so all that it computes is logits.

mod device;

use std::collections::VecDeque;

use tokmill::platform::anyhow::{Context, Result};
use tokmill::platform::{
    Batching, Device, Feature, Host, Mask, Options, PAGE_TOKENS, Platform, Program, Runner, Step, StepOutput, TokenId,
    Unavailable,
};

use crate::device::Loops;

/// With this set, the device is missing.
const UNPLUGGED: &str = "EXAMPLE_UNPLUGGED";

pub struct Example;

impl Platform for Example {
    fn name(&self) -> &'static str {
        "example"
    }

    fn features(&self) -> Vec<Feature> {
        vec![Feature::Lookup, Feature::Blocks]
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        if std::env::var_os(UNPLUGGED).is_some() {
            return Err(Unavailable::new("the device is unplugged", format!("unset {UNPLUGGED}"), false));
        }
        Ok(Device::new("plain loops on one core", "loops", Batching::new(8, 8, 64)))
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let pages = options.pages.unwrap_or(options.context.div_ceil(PAGE_TOKENS));
        Ok(Box::new(ExampleRunner {
            host: Host::new(options.batching.rows, options.drafter.as_ref()),
            device: Loops::load(program, options.vocab, pages)?,
            pages,
            drafts: Vec::new(),
            done: VecDeque::new(),
        }))
    }
}

/// It computes within each call. A real device would only be started there, and waited for in `wait`.
struct ExampleRunner {
    host: Host,
    device: Loops,
    pages: usize,
    drafts: Vec<Vec<TokenId>>,
    done: VecDeque<StepOutput>,
}

impl Runner for ExampleRunner {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.drafts = self.host.draft(step, &mut self.device)?;
        self.host.forward(&mut self.device)
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        Ok(self.drafts.clone())
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.done.push_back(self.host.sample(&masks, &mut self.device)?);
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        self.done.pop_front().context("no step is in flight")
    }
}
