//! Pictures, to and from their files.

use std::io::Cursor;

use anyhow::{Result, anyhow, bail, ensure};
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::codecs::webp::WebPEncoder;
use image::metadata::Orientation;
use image::{
    DynamicImage, ExtendedColorType, ImageDecoder, ImageEncoder, ImageError, ImageFormat, ImageReader, Limits,
};

use super::memory;
use super::upright::upright;
use crate::guard::guard;

pub const MAX_PICTURE_BYTES: usize = 32 << 20;
/// Enough for a phone's 64 megapixels.
pub const MAX_PICTURE_PIXELS: usize = 1 << 26;
/// JPEG's own limit. It bounds the size of a resampling filter.
pub const MAX_PICTURE_SIDE: usize = 65_535;

#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub width: usize,
    pub height: usize,
    /// Rows from the top, with three bytes to a pixel.
    pub rgb: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub struct PictureSize {
    /// The width and height, before the picture is turned upright.
    pub stored: [usize; 2],
    /// About how many bytes it takes to decode the picture and scale it down.
    pub memory: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PictureFormat {
    Png,
    /// With its quality, from 1 to 100.
    Jpeg(u8),
    /// Lossless.
    Webp,
}

impl Picture {
    /// The first frame of a PNG, JPEG or WebP file, upright and on white.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        guard("picture", bytes.len(), MAX_PICTURE_BYTES, || {
            let Header { mut decoder, format, .. } = header(bytes)?;
            ensure!(is_whole(format, bytes), "the picture is cut short; send the whole file");
            let orientation = orientation(&mut decoder, format, bytes);
            let image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
            let picture = Self { width: image.width() as usize, height: image.height() as usize, rgb: on_white(image) };
            Ok(upright(picture, orientation.unwrap_or(Orientation::NoTransforms)))
        })
    }

    /// Only the file's header is read.
    pub fn size_of(bytes: &[u8]) -> Result<PictureSize> {
        guard("picture", bytes.len(), MAX_PICTURE_BYTES, || {
            let Header { decoder, memory, .. } = header(bytes)?;
            let (width, height) = decoder.dimensions();
            Ok(PictureSize { stored: [width as usize, height as usize], memory })
        })
    }

    pub fn encode(&self, format: PictureFormat) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match format {
            PictureFormat::Png => {
                self.write(PngEncoder::new_with_quality(&mut bytes, CompressionType::Fast, FilterType::Paeth))
            }
            PictureFormat::Jpeg(quality) => self.write(JpegEncoder::new_with_quality(&mut bytes, quality)),
            PictureFormat::Webp => self.write(WebPEncoder::new_lossless(&mut bytes)),
        }?;
        Ok(bytes)
    }

    fn write(&self, encoder: impl ImageEncoder) -> Result<()> {
        Ok(encoder.write_image(&self.rgb, self.width.try_into()?, self.height.try_into()?, ExtendedColorType::Rgb8)?)
    }
}

struct Header<D> {
    decoder: D,
    format: ImageFormat,
    memory: usize,
}

/// Reads as far as the pixels, and checks the limits.
fn header(bytes: &[u8]) -> Result<Header<impl ImageDecoder>> {
    let format = format(bytes)?;
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    // This bounds a PNG's metadata, which may be compressed too. The pixels do not count towards it.
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_PICTURE_BYTES as u64);
    reader.limits(limits);
    let decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize)?;
    let memory = memory::needed(&decoder, format, bytes)?;
    Ok(Header { decoder, format, memory })
}

fn damaged(error: ImageError) -> anyhow::Error {
    anyhow!("the picture is damaged or cut short ({error}); encode it again")
}

fn format(bytes: &[u8]) -> Result<ImageFormat> {
    let found = match (image::guess_format(bytes), bytes.get(4..12)) {
        (Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)), _) => return Ok(format),
        (Ok(other), _) => format!("{other:?}").to_uppercase(),
        (_, Some(b"ftypheic" | b"ftypheix" | b"ftypmif1")) => "HEIC".into(),
        _ => "an unknown".into(),
    };
    bail!("the picture is in {found} format; send PNG, JPEG or WebP")
}

fn check_size(width: usize, height: usize) -> Result<()> {
    ensure!(width > 0 && height > 0, "the picture is {width}x{height}, so it has no pixels");
    ensure!(
        width.max(height) <= MAX_PICTURE_SIDE && width * height <= MAX_PICTURE_PIXELS,
        "the picture is {width}x{height}, the limit is {MAX_PICTURE_PIXELS} pixels and {MAX_PICTURE_SIDE} on a side; \
         scale it down"
    );
    Ok(())
}

/// As in a viewer, damaged metadata does not hide the pixels.
fn orientation(decoder: &mut impl ImageDecoder, format: ImageFormat, bytes: &[u8]) -> Option<Orientation> {
    let exif = decoder.exif_metadata().ok().flatten();
    let exif = match exif.as_deref() {
        None if format == ImageFormat::Png => late_exif(bytes)?,
        exif => exif?,
    };
    // Some writers of WebP and PNG keep the prefix that JPEG has.
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
}

/// The decoder sees a PNG's metadata only if that comes before the pixels.
fn late_exif(png: &[u8]) -> Option<&[u8]> {
    let mut chunks = png.get(8..)?;
    loop {
        // A chunk is its length, its name, its data and a checksum.
        let len = u32::from_be_bytes(*chunks.first_chunk()?) as usize;
        let (data, rest) = chunks.get(8..)?.split_at_checked(len)?;
        if &chunks[4..8] == b"eXIf" {
            return Some(data);
        }
        chunks = rest.get(4..)?;
    }
}

fn is_whole(format: ImageFormat, bytes: &[u8]) -> bool {
    match format {
        ImageFormat::Jpeg => jpeg_ends(bytes),
        ImageFormat::WebP => chunks_fit(bytes).is_some(),
        _ => true,
    }
}

/// The decoder would miss the orientation at the end of a short WebP, and allocate any length that a chunk claims.
fn chunks_fit(bytes: &[u8]) -> Option<()> {
    let len = |chunk: &[u8]| Some(u32::from_le_bytes(*chunk.get(4..)?.first_chunk()?) as usize);
    let mut chunks = bytes.get(12..8 + len(bytes)?)?;
    while let Some(len) = len(chunks) {
        chunks = chunks.get(8 + len..)?.get(len % 2..).unwrap_or_default();
    }
    Some(())
}

/// Whether an end marker follows the first scan. The decoder would fill the rest of a short file with grey.
fn jpeg_ends(mut bytes: &[u8]) -> bool {
    loop {
        bytes = match bytes {
            [0xff, 0xda, scans @ ..] => return scans.array_windows().rev().any(|pair| pair == &[0xff, 0xd9]),
            // A segment is skipped whole, since it may hold a thumbnail with an end of its own.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                bytes.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
            [] => return false,
        }
    }
}

fn on_white(image: DynamicImage) -> Vec<u8> {
    if !image.color().has_alpha() {
        return image.into_rgb8().into_raw();
    }
    let blend = |level: u8, alpha: u8| 255 - ((u16::from(255 - level) * u16::from(alpha) + 127) / 255) as u8;
    // Each pixel moves down over those before it, so that there is no second buffer.
    let mut levels = image.into_rgba8().into_raw();
    let pixels = levels.len() / 4;
    for at in 0..pixels {
        let alpha = levels[4 * at + 3];
        for channel in 0..3 {
            levels[3 * at + channel] = blend(levels[4 * at + channel], alpha);
        }
    }
    levels.truncate(3 * pixels);
    levels.shrink_to_fit();
    levels
}
