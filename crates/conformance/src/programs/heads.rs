//! Random draft heads for the small decoders.

use std::sync::Arc;

use tokmill_program::{Attention, BlockShape, Drafting, Head, Kv, Op, Program, Rope, TokenId, Value, Vocabulary};

use crate::programs::layers::Layers;
use crate::programs::model::VOCAB;

const WIDTH: usize = 48;
const HEAD_DIM: usize = 32;
/// It makes the scores sharp, so that one wrong key shows.
const SCALE: f32 = 0.5;

#[derive(Clone, Copy)]
pub enum HeadKind {
    /// With a vocabulary of its own.
    Chain,
    /// With clusters of tokens.
    ChainOnTargetCache,
    /// With a bias.
    Block,
}

/// One of each kind, for tests that need no device.
pub fn heads(target: &Program) -> [Head; 3] {
    [HeadKind::Chain, HeadKind::ChainOnTargetCache, HeadKind::Block].map(|kind| random_head(target, kind))
}

/// It reads the target's embedding, and the stream after its last layer.
pub fn random_head(target: &Program, kind: HeadKind) -> Head {
    let embed = target.first(|op| matches!(op, Op::Embed { .. })).expect("a decoder embeds");
    let select = target.first(|op| matches!(op, Op::Select { .. })).expect("a decoder selects");
    let taps = vec![embed, target[select].inputs()[0]];
    let mut l = Layers::new();
    let [a, b] = [taps[0], taps[1]].map(|tap| l.push(Op::Input { width: target.width(tap) }));
    let x = l.push(Op::Add { a, b });
    let x = l.linear(x, WIDTH);
    l.norm(x, WIDTH);
    let projection = std::mem::take(&mut l.program);

    let x = l.push(target[embed].clone());
    let x = l.norm(x, target.width(embed));
    let mut x = l.linear(x, WIDTH);
    if !matches!(kind, HeadKind::Block) {
        let state = l.push(Op::Input { width: WIDTH });
        x = l.push(Op::Add { a: x, b: state });
    }
    let mixed = attention(&mut l, x, matches!(kind, HeadKind::ChainOnTargetCache).then_some(target));
    let branch = l.linear(mixed, WIDTH);
    let x = l.push(Op::Add { a: x, b: branch });
    let x = l.push(Op::Select { x });
    let state = l.norm(x, WIDTH);
    let tokens = (0..VOCAB as TokenId).rev();
    let vocabulary = match kind {
        HeadKind::Chain => Vocabulary::Some(tokens.step_by(2).chain([5, 7]).collect()),
        HeadKind::ChainOnTargetCache => {
            Vocabulary::Clusters { scores: l.linear(state, 13), kept: 12, members: tokens.collect() }
        }
        HeadKind::Block => Vocabulary::All,
    };
    l.linear(state, if let Vocabulary::Some(tokens) = &vocabulary { tokens.len() } else { VOCAB });
    let decoder = std::mem::take(&mut l.program);
    let drafting = if matches!(kind, HeadKind::Block) { block(l) } else { Drafting::Chain { state } };
    Head { taps, projection, decoder, drafting, vocabulary }
}

fn rotated(l: &mut Layers, x: Value, heads: usize, head_dim: usize) -> Value {
    let frequencies = (0..head_dim / 2).map(|pair| 0.7f32.powi(pair as i32)).collect();
    let x = l.linear(x, heads * head_dim);
    l.push(Op::Rope { x, rope: Arc::new(Rope { frequencies, scale: 1.0, head_dim, axes: Vec::new() }) })
}

fn keys_and_values(l: &mut Layers, x: Value) -> [Value; 2] {
    [rotated(l, x, 1, HEAD_DIM), l.linear(x, HEAD_DIM)]
}

/// Over its own cache, or that of a target's last layer.
fn attention(l: &mut Layers, x: Value, target: Option<&Program>) -> Value {
    let (kv, shape) = match target.and_then(|target| target.attentions().enumerate().last()) {
        Some((layer, shape)) => (Kv::Target { layer }, shape),
        None => {
            let [k, v] = keys_and_values(l, x);
            (Kv::Pair { k, v }, Attention { scale: SCALE, ..Attention::new(2, 1, HEAD_DIM) })
        }
    };
    let q = rotated(l, x, shape.heads, shape.head_dim);
    l.push(Op::Attention { q, kv, shape, sinks: None })
}

fn block(mut l: Layers) -> Drafting {
    let state = l.push(Op::Input { width: WIDTH });
    let kv = vec![keys_and_values(&mut l, state)];
    let context = std::mem::take(&mut l.program);
    let table = l.weight([VOCAB, 8], 0.0, 0.5);
    let x = l.push(Op::Embed { table });
    let x = l.push(Op::Select { x });
    l.linear(x, VOCAB);
    let shape = BlockShape { mask: 3, size: 5, predicts_next: false };
    Drafting::Block { shape, context, kv, bias: Some(l.program) }
}
