//! Vectors that stand in for tokens, and the coordinates that their grids give a row's tokens.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokmill_program::Grid;

/// Vectors that stand in for a run of a prompt's tokens: what an encoder made of a picture, or of speech.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Embedding {
    pub positions: Range<usize>,
    /// How those tokens lie in their picture.
    pub grid: Grid,
    /// The program's [`embedding_parts`](tokmill_program::Program::embedding_parts).
    pub parts: usize,
    /// `[part][token][channel]`.
    #[serde(with = "tokmill_program::raw")]
    pub values: Arc<Vec<f32>>,
    /// A hash of all that decides the values.
    pub digest: [u8; 32],
}

impl Embedding {
    /// One vector for each of a line of tokens.
    pub fn new(positions: Range<usize>, values: Arc<Vec<f32>>, digest: [u8; 32]) -> Self {
        Self { grid: Grid::line(positions.len()), parts: 1, positions, values, digest }
    }

    /// The vectors that some of its positions have in a part.
    pub fn part(&self, part: usize, positions: Range<usize>) -> &[f32] {
        let width = self.values.len() / (self.parts * self.positions.len());
        let first = part * self.positions.len() + positions.start - self.positions.start;
        &self.values[first * width..][..positions.len() * width]
    }
}

/// Where a row's tokens lie on each [`Axis`](tokmill_program::Axis) of an M-RoPE.
///
/// A token of text lies one further on every axis than any token before it. The tokens of a picture all start from where
/// such a token would lie, and add their row and their column. So a picture of 2 by 3 at position 5 has tokens from
/// `[5, 5, 5]` to `[5, 6, 7]`, and the token at position 11 lies at `[8, 8, 8]`.
#[derive(Clone, Debug, Default)]
pub struct Coordinates {
    /// Each one's first position, and its grid.
    pictures: Vec<(usize, Grid)>,
}

impl Coordinates {
    /// The embeddings are in the order of their positions.
    pub fn new(embeddings: &[Embedding]) -> Self {
        Self { pictures: embeddings.iter().map(|embedding| (embedding.positions.start, embedding.grid)).collect() }
    }

    pub fn of(&self, position: usize) -> [usize; 3] {
        // How far the text has fallen behind its positions.
        let mut lag = 0;
        for &(start, grid) in self.pictures.iter().take_while(|(start, _)| *start <= position) {
            let index = position - start;
            if index < grid.rows() {
                return [0, index / grid.width, index % grid.width].map(|offset| start - lag + offset);
            }
            lag += grid.rows() - grid.height.max(grid.width);
        }
        [position - lag; 3]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_goes_on_after_the_largest_coordinate_of_a_picture() {
        let pictures = vec![(5, Grid { height: 2, width: 3 }), (12, Grid { height: 3, width: 2 })];
        let coordinates = Coordinates { pictures };
        assert_eq!(
            [4, 5, 7, 10, 11, 12, 17, 18].map(|position| coordinates.of(position)),
            [[4; 3], [5; 3], [5, 5, 7], [5, 6, 7], [8; 3], [9; 3], [9, 11, 10], [12; 3]]
        );
    }
}
