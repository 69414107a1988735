//! Integer weights, in which each group of a row's inputs has a scale and perhaps a zero point.
//!
//! With K inputs, N outputs, G groups, and W codes in a word of 32 bits:
//!
//! | Layout | Codes | Scales | Zero points | Each input's group |
//! |---|---|---|---|---|
//! | GPTQ | `qweight` [K/W, N] | `scales` [G, N] | `qzeros` [G, N/W] | `g_idx` |
//! | AWQ | `qweight` [K, N/W] | `scales` [G, N] | `qzeros` [G, N/W] | |
//! | compressed-tensors | `weight_packed` [N, K/W] | `weight_scale` [N, G] | `weight_zero_point` [N/W, G] | `weight_g_idx` |

use anyhow::{Result, ensure};
use rayon::prelude::*;
use safetensors::Dtype;
use tokmill_program::gcd;
use tokmill_program::quant::{Codes, Groups, MAX_BLOCK, Packing, Scheme, Zero};

use super::parts::{Parts, module};
use crate::config::quantization::Integers;

const FLOATS: [Dtype; 3] = [Dtype::F16, Dtype::BF16, Dtype::F32];

pub fn gptq(parts: &Parts, kinds: &[Integers], is_v1: bool) -> Result<Groups> {
    let name = |part: &str| format!("{}.{part}", module(parts.name));
    let matrix = Matrix::new(parts, kinds, Packing::Gptq, name("scales"))?;
    let Matrix { bits, groups, .. } = matrix;
    let words = (parts.rows() * bits).div_ceil(32);
    let mut stored = parts.take(&name("qzeros"), &[Dtype::I32], &[groups, words])?.data().to_vec();
    if is_v1 {
        // GPTQModel takes the ones off a whole word at a time, so a zero point of 0 borrows from the next.
        let ones = u32::MAX / ((1 << bits) - 1);
        for word in stored.as_chunks_mut().0 {
            *word = u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes();
        }
    }
    let zero = |row, group| Packing::Rows.code(&stored, bits, [groups, words * 32 / bits], group, row);
    // Symmetric weights have the middle code as their zero point, but exporters differ in what they store for it.
    let is_uniform = (0..groups).all(|group| (0..parts.rows()).all(|row| zero(row, group) == zero(0, 0)));
    let is_symmetric = is_uniform && matrix.kinds.iter().any(|kind| kind.is_symmetric);
    matrix.finish((!is_symmetric).then_some(zero), Some(&name("g_idx")))
}

pub fn awq(parts: &Parts, kinds: &[Integers]) -> Result<Groups> {
    let name = |part: &str| format!("{}.{part}", module(parts.name));
    let rows = parts.rows();
    parts.expect_multiple(rows, "outputs", 8)?;
    let matrix = Matrix::new(parts, kinds, Packing::Awq, name("scales"))?;
    let groups = matrix.groups;
    let stored = parts.take(&name("qzeros"), &[Dtype::I32], &[groups, rows / 8])?.data();
    matrix.finish(Some(|row, group| Packing::Awq.code(stored, 4, [rows, groups], row, group)), None)
}

/// `targeted` is the kind that the config's patterns give this layer, if that is known.
pub fn compressed_tensors(parts: &Parts, kinds: &[Integers], targeted: Option<Integers>) -> Result<Groups> {
    let name = |part: &str| format!("{}_{part}", parts.name);
    let mut matrix = Matrix::new(parts, kinds, Packing::Rows, name("scale"))?;
    matrix.kinds = narrow(matrix.kinds, |kind| Some(*kind) == targeted);
    let Matrix { bits, groups, .. } = matrix;
    let shape = name("shape");
    if parts.get(&shape).is_some() {
        let stored = parts.integers(&shape, parts.shape.len())?;
        let is_right = stored.iter().zip(parts.shape).all(|(&stored, &len)| stored == len as i64);
        ensure!(is_right, "the tensor {shape} holds {stored:?}, but the config implies {:?}", parts.shape);
    }
    let zeros = name("zero_point");
    // Where a symmetric kind is left too, a layer that has lost its zero points would look like one of that.
    let has_zeros = matrix.kinds.iter().any(|kind| !kind.is_symmetric);
    let words = (parts.rows() * bits).div_ceil(32);
    let stored = has_zeros.then(|| parts.take(&zeros, &[Dtype::I32], &[words, groups])).transpose()?;
    let shape = [groups, parts.rows()];
    let zero = stored.map(|it| it.data()).map(|it| move |row, group| Packing::Gptq.code(it, bits, shape, group, row));
    matrix.finish(zero, Some(&name("g_idx")))
}

/// What the three layouts have in common.
struct Matrix<'a> {
    parts: &'a Parts<'a>,
    packing: Packing,
    scales: String,
    /// The config's kinds that fit the shapes of its tensors.
    kinds: Vec<Integers>,
    bits: usize,
    groups: usize,
}

