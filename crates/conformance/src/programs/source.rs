//! A decoder that attends across to a source, like Whisper's.

use tokmill_program::{Activation, Attention, Op};

use crate::programs::layers::Layers;
use crate::programs::model::VOCAB;

/// Of the source, and of the decoder's stream.
pub const WIDTH: usize = 136;

/// The source has `len` rows.
pub fn decoder_with_source(len: usize) -> Layers {
    let mut b = Layers::new();
    let shape = Attention::new(2, 2, 64);
    let source = b.push(Op::Source { width: WIDTH, len });
    let table = b.weight([VOCAB, WIDTH], 0.01, (WIDTH as f32).powf(-0.5));
    let x = b.push(Op::Embed { table: table.clone() });
    let mut x = b.positions(x, 200);
    for _ in 0..2 {
        x = b.residual(x, |b, x| b.attention(x, x, shape, None));
        x = b.residual(x, |b, x| b.attention(x, source, Attention { causal: false, ..shape }, None));
        x = b.residual(x, |b, x| b.mlp(x, Activation::Gelu));
    }
    x = b.push(Op::Select { x });
    x = b.layer_norm(x);
    b.push(Op::Linear { x, weight: table, bias: None });
    b
}
