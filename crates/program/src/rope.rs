//! Rotary position embeddings.

use serde::{Deserialize, Serialize};

/// Channel `i` of a head pairs with channel `i + frequencies.len()`. A partial rope leaves the channels after those as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    /// Radians per position, for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine (YaRN's attention factor).
    pub scale: f32,
    pub head_dim: usize,
    /// In an M-RoPE, the coordinate of a token that each pair takes as its position. Otherwise it is empty.
    pub axes: Vec<Axis>,
}

/// One of a token's three coordinates. They all equal its position, unless a picture has come before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Axis {
    Time,
    Row,
    Column,
}

impl Rope {
    /// Over whole heads.
    pub fn new(frequencies: Vec<f32>, scale: f32) -> Self {
        Self { head_dim: 2 * frequencies.len(), frequencies, scale, axes: Vec::new() }
    }

    pub fn is_partial(&self) -> bool {
        2 * self.frequencies.len() < self.head_dim
    }

    /// The scaled cosine and sine of one pair. The angle is rounded to f32, as it was in training.
    pub fn turn(&self, position: usize, pair: usize) -> (f32, f32) {
        let (sin, cos) = (position as f32 * self.frequencies[pair]).sin_cos();
        (cos * self.scale, sin * self.scale)
    }

    /// The same for a token that has a coordinate on each [`Axis`] too.
    pub fn turn_at(&self, position: usize, coordinates: [usize; 3], pair: usize) -> (f32, f32) {
        self.turn(self.axes.get(pair).map_or(position, |&axis| coordinates[axis as usize]), pair)
    }
}
