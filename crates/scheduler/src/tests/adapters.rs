//! Slots for adapters: the device's side of them, and their rules.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokmill_program::Adapter;
use tokmill_runtime::{AdapterSlot, Row};

use super::bench::{Bench, id, tokens};
use super::job;
use crate::{Job, NamedAdapter, Plan, Scheduler, SequenceId};

pub fn adapter(number: u8) -> NamedAdapter {
    let weights = Arc::new(Adapter { updates: BTreeMap::new(), digest: [number; 32] });
    NamedAdapter { name: number.to_string().into(), id: number.into(), weights }
}

/// What a device's slots hold. One that is being loaded holds nothing.
#[derive(Default)]
pub struct DeviceSlots {
    held: BTreeMap<u32, [u8; 32]>,
    rows: BTreeMap<Row, Option<AdapterSlot>>,
    loads: VecDeque<(u32, [u8; 32])>,
    pub loaded: usize,
}

impl DeviceSlots {
    pub fn start_loads(&mut self, scheduler: &mut Scheduler) {
        for (AdapterSlot(slot), adapter) in scheduler.adapter_loads() {
            self.held.remove(&slot);
            self.loads.push_back((slot, adapter.digest));
        }
    }

    pub fn end_a_load(&mut self, scheduler: &mut Scheduler) {
        if let Some((slot, digest)) = self.loads.pop_front() {
            self.held.insert(slot, digest);
            self.loaded += 1;
            scheduler.adapter_loaded();
        }
    }

    pub fn sleep(&mut self) {
        self.held.clear();
    }

    /// Whether each span's row has the adapter of its job.
    pub fn serve(&mut self, plan: &Plan, wanted: impl Fn(&SequenceId) -> Option<[u8; 32]>) -> bool {
        self.rows.extend(plan.step.admissions.iter().map(|admission| (admission.row, admission.adapter)));
        let has = |row| self.rows[row].map(|AdapterSlot(slot)| self.held.get(&slot).copied());
        plan.owners.iter().zip(&plan.step.spans).all(|(id, span)| has(&span.row) == wanted(id).map(Some))
    }
}

struct Rig {
    bench: Bench,
    slots: DeviceSlots,
}

impl Rig {
    fn new(slots: usize) -> Self {
        let mut bench = Bench::new(16, 256, 4000);
        bench.scheduler = bench.scheduler.with_adapter_slots(slots);
        Self { bench, slots: DeviceSlots::default() }
    }

    fn submit(&mut self, id: SequenceId, number: Option<u8>, max_tokens: usize) {
        let job = Job { adapter: number.map(adapter), ..job(&tokens(100 * id.request as u32, 5), max_tokens, 0) };
        self.bench.scheduler.submit(id, job.into());
    }

    /// A step, beside which every load ends.
    fn turn(&mut self) -> bool {
        let has_stepped = self.bench.turn();
        self.slots.start_loads(&mut self.bench.scheduler);
        let is_loading = self.bench.scheduler.is_loading_adapter();
        while self.bench.scheduler.is_loading_adapter() {
            self.slots.end_a_load(&mut self.bench.scheduler);
        }
        has_stepped || is_loading
    }

    fn first_step(&self, request: u64) -> Option<usize> {
        self.bench.steps.iter().position(|step| step.iter().any(|span| span.0 == request))
    }
}

#[test]
fn a_hundred_adapters_all_pass_through_four_slots_while_four_others_never_rest() {
    let mut rig = Rig::new(4);
    let mut requests = 0..;
    let mut rare = Vec::new();
    for turn in 0..2000 {
        // They overlap, so a slot that kept admitting them would never be idle.
        if turn % 3 == 0 {
            (200..204).for_each(|busy| rig.submit(id(requests.next().unwrap()), Some(busy), 6));
        }
        if turn % 15 == 14 && rare.len() < 100 {
            let request = requests.next().unwrap();
            rig.submit(id(request), Some(rare.len() as u8), 3);
            rare.push((request, rig.bench.steps.len()));
        }
        rig.turn();
    }
    let longest_wait = rare.iter().map(|&(request, arrival)| rig.first_step(request).unwrap() - arrival).max();
    assert!(rare.len() == 100 && longest_wait <= Some(15), "{longest_wait:?}");
    assert!(rare.iter().all(|&(request, _)| rig.bench.drawn(request).len() == 3));
}

#[test]
fn requests_that_wait_together_for_an_adapter_share_one_load_of_it() {
    let mut rig = Rig::new(2);
    (0..40).for_each(|request| rig.submit(id(request), Some(request as u8 % 5), 4));
    while rig.turn() {}
    assert!((0..40).all(|request| rig.bench.drawn(request).len() == 4));
    assert_eq!(rig.slots.loaded, 5);
}

#[test]
fn a_load_holds_up_only_the_requests_that_need_it() {
    let mut rig = Rig::new(2);
    rig.submit(id(0), Some(1), 50);
    (0..3).for_each(|_| _ = rig.turn());
    for (request, number) in [(1, Some(2)), (2, None), (3, Some(1))] {
        rig.submit(id(request), number, 50);
    }
    for _ in 0..5 {
        rig.bench.turn();
        rig.slots.start_loads(&mut rig.bench.scheduler);
        assert_eq!(rig.bench.steps.last().unwrap().iter().map(|span| span.0).collect::<Vec<_>>(), [0, 2, 3]);
    }
    let names = rig.bench.scheduler.changed_adapter_names().unwrap();
    assert_eq!([names.running, names.waiting], [["1".into()].into(), ["2".into()].into()]);
    rig.slots.end_a_load(&mut rig.bench.scheduler);
    rig.turn();
    assert_eq!(rig.first_step(1), Some(rig.bench.steps.len() - 1));
}

#[test]
fn a_closed_slot_admits_no_request_of_a_worse_priority() {
    let mut rig = Rig::new(1);
    (0..64).for_each(|request| rig.submit(SequenceId { priority: 1, ..id(request) }, Some(1), 10));
    (0..3).for_each(|_| _ = rig.turn());
    rig.submit(id(64), Some(2), 1);
    while rig.turn() {}
    assert!(rig.first_step(64).unwrap() < rig.first_step(16).unwrap());
}

#[test]
fn the_adapter_that_has_been_idle_longest_gives_up_its_slot() {
    let mut rig = Rig::new(2);
    for (request, number) in (0..).zip([1, 2, 1, 3, 1]) {
        rig.submit(id(request), Some(number), 2);
        while rig.turn() {}
    }
    assert_eq!(rig.slots.loaded, 3);
}
