//! Runs steps: writes a step's plan to the device, replays the graph for its size, and collects its picks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokmill_program::{KernelTime, Mask, PAGE_TOKENS, PageId, Runner, Step, StepOutput};

use crate::abi::{Draw, Picked, Token};
use crate::draws::{self, Drawer};
use crate::driver::{Allocation, Event, Graph, Pinned, Stream};
use crate::items::{self, Reader, Room};
use crate::kernels::Kernels;
use crate::launch::Launch;
use crate::memory::Ptr;
use crate::pass::{Placed, Size, bucket};
use crate::patches::Patches;
use crate::selection::{Reports, Selected, Selection};

pub struct CudaRunner {
    stream: Stream,
    /// Each with the names of its kernels. A size is captured when it first occurs.
    graphs: HashMap<Size, (Graph, Vec<&'static str>)>,
    /// The launches that make logits, by the bucket of tokens and the number of picks.
    heads: HashMap<(usize, usize), Vec<Launch>>,
    kernels: Kernels,
    placed: Placed,
    rows: Vec<HostRow>,
    selection: Selection,
    /// Steps use these in turn.
    flights: [Flight; 2],
    started: usize,
    finished: usize,
    profile: Profile,
    _memory: Vec<Allocation>,
}

#[derive(Clone, Default)]
struct HostRow {
    pages: Vec<PageId>,
    drawer: Drawer,
}

/// The host's side of a step in flight.
struct Flight {
    patches: Patches,
    draws: Vec<Draw>,
    wants_logprobs: Vec<bool>,
    picked: Pinned<Picked>,
    reports: Reports,
    /// While profiling, each kernel's name and the index of its stamp.
    timed: Vec<(&'static str, usize)>,
    stamps: Pinned<u64>,
    done: Event,
}

#[derive(Default)]
struct Profile {
    on: bool,
    /// The device's clock at the first kernel.
    origin: Option<u64>,
}

impl CudaRunner {
    pub fn new(
        stream: Stream,
        kernels: Kernels,
        placed: Placed,
        memory: Vec<Allocation>,
        rows: usize,
        vectors: &[(Ptr<f32>, Vec<f32>)],
    ) -> Result<Self> {
        let gpu = stream.gpu();
        let flight = || {
            anyhow::Ok(Flight {
                patches: Patches::new(gpu)?,
                draws: Vec::new(),
                wants_logprobs: Vec::new(),
                picked: Pinned::new(gpu, rows)?,
                reports: Reports::default(),
                timed: Vec::new(),
                stamps: Pinned::new(gpu, placed.scratch.stamp_count)?,
                done: Event::new(gpu)?,
            })
        };
        let mut flights = [flight()?, flight()?];
        let mut writer = flights[0].patches.writer(&stream, &kernels);
        vectors.iter().try_for_each(|(to, values)| writer.write(*to, values))?;
        placed.sparse.iter().try_for_each(|sparse| writer.write(sparse.table, &sparse.placed))?;
        writer.apply()?;
        stream.wait()?;
        Ok(Self {
            stream,
            graphs: HashMap::new(),
            heads: HashMap::new(),
            kernels,
            placed,
            rows: vec![HostRow::default(); rows],
            selection: Selection::new(rows),
            flights,
            started: 0,
            finished: 0,
            profile: Profile::default(),
            _memory: memory,
        })
    }

