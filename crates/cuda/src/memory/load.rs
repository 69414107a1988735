//! Carries weights to the device. Each thread reads a piece of the checkpoint into pinned memory, copies it over, and
//! has a kernel arrange it; while one thread waits for the bus, the others read.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use tokmill_program::Format;

use crate::abi::{ArrangeArgs, FROM_BF16, FROM_F16, FROM_F32, FROM_FP8, Launch, Ptr, Target, Variant};
use crate::driver::{Allocation, Gpu, Kernels, Pinned, Stream, parallel};
use crate::lower::{Conversion, Transfer};

/// Larger pieces mean fewer waits, but take longer to pin.
const PIECE_BYTES: usize = 8 << 20;
/// Enough to fill the bus from the page cache.
const THREADS: usize = 12;

fn arrange(rows: usize, args: ArrangeArgs) -> Launch {
    Launch::new(Variant::of("rows.cu"), "arrange", rows, 256, args)
}

/// Loads the weights, and meanwhile the kernels of these launches.
pub fn load_with_kernels(
    gpu: &Arc<Gpu>,
    target: Target,
    transfers: &[Transfer],
    launches: impl IntoIterator<Item = Launch> + Send,
) -> Result<Kernels> {
    thread::scope(|scope| {
        let kernels = scope.spawn(move || Kernels::load(gpu, target, launches));
        load(gpu, target, transfers)?;
        kernels.join().expect("a start-up thread panicked")
    })
}

pub fn load(gpu: &Arc<Gpu>, target: Target, transfers: &[Transfer]) -> Result<()> {
    let launch = arrange(0, ArrangeArgs::default());
    let kernels = Kernels::load(gpu, target, [arrange(0, ArrangeArgs::default())])?;
    let function = kernels.function(&launch);

    let mut pieces: Vec<(&Transfer, Range<usize>)> = Vec::new();
    let mut largest = 0;
    for transfer in transfers {
        let weight = &transfer.weight;
        let row_bytes = if is_expanded(transfer) { 4 * weight.cols } else { weight.format.bytes(weight.cols) };
        let rows = (PIECE_BYTES / row_bytes).clamp(1, weight.rows);
        largest = largest.max(rows * row_bytes);
        pieces.extend((0..weight.rows).step_by(rows).map(|row| (transfer, row..weight.rows.min(row + rows))));
    }
    let start = || {
        let stream = Stream::new(gpu)?;
        Ok((Pinned::<u8>::new(gpu, largest)?, Allocation::new(gpu, largest)?, stream))
    };
    parallel::map(&pieces, THREADS, start, |(pinned, landing, stream), (transfer, rows)| {
        let (format, bytes) = source(transfer, rows.clone());
        let args = ArrangeArgs {
            from: Ptr::new(landing.address()),
            format,
            width: transfer.weight.cols as u32,
            first_row: rows.start as u32,
            to: transfer.to,
            first_channel: transfer.placement.first_channel as u32,
            group_stride: transfer.placement.group_stride as u32,
            scales: if let Conversion::ToFp8(scales) = transfer.conversion { scales } else { Ptr::default() },
        };
        pinned.write(0, &bytes);
        stream.copy(args.from, pinned.ptr(), bytes.len())?;
        stream.launch(function, &arrange(rows.len(), args), false)?;
        stream.wait()
    })?;
    Ok(())
}

/// Whether the host applies a stored weight's scales, because the kernels will not.
fn is_expanded(transfer: &Transfer) -> bool {
    matches!(transfer.weight.format, Format::Fp8(_) | Format::Blocks(_) | Format::Groups(_))
        && !matches!(transfer.conversion, Conversion::KeepFp8)
}

fn source(transfer: &Transfer, rows: Range<usize>) -> (u32, Cow<'_, [u8]>) {
    let weight = &transfer.weight;
    if is_expanded(transfer) {
        return (FROM_F32, weight.values(rows).into_iter().flat_map(f32::to_le_bytes).collect());
    }
    let format = match weight.format {
        Format::Bf16 => FROM_BF16,
        Format::F16 => FROM_F16,
        Format::F32 => FROM_F32,
        Format::Fp8(_) => FROM_FP8,
        _ => unreachable!("other formats are expanded"),
    };
    let row_bytes = weight.format.bytes(weight.cols);
    (format, weight.bytes()[rows.start * row_bytes..rows.end * row_bytes].into())
}
