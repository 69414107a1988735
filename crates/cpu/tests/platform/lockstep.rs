//! A platform that runs each step on several others, and fails unless they agree to the bit.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_cpu::CpuWith;
use tokmill_program::{Adapter, Extent, Program, TokenId};
use tokmill_runtime::{
    AdapterSlot, Device, Encoder, Feature, Fusion, Mask, Moves, Options, Platform, Runner, Slots, StatePages, Step,
    StepOutput, Tensor, Unavailable,
};

pub struct Lockstep(pub Vec<CpuWith>);

impl Platform for Lockstep {
    fn name(&self) -> &'static str {
        self.0[0].kernels.name()
    }

    fn features(&self) -> Vec<Feature> {
        self.0[0].features()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        self.0[0].probe()
    }

    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        self.0[0].state_pages(program, options)
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let runners = self.0.iter().map(|cpu| Ok((*cpu, cpu.compile(program, options)?)));
        Ok(Box::new(Runners(runners.collect::<Result<_>>()?)))
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(Encoders(
            self.0.iter().map(|cpu| cpu.compile_encoder(program, largest, fusion)).collect::<Result<_>>()?,
        )))
    }
}

struct Encoders(Vec<Box<dyn Encoder>>);

impl Encoder for Encoders {
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        let results = self.0[0].run(items)?;
        for other in &mut self.0[1..] {
            let mut pairs = other.run(items)?.into_iter().flatten().zip(results.iter().flatten());
            ensure!(pairs.all(|(a, b)| a == *b || a.is_nan() && b.is_nan()), "two paths or thread counts differ");
        }
        Ok(results)
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.0.iter_mut().try_for_each(|encoder| encoder.load_weights(program))
    }
}

struct Runners(Vec<(CpuWith, Box<dyn Runner>)>);

impl Runner for Runners {
    fn pages(&self) -> usize {
        self.0[0].1.pages()
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.0.iter_mut().try_for_each(|(_, runner)| runner.forward(step.clone()))
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        self.0.iter_mut().try_fold(Vec::new(), |_, (_, runner)| runner.drafts())
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.0.iter_mut().try_for_each(|(_, runner)| runner.sample(masks.clone()))
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let first = self.0[0].0;
        let output = self.0[0].1.wait()?;
        for (cpu, runner) in &mut self.0[1..] {
            ensure!(runner.wait()?.picks == output.picks, "{cpu:?} and {first:?} differ");
        }
        Ok(output)
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        // Each has slots of its own, so the first goes on alone.
        self.0.truncate(1);
        self.0[0].1.add_slots(bytes)
    }

    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        self.0[0].1.start_moves(moves)
    }

    fn has_moved(&mut self) -> Result<bool> {
        self.0[0].1.has_moved()
    }

    fn start_adapter_load(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        self.0.iter_mut().try_for_each(|(_, runner)| runner.start_adapter_load(slot, adapter.clone()))
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.0.iter_mut().try_for_each(|(_, runner)| runner.sleep(park))
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.0.iter_mut().try_for_each(|(_, runner)| runner.load_weights(program))
    }
}
