//! A draft head's programs, each on a machine of its own.

use anyhow::Result;
use tokmill_program::interpreter::Matrix as Rows;
use tokmill_program::{Head, HeadPart, Program, Value};
use tokmill_runtime::head::{HeadPass, HeadStates};
use tokmill_runtime::{Batching, Options};

use super::batch::{Batch, DecoderShape, Given, StepBatch};
use super::cache::{Cache, PageLayout};
use super::machine::Machine;
use super::profiler::Profiler;
use crate::compile::lower::{Lowered, lower};
use crate::compile::weights::Weights;
use crate::kernels::paths::Kernels;
use crate::ops::workers::Workers;

/// A head that has no memory yet.
pub struct LoweredHead {
    parts: Vec<(Part, Lowered, PageLayout)>,
    options: Options,
    state_bytes: usize,
}

struct Part {
    kind: HeadPart,
    shape: DecoderShape,
    outputs: Vec<Value>,
}

impl LoweredHead {
    /// `options` are the target's.
    pub fn new(head: &Head, target: &Program, options: &Options, kernels: Kernels) -> Self {
        let Batching { step_tokens, picks, .. } = options.batching;
        let own = options.of_drafter();
        let lower = |(kind, program, outputs): (HeadPart, &Program, Vec<Value>)| {
            let shape = DecoderShape::new(program);
            let mut weights = Weights::new(program, options.weights, kernels);
            if kind == HeadPart::Decoder {
                weights.serve_drafts(program, target);
            }
            let most_rows = |origin| shape.rows(origin, step_tokens, picks, 0);
            let lowered = lower(program, weights, own.fusion, &outputs, most_rows);
            (Part { kind, shape, outputs }, lowered, PageLayout::of_decoder(program, &own))
        };
        let parts = head.parts().into_iter().map(lower).collect();
        Self { parts, options: own, state_bytes: HeadStates::page_bytes(head) }
    }

    pub fn fixed_bytes(&self) -> usize {
        self.parts.iter().map(|(_, lowered, _)| Machine::bytes(lowered)).sum()
    }

    pub fn page_bytes(&self) -> usize {
        self.state_bytes + self.parts.iter().map(|(.., page)| page.bytes()).sum::<usize>()
    }

    pub fn load(self, pages: usize, workers: &mut Workers) -> Result<LoadedHead> {
        let load = |(part, lowered, page)| Ok((part, Machine::load(lowered, Cache::new(page, pages)?, workers)?));
        Ok(LoadedHead { parts: self.parts.into_iter().map(load).collect::<Result<_>>()?, options: self.options })
    }
}

pub struct LoadedHead {
    parts: Vec<(Part, Machine)>,
    options: Options,
}

impl LoadedHead {
    fn part(&mut self, kind: HeadPart) -> &mut (Part, Machine) {
        self.parts.iter_mut().find(|(part, _)| part.kind == kind).expect("a pass is of one of the head's parts")
    }

    /// It keeps its weights.
    pub fn sleep(&mut self) -> Result<()> {
        self.parts.iter_mut().try_for_each(|(_, machine)| machine.release(true))
    }

    pub fn run(
        &mut self,
        pass: HeadPass,
        target: &Machine,
        workers: &mut Workers,
        profiler: &mut Profiler,
    ) -> Result<Vec<Rows>> {
        let HeadPass { part: kind, rows, spans, inputs, keys } = pass;
        let shape = self.part(kind).0.shape;
        let given = Given { inputs, keys, target: target.lend() };
        let batch = Batch::Step(StepBatch::new(shape, rows, spans, &self.options).with_given(&given));
        let (part, machine) = self.part(kind);
        machine.run(workers, &batch, profiler, Some("draft"))?;
        let outputs: Vec<Rows> =
            part.outputs.iter().map(|&value| machine.copy(value, |origin| batch.rows(origin))).collect();
        if kind != HeadPart::Context {
            return Ok(outputs);
        }
        let (_, decoder) = self.part(HeadPart::Decoder);
        for (layer, [keys, values]) in outputs.as_chunks().0.iter().enumerate() {
            decoder.store(workers, layer, batch.step(), keys, values);
        }
        Ok(Vec::new())
    }
}
