//! A program's ops as a graph: which of them its output needs, and who reads each result.

use tokmill_program::{Attention, Kv, Op, Program, Value};

pub struct Graph<'p> {
    pub program: &'p Program,
    /// For each value, the live ops that read it, in order.
    users: Vec<Vec<Value>>,
}

/// An attention op.
pub struct Layer {
    pub value: Value,
    pub q: Value,
    pub k: Value,
    pub v: Value,
    pub shape: Attention,
}

impl<'p> Graph<'p> {
    pub fn new(program: &'p Program) -> Self {
        let mut graph = Self { program, users: program.users() };
        for value in program.values().rev() {
            if !graph.is_live(value) {
                for input in program[value].inputs() {
                    graph.users[input.0].retain(|&user| user != value);
                }
            }
        }
        graph
    }

    /// Whether the output depends on it.
    pub fn is_live(&self, value: Value) -> bool {
        value == self.program.output() || !self.users(value).is_empty()
    }

    pub fn users(&self, value: Value) -> &[Value] {
        &self.users[value.0]
    }

    /// If so, the kernel of that user may compute it on the way, and never store it.
    pub fn has_one_user(&self, value: Value) -> bool {
        self.users(value).len() == 1
    }

    /// What a linear op multiplies.
    pub fn linear_input(&self, value: Value) -> Option<Value> {
        if let Op::Linear { x, .. } = self.program[value] { Some(x) } else { None }
    }

    pub fn layer(&self, value: Value) -> Option<Layer> {
        if let Op::Attention { q, kv: Kv::Pair { k, v }, shape, .. } = self.program[value] {
            Some(Layer { value, q, k, v, shape })
        } else {
            None
        }
    }
}
