//! Against the results that transformers' processors gave for the same input.

use serde_json::{Value, from_slice, from_value};
use tokmill_media::{Mel, Patcher, Picture, Scaler, Scaling, Tiler};

use crate::file;

fn noise(len: usize) -> impl Iterator<Item = u8> {
    (0..len).map(|at| (at * at % 251) as u8)
}

fn checksum<'a>(levels: impl IntoIterator<Item = &'a u8>) -> u64 {
    levels.into_iter().zip(1..).map(|(&level, at)| u64::from(level) * at).sum()
}

#[test]
fn tiles_equal_those_of_the_idefics3_processor() {
    for case in from_slice::<Vec<Value>>(&file("tilings.json")).unwrap() {
        let [width, height] = from_value(case["size"].clone()).unwrap();
        let longest_edge = from_value(case["edge"].clone()).unwrap();
        let tiler = Tiler { longest_edge, splits: case["splits"] == true, tile: 16 };
        assert_eq!(Value::from(tiler.grid(width, height)), case["grid"], "{case}");
        let tiles = tiler.tiles(&Picture { width, height, rgb: noise(3 * width * height).collect() });
        assert_eq!(checksum(tiles.iter().flat_map(|tile| &tile.rgb)), case["sum"], "{case}");
    }
}

fn assert_scales(scaler: &Scaler, case: &Value) {
    let [width, height] = from_value(case["size"].clone()).unwrap();
    let scaled = scaler.scale(&Picture { width, height, rgb: noise(3 * width * height).collect() }).unwrap();
    assert_eq!(Value::from([scaled.width, scaled.height]), case["scaled"], "{case}");
    assert_eq!(checksum(&scaled.rgb), case["sum"], "{case}");
}

#[test]
fn scaled_pictures_equal_those_of_the_qwen_processor() {
    for case in from_slice::<Vec<Value>>(&file("scalings.json")).unwrap() {
        let [min_pixels, max_pixels] = from_value(case["pixels"].clone()).unwrap();
        assert_scales(&Scaler { step: 32, scaling: Scaling::Nearest { min_pixels, max_pixels } }, &case);
    }
}

#[test]
fn scaled_pictures_equal_those_of_the_gemma_processors() {
    for case in from_slice::<Vec<Value>>(&file("gemma_scalings.json")).unwrap() {
        let scaling = match from_value(case["tokens"].clone()).unwrap() {
            Some(squares) => Scaling::Fitted { squares },
            None => Scaling::Stretched { side: from_value(case["scaled"][0].clone()).unwrap() },
        };
        assert_scales(&Scaler { step: 12, scaling }, &case);
    }
}

#[test]
fn no_scaled_picture_has_more_than_the_most_squares() {
    for (min_pixels, max_pixels) in [(1, 1), (64, 4096), (4000, 4096), (90_000, 16)] {
        let scaler = Scaler { step: 4, scaling: Scaling::Nearest { min_pixels, max_pixels } };
        for (width, height) in (1..40).flat_map(|width| (1..=200 * width).map(move |height| (width, height))) {
            let [across, down] = scaler.size(width, height).unwrap().map(|side| side / 4);
            assert!((1..=scaler.most_squares()).contains(&(across * down)), "{width}x{height} by {scaler:?}");
        }
        assert!(scaler.size(1, 201).unwrap_err().to_string().contains("200 times"));
    }
}

#[test]
fn a_fitted_picture_of_any_shape_has_from_one_square_to_the_most() {
    let scaler = Scaler { step: 48, scaling: Scaling::Fitted { squares: 70 } };
    for (short, long) in (1..60).flat_map(|short| (short..5000).map(move |long| (short, long))) {
        let [across, down] = scaler.size(short, long).unwrap().map(|side| side / 48);
        assert!((1..=scaler.most_squares()).contains(&(across * down)), "{short}x{long}");
    }
}

#[test]
fn patches_are_normalised_and_laid_out_as_a_convolutions_weight() {
    let tile = Picture { width: 4, height: 4, rgb: (0..48).collect() };
    let patcher = Patcher { side: 2, mean: [0.0, 0.5, 1.0], std: [1.0, 0.5, 0.25] };
    let mut expected = Vec::new();
    for pixels in [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]] {
        for c in 0..3 {
            expected.extend(pixels.map(|pixel| ((3 * pixel + c) as f32 / 255.0 - patcher.mean[c]) / patcher.std[c]));
        }
    }
    assert_eq!(patcher.patches(&tile), expected);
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
