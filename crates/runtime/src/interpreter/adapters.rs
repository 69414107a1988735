//! The interpreter's adapters: for each slot, the ops that it changes, with the updates merged into their weights.

use std::collections::HashMap;

use tokmill_program::interpreter::{Matrix, row_by_row};
use tokmill_program::{Adapter, Op, Program, Value};

use crate::AdapterSlot;

#[derive(Default)]
pub struct Adapters(HashMap<u32, HashMap<Value, Op>>);

impl Adapters {
    pub fn load(&mut self, slot: AdapterSlot, adapter: &Adapter, program: &Program) {
        let merged = program.values().filter_map(|value| Some((value, adapter.merge(value, &program[value])?)));
        self.0.insert(slot.0, merged.collect());
    }

    /// The op as a row with this slot has it, if that differs from the program's.
    pub fn op(&self, slot: Option<AdapterSlot>, value: Value) -> Option<&Op> {
        self.0.get(&slot?.0).expect("a row's slot holds an adapter").get(&value)
    }

    /// Computes again the rows of an op's result whose adapters change it. `slots` has that of each row.
    pub fn apply(&self, value: Value, values: &[Matrix], slots: &[Option<AdapterSlot>], result: &mut Matrix) {
        let mut by_slot = HashMap::new();
        for (row, &slot) in slots.iter().enumerate() {
            if let Some((AdapterSlot(number), op)) = slot.zip(self.op(slot, value)) {
                let adapted = by_slot.entry(number).or_insert_with(|| row_by_row(op, values, |_| 0));
                result[row] = std::mem::take(&mut adapted[row]);
            }
        }
    }
}
