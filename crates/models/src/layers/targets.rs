//! Where the parameters of transformers' model have gone in a program, so that an adapter's updates can follow them.

use tokmill_program::{Site, Value, Weight};

/// A matrix that an adapter may update, or such a matrix for each of a layer's experts.
#[derive(Clone)]
pub struct Target {
    /// The parameter's. If each expert has a parameter of its own, `*` stands for its index.
    pub name: String,
    /// Its outputs and inputs, or a table's tokens and width.
    pub shape: [usize; 2],
    pub role: Role,
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Linear,
    Head,
    Table,
    /// Each expert's sites are so many `matrices` after those of the one before.
    Experts {
        count: usize,
        matrices: usize,
    },
}

/// A matrix of the program that has been made from some of a target's rows.
#[derive(Clone)]
pub struct Part {
    pub site: Site,
    /// `None` is all of them, in order.
    pub rows: Option<Vec<usize>>,
    pub is_transposed: bool,
}

impl Target {
    /// One that is all of an op's only matrix.
    pub fn whole(name: String, role: Role, weight: &Weight, op: Value) -> Self {
        Self { name, shape: [weight.rows, weight.cols], role, parts: vec![Part::whole(op, 0)] }
    }
}

impl Part {
    pub fn new(op: Value, matrix: usize, rows: impl IntoIterator<Item = usize>) -> Self {
        Self { rows: Some(rows.into_iter().collect()), ..Self::whole(op, matrix) }
    }

    pub fn whole(op: Value, matrix: usize) -> Self {
        Self { site: Site { op, matrix }, rows: None, is_transposed: false }
    }
}
