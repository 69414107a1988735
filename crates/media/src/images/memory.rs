//! The memory that decoding a picture takes, from its header.

use anyhow::{Result, ensure};
use image::{ColorType, ImageDecoder, ImageFormat};

/// What any picture may take. One whose file is large may take more.
pub const PICTURE_MEMORY: usize = 224 << 20;
const MEMORY_PER_FILE_BYTE: usize = 10;

/// The most bytes that are in use at once, or an error if they are out of proportion to the file.
pub fn needed(decoder: &impl ImageDecoder, format: ImageFormat, file: &[u8]) -> Result<usize> {
    let (width, height) = decoder.dimensions();
    let pixels = width as usize * height as usize;
    let color = decoder.color_type();
    let decoded = pixels * usize::from(color.bytes_per_pixel());
    let scratch = match format {
        ImageFormat::Jpeg => jpeg_coefficient_bytes(file, pixels).unwrap_or(0),
        ImageFormat::WebP => pixels * webp_scratch_per_pixel(file),
        _ => 0,
    };
    let converted = match color {
        ColorType::Rgb8 | ColorType::Rgba8 => 0,
        _ if color.has_alpha() => 4 * pixels,
        _ => 3 * pixels,
    };
    // Scaling a large picture down goes through one that is about a quarter of its size.
    let scaling = 3 * pixels + 3 * pixels / 4;
    let needed = scaling.max(decoded + scratch.max(converted));
    let limit = PICTURE_MEMORY + MEMORY_PER_FILE_BYTE * file.len();
    ensure!(
        needed <= limit,
        "the picture is {width}x{height} and would take {} MiB to decode, the limit for a file of its size is {} MiB; \
         scale it down",
        needed.div_ceil(1 << 20),
        limit >> 20
    );
    Ok(needed)
}

/// A JPEG that comes in several scans is held as two bytes for each sample until the last one. `None` for any other.
fn jpeg_coefficient_bytes(mut bytes: &[u8], pixels: usize) -> Option<usize> {
    let (mut is_progressive, mut samples_per_block) = (false, Vec::new());
    let components_in_scan = loop {
        bytes = match bytes {
            [0xff, 0xda, _, _, count, ..] => break usize::from(*count),
            [0xff, marker @ (0xc0..=0xcf | 0xdb..=0xfe), high, low, ..] => {
                let (segment, rest) = bytes.split_at_checked(2 + usize::from(u16::from_be_bytes([*high, *low])))?;
                if (0xc0..=0xc2).contains(marker) {
                    is_progressive = *marker == 0xc2;
                    // A component is its id, its two sampling factors in one byte, and its table.
                    let components = segment.get(10..)?.as_chunks().0.iter();
                    samples_per_block =
                        components.map(|&[_, both, _]| usize::from((both >> 4) * (both & 15))).collect();
                }
                rest
            }
            [_, rest @ ..] => rest,
            [] => return None,
        }
    };
    let samples = (pixels * samples_per_block.iter().sum::<usize>()).checked_div(*samples_per_block.iter().max()?)?;
    (is_progressive || components_in_scan < samples_per_block.len()).then_some(2 * samples)
}

fn webp_scratch_per_pixel(file: &[u8]) -> usize {
    const ANIMATED: u8 = 2;
    match file.get(12..) {
        // The planes of a lossy picture.
        Some([b'V', b'P', b'8', b' ', ..]) => 2,
        // A canvas, a frame, and that frame's own planes.
        Some([b'V', b'P', b'8', b'X', _, _, _, _, flags, ..]) if flags & ANIMATED != 0 => 12,
        // A lossless picture or alpha channel is decoded as RGBA, beside any planes.
        _ => 6,
    }
}
