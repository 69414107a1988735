//! Instructions over the slots of one arena. A slot is reused once its value has been read for the last time.

use std::mem::take;
use std::sync::Arc;

use tokmill_program::{Rope, Value, Weight, Window};
use tokmill_runtime::Routing;

use crate::experts::Experts;
use crate::kv::Layer;
use crate::memory::{Matrix, stride};
use crate::rowwise::{Affine, Rowwise};
use crate::weights::Packed;

pub enum Kernel {
    /// Reads the checkpoint's own bytes, so only the rows in use are ever in memory, unless those may change.
    /// The flag is [`Options::embeddings`](tokmill_runtime::Options::embeddings), which a draft model lacks.
    Embed(Weight, bool),
    Turns(Arc<Rope>),
    Rowwise(Rowwise),
    /// The weight and bias of each output.
    Linear(Vec<(Packed, Option<Vec<f32>>)>),
    /// An index into [`Plan::layers`].
    Attention(usize),
    /// With its index among the layers that have experts.
    Experts(Experts, usize),
    Select,
    Source,
    Positions(Weight),

    // Encoders alone have the rest.
    /// With its index among the inputs.
    Input(usize),
    GroupNorm(usize, Affine),
    Mul,
    Join,
    Conv([(Packed, Option<Vec<f32>>); 1], Window),
}

pub struct Instruction {
    pub name: &'static str,
    pub kernel: Kernel,
    /// Indices into [`Plan::buffers`]. A program's value has its own index there.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub width: usize,
    /// See [`Program::origin`].
    pub origin: Value,
    pub rows_each: usize,
    pub slot: usize,
}

impl Buffer {
    /// Its values in a pass, given the rows of each origin.
    fn len(&self, rows: impl Fn(Value) -> usize) -> usize {
        rows(self.origin) * self.rows_each * stride(self.width)
    }
}

#[derive(Default)]
pub struct Plan {
    pub instructions: Vec<Instruction>,
    pub buffers: Vec<Buffer>,
    /// The number of values in each slot of the arena.
    pub slots: Vec<usize>,
    pub layers: Vec<Layer>,
    pub logits: usize,
    /// What pages record of the experts.
    pub routing: Option<Routing>,
    pub source_len: usize,
    pub text_start: usize,
    pub source: Option<Value>,
    pub select: Option<Value>,
}

impl Plan {
    pub fn add(&mut self, buffer: Buffer) -> usize {
        self.buffers.push(buffer);
        self.buffers.len() - 1
    }

    /// The rows of each origin in a decoder's step.
    pub fn step_rows(&self, tokens: usize, picks: usize, source: usize) -> impl Fn(Value) -> usize + Copy + use<> {
        let others = [(self.select, picks), (self.source, source)];
        move |origin| others.iter().find(|other| other.0 == Some(origin)).map_or(tokens, |other| other.1)
    }

    /// Calls `execute` with each instruction, its inputs and its outputs.
    pub fn run(
        &self,
        arena: &mut [u8],
        rows: impl Fn(Value) -> usize + Copy,
        mut execute: impl FnMut(&Instruction, &[Matrix], Vec<&mut [f32]>),
    ) {
        let mut slots = self.split(arena);
        for instruction in &self.instructions {
            let [inputs, outputs] = [&instruction.inputs, &instruction.outputs]
                .map(|buffers| buffers.iter().map(|&buffer| self.buffers[buffer]));
            // The outputs leave `slots` for the time of the instruction, so that the inputs can be borrowed from it.
            let mut taken: Vec<_> = outputs.map(|buffer| (buffer, take(&mut slots[buffer.slot]))).collect();
            let outputs: Vec<_> = taken.iter_mut().map(|(buffer, slot)| &mut slot[..buffer.len(rows)]).collect();
            let inputs: Vec<_> =
                inputs.map(|b| Matrix { values: &slots[b.slot][..b.len(rows)], width: b.width }).collect();
            // Attention may have keys to store, and no queries.
            if !outputs[0].is_empty() || matches!(instruction.kernel, Kernel::Attention(_)) {
                execute(instruction, &inputs, outputs);
            }
            taken.into_iter().for_each(|(buffer, slot)| slots[buffer.slot] = slot);
        }
    }

    /// The program's last value, followed by rows that the latest pass did not have.
    pub fn result<'a>(&self, arena: &'a mut [u8]) -> Matrix<'a> {
        let Buffer { slot, width, .. } = self.buffers[self.logits];
        Matrix { values: self.split(arena).swap_remove(slot), width }
    }

    pub fn arena_bytes(&self) -> usize {
        4 * self.slots.iter().sum::<usize>()
    }

    fn split<'a>(&self, arena: &'a mut [u8]) -> Vec<&'a mut [f32]> {
        let mut rest: &mut [f32] = bytemuck::cast_slice_mut(arena);
        self.slots.iter().map(|&len| rest.split_off_mut(..len).expect("the arena holds every slot")).collect()
    }

    /// `rows` gives the most that each origin has.
    pub fn assign_slots(&mut self, rows: impl Fn(Value) -> usize + Copy) {
        let mut last_use = vec![0; self.buffers.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.inputs.iter().chain(&instruction.outputs).for_each(|&buffer| last_use[buffer] = index);
        }
        last_use[self.logits] = usize::MAX;
        let mut busy_until = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate() {
            for &output in &instruction.outputs {
                let len = self.buffers[output].len(rows);
                let free = (0..self.slots.len()).find(|&slot| self.slots[slot] == len && busy_until[slot] < index);
                let slot = free.unwrap_or_else(|| {
                    self.slots.push(len);
                    busy_until.push(0);
                    self.slots.len() - 1
                });
                (self.buffers[output].slot, busy_until[slot]) = (slot, last_use[output]);
            }
        }
    }
}
