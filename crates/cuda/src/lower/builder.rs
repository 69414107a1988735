//! Keeps track of where each value is while a program is lowered, and gets it into the form that a step needs.

use std::collections::HashMap;

use tokmill_program::{Caches, Program, Value, Weight};
use tokmill_runtime::head::Keys;
use tokmill_runtime::{AdapterLimits, Fusion, Precision};

use super::buffer::{Buffer, BufferId, Form, Rows};
use super::chain::{Chain, Source};
use super::gathers::padded_piece;
use super::matrices::{Matrix, Placer};
use super::parts::PLANE_CHANNELS;
use super::steps::{Attend, MatmulInput, Step};
use crate::abi::Target;

/// What a program is lowered for.
pub struct Settings<'a> {
    pub target: Target,
    pub fusion: Fusion,
    pub weights: Precision,
    pub lossless_weights: bool,
    pub kv: Precision,
    pub is_sparse: bool,
    /// The most draft tokens in a span.
    pub drafts: usize,
    /// The most rows that the values of an origin have.
    pub rows: Box<dyn Fn(Value) -> usize + 'a>,
    /// The distance between the output's rows.
    pub output_stride: usize,
    pub kind: Kind<'a>,
    pub adapters: Option<AdapterLimits>,
    /// Values that get a copy which outlasts the pass. That changes no fusion, except in a head's decoder.
    pub copies: Vec<(Value, Form)>,
    pub of_head: Option<OfHead<'a>>,
}

impl<'a> Settings<'a> {
    /// The output's stride is yet to be set.
    pub fn new(target: Target, fusion: Fusion, kind: Kind<'a>, rows: Box<dyn Fn(Value) -> usize + 'a>) -> Self {
        Self {
            target,
            fusion,
            weights: Precision::Auto,
            lossless_weights: false,
            kv: Precision::Auto,
            is_sparse: false,
            drafts: 0,
            rows,
            output_stride: 0,
            kind,
            adapters: None,
            copies: Vec::new(),
            of_head: None,
        }
    }

    pub fn keys(&self) -> Keys {
        self.of_head.as_ref().map_or(Keys::Usual, |of_head| of_head.keys)
    }

    pub fn target_layers(&self) -> &[Attend] {
        self.of_head.as_ref().map_or(&[], |of_head| &of_head.layers)
    }
}

/// What the decoder of a draft head is lowered for.
pub struct OfHead<'a> {
    pub keys: Keys,
    /// The target's embedding and attention, which it may read.
    pub table: Option<(&'a Weight, Matrix)>,
    pub layers: Vec<Attend>,
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Decoder(&'a Caches),
    /// With the most items in a batch.
    Encoder(usize),
}

pub struct Builder<'a> {
    pub program: &'a Program,
    pub settings: &'a Settings<'a>,
    pub placer: Placer<'a>,
    /// Each with the origin of its rows.
    pub steps: Vec<(Value, Step)>,
    pub buffers: Vec<Buffer>,
    stored: HashMap<(Value, Form), BufferId>,
    /// The step of each value that a chain computes. It is stored only once another step asks for it.
    chained: HashMap<Value, usize>,
    /// Norms that exist only as the input of a matmul.
    pub folded: HashMap<Value, MatmulInput>,
}

impl<'a> Builder<'a> {
    pub fn new(program: &'a Program, settings: &'a Settings<'a>, placer: Placer<'a>) -> Self {
        Self {
            program,
            settings,
            placer,
            steps: Vec::new(),
            buffers: Vec::new(),
            stored: HashMap::new(),
            chained: HashMap::new(),
            folded: HashMap::new(),
        }
    }

    /// Appends a step that has the rows of a value.
    pub fn push(&mut self, value: Value, step: Step) {
        self.steps.push((self.program.origin(value), step));
    }

    /// Whether a value is the program's output, or this rank's piece of that.
    pub fn is_output(&self, value: Value) -> bool {
        let whole = |value: Value| self.program.shard().map_or(value, |shard| shard.parts[value.0].of);
        whole(value) == whole(self.program.output())
    }

    pub fn rows_of(&self, value: Value) -> Rows {
        Rows { origin: self.program.origin(value), routing: None }
    }

    pub fn most_rows(&self, rows: Rows) -> usize {
        rows.count((self.settings.rows)(rows.origin))
    }

    pub fn buffer(&mut self, form: Form, rows: Rows, width: usize) -> BufferId {
        self.buffer_of(form, rows, width, self.most_rows(rows))
    }

    /// One that has room for `count` rows alone.
    pub fn buffer_of(&mut self, form: Form, rows: Rows, width: usize, count: usize) -> BufferId {
        self.buffers.push(Buffer { form, rows, width, bytes: form.bytes(count, width), address: 0, view: None });
        BufferId(self.buffers.len() - 1)
    }

