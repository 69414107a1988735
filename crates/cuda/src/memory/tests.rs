//! Packed weights, loaded and then unpacked by the kernels, against their own values.

use tokmill_conformance::weights::{Storage, packed_weights};
use tokmill_program::Weight;
use tokmill_program::quant::{Number, Zero, restore_order};

use super::load;
use crate::abi::{LINE, Launch, Planes, Ptr, Token, TokenRange, UnpackRowsArgs, Variant};
use crate::driver::{Allocation, Kernels, Stream, device, parallel};
use crate::lower::{Conversion, LowBitFormat, Placement, SlabFormat, Transfer};

const ROWS: usize = 128;

/// Its rows, padded to whole planes.
fn unpacked(weight: &Weight, format: SlabFormat) -> Vec<Vec<f32>> {
    const ROOM: usize = 1 << 20;
    let gpu = device::gpu().unwrap();
    let (target, stream) = (device::target(gpu).unwrap(), Stream::new(gpu).unwrap());
    let memory = Allocation::new(gpu, 5 * ROOM).unwrap();
    let part = |index: usize| memory.address() + (index * ROOM) as u64;
    let [table, to] = [0, 1].map(|index| Planes { data: Ptr::new(part(index)), rows: ROWS as u32 });
    let parts = vec![(weight.clone(), Placement::From(0))];
    let _wide_bits = load(gpu, target, &[Transfer { parts, to: table, conversion: Conversion::Pack(format) }]).unwrap();

    let (tokens, live, stamp) = (Ptr::new(part(2)), Ptr::new(part(3)), Ptr::new(part(4)));
    let planes = weight.cols.div_ceil(64);
    stream.upload(tokens, &Vec::from_iter((0..ROWS as u32).map(|id| Token { id, ..Token::default() }))).unwrap();
    stream.upload(live, &[ROWS as u32]).unwrap();
    let range = TokenRange { first: 0, count: ROWS as u32 };
    let args = UnpackRowsArgs { stamp, live, tokens, table, range, planes: planes as u32, to, ..Default::default() };
    let launch = || Launch::new(Variant::with("packed_rows.cu", format.constants()), "unpack_rows", ROWS, 256, args);
    let kernels = Kernels::load(gpu, target, [launch()]).unwrap();
    kernels.run(&stream, &[launch()]).unwrap();

    let words = stream.download(Ptr::new(to.data.0), planes * ROWS * LINE as usize / 4).unwrap();
    let value = |row: usize, col: usize| {
        let pair = words[(col / 64 * ROWS + row) * 32 + ((col % 64 / 2) ^ (row % 8 * 4))].to_bits();
        f32::from_bits(pair >> (col % 2 * 16) << 16)
    };
    (0..ROWS).map(|row| (0..64 * planes).map(|col| value(row, col)).collect()).collect()
}

/// What is wrong, if anything. A scale is rounded to bf16 unless it is one, and then the product is.
fn fault(weight: &Weight) -> Option<String> {
    const ROUNDING: f32 = 1.0 / 256.0;
    let format = LowBitFormat::of(weight).unwrap();
    let scheme = format.scheme;
    let is_exact = matches!(scheme.scale, Number::Bf16 | Number::E8M0) && scheme.factors.is_none();
    for (row, mut got) in unpacked(weight, SlabFormat::LowBit(format)).into_iter().enumerate() {
        if got.split_off(weight.cols).iter().any(|&padding| padding != 0.0) {
            return Some(format!("{weight:?}: row {row} is not padded with zeros"));
        }
        weight.format.order().inspect(|order| restore_order(&mut got, order));
        let wanted = weight.row(row);
        for (col, (got, want)) in got.iter().zip(&wanted).enumerate() {
            // An offset is rounded too, so the error goes with the largest in the group.
            let group = if scheme.zero == Zero::Offset { &wanted[col / 16 * 16..][..16] } else { &wanted[col..=col] };
            let size = group.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let roundings = if scheme.zero == Zero::Offset {
                3.0
            } else if is_exact {
                1.0
            } else {
                2.0
            };
            if got.is_nan() || (got - want).abs() > roundings * ROUNDING * size {
                return Some(format!("{weight:?}: row {row}, column {col} is {got}, and should be {want}"));
            }
        }
    }
    None
}

#[test]
#[ignore = "needs a GPU"]
fn every_format_unpacks_to_its_values() {
    let weights = [packed_weights(ROWS, 512), packed_weights(ROWS, 160)].concat();
    let faults = parallel::map(&weights, 8, || Ok(()), |(), weight| Ok(fault(weight))).unwrap();
    let faults: Vec<_> = faults.into_iter().flatten().collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
#[ignore = "needs a GPU"]
fn lossless_slabs_unpack_to_every_bit() {
    let every_number = (0..=u16::MAX).map(|bits| f32::from_bits(u32::from(bits) << 16));
    let in_order: Vec<f32> = every_number.map(|value| if value.is_nan() { 0.0 } else { value }).collect();
    let shuffled = (0..in_order.len()).map(|at| in_order[at * 40_503 % in_order.len()]).collect();
    let ordinary = (0..ROWS * 200).map(|at| (at as f32).sin() / 50.0).collect();
    for (storage, values) in [(Storage::Bf16, in_order), (Storage::Bf16, shuffled), (Storage::Outliers, ordinary)] {
        let weight = storage.store("weight", values.len() / ROWS, &values);
        for (row, got) in unpacked(&weight, SlabFormat::Lossless).into_iter().enumerate() {
            let mut wanted = weight.row(row);
            wanted.resize(got.len(), 0.0);
            assert!(got.iter().zip(&wanted).all(|(a, b)| a.to_bits() == b.to_bits()), "{got:?} should be {wanted:?}");
        }
    }
}
