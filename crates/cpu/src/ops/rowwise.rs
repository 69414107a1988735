//! Ops that work on one row at a time.

use tokmill_program::{Activation, Rope};

use super::math::{gelu, gelu_tanh, pairwise, reduce, sigmoid, swiglu, tanh};
use super::workers::Workers;
use crate::layout::matrix::Matrix;

/// An op whose output row depends on the same row of its inputs alone.
pub enum Rowwise {
    /// Each run of `width` channels takes the next so many gains, which repeat.
    Norm {
        gains: Vec<f32>,
        width: usize,
        eps: f32,
    },
    /// Its second input holds each row's cosines and sines, as [`cos_sin`] gives them.
    Rope {
        head_dim: usize,
    },
    SwiGlu,
    Add,
    Mul,
    Scale(f32),
    Clamp {
        low: f32,
        high: f32,
    },
    ScaleRows,
    LayerNorm(Affine),
    Activate(Activation),
}

pub struct Affine {
    pub gain: Vec<f32>,
    pub bias: Vec<f32>,
    pub eps: f32,
}

impl From<&tokmill_program::Affine> for Affine {
    fn from(affine: &tokmill_program::Affine) -> Self {
        Self { gain: affine.gain.row(0), bias: affine.bias.row(0), eps: affine.eps }
    }
}

impl Rowwise {
    pub fn run(&self, workers: &mut Workers, inputs: &[Matrix], out: &mut [f32], width: usize) {
        let first = inputs[0];
        let last = inputs[inputs.len() - 1];
        workers.fill_rows(
            out,
            width,
            #[inline(always)]
            |row, out| {
                let a = first.row(row);
                let b = last.row(row);
                match self {
                    Rowwise::Norm { gains, width, eps } => norm(a, gains, *width, *eps, out),
                    Rowwise::Rope { head_dim } => rotate(a, *head_dim, b, out),
                    Rowwise::SwiGlu => pairwise(a, b, out, swiglu),
                    Rowwise::Add => pairwise(a, b, out, |a, b| a + b),
                    Rowwise::Mul => pairwise(a, b, out, |a, b| a * b),
                    Rowwise::Scale(factor) => pairwise(a, a, out, |a, _| a * factor),
                    Rowwise::Clamp { low, high } => pairwise(a, a, out, |a, _| a.clamp(*low, *high)),
                    Rowwise::ScaleRows => pairwise(a, a, out, |a, _| a * b[0]),
                    Rowwise::LayerNorm(affine) => layer_norm(a, affine, out),
                    Rowwise::Activate(function) => activate(*function, a, out),
                }
            },
        );
    }
}

#[inline(always)]
pub fn activate(function: Activation, x: &[f32], out: &mut [f32]) {
    match function {
        Activation::Gelu => pairwise(x, x, out, |x, _| gelu(x)),
        Activation::GeluTanh => pairwise(x, x, out, |x, _| gelu_tanh(x)),
        Activation::Sigmoid => pairwise(x, x, out, |x, _| sigmoid(x)),
        Activation::Silu => pairwise(x, x, out, |x, _| swiglu(x, 1.0)),
        Activation::SquaredRelu => pairwise(x, x, out, |x, _| if x < 0.0 { 0.0 } else { x * x }),
        Activation::Tanh => pairwise(x, x, out, |x, _| tanh(x)),
    }
}

#[inline(always)]
fn layer_norm(x: &[f32], Affine { gain, bias, eps }: &Affine, out: &mut [f32]) {
    let mean = reduce(x, 0.0, |x| x, |a, b| a + b) / x.len() as f32;
    let shrink = (reduce(x, 0.0, |x| (x - mean) * (x - mean), |a, b| a + b) / x.len() as f32 + eps).sqrt().recip();
    for ((out, x), (gain, bias)) in out.iter_mut().zip(x).zip(gain.iter().zip(bias)) {
        *out = (x - mean) * shrink * gain + bias;
    }
}

#[inline(always)]
fn norm(x: &[f32], gains: &[f32], width: usize, eps: f32, out: &mut [f32]) {
    for ((x, out), gain) in x.chunks(width).zip(out.chunks_mut(width)).zip(gains.chunks(width).cycle()) {
        let shrink = (reduce(x, 0.0, |x| x * x, |a, b| a + b) / x.len() as f32 + eps).sqrt().recip();
        pairwise(x, gain, out, |x, gain| x * shrink * gain);
    }
}

/// A token's cosines, then its sines.
pub fn cos_sin(rope: &Rope, position: usize, coordinates: [usize; 3], out: &mut [f32]) {
    let pairs = rope.frequencies.len();
    for pair in 0..pairs {
        (out[pair], out[pairs + pair]) = rope.turn_at(position, coordinates, pair);
    }
}

/// The channels of a head after its pairs stay as they are.
#[inline(always)]
fn rotate(x: &[f32], head_dim: usize, cos_sin: &[f32], out: &mut [f32]) {
    let pairs = cos_sin.len() / 2;
    let (cos, sin) = cos_sin.split_at(pairs);
    for (x, out) in x.chunks(head_dim).zip(out.chunks_mut(head_dim)) {
        let (a, b) = x[..2 * pairs].split_at(pairs);
        let (out_a, out_b) = out[..2 * pairs].split_at_mut(pairs);
        for pair in 0..pairs {
            out_a[pair] = a[pair] * cos[pair] - b[pair] * sin[pair];
            out_b[pair] = b[pair] * cos[pair] + a[pair] * sin[pair];
        }
        out[2 * pairs..].copy_from_slice(&x[2 * pairs..]);
    }
}
