//! Carries out the server's orders on the rank's runner.

use std::mem::take;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::{Context, Result, anyhow, bail};
use tokmill_program::Program;
use tokmill_runtime::{Options, Platform, Runner, StepOutput};

use super::Shared;
use super::mesh::Mesh;
use crate::layout::Assignment;
use crate::messages::{Answer, Order, Outbox, Reply, Source};
use crate::weights::attach;

pub(super) struct Worker {
    platform: &'static dyn Platform,
    assignment: Assignment,
    outbox: Outbox,
    shared: Arc<Shared>,
    mesh: Option<Arc<Mesh>>,
    runner: Option<Box<dyn Runner>>,
    /// Those of the next order that has programs.
    sources: Vec<Source>,
}

impl Worker {
    pub fn new(platform: &'static dyn Platform, assignment: Assignment, outbox: Outbox, shared: Arc<Shared>) -> Self {
        Self { platform, assignment, outbox, shared, mesh: None, runner: None, sources: Vec::new() }
    }

    /// An error ends the rank.
    pub fn run(&mut self, listener: &TcpListener, orders: &Receiver<Order>) -> Result<()> {
        for order in orders {
            let answer = match order {
                Order::Meet(addresses) => {
                    let device = self.platform.probe().map_err(|why| anyhow!("{}; {}", why.reason, why.remedy))?;
                    self.mesh =
                        Some(Mesh::connect(&self.assignment, listener, &addresses, self.shared.clone())?.into());
                    Some(Ok(Answer::Kernels(device.kernels.into())))
                }
                Order::Weight(source) => {
                    self.sources.push(source);
                    None
                }
                Order::Compile(program, options) => Some(Ok(Answer::Count(self.compile(program, *options)? as u64))),
                order => self.call(order)?,
            };
            if let Some(answer) = answer {
                self.outbox.send(&Reply::Answer(answer.map_err(|error| format!("{error:#}"))))?;
            }
        }
        Ok(())
    }

    /// Returns the size of its pool.
    fn compile(&mut self, mut program: Program, mut options: Options) -> Result<usize> {
        attach([&mut program].into_iter().chain(options.drafter_programs_mut()).collect(), take(&mut self.sources))?;
        if self.platform.uses_host_memory() {
            options.memory_share /= self.assignment.layout.local().len() as f64;
        }
        let runner = match program.shard() {
            Some(_) => {
                self.platform.compile_shard(&program, &options, self.mesh.clone().context("it has no peers")?)?
            }
            None => self.platform.compile(&program, &options)?,
        };
        tokmill_models::check_unchanged(&program)?;
        options.drafter_programs_mut().into_iter().try_for_each(|program| tokmill_models::check_unchanged(program))?;
        Ok(self.runner.insert(runner).pages())
    }

    /// The answer, if the order has one. An error in that leaves the rank alive.
    fn call(&mut self, order: Order) -> Result<Option<Result<Answer>>> {
        let runner = self.runner.as_mut().context("it has no runner")?;
        let done = |outcome: Result<()>| outcome.map(|()| Answer::Done);
        Ok(Some(match order {
            Order::Forward(step) => return runner.forward(step).map(|()| None),
            Order::Sample(masks) => return runner.sample(masks).map(|()| None),
            Order::Profile(on) => return runner.profile(on).map(|()| None),
            Order::StartMoves(moves) => return runner.start_moves(moves).map(|()| None),
            Order::StartAdapterLoad(slot, adapter) => return runner.start_adapter_load(slot, adapter).map(|()| None),
            Order::Drafts => Ok(Answer::Drafts(runner.drafts()?)),
            Order::Wait => {
                let StepOutput { picks, verdicts, kernels } = runner.wait()?;
                let kernels = kernels.into_iter().map(|it| (it.name.into(), it.start, it.duration)).collect();
                Ok(Answer::Step { picks, verdicts, kernels })
            }
            Order::HasMoved => Ok(Answer::Ended(runner.has_moved()?)),
            Order::HasLoadedAdapter => Ok(Answer::Ended(runner.has_loaded_adapter()?)),
            Order::MemoryInUse => Ok(Answer::Count(runner.memory_in_use())),
            Order::AddSlots(bytes) => runner.add_slots(bytes).map(|slots| {
                let slots = self.shared.slots.get_or_init(|| slots);
                Answer::Slots { count: slots.count(), page_bytes: slots.page_bytes() }
            }),
            // The others have lost their pages, so this one cannot go on as it was.
            Order::Sleep { park } => done(Ok(runner.sleep(park)?)),
            Order::Wake(parts) => done(runner.wake(parts)),
            Order::CheckWeights(mut program) => {
                done(attach(vec![&mut program], take(&mut self.sources)).and_then(|()| runner.check_weights(&program)))
            }
            Order::LoadWeights(mut program) => done(
                attach(vec![&mut program], take(&mut self.sources))
                    .and_then(|()| runner.load_weights(&program))
                    .and_then(|()| tokmill_models::check_unchanged(&program)),
            ),
            Order::LoadHead(mut head, mut target) => {
                let programs = [&mut target].into_iter().chain(head.programs_mut()).collect();
                done(attach(programs, take(&mut self.sources)).and_then(|()| runner.load_head(&head, &target)))
            }
            Order::Heartbeat
            | Order::Meet(_)
            | Order::Weight(_)
            | Order::Compile(..)
            | Order::ReadSlot(_)
            | Order::WriteSlot(..)
            | Order::Stop => bail!("that order is not for the runner"),
        }))
    }
}
