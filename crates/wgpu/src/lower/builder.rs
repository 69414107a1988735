//! A plan while it is being made: its launches so far, and where each value is.

use std::collections::HashMap;
use std::sync::Arc;

use tokmill_program::{Caches, Op, Program, Rope, Value, Window};
use tokmill_runtime::Options;

use crate::kernels::abi::{Draw, Entry, Place, Size};
use crate::plan::{Buffer, Capacity, Content, Index, Launch, Piece, Plan, Rows, padded};

/// What a GPU allows. Tests ask for less.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The most bytes that a kernel may see of a buffer.
    pub binding_bytes: usize,
    /// The same for a piece of a matrix or of the pool.
    pub piece_bytes: usize,
    /// The most workgroups along x in one dispatch.
    pub workgroups: usize,
}

impl Limits {
    pub const NONE: Self = Self { binding_bytes: usize::MAX, piece_bytes: usize::MAX, workgroups: usize::MAX };
}

/// What a program is lowered as, with the size of its largest pass.
#[derive(Clone, Copy)]
pub enum Kind<'p> {
    Decoder(&'p Options, &'p Caches),
    Encoder(&'p Capacity),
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
    /// Each has some of the output channels, of some of the experts.
    pub pieces: Vec<(Buffer, Piece)>,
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
    pub kind: Kind<'p>,
    pub limits: Limits,
    pub plan: Plan,
    /// Of the half of a step that is being lowered.
    pub launches: Vec<Launch>,
    /// Of each [`Buffer::Scratch`], before any are shared.
    pub scratch_bytes: Vec<usize>,
    pub held: HashMap<Value, Held>,
    /// The results of an experts op before their sum: a row for each of a token's choices.
    pub choices: HashMap<Value, Held>,
    /// Of each group norm, as moments.wgsl leaves them.
    pub moments: HashMap<Value, Buffer>,
    /// By name, for a head that is tied to one.
    pub embeddings: HashMap<Arc<str>, Stack>,
    ropes: Vec<(Arc<Rope>, usize, Buffer)>,
}

impl<'p> Builder<'p> {
    pub fn new(program: &'p Program, kind: Kind<'p>, limits: Limits) -> Self {
        let mut plan = Plan { most_workgroups: limits.workgroups, ..Plan::default() };
        plan.reserve::<Entry>(Buffer::Unused, 1);
        // add_norm.wgsl binds these even where it selects nothing.
        plan.reserve::<Draw>(Buffer::Draws, 1);
        Self {
            program,
            kind,
            limits,
            plan,
            launches: Vec::new(),
            scratch_bytes: Vec::new(),
            held: HashMap::new(),
            choices: HashMap::new(),
            moments: HashMap::new(),
            embeddings: HashMap::new(),
            ropes: Vec::new(),
        }
    }

    /// As [`Program::origin`], but it looks through convolutions that keep their grid, so that layers share their indices.
    pub fn origin(&self, value: Value) -> Value {
        let origin = self.program.origin(value);
        match self.program[origin] {
            Op::Conv { x, window, .. } if keeps_its_grid(window) => self.origin(x),
            _ => origin,
        }
    }

    pub fn rows_of(&self, value: Value) -> Rows {
        let origin = self.origin(value);
        match self.program[origin] {
            Op::Embed { .. } => Rows::Tokens,
            Op::Select { .. } => Rows::Picks,
            _ => Rows::Of(origin),
        }
    }

    /// The largest pass, as a launch over these rows sees it. A step's tokens may all be of sources.
    pub fn largest(&self, rows: Rows) -> Size {
        match self.kind {
            Kind::Decoder(options, _) => Size::largest(options.batching),
            Kind::Encoder(capacity) => {
                let tokens = capacity.rows(rows.origin().expect("an encoder's rows have an origin"));
                Size { spans: capacity.items as u32, tokens: tokens as u32, ..Size::default() }
            }
        }
    }

    /// How many of these rows the largest pass has.
    pub fn capacity(&self, rows: Rows) -> usize {
        rows.count(&self.largest(rows))
    }

    /// How many positions a request or an item may have of these rows.
    pub fn positions(&self, rows: Rows) -> usize {
        match self.kind {
            Kind::Decoder(options, _) => options.context,
            Kind::Encoder(_) => self.capacity(rows),
        }
    }

    /// The buffer of an index, which has this many values at most.
    pub fn index<T>(&mut self, index: Index, count: usize) -> Buffer {
        let buffer = Buffer::Index(position_or_push(&mut self.plan.indices, index));
        self.plan.reserve::<T>(buffer, count);
        buffer
    }

    /// The buffer with a [`Place`] for each of these rows.
    pub fn places(&mut self, rows: Rows) -> Buffer {
        match (self.kind, rows.origin()) {
            (_, None) => Buffer::Places,
            (Kind::Decoder(..), Some(_)) => Buffer::SourcePlaces,
            (Kind::Encoder(_), Some(origin)) => self.index::<Place>(Index::Places(origin), self.capacity(rows)),
        }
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

    /// A rope's table for these rows. The host makes it, because a GPU's sine is too rough for large angles.
    pub fn cos_sin(&mut self, rope: &Arc<Rope>, rows: Rows) -> Buffer {
        let positions = self.positions(rows);
        if let Some((.., table)) = self.ropes.iter().find(|(known, len, _)| known == rope && *len >= positions) {
            return *table;
        }
        let table = self.plan.constant(Content::CosSin(rope.clone(), positions));
        self.ropes.push((rope.clone(), positions, table));
        table
    }
}

fn keeps_its_grid(window: Window) -> bool {
    window.zoom == 1 && window.stride == [1, 1] && window.size == window.padding.map(|padding| 2 * padding + 1)
}

/// Where an item is in a list, to which it is added if it is new.
pub fn position_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
