//! Puts adapters in their slots, on a thread of its own. `kernels/adapters.cuh` has the layout.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use tokmill_program::{Adapter, LowRank};
use tokmill_runtime::AdapterSlot;

use crate::abi::{CHUNK_RANKS, Ptr};
use crate::driver::{Event, Gpu, Stream, parallel};
use crate::lower::{UpdatedMatrix, slab_row};

/// More would take the cores that steps and requests need.
const THREADS: usize = 8;
const RANKS: usize = CHUNK_RANKS as usize;

struct Load {
    slot: AdapterSlot,
    adapter: Arc<Adapter>,
    /// The steps that may read the slot's earlier adapter.
    steps_done: Event,
}

pub struct AdapterLoader {
    /// Both are taken when it is dropped.
    loads: Option<Sender<Load>>,
    thread: Option<JoinHandle<()>>,
    ended: Receiver<Result<()>>,
}

impl AdapterLoader {
    pub fn new(gpu: &Arc<Gpu>, matrices: Vec<UpdatedMatrix>) -> Result<Self> {
        let (loads, waiting) = mpsc::channel();
        let (end, ended) = mpsc::channel();
        let gpu = gpu.clone();
        let thread = thread::Builder::new().name("adapter loads".into()).spawn(move || {
            // The receiver outlives this thread.
            waiting.iter().for_each(|load| _ = end.send(fill(&gpu, &matrices, &load)));
        })?;
        Ok(Self { loads: Some(loads), thread: Some(thread), ended })
    }

    pub fn start(&self, slot: AdapterSlot, adapter: Arc<Adapter>, steps: &Stream) -> Result<()> {
        let steps_done = Event::new(steps.gpu())?;
        steps.record(&steps_done)?;
        let sent = self.loads.as_ref().and_then(|loads| loads.send(Load { slot, adapter, steps_done }).ok());
        sent.context("the thread that loads adapters has ended")
    }

    /// Whether the oldest load has ended.
    pub fn has_loaded(&self) -> Result<bool> {
        match self.ended.try_recv() {
            Ok(outcome) => outcome.map(|()| true),
            Err(TryRecvError::Empty) => Ok(false),
            Err(TryRecvError::Disconnected) => bail!("the thread that loads adapters has ended"),
        }
    }
}

impl Drop for AdapterLoader {
    fn drop(&mut self) {
        // Loads in flight still use the memory.
        self.loads = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn fill(gpu: &Arc<Gpu>, matrices: &[UpdatedMatrix], load: &Load) -> Result<()> {
    let Load { slot, adapter, steps_done } = load;
    gpu.bind()?;
    steps_done.wait()?;
    let copy = |(stream, values): &mut (Stream, Vec<u16>), matrix: &UpdatedMatrix| {
        pack(matrix, adapter, values)?;
        let to = matrix.updates.first.at(slot.0 as usize * matrix.updates.slot_bytes as usize);
        stream.upload(Ptr::new(to.0), values)?;
        stream.wait()
    };
    parallel::map(matrices, THREADS, || Ok((Stream::new(gpu)?, Vec::new())), copy).map(drop)
}

/// Replaces `values` with what a matrix's room in a slot starts with.
fn pack(matrix: &UpdatedMatrix, adapter: &Adapter, values: &mut Vec<u16>) -> Result<()> {
    let UpdatedMatrix { updates: layout, copies, turn } = matrix;
    let updates = || copies.iter().flatten().map(|(site, placement)| (adapter.updates.get(site), placement));
    let rank = updates().filter_map(|(update, _)| update.map(LowRank::rank)).fold(0, usize::max);
    let chunks = rank.div_ceil(RANKS);
    ensure!(chunks <= layout.chunks as usize, "an adapter has the rank {rank}, which its slot has no room for");
    values.clear();
    values.resize(layout.bytes(chunks) / size_of::<u16>(), 0);
    let (header, factors) = values.split_at_mut(layout.header_bytes as usize / size_of::<u16>());
    let scales = updates().map(|(update, _)| update.map_or(0, |update| update.scale.to_bits()));
    for (to, word) in header.as_chunks_mut().0.iter_mut().zip([chunks as u32].into_iter().chain(scales)) {
        *to = [word as u16, (word >> 16) as u16];
    }

    let ([a_len, b_len], parts, inputs) = (layout.chunk_values(), layout.parts as usize, layout.inputs as usize);
    for (index, (update, placement)) in updates().enumerate() {
        let Some(LowRank { a, b, .. }) = update else { continue };
        let (copy, part) = (index / parts, index % parts);
        let [a, b] = [a, b].map(|factor| Vec::from_iter(factor.vectors()));
        for (chunk, (a, b)) in a.chunks(RANKS).zip(b.chunks(RANKS)).enumerate() {
            let (to_a, to_b) = factors[(chunk * copies.len() + copy) * (a_len + b_len)..].split_at_mut(a_len);
            for (to, vector) in to_a[part * RANKS * inputs..].chunks_mut(inputs).zip(a) {
                to.iter_mut().zip(*vector).for_each(|(to, value)| *to = value.to_bits());
            }
            for row in 0..b[0].len() {
                let channel = placement.channel(row, *turn);
                let to = &mut to_b[(channel / 16 * 16 + slab_row(channel)) * RANKS..];
                to.iter_mut().zip(b).for_each(|(to, vector)| *to = vector[row].to_bits());
            }
        }
    }
    Ok(())
}
