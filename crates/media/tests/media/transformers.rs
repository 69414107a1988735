//! Against the results that transformers' processors gave for the same input.

use serde_json::{Value, from_slice, from_value};
use tokmill_media::{Mel, Picture, Tiler};

use crate::file;

const TILER: Tiler = Tiler { longest_edge: None, tile: 16, splits: true, mean: [0.0, 0.5, 1.0], std: [1.0, 0.5, 0.25] };

fn noise(len: usize) -> impl Iterator<Item = u8> {
    (0..len).map(|at| (at * at % 251) as u8)
}

#[test]
fn tiles_equal_those_of_the_idefics3_processor() {
    for case in from_slice::<Vec<Value>>(&file("tilings.json")).unwrap() {
        let [width, height] = from_value(case["size"].clone()).unwrap();
        let longest_edge = from_value(case["edge"].clone()).unwrap();
        let tiler = Tiler { longest_edge, splits: case["splits"] == true, ..TILER };
        assert_eq!(Value::from(tiler.grid(width, height)), case["grid"], "{case}");
        let tiles = tiler.tiles(&Picture { width, height, rgb: noise(3 * width * height).collect() });
        let levels = tiles.iter().flat_map(|tile| &tile.rgb);
        assert_eq!(levels.zip(1..).map(|(&level, at)| u64::from(level) * at).sum::<u64>(), case["sum"], "{case}");
    }
}

#[test]
fn patches_are_normalised_and_laid_out_as_a_convolutions_weight() {
    let tile = Picture { width: 4, height: 4, rgb: (0..48).collect() };
    let mut expected = Vec::new();
    for pixels in [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]] {
        for c in 0..3 {
            expected.extend(pixels.map(|pixel| ((3 * pixel + c) as f32 / 255.0 - TILER.mean[c]) / TILER.std[c]));
        }
    }
    assert_eq!(TILER.patches(&tile, 2), expected);
}

#[test]
fn the_spectrogram_equals_whispers() {
    let samples: Vec<f32> = noise(500).map(|level| f32::from(level) / 251.0 - 0.5).collect();
    let all: Value = from_slice(&file("mels.json")).unwrap();
    for bins in [80, 128] {
        let expected: Vec<f32> = from_value(all[bins.to_string()].clone()).unwrap();
        let found = Mel::new(bins).spectrogram(&samples);
        assert_eq!([found.len(), expected.len()], [3 * bins; 2]);
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4), "{bins}");
    }
}

#[test]
fn silence_lies_80_decibels_below_the_loudest_frame() {
    let samples: Vec<f32> = noise(500).map(|level| f32::from(level) / 251.0).chain([0.0; 1100]).collect();
    let found = Mel::new(80).spectrogram(&samples);
    let loudest = found.iter().copied().fold(f32::MIN, f32::max);
    assert!(found[9 * 80..].iter().all(|value| (loudest - value - 2.0).abs() < 1e-6));
}

#[test]
fn a_sound_shorter_than_the_window_has_a_frame_for_each_hop() {
    assert_eq!([0, 159, 160, 199].map(|len| Mel::new(80).spectrogram(&vec![0.1; len]).len()), [0, 0, 80, 80]);
}