    /// One with a `T` for each row.
    pub fn table<T>(&mut self, rows: Rows) -> BufferId {
        self.buffer(Form::Plain, rows, size_of::<T>() / size_of::<f32>())
    }

    /// The buffer that a value will be written to.
    pub fn result(&mut self, value: Value, form: Form) -> BufferId {
        self.padded_result(value, form, self.program.width(value))
    }

    /// The same, with rows of `width` at least.
    pub fn padded_result(&mut self, value: Value, form: Form, width: usize) -> BufferId {
        let is_output = value == self.program.output() && form == Form::Plain;
        // All ranks lay out their pieces alike, to gather them.
        let width = self.cut_of(value).filter(|_| form == Form::Plain).map_or(width, padded_piece);
        let buffer =
            self.buffer(form, self.rows_of(value), if is_output { self.settings.output_stride } else { width });
        self.hold(value, buffer);
        buffer
    }

    /// Notes that a value will be written to a buffer of planes, from a channel on.
    pub fn view(&mut self, value: Value, within: BufferId, first_channel: usize) {
        let view = self.buffer_of(Form::Planes, self.rows_of(value), self.program.width(value), 0);
        self.buffers[view.0].view = Some((within, first_channel / PLANE_CHANNELS));
        self.hold(value, view);
    }

    /// Notes that a buffer has a value from now on.
    pub fn hold(&mut self, value: Value, buffer: BufferId) {
        self.stored.insert((value, self.buffers[buffer.0].form), buffer);
    }

    /// A computed value in this form.
    pub fn in_form(&mut self, value: Value, form: Form) -> BufferId {
        if let Some(&buffer) = self.stored.get(&(value, form)) {
            return buffer;
        }
        let step = self.chained.get(&value).copied().unwrap_or_else(|| self.reload(value));
        let buffer = self.result(value, form);
        self.chain_at(step).store(value, buffer, form);
        buffer
    }

    /// A buffer of its own with a computed value, for a step that overwrites it.
    pub fn copy(&mut self, value: Value, form: Form) -> BufferId {
        let step = self.reload(value);
        let buffer = self.buffer(form, self.rows_of(value), self.program.width(value));
        self.chain_at(step).store(value, buffer, form);
        buffer
    }

    /// A computed value, in its precise form.
    pub fn as_stored(&mut self, value: Value) -> (BufferId, Form) {
        let form = self.precise_form(value);
        (self.in_form(value, form), form)
    }

    /// The most precise form of a computed value that takes no step of its own.
    pub fn precise_form(&self, value: Value) -> Form {
        let has = |form: &Form| self.stored.contains_key(&(value, *form));
        let unstored = if self.chained.contains_key(&value) { Form::Plain } else { Form::Planes };
        [Form::Plain, Form::Residual].into_iter().find(has).unwrap_or(unstored)
    }

    pub fn matmul_input(&mut self, value: Value) -> MatmulInput {
        let folded = self.folded.get(&value).copied();
        folded.unwrap_or_else(|| MatmulInput { planes: self.in_form(value, Form::Planes), norm: None })
    }

    /// Makes the last step a chain that can compute a value in runs of `run` channels. It is a new chain if the last
    /// one writes any of `reads`, since a kernel cannot wait for its own stores.
    pub fn open_chain(&mut self, value: Value, run: Option<usize>, reads: &[BufferId]) {
        let (origin, width) = (self.program.origin(value), self.program.width(value));
        if let Some((_, step)) = self.steps.last_mut()
            && self.settings.fusion == Fusion::On
            && !step.buffers().iter().any(|buffer| reads.contains(buffer))
            && let Step::Rowwise(chain) = step
            && chain.admit(origin, width, run, reads.len())
        {
            return;
        }
        self.push(value, Step::Rowwise(Chain::new(origin, width, run)));
    }

    /// The open chain.
    pub fn chain(&mut self) -> &mut Chain {
        self.chain_at(self.steps.len() - 1)
    }

    /// The open chain's variable for a computed value.
    pub fn read(&mut self, value: Value) -> String {
        self.chain().variable(value).unwrap_or_else(|| {
            let (buffer, form) = self.as_stored(value);
            self.chain().load(Source::Buffer(buffer), form.name(), "row")
        })
    }

    /// Has the open chain compute a value.
    pub fn define(&mut self, value: Value, expression: String) {
        self.chain().define(value, expression);
        self.chained.insert(value, self.steps.len() - 1);
    }

    /// Brings a computed value into the registers of a chain, and returns that step.
    fn reload(&mut self, value: Value) -> usize {
        self.open_chain(value, None, &[]);
        let variable = self.read(value);
        self.chain().define(value, variable);
        self.steps.len() - 1
    }

    fn chain_at(&mut self, step: usize) -> &mut Chain {
        let Step::Rowwise(chain) = &mut self.steps[step].1 else { unreachable!("step {step} is a chain") };
        chain
    }
}
