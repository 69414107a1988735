//! Writes the body of `chain.cu`: a run of ops that each take a row by itself, with their values in registers.

use std::collections::HashMap;

use tokmill_program::Value;

use super::buffers::Form;
use crate::launch::Variant;
use crate::memory::Ptr;

/// An op brings up to 5 operands, and the kernel takes 32.
const MOST_OPS: usize = 6;

#[derive(Clone, Copy)]
pub enum Source {
    Buffer(usize),
    Weight(Ptr<f32>),
}

pub struct Chain {
    /// The value whose rows and width all its ops have.
    pub origin: Value,
    pub width: usize,
    pub operands: Vec<Source>,
    /// The variable that holds each value. Names count from 0, so that like chains are one kernel.
    names: HashMap<Value, String>,
    ops: usize,
    lines: Vec<String>,
}

/// The threads that share a row.
pub fn lanes(width: usize) -> usize {
    if width > 1024 { 256 } else { width.div_ceil(8).next_power_of_two().clamp(8, 32) }
}

/// What `row.cuh` is compiled with.
pub fn row_constants(width: usize) -> Vec<(&'static str, u32)> {
    vec![("WIDTH", width as u32), ("ROW_LANES", lanes(width) as u32)]
}

fn name(form: Form) -> &'static str {
    if form == Form::Planes { "PLANES" } else { "PLAIN" }
}

impl Chain {
    pub fn new(origin: Value, width: usize) -> Self {
        Self { origin, width, operands: Vec::new(), names: HashMap::new(), ops: 0, lines: Vec::new() }
    }

    pub fn takes(&self, origin: Value, width: usize) -> bool {
        (self.origin, self.width) == (origin, width) && self.ops < MOST_OPS
    }

    pub fn variable(&self, value: Value) -> Option<String> {
        self.names.get(&value).cloned()
    }

    /// `index` is `row`, `item`, `position` or `0`. This and the next two return a variable.
    pub fn load(&mut self, buffer: usize, form: Form, index: &str) -> String {
        let operand = self.operand(Source::Buffer(buffer));
        self.assign(format!("load<{}>({operand}, {index})", name(form)))
    }

    pub fn weight(&mut self, weight: Ptr<f32>, index: &str) -> String {
        let operand = self.operand(Source::Weight(weight));
        self.assign(format!("load<WEIGHT>({operand}, {index})"))
    }

    pub fn join(&mut self, both: [(usize, Form); 2]) -> String {
        let [a, b] = both.map(|(buffer, _)| self.operand(Source::Buffer(buffer)));
        self.assign(format!("join<{}, {}>({a}, {b}, item, position)", name(both[0].1), name(both[1].1)))
    }

    pub fn define(&mut self, value: Value, expression: String) {
        let variable = self.assign(expression);
        self.names.insert(value, variable);
        self.ops += 1;
    }

    pub fn store(&mut self, value: Value, buffer: usize, form: Form) {
        let operand = self.operand(Source::Buffer(buffer));
        self.lines.push(format!("if (live) store<{}>({operand}, row, {});", name(form), self.names[&value]));
    }

    pub fn variant(&self) -> Variant {
        Variant { generated: self.lines.join("\n").into(), ..Variant::with("chain.cu", row_constants(self.width)) }
    }

    fn operand(&mut self, source: Source) -> String {
        self.operands.push(source);
        format!("a.operands[{}]", self.operands.len() - 1)
    }

    fn assign(&mut self, expression: String) -> String {
        let variable = format!("v{}", self.lines.len());
        self.lines.push(format!("const Row {variable} = {expression};"));
        variable
    }
}