    /// Writes everything that the step's kernels read from the host.
    fn write_plan(&mut self, step: &Step) -> Result<Size> {
        let (flight, scratch) = (&mut self.flights[self.started % 2], &self.placed.scratch);
        flight.patches.clear();
        flight.draws.clear();
        flight.wants_logprobs.clear();
        let mut writer = flight.patches.writer(&self.stream, &self.kernels);
        let mut admitted = vec![false; self.rows.len()];
        for new in &step.admissions {
            let row = new.row.0 as usize;
            ensure!(new.tokens.len() <= scratch.rows.context, "row {row} is longer than the context");
            writer.write(scratch.rows.history.at(row * scratch.rows.context), &new.tokens)?;
            self.rows[row] = HostRow { pages: Vec::new(), drawer: Drawer::admit(new, &scratch.sampler, &mut writer)? };
            self.selection.admit(new);
            admitted[row] = true;
        }
        let mut tokens = Vec::new();
        for span in &step.spans {
            let (index, row) = (span.row.0 as usize, &mut self.rows[span.row.0 as usize]);
            let new_pages: Vec<u32> = span.new_pages.iter().map(|page| page.0).collect();
            let fits = row.pages.len() + new_pages.len() <= scratch.rows.table_stride
                && span.end() + span.picks.min(1) <= scratch.rows.context;
            ensure!(fits, "{span:?} outruns the context");
            writer.write(scratch.rows.pages.at(index * scratch.rows.table_stride + row.pages.len()), &new_pages)?;
            row.pages.extend(&span.new_pages);
            for position in span.start..span.end() {
                if span.end() - position <= span.picks {
                    flight.draws.push(row.drawer.draw(span.row, position + 1, tokens.len()));
                    flight.wants_logprobs.push(row.drawer.wants_logprobs);
                }
                let slot = row.pages[position / PAGE_TOKENS].0 as usize * PAGE_TOKENS + position % PAGE_TOKENS;
                tokens.push(Token { row: span.row.0, position: position as u32, slot: slot as u32 });
            }
        }
        let fits = tokens.len() <= scratch.normed.rows as usize && flight.draws.len() <= flight.picked.len();
        ensure!(fits, "a step of {} tokens and {} picks is past the limits", tokens.len(), flight.draws.len());
        writer.write(scratch.counts, &[tokens.len() as u32, flight.draws.len() as u32])?;
        writer.write(scratch.tokens, &tokens)?;
        writer.write(scratch.sampler.draws, &flight.draws)?;

        let mut readers = Vec::with_capacity(step.spans.len());
        let mut first_token = 0;
        for span in &step.spans {
            let (row, positions) = (span.row.0, span.start as u32..span.end() as u32);
            // A new row may read pages that another span of this step fills.
            let settled = if admitted[row as usize] { 0 } else { positions.start };
            readers.push(Reader {
                row,
                chosen: false,
                first_token,
                positions,
                settled,
                pages: &self.rows[row as usize].pages,
            });
            first_token += span.len as u32;
        }
        let Selected { readers: sparse_readers, summarize, reports } = match &self.placed.sparse {
            Some(room) => self.selection.plan(&readers, room, self.stream.gpu(), &mut writer)?,
            None => Selected::default(),
        };
        flight.reports = reports;
        let mut size =
            Size { tokens: bucket(tokens.len()), selects: sparse_readers.is_some(), summarize, ..Size::default() };
        let room = Room { multiprocessors: self.placed.target.multiprocessors, slots: scratch.slots as u32 };
        for to in &scratch.plans {
            let Some(readers) = (if to.sparse { sparse_readers.as_ref() } else { Some(&readers) }) else { continue };
            let plan = items::plan(readers, &to.shape, room);
            writer
                .write(to.counts, &[plan.items[0].len(), plan.items[1].len(), plan.merges.len()].map(|n| n as u32))?;
            writer.write(to.items[0], &plan.items[0])?;
            writer.write(to.items[1], &plan.items[1])?;
            writer.write(to.members, &plan.members)?;
            writer.write(to.merges, &plan.merges)?;
            size.resumes |= !plan.items[1].is_empty();
            size.merges |= !plan.merges.is_empty();
        }
        writer.apply()?;
        Ok(size)
    }
}

impl Drop for CudaRunner {
    fn drop(&mut self) {
        // Steps in flight still use the memory.
        let _ = self.stream.wait();
    }
}

impl Runner for CudaRunner {
    fn pages(&self) -> usize {
        self.placed.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        ensure!(self.started - self.finished < 2, "two steps are already in flight");
        self.stream.gpu().bind()?;
        let size = self.write_plan(&step)?;
        let (graph, names) = match self.graphs.entry(size) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let launches = self.placed.forward(size);
                let graph = self.stream.capture(|| self.kernels.run(&self.stream, &launches))?;
                new.insert((graph, launches.iter().map(|launch| launch.name).collect()))
            }
        };
        self.stream.replay(graph)?;
        let flight = &mut self.flights[self.started % 2];
        flight.timed.clear();
        if self.profile.on {
            flight.timed.extend(names.iter().copied().zip(0..));
        }
        if let picks @ 1.. = flight.draws.len() {
            let launches =
                self.heads.entry((size.tokens, picks)).or_insert_with(|| self.placed.logits(size.tokens, picks));
            self.kernels.run(&self.stream, launches)?;
            if self.profile.on {
                flight.timed.extend(launches.iter().map(|launch| launch.name).zip(self.placed.tail_stamps()..));
            }
        }
        Ok(())
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        let (flight, scratch) = (&mut self.flights[self.started % 2], &self.placed.scratch);
        self.stream.gpu().bind()?;
        if !masks.is_empty() {
            let mut writer = flight.patches.writer(&self.stream, &self.kernels);
            draws::write_masks(masks, &mut flight.draws, &scratch.sampler, &mut writer)?;
            writer.apply()?;
        }
        if let picks @ 1.. = flight.draws.len() {
            let launches = self.placed.sample(picks, flight.picked.ptr());
            self.kernels.run(&self.stream, &launches)?;
            if let Some(&(_, last)) = flight.timed.last() {
                flight.timed.extend(launches.iter().map(|launch| launch.name).chain(["end"]).zip(last + 1..));
            }
        }
        if !flight.timed.is_empty() {
            self.stream.copy(flight.stamps.ptr(), scratch.stamps, scratch.stamp_count)?;
        }
        self.started += 1;
        self.stream.record(&flight.done)
    }

    fn wait(&mut self) -> Result<StepOutput> {
        ensure!(self.finished < self.started, "no step is in flight");
        let flight = &self.flights[self.finished % 2];
        self.stream.gpu().bind()?;
        flight.done.wait()?;
        self.finished += 1;
        let picked = flight.picked.read(0..flight.draws.len());
        let picks = picked.iter().zip(&flight.wants_logprobs).map(|(picked, &wants)| draws::pick(picked, wants));
        let mut picks: Vec<_> = picks.collect();
        flight.reports.read(&flight.draws, &mut picks);
        // A kernel's time runs from when its inputs were ready to when those of the next one were.
        let stamps = flight.stamps.read(0..flight.timed.last().map_or(0, |last| last.1 + 1));
        let kernels = flight.timed.windows(2).map(|pair| {
            let [start, end] = [stamps[pair[0].1], stamps[pair[1].1]];
            let since = |earlier: u64, later: u64| Duration::from_nanos(later.saturating_sub(earlier));
            let origin = *self.profile.origin.get_or_insert(start);
            KernelTime { name: pair[0].0, start: since(origin, start), duration: since(start, end) }
        });
        Ok(StepOutput { picks, kernels: kernels.collect() })
    }

    fn profile(&mut self, on: bool) -> Result<()> {
        self.profile = Profile { on, origin: self.profile.origin.filter(|_| !on) };
        Ok(())
    }
}
