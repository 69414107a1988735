//! The source of one row-wise kernel: a chain of ops whose values stay in registers. `kernels/rowwise.cu` includes it.

use std::collections::HashMap;
use std::ops::Range;

use tokmill_program::Value;

use super::buffer::{BufferId, Form};
use crate::abi::{CHAIN_OPERANDS, Planes, Ptr, Variant};

/// The kernel's operands. An op may come to be stored in each of three forms, and most ops read three at most.
const OPERANDS: usize = CHAIN_OPERANDS as usize;
const FORMS: usize = 3;
const USUAL_READS: usize = 3;
pub const MOST_READS: usize = OPERANDS - FORMS;
/// Unless an op needs it whole, a row wider than this is cut into runs, which then fit their threads' registers.
const WIDEST_ROW: usize = 8192;
const RUN_OF_WIDE_ROWS: usize = 2048;

#[derive(Clone, Copy)]
pub enum Source {
    Buffer(BufferId),
    Weight(Ptr<f32>),
    /// A matrix in bf16.
    Table(Planes),
}

/// Each head of a row gets these `channels` of that head of another row, from `at` on, and zeros elsewhere.
pub struct Cut {
    pub head: usize,
    pub at: usize,
    pub from_head: usize,
    pub channels: Range<usize>,
}

/// The channels that some threads of a block share, and how many threads those are. See `kernels/row.cuh`.
#[derive(Clone, Copy)]
pub struct Runs {
    pub width: usize,
    pub run: usize,
}

impl Runs {
    fn lanes(&self) -> usize {
        if self.run > 1024 { 256 } else { self.run.div_ceil(8).next_power_of_two().clamp(8, 32) }
    }

    /// The blocks of 256 threads that these rows take.
    pub fn blocks(&self, rows: usize) -> usize {
        (rows * self.width.div_ceil(self.run)).div_ceil(256 / self.lanes())
    }

    pub fn constants(&self) -> Vec<(&'static str, u32)> {
        vec![("WIDTH", self.width as u32), ("RUN", self.run as u32), ("RUN_LANES", self.lanes() as u32)]
    }
}

pub struct Chain {
    /// All its ops have this value's rows, and this width.
    pub origin: Value,
    width: usize,
    /// The channels that its norms and ropes take together, once it has any.
    run: Option<usize>,
    pub operands: Vec<Source>,
    /// The variable that holds each value. Names count from 0, so that like chains are one kernel.
    variables: HashMap<Value, String>,
    ops: usize,
    stores: usize,
    /// Those before it awaits its inputs, and those after.
    early_lines: Vec<String>,
    lines: Vec<String>,
}

impl Chain {
    pub fn new(origin: Value, width: usize, run: Option<usize>) -> Self {
        Self {
            origin,
            width,
            run,
            operands: Vec::new(),
            variables: HashMap::new(),
            ops: 0,
            stores: 0,
            early_lines: Vec::new(),
            lines: Vec::new(),
        }
    }

    /// Makes it ready for one more op of this kind, unless that needs a kernel of its own.
    pub fn admit(&mut self, origin: Value, width: usize, run: Option<usize>, reads: usize) -> bool {
        let runs_agree = self.run.is_none() || run.is_none() || self.run == run;
        let operands = self.operands.len() - self.stores + reads.max(USUAL_READS) + FORMS * (self.ops + 1);
        let fits = (self.origin, self.width) == (origin, width) && runs_agree && operands <= OPERANDS;
        if fits {
            self.run = self.run.or(run);
        }
        fits
    }

    pub fn variable(&self, value: Value) -> Option<String> {
        self.variables.get(&value).cloned()
    }

    /// Returns the expression for it.
    pub fn operand(&mut self, source: Source) -> String {
        self.operands.push(source);
        format!("a.operands[{}]", self.operands.len() - 1)
    }

    /// Reads row `index` of an operand whose form has this name in `row.cuh`. Returns its variable.
    pub fn load(&mut self, source: Source, form: &str, index: &str) -> String {
        let operand = self.operand(source);
        if let Source::Weight(_) = source {
            self.early_lines.push(format!("if (a.prefetches) prefetch_row<{form}>({operand}, {index});"));
        }
        self.assign(format!("load<{form}>({operand}, {index})"))
    }

    /// The same for a part of each head of its own row.
    pub fn load_slice(&mut self, (buffer, form): (BufferId, Form), cut: Cut) -> String {
        let Cut { head, at, from_head, channels } = cut;
        let (form, operand) = (form.name(), self.operand(Source::Buffer(buffer)));
        self.assign(format!(
            "load_slice<{form}, {head}, {at}, {}, {from_head}, {}>({operand}, row)",
            channels.len(),
            channels.start
        ))
    }

    pub fn define(&mut self, value: Value, expression: String) {
        let variable = self.assign(expression);
        self.variables.insert(value, variable);
        self.ops += 1;
    }

    pub fn store(&mut self, value: Value, buffer: BufferId, form: Form) {
        let operand = self.operand(Source::Buffer(buffer));
        self.stores += 1;
        self.lines.push(format!("if (live) store<{}>({operand}, row, {});", form.name(), self.variables[&value]));
    }

    pub fn runs(&self) -> Runs {
        let unforced = if self.width > WIDEST_ROW { RUN_OF_WIDE_ROWS } else { self.width };
        Runs { width: self.width, run: self.run.unwrap_or(unforced) }
    }

    pub fn variant(&self) -> Variant {
        let body = format!("{}\nawait_inputs(a.stamp);\n{}", self.early_lines.join("\n"), self.lines.join("\n"));
        Variant { generated: body.into(), ..Variant::with("rowwise.cu", self.runs().constants()) }
    }

    fn assign(&mut self, expression: String) -> String {
        let variable = format!("v{}", self.lines.len());
        self.lines.push(format!("[[maybe_unused]] const Row {variable} = {expression};"));
        variable
    }
}
