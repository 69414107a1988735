//! One layer of the KV pool: `[page][kv head]`, where a head's part of a page is
//!
//! - 16 value scales and 16 key scales, in f32;
//! - the keys as one panel, `[dim][token]`;
//! - the values as one panel for every 16 dims, `[dim / 16][token][dim % 16]`.
//!
//! Codes are f16 or FP8, scaled for each token and head. A stored code is always finite, because NaN goes into the
//! scale. So attention can multiply whole pages, whatever an earlier owner left in them, and mask only the scales.

use tokmill_program::{Attention, PAGE_TOKENS, fp8_to_f32};
use tokmill_runtime::{PageId, Precision};

use crate::element::{Element, FP8_GAIN, Quantizer, f16_to_f32};
use crate::memory::{Matrix, stride};
use crate::multiply::SCALES_BYTES;
use crate::pool::Disjoint;
use crate::simd::LANES;
use crate::workers::Workers;

const _: () = assert!(PAGE_TOKENS == LANES, "a page's keys are one panel");

#[derive(Clone, Copy)]
pub struct Layer {
    pub shape: Attention,
    pub element: Element,
}

impl Layer {
    pub fn new(shape: Attention, precision: Precision) -> Self {
        Self { shape, element: if precision == Precision::Fp8 { Element::Fp8 } else { Element::F16 } }
    }

    /// Where the keys start in a head's part.
    pub fn keys_at(&self) -> usize {
        2 * SCALES_BYTES
    }

    /// Where a panel of values starts in a head's part.
    pub fn values_at(&self, panel: usize) -> usize {
        self.keys_at() + (stride(self.shape.head_dim) + panel * LANES) * PAGE_TOKENS * self.element.size()
    }

    pub fn head_bytes(&self) -> usize {
        self.values_at(self.shape.head_dim.div_ceil(LANES))
    }

    pub fn page_bytes(&self) -> usize {
        self.shape.kv_heads * self.head_bytes()
    }

    pub fn head_at(&self, page: PageId, head: usize) -> usize {
        page.0 as usize * self.page_bytes() + head * self.head_bytes()
    }

    /// The value scales of a head's part.
    pub fn value_scales(part: &[u8]) -> [f32; PAGE_TOKENS] {
        *bytemuck::from_bytes(&part[..SCALES_BYTES])
    }

    /// A head's keys in a page, as `[token][dim]`.
    #[inline(always)]
    pub fn keys(&self, pages: &[u8], page: PageId, head: usize) -> Vec<f32> {
        let part = &pages[self.head_at(page, head)..][..self.head_bytes()];
        self.read(&part[SCALES_BYTES..], &part[self.keys_at()..], |token, dim| dim * PAGE_TOKENS + token)
    }

    /// The same for its values.
    #[inline(always)]
    pub fn values(&self, pages: &[u8], page: PageId, head: usize) -> Vec<f32> {
        let part = &pages[self.head_at(page, head)..][..self.head_bytes()];
        let place = |token, dim| (dim / LANES * PAGE_TOKENS + token) * LANES + dim % LANES;
        self.read(part, &part[self.values_at(0)..], place)
    }

    #[inline(always)]
    fn read(&self, scales: &[u8], codes: &[u8], place: impl Fn(usize, usize) -> usize) -> Vec<f32> {
        let scales: &[f32] = bytemuck::cast_slice(&scales[..SCALES_BYTES]);
        let mut out = vec![0.0; PAGE_TOKENS * self.shape.head_dim];
        for (token, row) in out.chunks_mut(self.shape.head_dim).enumerate() {
            for (dim, out) in row.iter_mut().enumerate() {
                let value = match self.element {
                    Element::Fp8 => fp8_to_f32(codes[place(token, dim)]) / FP8_GAIN,
                    _ => f16_to_f32(u16::from_le_bytes(codes.as_chunks().0[place(token, dim)])),
                };
                *out = value * scales[token];
            }
        }
        out
    }

    /// Writes each token's key and value to its slot. A task has one head, so no two tasks share a byte.
    pub fn store(&self, workers: &mut Workers, pages: &mut [u8], slots: &[(PageId, usize)], k: Matrix, v: Matrix) {
        let (kernels, pages, dim) = (workers.kernels, Disjoint::new(pages), self.shape.head_dim);
        workers.pool.run(self.shape.kv_heads, &|head| {
            kernels.vectorize(
                #[inline(always)]
                || {
                    for (token, &(page, place)) in slots.iter().enumerate() {
                        // SAFETY: this task alone has this head.
                        let part = unsafe { pages.part(self.head_at(page, head), self.head_bytes()) };
                        let (k, v) = (&k.row(token)[head * dim..][..dim], &v.row(token)[head * dim..][..dim]);
                        match self.element {
                            Element::Fp8 => self.store_token::<1>(part, place, k, v),
                            _ => self.store_token::<2>(part, place, k, v),
                        }
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn store_token<const SIZE: usize>(&self, part: &mut [u8], place: usize, k: &[f32], v: &[f32]) {
        let element = if SIZE == 1 { Element::Fp8 } else { Element::F16 };
        let (of_key, of_value) = (Quantizer::new(k, element), Quantizer::new(v, element));
        let (scales, codes) = part.split_at_mut(self.keys_at());
        let scales: &mut [f32] = bytemuck::cast_slice_mut(scales);
        (scales[place], scales[PAGE_TOKENS + place]) = (of_value.scale, of_key.scale);
        let vectors = codes.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
        let (keys, values) = vectors.split_at_mut(stride(k.len()));
        for (panel, (k, v)) in k.chunks(LANES).zip(v.chunks(LANES)).enumerate() {
            values[panel * PAGE_TOKENS + place] = encode(&of_value, v);
            for (vector, code) in keys[panel * LANES..].iter_mut().zip(encode(&of_key, k)) {
                vector[place] = code;
            }
        }
    }
}

/// The codes of up to 16 values, then zeros.
#[inline(always)]
fn encode<const SIZE: usize>(quantizer: &Quantizer, values: &[f32]) -> [[u8; SIZE]; LANES] {
    let (mut padded, mut codes) = ([0.0; LANES], [[0; SIZE]; LANES]);
    padded[..values.len()].copy_from_slice(values);
    for (code, value) in codes.iter_mut().zip(padded) {
        code.copy_from_slice(&quantizer.code(value).to_le_bytes()[..SIZE]);
    }
    codes
}
