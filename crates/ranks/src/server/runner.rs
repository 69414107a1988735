//! A replica's ranks as one runner. Each call goes to all of them, and all must answer alike.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use anyhow::{Result, bail};
use tokmill_program::{Adapter, Head, Program, TokenId};
use tokmill_runtime::sparse::Kept;
use tokmill_runtime::{AdapterSlot, KernelTime, Mask, Moves, Options, Parts, Pick, Runner, Slots, Step, StepOutput};

use super::replica::{Member, Replica};
use super::sharder::Sharder;
use super::slots::RankSlots;
use crate::messages::{Answer, Order};
use crate::weights::describe;

pub struct RanksRunner {
    replica: Replica,
    sharder: Sharder,
    /// The outline of each rank's program.
    outlines: Vec<Program>,
    pages: usize,
    /// The ranks that have not yet ended the oldest batch of moves, and the oldest load of an adapter.
    moving: Vec<usize>,
    loading: Vec<usize>,
}

/// Takes apart an answer, whose kind follows from the order.
macro_rules! expect {
    ($answer:expr, $pattern:pat => $result:expr) => {
        match $answer {
            $pattern => $result,
            _ => unreachable!("a rank of this release answers what it is asked"),
        }
    };
}

impl RanksRunner {
    pub fn compile(mut replica: Replica, sharder: Sharder, program: &Program, options: &Options) -> Result<Self> {
        let outlines = each_at_once(&replica, |rank, member| {
            let (mut shard, mut options) = sharder.with_options(rank, program, options);
            send_weights(member, [&mut shard].into_iter().chain(options.drafter_programs_mut()).collect())?;
            let outline = shard.outline();
            member.send(&Order::Compile(shard, Box::new(options))).map(|()| outline)
        })?;
        let pools = replica.answers(&replica.all(), false)?.into_iter();
        let pages = pools.map(|pool| expect!(pool, Answer::Count(pages) => pages as usize)).min().unwrap_or(0);
        Ok(Self { moving: replica.all(), loading: replica.all(), replica, sharder, outlines, pages })
    }

    /// Sends each rank the order that has its shard of `program`.
    fn ask_with(&mut self, program: &Program, order: fn(Program) -> Order) -> Result<()> {
        each_at_once(&self.replica, |rank, member| {
            let mut shard = self.sharder.target(rank, program);
            send_weights(member, vec![&mut shard])?;
            member.send(&order(shard))
        })?;
        self.replica.answers(&self.replica.all(), false).map(drop)
    }

    /// A report of sparse attention with all KV heads, from each rank's report of its own.
    fn join_reports(&self, reports: &[&Kept]) -> Kept {
        let Some(shard) = self.outlines[0].shard() else { return reports[0].clone() };
        let layers = shard.whole.attentions().zip(self.outlines[0].attentions()).enumerate();
        let mut joined = Kept::default();
        let mut first = 0;
        for (_, (whole, own)) in layers.filter(|(layer, _)| self.sharder.sparse_layers.contains(layer)) {
            for head in 0..whole.kv_heads {
                let report = reports[head * shard.ranks / whole.kv_heads];
                joined.heads.push(report.heads[first + head % own.kv_heads].clone());
            }
            first += own.kv_heads;
        }
        joined
    }
}

