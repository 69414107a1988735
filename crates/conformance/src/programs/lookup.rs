//! A decoder whose logits are known exactly on every platform, so that a sampler can be checked alone.
//!
//! Its one layer adds zero, and its embedding is one-hot with a root mean square of one. The logits after a token are
//! then a column of the head, whose values bf16 holds exactly.

use std::sync::Arc;

use half::bf16;
use tokmill_program::{Attention, Op, Program, Rope, TokenId};

use crate::programs::weights::Storage;
use crate::random::Random;

const WIDTH: usize = 64;
const HOT: f32 = 8.0;

pub struct Lookup {
    pub vocab: usize,
    /// Tokens that are likely after any other, so that they repeat. The first and last ids are among them.
    pub favourites: Vec<TokenId>,
    columns: Vec<Vec<f32>>,
}

impl Lookup {
    /// `padded` ids have logits. Those from `vocab` up are the largest.
    pub fn new(vocab: usize, padded: usize) -> Self {
        let mut random = Random::new(4);
        let favourites: Vec<TokenId> = (0..12).map(|index| (index * (vocab - 1) / 11) as TokenId).collect();
        let column = |index: usize| {
            // Flat or peaked; positive, negative or both; with few ties or many; and one column that is all ties.
            let spread = if index == 0 { 0.0 } else { random.choose(&[0.3, 1.0, 2.0, 3.0]) };
            let centre = random.choose(&[0.0, 0.0, -24.0, 9.0]);
            let grid = random.choose(&[64.0, 64.0, 64.0, 1.0]);
            let mut logits: Vec<f32> = (0..vocab).map(|_| random.centred(spread) + random.centred(spread)).collect();
            for &id in favourites.iter() {
                logits[id as usize] = spread * random.between(2.5, 5.0);
            }
            logits.resize(padded, 60.0);
            logits.into_iter().map(|logit| bf16::from_f32(centre + (logit * grid).round() / grid).to_f32()).collect()
        };
        let columns = (0..WIDTH).map(column).collect();
        Self { vocab, favourites, columns }
    }

    pub fn logits_after(&self, token: TokenId) -> &[f32] {
        &self.columns[token as usize % WIDTH][..self.vocab]
    }

    pub fn program(&self) -> Program {
        let matrix = |name: &str, rows: usize, value: &dyn Fn(usize, usize) -> f32| {
            let values: Vec<f32> = (0..rows * WIDTH).map(|index| value(index / WIDTH, index % WIDTH)).collect();
            Storage::Bf16.store(name, WIDTH, &values)
        };
        let zero = |x, name: &str| Op::Linear { x, weight: matrix(name, WIDTH, &|_, _| 0.0), bias: None };
        let norm = |x, name: &str| Op::Norm { x, gain: matrix(name, 1, &|_, _| 1.0), eps: 1e-12 };
        let padded = self.columns[0].len();
        let rope = Arc::new(Rope::new(vec![1.0; WIDTH / 2], 1.0));
        let shape = Attention { scale: 1.0, ..Attention::new(1, 1, WIDTH) };

        let mut p = Program::default();
        let table = matrix("embedding", padded, &|token, col| if token % WIDTH == col { HOT } else { 0.0 });
        let a = p.push(Op::Embed { table });
        let x = p.push(norm(a, "attention_norm"));
        let [q, k, v] = ["q", "k", "v"].map(|name| p.push(zero(x, name)));
        let [q, k] = [q, k].map(|x| p.push(Op::Rope { x, rope: rope.clone() }));
        let x = p.push(Op::attention([q, k, v], shape));
        let b = p.push(zero(x, "o"));
        let a = p.push(Op::Add { a, b });
        let x = p.push(norm(a, "mlp_norm"));
        let [gate, up] = ["gate", "up"].map(|name| p.push(zero(x, name)));
        let x = p.push(Op::SwiGlu { gate, up });
        let b = p.push(zero(x, "down"));
        let x = p.push(Op::Add { a, b });
        let x = p.push(Op::Select { x });
        let x = p.push(norm(x, "final_norm"));
        p.push(Op::Linear {
            x,
            weight: matrix("head", padded, &|token, col| self.columns[col][token] / HOT),
            bias: None,
        });
        p
    }
}
