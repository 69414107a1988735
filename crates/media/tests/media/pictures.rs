use std::io::Cursor;

use image::{DynamicImage, ImageBuffer, ImageFormat, Luma, Rgba};
use tokmill_media::{MAX_PICTURE_BYTES, PICTURE_MEMORY, Picture, PictureFormat};

use crate::{file, flipped, refused};

const FLAGS: [&str; 8] = [
    "turned.png",
    "turned.jpg",
    "turned.webp",
    "cmyk.jpg",
    "progressive.jpg",
    "palette.png",
    "animated.png",
    "animated.webp",
];

/// Red and green above blue and white.
fn flag() -> Picture {
    let colours = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255; 3]];
    Picture { width: 32, height: 16, rgb: (0..512).flat_map(|at| colours[at / 256 * 2 + at % 32 / 16]).collect() }
}

fn distance(a: &Picture, b: &Picture) -> u8 {
    assert_eq!((a.width, a.height, a.rgb.len()), (b.width, b.height, b.rgb.len()));
    a.rgb.iter().zip(&b.rgb).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

fn png(image: impl Into<DynamicImage>) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, ImageFormat::Png).unwrap();
    bytes.into_inner()
}

#[test]
fn every_kind_of_file_gives_its_first_frame_upright() {
    for name in FLAGS {
        let loss = if name.ends_with("jpg") { 2 } else { 0 };
        assert!(distance(&Picture::decode(&file(name)).unwrap(), &flag()) <= loss, "{name}");
    }
}

#[test]
fn an_orientation_counts_after_the_pixels_of_a_png_and_behind_a_prefix() {
    let find = |bytes: &[u8], name: &[u8; 4]| bytes.array_windows().rposition(|it| it == name).unwrap();
    let mut late = file("turned.png");
    let [exif, pixels, end] = [b"eXIf", b"IDAT", b"IEND"].map(|name| find(&late, name) - 4);
    late[exif..end].rotate_left(pixels - exif);

    let mut prefixed = file("turned.webp");
    let exif = find(&prefixed, b"EXIF");
    prefixed.splice(exif + 8..exif + 8, *b"Exif\0\0");
    for at in [4, exif + 4] {
        let len = prefixed[at..].first_chunk_mut().unwrap();
        *len = (u32::from_le_bytes(*len) + 6).to_le_bytes();
    }
    assert_eq!([late, prefixed].map(|bytes| Picture::decode(&bytes).unwrap()), [flag(), flag()]);
}

#[test]
fn transparency_lies_on_white() {
    let image = ImageBuffer::from_fn(3, 1, |x, _| Rgba([200u8, 100, 0, [0, 128, 255][x as usize]]));
    assert_eq!(Picture::decode(&png(image)).unwrap().rgb, [255, 255, 255, 227, 177, 127, 200, 100, 0]);
}

#[test]
fn sixteen_bit_grey_is_scaled_to_bytes() {
    let image = ImageBuffer::from_pixel(1, 1, Luma([0x8080u16]));
    assert_eq!(Picture::decode(&png(image)).unwrap().rgb, [128; 3]);
}

#[test]
fn an_encoded_picture_decodes_again() {
    for (format, loss) in [(PictureFormat::Png, 0), (PictureFormat::Jpeg(95), 2), (PictureFormat::Webp, 0)] {
        assert!(distance(&Picture::decode(&flag().encode(format).unwrap()).unwrap(), &flag()) <= loss, "{format:?}");
    }
}

#[test]
fn other_formats_are_refused_by_name() {
    refused(Picture::decode(b"GIF89a\x01\0\x01\0"), "GIF format");
    refused(Picture::decode(b"\0\0\0\x18ftypheic\0\0\0\0"), "HEIC format");
    refused(Picture::decode(b"<html>"), "unknown format");
    refused(Picture::decode(b""), "empty");
}

#[test]
fn limits_are_checked_from_the_header() {
    let mut jpeg = flag().encode(PictureFormat::Jpeg(95)).unwrap();
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].copy_from_slice(&[9000u16.to_be_bytes(); 2].concat());
    refused(Picture::decode(&jpeg), "9000x9000, the limit");
    refused(Picture::decode(&png(ImageBuffer::from_pixel(70_000, 1, Luma([0u8])))), "70000x1, the limit");
    refused(Picture::decode(&vec![0; MAX_PICTURE_BYTES + 1]), "bytes, the limit");
}

#[test]
fn a_short_file_is_refused_unless_all_its_pixels_are_there() {
    for name in FLAGS {
        let bytes = file(name);
        let whole = Picture::decode(&bytes).unwrap();
        for len in 0..bytes.len() {
            assert!(Picture::decode(&bytes[..len]).ok().is_none_or(|picture| picture == whole), "{name} at {len}");
        }
    }
}

#[test]
fn a_webp_chunk_cannot_claim_more_than_the_file_holds() {
    let mut bytes = file("turned.webp");
    let exif = bytes.windows(4).position(|name| name == b"EXIF").unwrap();
    bytes[exif + 7] = 0xff;
    refused(Picture::decode(&bytes), "cut short");
}

#[test]
fn a_damaged_file_gives_an_error_or_a_whole_picture() {
    for name in FLAGS {
        for picture in flipped(&file(name), 100).flat_map(|bytes| Picture::decode(&bytes)) {
            assert_eq!(picture.rgb.len(), 3 * picture.width * picture.height, "{name}");
        }
    }
}

/// A PNG of one pixel, whose header claims this size.
fn png_claiming(pixel: impl Into<DynamicImage>, width: u32, height: u32) -> Vec<u8> {
    let mut bytes = png(pixel);
    bytes[16..24].copy_from_slice(&[width.to_be_bytes(), height.to_be_bytes()].concat());
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    let crc = bytes[12..29].iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    bytes[29..33].copy_from_slice(&(!crc).to_be_bytes());
    bytes
}

#[test]
fn a_small_file_that_would_fill_the_memory_is_refused_from_its_header() {
    let mut progressive = file("progressive.jpg");
    let frame = progressive.windows(2).position(|marker| marker == [0xff, 0xc2]).unwrap();
    progressive[frame + 5..frame + 9].copy_from_slice(&[7000u16.to_be_bytes(); 2].concat());
    let flat = png_claiming(DynamicImage::new_rgba8(1, 1), 8192, 8192);
    let deep = png_claiming(DynamicImage::new_rgba16(1, 1), 5000, 5000);
    for bytes in [progressive, flat, deep] {
        refused(Picture::size_of(&bytes), "MiB to decode");
        refused(Picture::decode(&bytes), "MiB to decode");
    }
}

#[test]
fn a_photograph_of_50_megapixels_fits_and_is_weighed_by_its_pixels() {
    let mut jpeg = flag().encode(PictureFormat::Jpeg(95)).unwrap();
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].copy_from_slice(&[6144u16.to_be_bytes(), 8192u16.to_be_bytes()].concat());
    for bytes in [jpeg, png_claiming(DynamicImage::new_rgba8(1, 1), 8192, 6144)] {
        assert!((3 * 8192 * 6144..=PICTURE_MEMORY).contains(&Picture::size_of(&bytes).unwrap().memory));
    }
}

#[test]
fn pixels_do_not_count_towards_the_limit_on_metadata() {
    let picture = Picture { width: 4096, height: 2800, rgb: vec![0; 3 * 4096 * 2800] };
    assert!(picture.rgb.len() > MAX_PICTURE_BYTES);
    assert!(Picture::decode(&picture.encode(PictureFormat::Png).unwrap()).unwrap() == picture);
}
