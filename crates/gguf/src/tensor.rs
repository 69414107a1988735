//! A tensor's entry in a header.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use tokmill_program::{Format, Quant};

use crate::reader::{CUT_SHORT, Reader};

/// ggml's types, by their number.
const TYPES: &str = "F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS \
                     IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 \
                     TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3";

const SUPPORTED: [(&str, Format); 18] = [
    ("F32", Format::F32),
    ("F16", Format::F16),
    ("BF16", Format::Bf16),
    ("Q8_0", Format::Blocks(Quant::Q8_0)),
    ("Q4_0", Format::Blocks(Quant::Q4_0)),
    ("Q4_1", Format::Blocks(Quant::Q4_1)),
    ("Q5_0", Format::Blocks(Quant::Q5_0)),
    ("Q5_1", Format::Blocks(Quant::Q5_1)),
    ("Q2_K", Format::Blocks(Quant::Q2K)),
    ("Q3_K", Format::Blocks(Quant::Q3K)),
    ("Q4_K", Format::Blocks(Quant::Q4K)),
    ("Q5_K", Format::Blocks(Quant::Q5K)),
    ("Q6_K", Format::Blocks(Quant::Q6K)),
    ("IQ4_NL", Format::Blocks(Quant::Iq4Nl)),
    ("IQ4_XS", Format::Blocks(Quant::Iq4Xs)),
    ("IQ3_S", Format::Blocks(Quant::Iq3S)),
    ("IQ3_XXS", Format::Blocks(Quant::Iq3Xxs)),
    ("MXFP4", Format::Blocks(Quant::Mxfp4)),
];

/// Far above any tensor's, and low enough that no size overflows.
const MAX_VALUES: u64 = 1 << 48;

pub struct Tensor {
    pub name: String,
    /// Row-major, so the reverse of the order in the file.
    pub shape: Vec<usize>,
    pub format: Format,
    /// From the start of the file.
    pub offset: u64,
}

impl Tensor {
    pub(crate) fn read(reader: &mut Reader<impl Read>) -> Result<Self> {
        let (name, dimensions) = (reader.name()?, reader.u32()?);
        ensure!((1..=4).contains(&dimensions), "the tensor {name} has {dimensions} dimensions, but GGUF allows 1 to 4");
        let mut shape = (0..dimensions).map(|_| reader.u64()).collect::<Result<Vec<_>>>()?;
        let cols = shape[0];
        shape.reverse();
        let values = shape.iter().fold(1u64, |values, &len| values.saturating_mul(len));
        ensure!((1..=MAX_VALUES).contains(&values), "the tensor {name} has the impossible shape {shape:?}");

        let number = reader.u32()?;
        let kind = TYPES.split(' ').nth(number as usize).map_or(format!("number {number}"), String::from);
        let Some((_, format)) = SUPPORTED.into_iter().find(|(supported, _)| *supported == kind) else {
            let supported = SUPPORTED.map(|(kind, _)| kind).join(", ");
            bail!(
                "the tensor {name} has the type {kind}, but the supported types are {supported}; choose another file"
            );
        };
        let block = if let Format::Blocks(quant) = format { quant.block().0 } else { 1 };
        ensure!(
            cols.is_multiple_of(block as u64),
            "the tensor {name} has rows of {cols} values, but {kind} has blocks of {block}"
        );
        Ok(Self { name, shape: shape.into_iter().map(|len| len as usize).collect(), format, offset: reader.u64()? })
    }
}

/// Makes offsets count from the start of a file of `len` bytes, where they counted from the end of its header.
pub(crate) fn place(tensors: &mut [Tensor], header_end: u64, alignment: u64, len: u64) -> Result<()> {
    tensors.sort_by_key(|tensor| tensor.offset);
    let start = header_end.next_multiple_of(alignment);
    let (mut previous, mut end) = ("", start);
    for Tensor { name, shape, format, offset } in tensors {
        ensure!(offset.is_multiple_of(alignment), "the tensor {name} is at {offset}, not a multiple of {alignment}");
        *offset = offset.saturating_add(start);
        ensure!(*offset >= end, "the tensor {name} overlaps {previous}, so the file is damaged");
        end = (offset.checked_add(format.bytes(shape.iter().product()) as u64))
            .filter(|&end| end <= len)
            .with_context(|| format!("the tensor {name} ends past the file's {len} bytes, so {CUT_SHORT}"))?;
        previous = name;
    }
    Ok(())
}
