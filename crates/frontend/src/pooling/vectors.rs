//! From what a pooling model yields to what was asked for.

use tokmill_models::parts::{Output, Squash};
use tokmill_program::interpreter::{activate, softmax};
use tokmill_stages::Pooler;

use super::query::PoolingFields;
use crate::error::{Result, require};

/// Of PyTorch's `normalize`: a vector of zeros stays one.
const LEAST_LENGTH: f64 = 1e-12;

pub struct Vectors {
    /// For each input: its embedding, its classes, its pair's one score, or those of its tokens one after another.
    pub rows: Vec<Vec<f32>>,
    /// The values in each of those.
    pub width: usize,
    pub tokens: usize,
    pub cached_tokens: usize,
}

pub struct Finish {
    /// Of the model's vectors.
    width: usize,
    kept: usize,
    normalizes: bool,
    squash: Squash,
    /// So many of the first embeddings are queries, and the results are their cosines with the others.
    queries: Option<usize>,
}

impl Finish {
    /// `queries` counts those of a request for the scores of pairs.
    pub fn new(pooler: &Pooler, name: &str, fields: &PoolingFields, queries: Option<usize>) -> Result<Self> {
        let width = pooler.width;
        let plain = Self { width, kept: width, normalizes: false, squash: Squash::None, queries: None };
        match &pooler.output {
            Output::Embedding { normalizes, dimensions } => {
                let kept = fields.dimensions.or(*dimensions).unwrap_or(width);
                require!(
                    (1..=width).contains(&kept),
                    "dimensions",
                    "dimensions is {kept}; it must be from 1 to {width}"
                );
                let normalizes = queries.is_some() || fields.use_activation.unwrap_or(*normalizes);
                Ok(Self { kept, normalizes, queries, ..plain })
            }
            Output::Logits(classes) => {
                require!(fields.dimensions.is_none(), "dimensions", "dimensions is for embeddings; leave it out");
                require!(
                    queries.is_none() || width == 1,
                    "model",
                    "`{name}` has {width} labels, and a score needs a model with one; use /classify"
                );
                let own = if queries.is_some() { classes.of_pair } else { classes.of_text };
                Ok(Self { squash: if fields.use_activation == Some(false) { Squash::None } else { own }, ..plain })
            }
        }
    }

    /// Returns the results, and their width.
    pub fn apply(&self, vectors: Vec<Vec<f32>>) -> (Vec<Vec<f32>>, usize) {
        let each =
            |rows: Vec<f32>| Vec::from_iter(rows.chunks(self.width).map(|row| self.one(&row[..self.kept]))).concat();
        let vectors: Vec<Vec<f32>> = vectors.into_iter().map(each).collect();
        let Some(queries) = self.queries else { return (vectors, self.kept) };
        let (queries, documents) = vectors.split_at(queries);
        (queries.iter().cycle().zip(documents).map(|(query, document)| vec![dot(query, document) as f32]).collect(), 1)
    }

    fn one(&self, vector: &[f32]) -> Vec<f32> {
        match self.squash {
            Squash::Softmax => softmax(vector),
            Squash::Each(function) => vector.iter().map(|&logit| activate(logit, function)).collect(),
            Squash::None if self.normalizes => {
                let length = dot(vector, vector).sqrt().max(LEAST_LENGTH);
                vector.iter().map(|&value| (f64::from(value) / length) as f32).collect()
            }
            Squash::None => vector.into(),
        }
    }
}

/// In f64, where no square of a finite f32 overflows.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