/// Runs `work` for each rank, on a thread of its own.
fn each_at_once<T: Send>(replica: &Replica, work: impl Fn(usize, &Member) -> Result<T> + Sync) -> Result<Vec<T>> {
    let work = &work;
    thread::scope(|scope| {
        let members = replica.members.iter().enumerate();
        let threads: Vec<_> = members.map(|(rank, member)| scope.spawn(move || work(rank, member))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn send_weights(member: &Member, programs: Vec<&mut Program>) -> Result<()> {
    describe(programs, member.node.as_ref(), |source| member.send(&Order::Weight(source)))
}

/// Asks the `pending` ranks whether something has ended. Once all have said so, all are pending for the next.
fn poll(replica: &mut Replica, pending: &mut Vec<usize>, order: &Order) -> Result<bool> {
    pending.iter().try_for_each(|&rank| replica.members[rank].send(order))?;
    let mut answers = replica.answers(pending, true)?.into_iter();
    pending.retain(|_| expect!(answers.next(), Some(Answer::Ended(has_ended)) => !has_ended));
    let has_ended = pending.is_empty();
    if has_ended {
        *pending = replica.all();
    }
    Ok(has_ended)
}

/// A platform has only so many names of kernels, so each is kept for good.
fn kernel_name(name: String) -> &'static str {
    static KNOWN: LazyLock<Mutex<HashSet<&'static str>>> = LazyLock::new(Mutex::default);
    let mut known = KNOWN.lock().expect("no holder panics");
    let name = known.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
    known.insert(name);
    name
}

impl Runner for RanksRunner {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.replica.send(&Order::Forward(step))
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        Ok(expect!(self.replica.ask_of_step(&Order::Drafts)?.swap_remove(0), Answer::Drafts(drafts) => drafts))
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.replica.send(&Order::Sample(masks))
    }

    /// The kernels are those of the first rank.
    fn wait(&mut self) -> Result<StepOutput> {
        let answers = self.replica.ask_of_step(&Order::Wait)?.into_iter();
        let mut steps =
            answers.map(|it| expect!(it, Answer::Step { picks, verdicts, kernels } => (picks, verdicts, kernels)));
        let (mut picks, verdicts, kernels) = steps.next().expect("a replica has a rank");
        let others: Vec<Vec<Pick>> = steps.map(|(picks, ..)| picks).collect();

        let is_alike = |other: &Vec<Pick>| other.iter().map(|it| it.token).eq(picks.iter().map(|it| it.token));
        if let Some(other) = others.iter().position(|other| !is_alike(other)) {
            let [first, other] = [0, other + 1].map(|rank| &self.replica.members[rank].name);
            bail!(self.replica.watch.fail(format!("{other} drew other tokens than {first}; a device may be faulty")));
        }
        for (index, pick) in picks.iter_mut().enumerate() {
            if let Some(kept) = pick.logprobs.as_mut().and_then(|logprobs| logprobs.kept.as_mut()) {
                let of_others = others.iter().filter_map(|picks| picks[index].logprobs.as_ref()?.kept.as_ref());
                *kept = self.join_reports(&[&*kept].into_iter().chain(of_others).collect::<Vec<_>>());
            }
        }
        let kernels =
            kernels.into_iter().map(|(name, start, duration)| KernelTime { name: kernel_name(name), start, duration });
        Ok(StepOutput { picks, verdicts, kernels: kernels.collect() })
    }

    fn on_failure(&mut self, report: Box<dyn FnOnce(String) + Send>) {
        self.replica.watch.on_failure(report);
    }

    fn profile(&mut self, on: bool) -> Result<()> {
        self.replica.members[0].send(&Order::Profile(on))
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        let answers = self.replica.ask(&Order::AddSlots(bytes.div_ceil(self.replica.members.len())))?;
        let mut slots = RankSlots { count: usize::MAX, parts: Vec::new() };
        for (answer, member) in answers.into_iter().zip(&self.replica.members) {
            let (count, page_bytes) = expect!(answer, Answer::Slots { count, page_bytes } => (count, page_bytes));
            slots.count = slots.count.min(count);
            slots.parts.push((member.clone(), page_bytes));
        }
        Ok(Arc::new(slots))
    }

    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        self.replica.send(&Order::StartMoves(moves))
    }

    fn has_moved(&mut self) -> Result<bool> {
        poll(&mut self.replica, &mut self.moving, &Order::HasMoved)
    }

    fn start_adapter_load(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        let send = |rank: usize, member: &Member| {
            let outline = &self.outlines[rank];
            let own = if outline.shard().is_some() { adapter.for_shard(outline).into() } else { adapter.clone() };
            member.send(&Order::StartAdapterLoad(slot, own))
        };
        each_at_once(&self.replica, send).map(drop)
    }

    fn has_loaded_adapter(&mut self) -> Result<bool> {
        poll(&mut self.replica, &mut self.loading, &Order::HasLoadedAdapter)
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.replica.ask(&Order::Sleep { park }).map(drop)
    }

    /// If some ranks fail, the others keep what they have taken.
    fn wake(&mut self, parts: Parts) -> Result<()> {
        self.replica.ask(&Order::Wake(parts)).map(drop)
    }

    fn check_weights(&mut self, program: &Program) -> Result<()> {
        self.ask_with(program, Order::CheckWeights)
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.ask_with(program, Order::LoadWeights)
    }

    fn load_head(&mut self, head: &Head, target: &Program) -> Result<()> {
        each_at_once(&self.replica, |rank, member| {
            let mut target = self.sharder.target(rank, target);
            let mut head = self.sharder.head(head, &target);
            send_weights(member, [&mut target].into_iter().chain(head.programs_mut()).collect())?;
            member.send(&Order::LoadHead(head, target))
        })?;
        self.replica.answers(&self.replica.all(), false).map(drop)
    }

    /// On the fullest device.
    fn memory_in_use(&mut self) -> u64 {
        let answers = self.replica.ask(&Order::MemoryInUse).unwrap_or_default();
        answers.into_iter().map(|answer| expect!(answer, Answer::Count(bytes) => bytes)).max().unwrap_or(0)
    }
}
