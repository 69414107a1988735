//! The simulated host memory and other workers. Copies run late, and transfers come late, in part, twice or never.

use std::collections::{BTreeMap, VecDeque};

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::{Moves, Slot};

use super::bugs::Bug;
use super::device::{Contents, dense_page};
use super::simulation::Simulation;
use crate::{Job, Scheduler, SequenceId, TransferTask};

#[derive(Default)]
pub struct Transfers {
    slots: Vec<Contents>,
    /// A batch is emptied once it has run.
    batches: VecDeque<Moves>,
    tasks: Vec<TransferTask>,
    /// The sequence and first page behind each ticket of a loan.
    borrowed: BTreeMap<u64, (SequenceId, usize)>,
    pub leases: Vec<SequenceId>,
}

impl Transfers {
    pub fn new(slots: usize) -> Self {
        Self { slots: vec![Contents::default(); slots], ..Self::default() }
    }

    pub fn has_slots(&self) -> bool {
        !self.slots.is_empty()
    }

    pub fn take_tasks(&mut self, scheduler: &mut Scheduler) {
        self.tasks.extend(scheduler.transfer_tasks());
    }

    pub fn is_quiet(&self) -> bool {
        self.batches.is_empty() && self.tasks.is_empty() && self.borrowed.is_empty() && self.leases.is_empty()
    }
}

impl Simulation {
    /// Starts the moves that go before the next step.
    pub fn start_moves(&mut self) {
        let Some(moves) = self.scheduler.moves() else { return };
        let runs_now = moves.urgent && self.bug != Some(Bug::IgnoredUrgency) || self.one_in(4);
        self.see(if moves.loads.is_empty() { "save" } else { "load" });
        self.transfers.batches.push_back(moves);
        if runs_now {
            (0..self.transfers.batches.len()).for_each(|batch| self.run_batch(batch));
        }
    }

    fn run_batch(&mut self, index: usize) {
        let (Moves { saves, loads, .. }, slots) =
            (std::mem::take(&mut self.transfers.batches[index]), &mut self.transfers.slots);
        saves.into_iter().for_each(|(page, Slot(slot))| slots[slot as usize] = self.device.read(page));
        loads.into_iter().for_each(|(page, Slot(slot))| self.device.write(page, slots[slot as usize]));
    }

    /// Lets some time pass for all that runs beside the steps.
    pub fn transfer(&mut self) -> Result<(), String> {
        while !self.transfers.batches.is_empty() && self.one_in(2) {
            self.run_batch(0);
            self.transfers.batches.pop_front();
            self.scheduler.moved();
        }
        self.transfers.take_tasks(&mut self.scheduler);
        for task in std::mem::take(&mut self.transfers.tasks) {
            if self.one_in(8) { self.answer(task)? } else { self.transfers.tasks.push(task) }
        }
        for id in std::mem::take(&mut self.transfers.leases) {
            if self.one_in(6) {
                let pages = self.below(3 * self.shape.groups.len())..1 + self.below(6 * self.shape.groups.len());
                self.transfers.borrowed.insert(self.scheduler.borrow(id.request, pages.clone()), (id, pages.start));
            }
            if self.one_in(15) { self.scheduler.end_lease(id.request) } else { self.transfers.leases.push(id) }
        }
        Ok(())
    }

    fn transferred_page(&self, job: &Job, number: usize) -> Contents {
        let places = self.groups.needed((job.prompt_len() - 1) / PAGE_TOKENS);
        dense_page(job, &self.shape, places[number])
    }

    fn answer(&mut self, task: TransferTask) -> Result<(), String> {
        match task {
            TransferTask::Fetch { ticket, request, first, slots } => {
                let (_, client) = self.clients.iter().find(|(id, _)| id.request == request).unwrap();
                let (job, is_late) = (client.job.clone(), client.cancelled);
                let pages = if self.one_in(4) { self.below(slots.len()) } else { slots.len() };
                for (index, &Slot(slot)) in slots.iter().enumerate() {
                    // A transfer that breaks off may leave anything in the slots that it did not finish.
                    self.transfers.slots[slot as usize] = if index < pages {
                        self.transferred_page(&job, first + index)
                    } else {
                        [[Some(1); PAGE_TOKENS]; 2]
                    };
                }
                let told = if self.bug == Some(Bug::OverstatedFetch) { slots.len() } else { pages };
                self.scheduler.fetched(ticket, told);
                self.see(match () {
                    () if is_late => "late transfer",
                    () if pages < slots.len() => "lost transfer",
                    () => "transfer",
                });
                if self.one_in(4) {
                    self.scheduler.fetched(ticket, slots.len());
                    self.see("doubled transfer");
                }
            }
            TransferTask::Lend { ticket, slots } => {
                let (id, first) = self.transfers.borrowed.remove(&ticket).ok_or("output: a loan was made twice")?;
                for (index, &Slot(slot)) in (first..).zip(&slots) {
                    // A NaN is the borrower's to find, as it is in the cache.
                    let (lent, right) =
                        (self.transfers.slots[slot as usize], self.transferred_page(&self.clients[&id].job, index));
                    if lent != right && !(self.has_faults() && lent.as_flattened().contains(&None)) {
                        return Err(format!("output: {id:?} lent a wrong page"));
                    }
                    self.see("lent page");
                }
                (0..usize::from(self.bug != Some(Bug::KeptLoan)) * 2).for_each(|_| self.scheduler.end_loan(ticket));
            }
        }
        Ok(())
    }
}
