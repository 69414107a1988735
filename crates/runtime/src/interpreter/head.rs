//! The interpreter's machines, and those of a draft head among them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use tokmill_program::interpreter::Matrix;
use tokmill_program::{Head, HeadPart, LayerCache, Value};

use super::{Given, Machine};
use crate::head::{HeadCompute, HeadPass};
use crate::{Options, Role, Rows};

pub(super) struct Machines {
    pub by_role: Vec<Machine>,
    pub head: Option<HeadMachines>,
}

impl Machines {
    pub fn target(&mut self) -> &mut Machine {
        &mut self.by_role[Role::Target as usize]
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Machine> {
        let of_head = self.head.iter_mut().flat_map(|head| head.parts.values_mut().map(|(machine, _)| machine));
        self.by_role.iter_mut().chain(of_head)
    }
}

pub(super) struct HeadMachines {
    taps: Vec<Value>,
    /// Each with its outputs.
    parts: HashMap<HeadPart, (Machine, Vec<Value>)>,
    options: Options,
}

impl HeadMachines {
    pub fn new(head: &Head, options: Options) -> Self {
        let mut machines = Self { taps: head.taps.clone(), parts: HashMap::new(), options };
        machines.load(head);
        machines
    }

    pub fn load(&mut self, head: &Head) {
        let machine = |(part, program, outputs)| (part, (Machine::new(program, &self.options, 0), outputs));
        self.parts = head.parts().into_iter().map(machine).collect();
    }
}

impl HeadCompute for Machines {
    fn taps(&self) -> Vec<Matrix> {
        let values = &self.by_role[Role::Target as usize].values;
        self.head.iter().flat_map(|head| &head.taps).map(|tap| values[tap.0].clone()).collect()
    }

    fn run(&mut self, HeadPass { part, rows, spans, inputs, keys }: HeadPass) -> Result<Vec<Matrix>> {
        let parts = &mut self.head.as_mut().context("there is no head")?.parts;
        let (machine, outputs) = parts.get_mut(&part).context("the head has no such part")?;
        machine.run(rows, spans, Given { inputs, keys, target: Some(&self.by_role[Role::Target as usize]) });
        let outputs: Vec<Matrix> = outputs.iter().map(|value| machine.values[value.0].clone()).collect();
        if part != HeadPart::Context {
            return Ok(outputs);
        }
        let (decoder, _) = parts.get_mut(&HeadPart::Decoder).context("the head has no decoder")?;
        for (&LayerCache { group, part }, [keys, values]) in decoder.caches.layers.iter().zip(outputs.as_chunks().0) {
            for ((row, at), (key, value)) in Rows::places(spans).zip(keys.iter().zip(values)) {
                decoder.kv.insert((part, rows[row].tables.slot(group, at)), [key.clone(), value.clone()]);
            }
        }
        Ok(Vec::new())
    }
}
