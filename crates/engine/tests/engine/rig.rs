//! A platform that tests can watch, hold up and break. The server's tests use it too.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokmill_program::{Adapter, Program, TokenId};
use tokmill_runtime::{
    AdapterSlot, Device, Feature, Interpreter, KernelTime, Mask, Moves, Options, Parts, Platform, Runner, Slots, Span,
    StatePages, Step, StepOutput, Unavailable,
};

/// The runner reports NaN for a prompt that starts with this token.
pub const POISON: TokenId = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Forward { tokens: usize, picks: usize },
    Sample { masks: usize },
    Wait,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Work,
    Hang,
    Fail,
    Panic,
}

#[derive(Default)]
pub struct Controls {
    pub calls: Vec<Call>,
    /// What `wait` does. With `Fail`, `wake` fails too.
    mode: Mode,
    pub dropped: bool,
    pub lacks: Vec<Feature>,
    /// The next runner to check new weights refuses them.
    pub refuses_weights: bool,
    /// The tokens that each span with a head's drafts has drawn.
    pub head_runs: Vec<Vec<TokenId>>,
}

#[derive(Clone, Default)]
pub struct Rig(Arc<(Mutex<Controls>, Condvar)>);

impl Rig {
    pub fn controls(&self) -> MutexGuard<'_, Controls> {
        self.0.0.lock().unwrap()
    }

    pub fn set(&self, mode: Mode) {
        self.controls().mode = mode;
        self.0.1.notify_all();
    }

    /// The tokens and picks of each step so far.
    pub fn steps(&self) -> Vec<(usize, usize)> {
        let size = |call: &Call| if let Call::Forward { tokens, picks } = *call { Some((tokens, picks)) } else { None };
        self.controls().calls.iter().filter_map(size).collect()
    }
}

impl Platform for Rig {
    fn name(&self) -> &'static str {
        "rig"
    }

    fn features(&self) -> Vec<Feature> {
        Interpreter.features().into_iter().filter(|feature| !self.controls().lacks.contains(feature)).collect()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        Interpreter.probe()
    }

    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        Interpreter.state_pages(program, options)
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let inner = Interpreter.compile(program, options)?;
        let poisoned = vec![false; options.batching.rows];
        Ok(Box::new(Rigged { inner, rig: self.clone(), poisoned, spans: VecDeque::new(), profiled: None }))
    }
}

struct Rigged {
    inner: Box<dyn Runner>,
    rig: Rig,
    /// By row.
    poisoned: Vec<bool>,
    /// For each step in flight, which spans are poisoned.
    spans: VecDeque<Vec<(Span, bool)>>,
    profiled: Option<Instant>,
}

impl Runner for Rigged {
    fn pages(&self) -> usize {
        self.inner.pages()
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        step.admissions.iter().for_each(|new| self.poisoned[new.row.0 as usize] = new.tokens[0] == POISON);
        let (tokens, picks) = step.spans.iter().fold((0, 0), |sum, span| (sum.0 + span.len, sum.1 + span.picks));
        self.rig.controls().calls.push(Call::Forward { tokens, picks });
        self.spans
            .push_back(step.spans.iter().map(|span| (span.clone(), self.poisoned[span.row.0 as usize])).collect());
        self.inner.forward(step)
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        self.inner.drafts()
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.rig.controls().calls.push(Call::Sample { masks: masks.len() });
        self.inner.sample(masks)
    }

    fn wait(&mut self) -> Result<StepOutput> {
        self.rig.controls().calls.push(Call::Wait);
        let mode = self.rig.0.1.wait_while(self.rig.controls(), |controls| controls.mode == Mode::Hang).unwrap().mode;
        match mode {
            Mode::Fail => bail!("the device fell off the bus"),
            Mode::Panic => panic!("a kernel's assertion failed"),
            Mode::Work | Mode::Hang => {}
        }
        let mut output = self.inner.wait()?;
        let (mut picks, mut verdicts) = (output.picks.iter_mut(), output.verdicts.iter());
        for (span, nan) in self.spans.pop_front().unwrap() {
            let count = span.draft.map_or(span.picks, |_| 1 + verdicts.next().unwrap().accepted);
            let mut own: Vec<_> = picks.by_ref().take(count).collect();
            own.iter_mut().for_each(|pick| pick.corrupted |= nan);
            if span.draft.is_some_and(|draft| draft.by_head) {
                self.rig.controls().head_runs.push(own.iter().map(|pick| pick.token).collect());
            }
        }
        if let Some(start) = self.profiled.map(|since| since.elapsed()) {
            output.kernels =
                ["left", "right"].map(|name| KernelTime { name, start, duration: Duration::from_nanos(9) }).into();
        }
        Ok(output)
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        self.inner.add_slots(bytes)
    }

    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        self.inner.start_moves(moves)
    }

    fn start_adapter_load(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        self.inner.start_adapter_load(slot, adapter)
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.inner.sleep(park)
    }

    fn check_weights(&mut self, _: &Program) -> Result<()> {
        anyhow::ensure!(!std::mem::take(&mut self.rig.controls().refuses_weights), "its files are missing");
        Ok(())
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.inner.load_weights(program)
    }

    fn wake(&mut self, _: Parts) -> Result<()> {
        anyhow::ensure!(self.rig.controls().mode != Mode::Fail, "the memory is taken");
        Ok(())
    }

    fn profile(&mut self, on: bool) -> Result<()> {
        self.profiled = on.then(Instant::now);
        Ok(())
    }
}

impl Drop for Rigged {
    fn drop(&mut self) {
        self.rig.controls().dropped = true;
    }
}
