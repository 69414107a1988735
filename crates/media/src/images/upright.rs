//! Turns a picture upright in place. A copy would double the memory for a photograph in portrait.

use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};

use super::picture::Picture;

pub fn upright(mut picture: Picture, orientation: Orientation) -> Picture {
    // A quarter turn is a transposition and then a flip, and the library flips in place.
    let (transposes, flip) = match orientation {
        Orientation::Rotate90 => (true, Orientation::FlipHorizontal),
        Orientation::Rotate270 => (true, Orientation::FlipVertical),
        Orientation::Rotate90FlipH => (true, Orientation::NoTransforms),
        Orientation::Rotate270FlipH => (true, Orientation::Rotate180),
        flip => (false, flip),
    };
    if transposes {
        transpose(&mut picture);
    }
    let Picture { width, height, rgb } = picture;
    let image = RgbImage::from_raw(width as u32, height as u32, rgb).expect("a picture has all its pixels");
    let mut image = DynamicImage::from(image);
    image.apply_orientation(flip);
    Picture { width, height, rgb: image.into_bytes() }
}

/// Each pixel displaces the one at its new place, until that cycle closes.
fn transpose(picture: &mut Picture) {
    let (width, height) = (picture.width, picture.height);
    let pixels = picture.rgb.as_chunks_mut::<3>().0;
    let mut placed = vec![0_u64; pixels.len().div_ceil(64)];
    for start in 0..pixels.len() {
        let (mut at, mut carried) = (start, pixels[start]);
        while placed[at / 64] & (1 << (at % 64)) == 0 {
            placed[at / 64] |= 1 << (at % 64);
            at = at % width * height + at / width;
            std::mem::swap(&mut carried, &mut pixels[at]);
        }
    }
    (picture.width, picture.height) = (height, width);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_orientation_in_place_gives_what_a_turned_copy_does() {
        for (width, height) in [(1, 1), (1, 5), (4, 4), (12, 7), (5, 16)] {
            for orientation in (1..=8).map(|code| Orientation::from_exif(code).unwrap()) {
                let rgb: Vec<u8> = (0..=255).take(3 * width * height).collect();
                let mut copy =
                    DynamicImage::from(RgbImage::from_raw(width as u32, height as u32, rgb.clone()).unwrap());
                copy.apply_orientation(orientation);
                let turned = upright(Picture { width, height, rgb }, orientation);
                assert_eq!((turned.width as u32, turned.rgb), (copy.width(), copy.into_bytes()), "{orientation:?}");
            }
        }
    }
}
