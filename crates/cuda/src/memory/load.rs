//! Carries weights to the device. Each thread reads a piece of the checkpoint into pinned memory, and copies it over.
//! Planes are then arranged by a kernel, and slabs are packed before. While one thread waits for the bus, the others read.
//! Rows that a trainer has on the device already are arranged from where they are.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use tokmill_program::{Format, Weight};

use super::{lossless, low_bit};
use crate::abi::{ArrangeArgs, FROM_BF16, FROM_F16, FROM_F32, FROM_FP8, Launch, Ptr, Target, Variant};
use crate::driver::{Allocation, Gpu, Kernels, Pinned, Stream, parallel};
use crate::lower::{Conversion, Operands, PLANE_CHANNELS, Placement, SLAB_CHANNELS, SlabFormat, Transfer};

/// Larger pieces mean fewer waits, but take longer to pin.
const PIECE_BYTES: usize = 8 << 20;
/// Enough to fill the bus from the page cache.
const THREADS: usize = 12;

/// What lossless weights need beside their places in the plan. It depends on their values, and stays during a sleep.
#[derive(Default)]
#[must_use = "the weights point into it"]
pub struct WideBits {
    _allocations: Vec<Allocation>,
}

fn arrange(rows: usize, args: ArrangeArgs) -> Launch {
    Launch::new(Variant::of("rows.cu"), "arrange", rows, 256, args)
}

/// Loads the weights, and meanwhile the kernels of these launches.
pub fn load_with_kernels(
    gpu: &Arc<Gpu>,
    target: Target,
    transfers: &[Transfer],
    launches: impl IntoIterator<Item = Launch> + Send,
) -> Result<(WideBits, Kernels)> {
    thread::scope(|scope| {
        let kernels = scope.spawn(move || Kernels::load(gpu, target, launches));
        Ok((load(gpu, target, transfers)?, kernels.join().expect("a start-up thread panicked")?))
    })
}

/// What one thread carries at a time.
enum Piece<'a> {
    /// Some rows of one of a transfer's parts.
    Rows(&'a (Weight, Placement), Range<usize>),
    /// The slabs of some channels.
    Slabs(SlabFormat, Range<usize>),
}

/// Each with the bytes that it takes over the bus.
fn pieces(transfer: &Transfer) -> Vec<(Piece<'_>, usize)> {
    let cut = |count: usize, unit: usize, unit_bytes: usize| {
        let most = (PIECE_BYTES / unit_bytes).max(1) * unit;
        let ranges = (0..count).step_by(most).map(move |first| first..count.min(first + most));
        ranges.map(move |range| (range.len() / unit * unit_bytes, range))
    };
    if let Conversion::Pack(format) = transfer.conversion {
        let plane_bytes = PLANE_CHANNELS / SLAB_CHANNELS * format.group_bytes(transfer.parts[0].0.cols);
        let ranges = cut(transfer.to.rows as usize, PLANE_CHANNELS, plane_bytes);
        return ranges.map(|(bytes, channels)| (Piece::Slabs(format, channels), bytes)).collect();
    }
    let mut pieces = Vec::new();
    for part @ (weight, _) in &transfer.parts {
        if address_on_device(weight, transfer).is_some() {
            pieces.push((Piece::Rows(part, 0..weight.rows), 0));
            continue;
        }
        let row_bytes = if is_expanded(weight, transfer) { 4 * weight.cols } else { weight.format.bytes(weight.cols) };
        pieces.extend(cut(weight.rows, 1, row_bytes).map(|(bytes, rows)| (Piece::Rows(part, rows), bytes)));
    }
    pieces
}

