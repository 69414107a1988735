//! A LoRA adapter: low-rank updates to some of a program's matrices, for the rows that ask for it.
//!
//! It is no op of its own. So a program, and the fusions that it gets, are the same with and without adapters.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use half::bf16;
use serde::{Deserialize, Serialize};

use crate::{Op, Value, Weight};

/// One matrix of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub op: Value,
    /// Its index in [`Op::matrices`].
    pub matrix: usize,
}

/// One of an update's two factors: a vector for each unit of rank, one after another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Factor {
    len: usize,
    #[serde(with = "crate::raw")]
    values: Arc<Vec<bf16>>,
}

impl Factor {
    /// From a matrix with a row for each vector.
    pub fn of_rows(values: Vec<bf16>, len: usize) -> Self {
        Self { len, values: Arc::new(values) }
    }

    /// From a matrix of `width` columns. Every `step`th of them, from `first` on, is a vector.
    pub fn of_columns(values: &[bf16], width: usize, first: usize, step: usize) -> Self {
        let len = values.len() / width;
        let mut vectors = Vec::with_capacity(values.len() / step);
        for column in (first..width).step_by(step) {
            vectors.extend(values.chunks_exact(width).map(|row| row[column]));
        }
        Self { len, values: Arc::new(vectors) }
    }

    /// These channels of each vector.
    pub fn select(&self, channels: &[usize]) -> Self {
        let mut values = Vec::with_capacity(self.vectors().len() * channels.len());
        for vector in self.vectors() {
            values.extend(channels.iter().map(|&channel| vector[channel]));
        }
        Self { len: channels.len(), values: Arc::new(values) }
    }

    pub fn values(&self) -> &[bf16] {
        &self.values
    }

    pub fn vectors(&self) -> impl ExactSizeIterator<Item = &[bf16]> {
        self.values.chunks_exact(self.len)
    }
}

/// Makes a matrix `W` into `W + scale * B A`. So a linear layer adds `scale * B (A x)` to its result, and a table adds
/// `scale * B[token] A` to its row.
#[derive(Clone, Serialize, Deserialize)]
pub struct LowRank {
    /// The rows of `A`, each with a value for each of the matrix's columns.
    pub a: Factor,
    /// The columns of `B`, each with a value for each of the matrix's rows.
    pub b: Factor,
    pub scale: f32,
}

impl LowRank {
    pub fn rank(&self) -> usize {
        self.a.vectors().len()
    }

    /// The same update, for the transpose of the matrix.
    pub fn transposed(self) -> Self {
        Self { a: self.b, b: self.a, scale: self.scale }
    }

    fn merge(&self, weight: &Weight) -> Weight {
        assert_eq!([self.b.len, self.a.len], [weight.rows, weight.cols], "an update does not fit {weight:?}");
        let mut values = weight.values(0..weight.rows);
        for (a, b) in self.a.vectors().zip(self.b.vectors()) {
            for (row, b) in values.chunks_mut(weight.cols).zip(b) {
                row.iter_mut().zip(a).for_each(|(value, a)| *value += self.scale * b.to_f32() * a.to_f32());
            }
        }
        Weight::from_values(&format!("{} with an adapter", weight.name), [weight.rows, weight.cols], values)
    }
}

/// It owns its values, and so outlives its files.
#[derive(Serialize, Deserialize)]
pub struct Adapter {
    pub updates: BTreeMap<Site, LowRank>,
    /// A cryptographic hash of those.
    pub digest: [u8; 32],
}

impl Adapter {
    /// The largest of its updates'.
    pub fn rank(&self) -> usize {
        self.updates.values().map(LowRank::rank).max().unwrap_or(0)
    }

    /// What an op is for the rows that have this adapter, in f32, unless it is unchanged. This defines an adapter.
    pub fn merge(&self, value: Value, op: &Op) -> Option<Op> {
        let own = self.updates.range(Site { op: value, matrix: 0 }..=Site { op: value, matrix: usize::MAX });
        own.clone().next()?;
        let mut merged = op.clone();
        let mut matrices = merged.matrices_mut();
        for (site, update) in own {
            *matrices[site.matrix] = update.merge(matrices[site.matrix]);
        }
        Some(merged)
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an adapter of rank {} for {} matrices", self.rank(), self.updates.len())
    }
}

impl Op {
    /// Those of a decoder's op that an adapter may update. The experts come in order, each with its
    /// [own](crate::Expert::matrices).
    pub fn matrices(&self) -> Vec<&Weight> {
        match self {
            Op::Embed { table: weight } | Op::Linear { weight, .. } => vec![weight],
            Op::HeadLinear { matrices, .. } => matrices.iter().collect(),
            Op::Experts { experts, .. } | Op::ShardedExperts { experts, .. } => {
                experts.iter().flat_map(|expert| expert.matrices()).collect()
            }
            _ => Vec::new(),
        }
    }

    fn matrices_mut(&mut self) -> Vec<&mut Weight> {
        match self {
            Op::Embed { table: weight } | Op::Linear { weight, .. } => vec![weight],
            Op::HeadLinear { matrices, .. } => matrices.iter_mut().collect(),
            Op::Experts { experts, .. } | Op::ShardedExperts { experts, .. } => {
                experts.iter_mut().flat_map(|it| it.gate.iter_mut().chain([&mut it.up, &mut it.down])).collect()
            }
            _ => Vec::new(),
        }
    }
}
