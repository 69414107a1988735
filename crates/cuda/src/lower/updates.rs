//! Gives each matrix that adapters may update its room in their slots. `kernels/adapters.cuh` has the layout.

use std::collections::HashMap;
use std::ptr;

use tokmill_program::{Program, Site, Weight};
use tokmill_runtime::AdapterLimits;

use super::arena::Arena;
use super::parts::{Parts, Placement};
use crate::abi::{CHUNK_RANKS, LINE, Updates};

/// Where an adapter's updates of one matrix go.
#[derive(Clone)]
pub struct UpdatedMatrix {
    pub updates: Updates,
    /// The parts of each copy.
    pub copies: Vec<Vec<(Site, Placement)>>,
    /// See [`Placement::channel`].
    pub turn: usize,
}

impl Updates {
    pub fn exist(&self) -> bool {
        !self.first.is_null()
    }

    /// The values of one chunk of one copy: those of A, and then those of B.
    pub fn chunk_values(&self) -> [usize; 2] {
        [self.parts * self.inputs, self.channels].map(|len| (len * CHUNK_RANKS) as usize)
    }

    /// Those at the start of a slot that an adapter with this many chunks takes.
    pub fn bytes(&self, chunks: usize) -> usize {
        let [a, b] = self.chunk_values();
        self.header_bytes as usize + chunks * self.copies as usize * (a + b) * size_of::<u16>()
    }
}

pub struct AdapterSlots<'a> {
    limits: AdapterLimits,
    memory: &'a mut Arena,
    /// By the address of the weight in its op.
    sites: HashMap<*const Weight, Site>,
    pub matrices: Vec<UpdatedMatrix>,
}

impl<'a> AdapterSlots<'a> {
    pub fn new(program: &Program, limits: AdapterLimits, memory: &'a mut Arena) -> Self {
        let mut sites = HashMap::new();
        for op in program.values() {
            for (matrix, weight) in program[op].matrices().into_iter().enumerate() {
                sites.insert(ptr::from_ref(weight), Site { op, matrix });
            }
        }
        Self { limits, memory, sites, matrices: Vec::new() }
    }

    /// Completes `sizes`, which has the matrix's inputs, channels and parts of groups.
    pub fn take(&mut self, copies: &[Parts], turn: usize, sizes: Updates) -> Updates {
        let (count, parts) = (copies.len(), copies[0].len());
        let mut updates = Updates {
            header_bytes: (size_of::<f32>() * (1 + count * parts)).next_multiple_of(LINE as usize) as u32,
            chunks: self.limits.rank.div_ceil(CHUNK_RANKS as usize) as u32,
            copies: count as u32,
            parts: parts as u32,
            ..sizes
        };
        let slot_bytes = updates.bytes(updates.chunks as usize);
        (updates.first, updates.slot_bytes) = (self.memory.take(self.limits.slots * slot_bytes), slot_bytes as u64);
        let sites =
            |parts: &Parts| parts.iter().map(|(it, place)| (self.sites[&ptr::from_ref(it.weight)], *place)).collect();
        let copies = copies.iter().map(sites).collect();
        self.matrices.push(UpdatedMatrix { updates, copies, turn });
        updates
    }
}