pub fn load(gpu: &Arc<Gpu>, target: Target, transfers: &[Transfer]) -> Result<WideBits> {
    let launch = arrange(0, ArrangeArgs::default());
    let kernels = Kernels::load(gpu, target, [arrange(0, ArrangeArgs::default())])?;
    let function = kernels.function(&launch);

    let jobs: Vec<_> = transfers.iter().flat_map(|it| pieces(it).into_iter().map(move |piece| (it, piece))).collect();
    let largest = jobs.iter().map(|(_, (_, bytes))| *bytes).fold(1, usize::max);
    let start = || {
        let stream = Stream::new(gpu)?;
        Ok((Pinned::<u8>::new(gpu, largest)?, Allocation::new(gpu, largest)?, stream, Vec::new()))
    };
    let wide_bits =
        parallel::map(&jobs, THREADS, start, |(pinned, landing, stream, words), (transfer, (piece, bytes))| {
            let mut wide_bits = None;
            match piece {
                Piece::Slabs(format, channels) => {
                    words.clear();
                    words.resize(bytes / 4, 0);
                    match format {
                        SlabFormat::LowBit(format) => low_bit::pack(*format, &transfer.parts, channels.clone(), words),
                        SlabFormat::Lossless => wide_bits = pack_lossless(transfer, channels.clone(), words, stream)?,
                    }
                    pinned.write(0, words);
                    let offset = channels.start / SLAB_CHANNELS * format.group_bytes(transfer.parts[0].0.cols);
                    stream.copy(transfer.to.data.at(offset), pinned.ptr(), *bytes)?;
                }
                Piece::Rows((weight, placement), rows) => {
                    let on_device = address_on_device(weight, transfer);
                    let channel = |row| placement.channel(row, Operands::Bf16.turn()) as u32;
                    let args = ArrangeArgs {
                        from: Ptr::new(on_device.unwrap_or(landing.address())),
                        format: source_format(weight, transfer),
                        width: weight.cols as u32,
                        first_row: rows.start as u32,
                        to: transfer.to,
                        first_channel: channel(0),
                        group_stride: channel(16) - channel(0),
                        scales: if let Conversion::ToFp8(scales) = transfer.conversion {
                            scales
                        } else {
                            Ptr::default()
                        },
                    };
                    if on_device.is_none() {
                        pinned.write(0, &source(weight, transfer, rows.clone()));
                        stream.copy(args.from, pinned.ptr(), *bytes)?;
                    }
                    stream.launch(function, &arrange(rows.len(), args), false)?;
                }
            }
            stream.wait().map(|()| wide_bits)
        })?;
    Ok(WideBits { _allocations: wide_bits.into_iter().flatten().collect() })
}

/// Returns the memory of its wide slabs, if it has any.
fn pack_lossless(
    transfer: &Transfer,
    channels: Range<usize>,
    words: &mut [u32],
    stream: &Stream,
) -> Result<Option<Allocation>> {
    let wide = lossless::pack(&transfer.parts, channels, words);
    if wide.bits.is_empty() {
        return Ok(None);
    }
    let memory = Allocation::new(stream.gpu(), 4 * wide.bits.len()).with_context(|| {
        let name = &transfer.parts[0].0.name;
        format!("{name} packs badly, and the device is full; lower --gpu-memory-utilization, or leave out --lossless-weights")
    })?;
    let bits = Ptr::new(memory.address());
    stream.upload(bits, &wide.bits)?;
    wide.link(words, bits);
    Ok(Some(memory))
}

/// Whether the host applies a stored weight's scales, because the kernels will not.
fn is_expanded(weight: &Weight, transfer: &Transfer) -> bool {
    matches!(weight.format, Format::Fp8(_) | Format::Blocks(_) | Format::Groups(_))
        && !matches!(transfer.conversion, Conversion::KeepFp8)
}

/// `None` if the host has the weight, or must work on it.
fn address_on_device(weight: &Weight, transfer: &Transfer) -> Option<u64> {
    weight.device_address().filter(|_| !is_expanded(weight, transfer))
}

fn source_format(weight: &Weight, transfer: &Transfer) -> u32 {
    match weight.format {
        _ if is_expanded(weight, transfer) => FROM_F32,
        Format::Bf16 => FROM_BF16,
        Format::F16 => FROM_F16,
        Format::F32 => FROM_F32,
        Format::Fp8(_) => FROM_FP8,
        _ => unreachable!("other formats are expanded"),
    }
}

fn source<'a>(weight: &'a Weight, transfer: &Transfer, rows: Range<usize>) -> Cow<'a, [u8]> {
    if is_expanded(weight, transfer) {
        return weight.values(rows).into_iter().flat_map(f32::to_le_bytes).collect();
    }
    let row_bytes = weight.format.bytes(weight.cols);
    weight.bytes()[rows.start * row_bytes..rows.end * row_bytes].into()
}