impl<'a> Matrix<'a> {
    fn new(parts: &'a Parts<'a>, kinds: &[Integers], packing: Packing, scales: String) -> Result<Self> {
        let (rows, cols) = (parts.rows(), parts.cols());
        parts.expect_multiple(cols, "inputs", 8)?;
        let codes_shape = |kind: &Integers| match packing {
            Packing::Rows => parts.shape_with(&[cols * usize::from(kind.bits) / 32]),
            Packing::Gptq => vec![cols * usize::from(kind.bits) / 32, rows],
            Packing::Awq => vec![cols, rows / 8],
        };
        let groups = |kind: &Integers| cols.div_ceil(kind.group.unwrap_or(cols));
        let stored_codes = &parts.require(parts.codes_name)?.shape;
        let stored_scales = &parts.require(&scales)?.shape;
        let kinds = narrow(kinds.to_vec(), |kind| codes_shape(kind) == *stored_codes);
        let kinds = narrow(kinds, |kind| scales_shape(parts, packing, groups(kind)) == *stored_scales);
        parts.take(parts.codes_name, &[Dtype::I32], &codes_shape(&kinds[0]))?;
        // Before the zero points are, so that the error for another size of group names the scales.
        parts.take(&scales, &FLOATS, &scales_shape(parts, packing, groups(&kinds[0])))?;
        Ok(Self { parts, packing, scales, bits: kinds[0].bits.into(), groups: groups(&kinds[0]), kinds })
    }

    /// `zero` gives the zero point of a row and a group. `indices` may name a tensor of each input's group.
    fn finish(self, zero: Option<impl Fn(usize, usize) -> u8 + Sync>, indices: Option<&str>) -> Result<Groups> {
        let Self { parts, packing, groups, .. } = self;
        let rows = parts.rows();
        let group = self.kinds[0].group.filter(|_| groups > 1).unwrap_or(parts.cols().next_multiple_of(MAX_BLOCK));
        let block = gcd(group, MAX_BLOCK);
        let blocks = parts.cols().div_ceil(block);

        let (stored, number) = parts.scales(&self.scales, &FLOATS, &scales_shape(parts, packing, groups))?;
        let size = number.bytes();
        let mut scales = vec![0; rows * blocks * size];
        scales.par_chunks_mut(blocks * size).enumerate().for_each(|(row, scales)| {
            for (index, scale) in scales.chunks_mut(size).enumerate() {
                let own = index * block / group;
                let at = if packing == Packing::Rows { row * groups + own } else { own * rows + row };
                scale.copy_from_slice(&stored[at * size..][..size]);
            }
        });
        let zero_points = zero.as_ref().map_or(Vec::new(), |zero| {
            (0..rows * blocks).into_par_iter().map(|at| zero(at / blocks, at % blocks * block / group)).collect()
        });
        let zero = if zero.is_some() { Zero::Point } else { Zero::Symmetric };
        let scheme = Scheme { codes: Codes::Int(self.kinds[0].bits), block, scale: number, zero, factors: None };
        let order = indices.map(|name| self.order(name, group)).transpose()?.flatten();
        Ok(Groups { scheme, packing, scales, zero_points, factors: Vec::new(), order })
    }

    /// The inputs by their groups, if that is not their own order.
    fn order(&self, name: &str, group: usize) -> Result<Option<Vec<u32>>> {
        let is_optional = self.kinds.iter().all(|kind| !kind.is_reordered);
        if is_optional && self.parts.get(name).is_none() {
            return Ok(None);
        }
        let indices = self.parts.integers(name, self.parts.cols())?;
        // compressed-tensors leaves them at -1 in a layer that it has not reordered.
        if indices.iter().all(|&index| index == -1) {
            return Ok(None);
        }
        let mut order = Vec::from_iter(0..indices.len() as u32);
        order.sort_by_key(|&col| indices[col as usize]);
        let is_even = order.iter().enumerate().all(|(at, &col)| indices[col as usize] == (at / group) as i64);
        ensure!(is_even, "the tensor {name} does not put {} inputs in each group", group.min(indices.len()));
        Ok((!order.is_sorted()).then_some(order))
    }
}

fn scales_shape(parts: &Parts, packing: Packing, groups: usize) -> Vec<usize> {
    if packing == Packing::Rows { parts.shape_with(&[groups]) } else { vec![groups, parts.rows()] }
}

/// Those that fit. If none does, all, so that the first one's shape goes into the error.
fn narrow(mut kinds: Vec<Integers>, fits: impl Fn(&Integers) -> bool) -> Vec<Integers> {
    if kinds.iter().any(&fits) {
        kinds.retain(fits);
    }
    kinds
}
