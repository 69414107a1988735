//! How many rows each value of an encoder has, in a batch of items.

use std::sync::Arc;

use crate::{Grid, Op, Program, Value, Window};

/// The rows that each value has in a batch: those of one item after another.
#[derive(Clone, Debug)]
pub struct Extent {
    rules: Arc<[Rule]>,
    /// `[item][value]`.
    grids: Vec<Vec<Grid>>,
    /// Of each value, over all items.
    rows: Vec<usize>,
}

/// How an op's rows follow from those of its inputs.
#[derive(Clone, Copy, Debug)]
enum Rule {
    Input,
    Same(Value),
    Join(Value, Value),
    Conv(Value, Window),
}

impl Extent {
    /// From the grids of each item's inputs.
    pub fn new(program: &Program, items: impl IntoIterator<Item = Vec<Grid>>) -> Self {
        let rule = |op: &Op| match *op {
            Op::Join { a, b } => Rule::Join(a, b),
            Op::Conv { x, window, .. } => Rule::Conv(x, window),
            _ => op.inputs().first().copied().map_or(Rule::Input, Rule::Same),
        };
        Self { rules: program.ops().iter().map(rule).collect(), grids: Vec::new(), rows: Vec::new() }.with(items)
    }

    /// That of another batch of the same program.
    pub fn with(&self, items: impl IntoIterator<Item = Vec<Grid>>) -> Self {
        let mut extent = Self { rules: self.rules.clone(), grids: Vec::new(), rows: vec![0; self.rules.len()] };
        extent.add(items);
        extent
    }

    /// Appends more items to the batch.
    pub fn add(&mut self, items: impl IntoIterator<Item = Vec<Grid>>) {
        for inputs in items {
            let mut inputs = inputs.into_iter();
            let mut grids = Vec::<Grid>::with_capacity(self.rules.len());
            for rule in self.rules.iter() {
                grids.push(match *rule {
                    Rule::Input => inputs.next().expect("an item has every input"),
                    Rule::Same(x) => grids[x.0],
                    Rule::Join(a, b) => Grid::line(grids[a.0].rows() + grids[b.0].rows()),
                    Rule::Conv(x, window) => window.over(grids[x.0]),
                });
            }
            self.rows.iter_mut().zip(&grids).for_each(|(rows, grid)| *rows += grid.rows());
            self.grids.push(grids);
        }
    }

    pub fn items(&self) -> usize {
        self.grids.len()
    }

    pub fn grid(&self, item: usize, value: Value) -> Grid {
        self.grids[item][value.0]
    }

    pub fn rows(&self, value: Value) -> usize {
        self.rows[value.0]
    }

    /// Each item's first row, and then the end of the last.
    pub fn starts(&self, value: Value) -> Vec<usize> {
        let mut starts = vec![0];
        self.grids.iter().for_each(|grids| starts.push(starts[starts.len() - 1] + grids[value.0].rows()));
        starts
    }

    /// Whether the other has no more items, and no more rows in any value.
    pub fn holds(&self, other: &Self) -> bool {
        other.items() <= self.items() && other.rows.iter().zip(&self.rows).all(|(other, own)| other <= own)
    }
}
