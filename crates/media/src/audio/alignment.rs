//! Aligns tokens with sound by a decoder's cross-attention, as Whisper does.
//!
//! Each head's weights are standardised over the tokens, and smoothed over time with a median filter. Dynamic time
//! warping then finds the monotonic path on which the heads' sum is largest.

/// One attention head. Each row has the head's channels.
pub struct AlignmentHead<'a> {
    /// One for each token.
    pub queries: Vec<&'a [f32]>,
    /// One for each position of the encoder's output, with those of its padding.
    pub keys: Vec<&'a [f32]>,
}

/// For each token, the position at which the path reaches it. The sound fills the first `len` positions, at least one.
/// `filter_width` is odd.
pub fn align(heads: &[AlignmentHead], len: usize, filter_width: usize) -> Vec<usize> {
    let tokens = heads.first().map_or(0, |head| head.queries.len());
    let mut gains = vec![0.0; tokens * len];
    for head in heads {
        let mut weights = attention_weights(head, len);
        standardise_columns(&mut weights, len);
        for (gains, weights) in gains.chunks_mut(len).zip(weights.chunks(len)) {
            let smoothed = median_filter(weights, filter_width);
            gains.iter_mut().zip(smoothed).for_each(|(gain, weight)| *gain += weight);
        }
    }
    warp(&gains, len)
}

/// A row for each token: the first `len` values of its softmax over all keys.
fn attention_weights(head: &AlignmentHead, len: usize) -> Vec<f32> {
    let head_dim = head.keys[0].len();
    let scale = (head_dim as f32).powf(-0.5);
    // With a row for each channel, the inner loop compiles to vector code.
    let channel = |index: usize| head.keys.iter().map(|key| key[index] * scale).collect();
    let channels: Vec<Vec<f32>> = (0..head_dim).map(channel).collect();

    let mut weights = Vec::with_capacity(head.queries.len() * len);
    for query in &head.queries {
        let mut scores = vec![0.0; head.keys.len()];
        for (factor, channel) in query.iter().zip(&channels) {
            scores.iter_mut().zip(channel).for_each(|(score, key)| *score += factor * key);
        }
        let best = scores.iter().copied().fold(f32::MIN, f32::max);
        scores.iter_mut().for_each(|score| *score = (*score - best).exp());
        let sum: f32 = scores.iter().sum();
        weights.extend(scores[..len].iter().map(|score| score / sum));
    }
    weights
}

/// Gives each column a mean of 0 and a variance of 1. One whose values are all alike becomes 0.
fn standardise_columns(matrix: &mut [f32], width: usize) {
    let rows = (matrix.len() / width) as f64;
    for column in 0..width {
        // The squares of small weights would underflow in f32.
        let values = || matrix.iter().skip(column).step_by(width).map(|&value| f64::from(value));
        let mean = values().sum::<f64>() / rows;
        let deviation = (values().map(|value| (value - mean).powi(2)).sum::<f64>() / rows).sqrt();
        for value in matrix.iter_mut().skip(column).step_by(width) {
            *value = if deviation > 0.0 { ((f64::from(*value) - mean) / deviation) as f32 } else { 0.0 };
        }
    }
}

/// The row is mirrored at its ends. One that is too short for that stays as it is.
fn median_filter(row: &[f32], width: usize) -> Vec<f32> {
    let half = width / 2;
    if row.len() <= half {
        return row.into();
    }
    let before = row[1..=half].iter().rev();
    let after = row.iter().rev().skip(1).take(half);
    let padded: Vec<f32> = before.chain(row).chain(after).copied().collect();
    let mut sorted = vec![0.0; width];
    let median = |window: &[f32]| {
        sorted.copy_from_slice(window);
        *sorted.select_nth_unstable_by(half, f32::total_cmp).1
    };
    padded.windows(width).map(median).collect()
}

/// The cell from which a path enters another.
#[derive(Clone, Copy)]
enum Source {
    Diagonal,
    Above,
    Left,
}

/// Each row's first column on the best path from the first cell to the last. The path steps right, down, or both.
fn warp(gains: &[f32], width: usize) -> Vec<usize> {
    let mut sources = Vec::with_capacity(gains.len());
    // The best sums up to each cell of the row above, after one for the column before the first.
    let mut sums_above = vec![f32::NEG_INFINITY; width + 1];
    sums_above[0] = 0.0;
    for row in gains.chunks(width) {
        let mut sums = vec![f32::NEG_INFINITY];
        for (column, gain) in row.iter().enumerate() {
            let [diagonal, above, left] = [sums_above[column], sums_above[column + 1], sums[column]];
            let (source, sum) = if diagonal > above && diagonal > left {
                (Source::Diagonal, diagonal)
            } else if above > left {
                (Source::Above, above)
            } else {
                (Source::Left, left)
            };
            sources.push(source);
            sums.push(sum + gain);
        }
        sums_above = sums;
    }

    let mut starts = vec![0; gains.len() / width];
    let mut column = width - 1;
    for (start, sources) in starts.iter_mut().zip(sources.chunks(width)).rev() {
        while column > 0 && matches!(sources[column], Source::Left) {
            column -= 1;
        }
        *start = column;
        if matches!(sources[column], Source::Diagonal) {
            column = column.saturating_sub(1);
        }
    }
    starts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_starts_where_its_attention_does_even_with_a_stray_weight() {
        let units = [[9.0, 0.0, 0.0], [0.0, 9.0, 0.0], [0.0, 0.0, 9.0]];
        let attended_by = [0, 0, 2, 0, 0, 1, 1, 1, 2, 2, 2, 2, 0];
        let queries = units.iter().map(|unit| &unit[..]).collect();
        let head = AlignmentHead { queries, keys: attended_by.iter().map(|&token| &units[token][..]).collect() };
        assert_eq!(align(&[head], 12, 3), [0, 5, 8]);
    }

    #[test]
    fn any_number_of_tokens_fits_one_position() {
        for tokens in 0..4 {
            let head = AlignmentHead { queries: vec![&[1.0]; tokens], keys: vec![&[1.0]; 9] };
            assert_eq!(align(&[head], 1, 7), vec![0; tokens]);
        }
    }
}
