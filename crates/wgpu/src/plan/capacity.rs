//! How much of a batch an encoder takes in one pass.

use tokmill_program::{Extent, Program, Value};

pub struct Capacity {
    pub items: usize,
    /// By value.
    rows: Vec<usize>,
}

impl Capacity {
    /// One of `shares` equal shares of the largest batch, or its largest item if that is more.
    pub fn new(program: &Program, largest: &Extent, shares: usize) -> Self {
        let rows = |value| {
            let items = (0..largest.items()).map(|item| largest.grid(item, value).rows());
            items.fold(largest.rows(value).div_ceil(shares), usize::max).max(1)
        };
        Self { items: largest.items(), rows: program.values().map(rows).collect() }
    }

    pub fn rows(&self, value: Value) -> usize {
        self.rows[value.0]
    }

    pub fn values(&self) -> impl Iterator<Item = Value> + use<> {
        (0..self.rows.len()).map(Value)
    }

    pub fn holds(&self, batch: &Extent) -> bool {
        batch.items() <= self.items && self.values().all(|value| batch.rows(value) <= self.rows(value))
    }
}
