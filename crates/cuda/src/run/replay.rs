//! Starts a program's passes, from graphs that are captured when their size first occurs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use anyhow::Result;

use crate::abi::{Launch, Picked, Ptr};
use crate::driver::{Graph, Kernels, Stream};
use crate::launch::{Decoder, Size, bucket};

/// The names of some launches, each with the index of its stamp.
pub type Names = Vec<(&'static str, usize)>;

pub struct Replays {
    pub decoder: Decoder,
    forwards: Graphs<Size>,
    /// The launches that make logits, by the bucket of tokens and that of picks.
    heads: HashMap<(usize, usize), Vec<Launch>>,
    /// By the number of picks and where they go.
    samples: Graphs<(usize, u64)>,
}

impl Replays {
    pub fn new(decoder: Decoder) -> Self {
        Self { decoder, forwards: Graphs::default(), heads: HashMap::new(), samples: Graphs::default() }
    }

    /// `timed` gets the kernels' names, if it is there.
    pub fn forward(
        &mut self,
        size: Size,
        picks: usize,
        on: (&Stream, &Kernels),
        mut timed: Option<&mut Names>,
    ) -> Result<()> {
        let names = self.forwards.replay(size, on, 0, || self.decoder.forward(size))?;
        timed.iter_mut().for_each(|timed| timed.extend(names));
        if picks > 0 {
            let head = self
                .heads
                .entry((size.tokens, bucket(picks)))
                .or_insert_with(|| self.decoder.logits(size.tokens, picks));
            on.1.run(on.0, head)?;
            timed.iter_mut().for_each(|timed| timed.extend(names_from(head, self.decoder.scratch.head_stamp)));
        }
        Ok(())
    }

    /// A draft model has no `picked`.
    pub fn sample(
        &mut self,
        picks: usize,
        guesses: Ptr<u32>,
        picked: Ptr<Picked>,
        on: (&Stream, &Kernels),
    ) -> Result<&Names> {
        let launches = || self.decoder.sample(picks, guesses, picked);
        self.samples.replay((picks, guesses.0), on, self.decoder.scratch.sample_stamp, launches)
    }
}

fn names_from(launches: &[Launch], first_stamp: usize) -> Names {
    // An exchange notes no time, so it counts with the kernel before it.
    let kernels = launches.iter().zip(first_stamp..).filter(|(launch, _)| launch.collectives().is_none());
    kernels.map(|(launch, stamp)| (launch.name, stamp)).collect()
}

/// Graphs that are captured when their keys first occur.
pub struct Graphs<K>(HashMap<K, (Graph, Names)>);

impl<K> Default for Graphs<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash> Graphs<K> {
    pub fn replay(
        &mut self,
        key: K,
        (stream, kernels): (&Stream, &Kernels),
        first_stamp: usize,
        launches: impl FnOnce() -> Vec<Launch>,
    ) -> Result<&Names> {
        let (graph, names) = match self.0.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let launches = launches();
                new.insert((stream.capture(|| kernels.run(stream, &launches))?, names_from(&launches, first_stamp)))
            }
        };
        stream.replay(graph).map(|()| &*names)
    }
}
