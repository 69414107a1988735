//! A plan while it is being made: its launches so far, and where each value is.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tokmill_program::{Caches, Op, Program, Rope, Value};
use tokmill_runtime::Options;

use crate::kernels::abi::{Entry, Size};
use crate::plan::{Buffer, Content, Launch, Layout, Plan, Rows, padded};

/// The most bytes that a kernel may see of a buffer.
#[derive(Clone, Copy)]
pub struct Limits {
    pub binding_bytes: usize,
    /// The same for a piece of a matrix or of the pool. Tests make it smaller.
    pub piece_bytes: usize,
}

/// Where a value is. Its rows are f32, and end with zeros up to a multiple of 32 at least, which a matmul reads.
#[derive(Clone, Copy)]
pub struct Held {
    pub buffer: Buffer,
    pub column: usize,
    pub stride: usize,
    pub rows: Rows,
}

/// Matrices with the same input, one below the other, as they are on the device.
#[derive(Clone)]
pub struct Stack {
    /// Each has some of the output channels.
    pub pieces: Vec<(Buffer, Layout, Range<usize>)>,
    /// Where each matrix starts among the output channels, and then where the last ends.
    pub starts: Vec<usize>,
    pub experts: usize,
}

impl Stack {
    pub fn width(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }
}

pub struct Builder<'p> {
    pub program: &'p Program,
    pub options: &'p Options,
    pub limits: Limits,
    pub caches: Caches,
    pub plan: Plan,
    /// Of the half of a step that is being lowered.
    pub launches: Vec<Launch>,
    /// Of each [`Buffer::Scratch`], before any are shared.
    pub scratch_bytes: Vec<usize>,
    pub held: HashMap<Value, Held>,
    /// The results of an experts op before their sum: a row for each of a token's choices.
    pub choices: HashMap<Value, Held>,
    /// By name, for a head that is tied to one.
    pub embeddings: HashMap<Arc<str>, Stack>,
    ropes: Vec<(Arc<Rope>, Buffer)>,
}

impl<'p> Builder<'p> {
    pub fn new(program: &'p Program, options: &'p Options, limits: Limits, pages: usize) -> Self {
        let caches = options.caches(program);
        let mut plan = Plan { pages, cache_groups: caches.groups.len(), ..Plan::default() };
        plan.reserve::<Entry>(Buffer::Unused, 1);
        Self {
            program,
            options,
            limits,
            caches,
            plan,
            launches: Vec::new(),
            scratch_bytes: Vec::new(),
            held: HashMap::new(),
            choices: HashMap::new(),
            embeddings: HashMap::new(),
            ropes: Vec::new(),
        }
    }

    pub fn rows_of(&self, value: Value) -> Rows {
        if let Op::Select { .. } = self.program[self.program.origin(value)] { Rows::Picks } else { Rows::Tokens }
    }

    /// How many of these rows the largest step has.
    pub fn capacity(&self, rows: Rows) -> usize {
        rows.count(&Size::largest(self.options.batching))
    }

    /// A new buffer for this many values.
    pub fn scratch<T>(&mut self, count: usize) -> Buffer {
        self.scratch_bytes.push(count.max(1) * size_of::<T>());
        Buffer::Scratch(self.scratch_bytes.len() - 1)
    }

    /// A new buffer for rows of a width, with the usual padding. The kernel that writes them writes that too.
    pub fn matrix(&mut self, rows: Rows, width: usize) -> Held {
        let stride = padded(width);
        Held { buffer: self.scratch::<f32>(self.capacity(rows) * stride), column: 0, stride, rows }
    }

    /// The same as the home of a value.
    pub fn result(&mut self, value: Value, rows: Rows) -> Held {
        let held = self.matrix(rows, self.program.width(value));
        self.held.insert(value, held);
        held
    }

    /// A rope's table. The host makes it, because a GPU's sine is too rough for large angles.
    pub fn cos_sin(&mut self, rope: &Arc<Rope>) -> Buffer {
        if let Some((_, table)) = self.ropes.iter().find(|(known, _)| known == rope) {
            return *table;
        }
        let table = self.plan.constant(Content::CosSin(rope.clone(), self.options.context));
        self.ropes.push((rope.clone(), table));
        table
    }
}
