//! One layer's keys and values in the KV pool: `[page][kv head]`, where a head's part of a page is
//!
//! - 16 value scales and 16 key scales, in f32;
//! - the keys as one panel, `[dim][token]`;
//! - the values as one panel for every 16 dims, `[dim / 16][token][dim % 16]`.
//!
//! Latent attention has no values there. They are the keys' first dims, with the keys' scales.
//!
//! Codes are f16 or FP8, scaled for each token and head. A stored code is always finite, because NaN goes into the
//! scale. So attention can multiply whole pages, whatever an earlier owner left in them, and mask only the scales.
//! That owner may have left a recurrent state, so a page's first token makes all its value codes finite.

use std::array::from_fn;

use tokmill_program::{Attention, PAGE_TOKENS, fp8_to_f32};
use tokmill_runtime::{PageId, Precision};

use super::element::{Element, FP8_GAIN, Quantizer, SCALES_BYTES, f16_to_f32};
use super::matrix::{LANES, stride};

const _: () = assert!(PAGE_TOKENS == LANES, "a page's keys are one panel");

#[derive(Clone, Copy, PartialEq)]
pub struct KvLayout {
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub is_latent: bool,
    pub element: Element,
}

impl KvLayout {
    pub fn new(shape: &Attention, precision: Precision) -> Self {
        let element = if precision == Precision::Fp8 { Element::Fp8 } else { Element::F16 };
        Self {
            kv_heads: shape.kv_heads,
            key_dim: shape.head_dim,
            value_dim: shape.value_dim,
            is_latent: shape.is_latent,
            element,
        }
    }

    /// Where the keys start in a head's part.
    pub fn keys_at(&self) -> usize {
        2 * SCALES_BYTES
    }

    /// Where a panel of values starts in a head's part.
    pub fn values_at(&self, panel: usize) -> usize {
        self.keys_at() + (stride(self.key_dim) + panel * LANES) * PAGE_TOKENS * self.element.size()
    }

    pub fn head_bytes(&self) -> usize {
        self.values_at(if self.is_latent { 0 } else { self.value_dim.div_ceil(LANES) })
    }

    pub fn page_bytes(&self) -> usize {
        self.kv_heads * self.head_bytes()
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
        self.read(&part[SCALES_BYTES..], &part[self.keys_at()..], self.key_dim, |token, dim| dim * PAGE_TOKENS + token)
    }

    /// The same for its values.
    #[inline(always)]
    pub fn values(&self, pages: &[u8], page: PageId, head: usize) -> Vec<f32> {
        let part = &pages[self.head_at(page, head)..][..self.head_bytes()];
        if self.is_latent {
            return self.read(part, &part[self.keys_at()..], self.value_dim, |token, dim| dim * PAGE_TOKENS + token);
        }
        let place = |token, dim| (dim / LANES * PAGE_TOKENS + token) * LANES + dim % LANES;
        self.read(part, &part[self.values_at(0)..], self.value_dim, place)
    }

    #[inline(always)]
    fn read(&self, scales: &[u8], codes: &[u8], width: usize, place: impl Fn(usize, usize) -> usize) -> Vec<f32> {
        let scales: &[f32] = bytemuck::cast_slice(&scales[..SCALES_BYTES]);
        let mut out = vec![0.0; PAGE_TOKENS * width];
        for (token, row) in out.chunks_mut(width).enumerate() {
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

    /// Appends a latent head's values in a page, as the panels that other heads have there.
    #[inline(always)]
    pub fn append_latent_values(&self, part: &[u8], panels: &mut Vec<u8>) {
        let codes = &part[self.keys_at()..][..stride(self.value_dim) * PAGE_TOKENS * self.element.size()];
        match self.element {
            Element::Fp8 => append_transposed::<1>(codes, panels),
            _ => append_transposed::<2>(codes, panels),
        }
    }

    /// Writes one token's key and value into a head's part of a page.
    #[inline(always)]
    pub fn store(&self, part: &mut [u8], place: usize, k: &[f32], v: &[f32]) {
        match self.element {
            Element::Fp8 => self.store_codes::<1>(part, place, k, v),
            _ => self.store_codes::<2>(part, place, k, v),
        }
    }

    #[inline(always)]
    fn store_codes<const SIZE: usize>(&self, part: &mut [u8], place: usize, k: &[f32], v: &[f32]) {
        let element = if SIZE == 1 { Element::Fp8 } else { Element::F16 };
        let of_key = Quantizer::new(k, element);
        let of_value = Quantizer::new(if self.is_latent { k } else { v }, element);
        let (scales, codes) = part.split_at_mut(self.keys_at());
        let scales: &mut [f32] = bytemuck::cast_slice_mut(scales);
        scales[place] = of_value.scale;
        scales[PAGE_TOKENS + place] = of_key.scale;
        let vectors = codes.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
        let (keys, values) = vectors.split_at_mut(stride(k.len()));
        // The kernels read every FP8 code as finite.
        if place == 0 && element == Element::F16 {
            let codes = if self.is_latent { &mut *keys } else { &mut *values };
            make_finite(bytemuck::cast_slice_mut(codes.as_flattened_mut().as_flattened_mut()));
        }
        for (panel, v) in v.chunks(LANES).take(values.len() / PAGE_TOKENS).enumerate() {
            values[panel * PAGE_TOKENS + place] = encode(&of_value, v);
        }
        for (panel, k) in k.chunks(LANES).enumerate() {
            for (vector, code) in keys[panel * LANES..].iter_mut().zip(encode(&of_key, k)) {
                vector[place] = code;
            }
        }
    }
}

/// Transposes each square of 16 by 16 codes.
#[inline(always)]
fn append_transposed<const SIZE: usize>(codes: &[u8], out: &mut Vec<u8>) {
    for square in codes.as_chunks::<SIZE>().0.as_chunks::<LANES>().0.as_chunks::<LANES>().0 {
        let transposed: [[[u8; SIZE]; LANES]; LANES] = from_fn(|token| from_fn(|dim| square[dim][token]));
        out.extend_from_slice(transposed.as_flattened().as_flattened());
    }
}

#[inline(always)]
fn make_finite(codes: &mut [u16]) {
    const EXPONENT: u16 = 0x7c00;
    for code in codes {
        *code = if *code & EXPONENT == EXPONENT { 0 } else { *code };
    }
}

/// The codes of up to 16 values, then zeros.
#[inline(always)]
fn encode<const SIZE: usize>(quantizer: &Quantizer, values: &[f32]) -> [[u8; SIZE]; LANES] {
    let mut padded = [0.0; LANES];
    let mut codes = [[0; SIZE]; LANES];
    padded[..values.len()].copy_from_slice(values);
    for (code, value) in codes.iter_mut().zip(padded) {
        code.copy_from_slice(&quantizer.code(value).to_le_bytes()[..SIZE]);
    }
    codes
}
