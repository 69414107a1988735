//! Gives a runner's programs their addresses: in the weights, the scratch and the KV pool.

use anyhow::{Result, ensure};
use tokmill_program::{PAGE_TOKENS, Program};
use tokmill_runtime::{Options, Precision};

use crate::abi::{Kv, RUN_LOGITS, RowTables};
use crate::fuse::{Decoder, fuse};
use crate::launch::Target;
use crate::matrices::{Placer, Transfers};
use crate::memory::{Arena, Ptr};
use crate::model::{self, AttentionWeights, Model};
use crate::pass::{Placed, bucket};
use crate::scratch::{Scratch, page_bytes};
use crate::sparse::{self, SparseRoom};

pub struct Layout {
    /// In the order of their roles.
    pub programs: Vec<Placed>,
    /// What fills the weights.
    pub transfers: Transfers,
    /// Of the three ranges.
    pub ends: [u64; 3],
}

fn recognise<'p>(program: &'p Program, options: &Options, target: Target) -> Result<Decoder<'p>> {
    let decoder = fuse(program)?;
    model::check(&decoder)?;
    sparse::check(options)?;
    let (vocab, most) = (options.vocab, 1024 * RUN_LOGITS as usize);
    ensure!(vocab <= most, "the vocabulary has {vocab} tokens; the cuda platform takes up to {most}");
    for (flag, precision) in [("--quantization", options.weights), ("--kv-cache-dtype", options.kv)] {
        ensure!(
            target.hopper || precision != Precision::Fp8,
            "{flag} fp8 needs a Hopper card (compute capability 9.0)"
        );
    }
    Ok(decoder)
}

impl Layout {
    pub fn new(program: &Program, options: &Options, target: Target, starts: [u64; 3], pages: usize) -> Result<Self> {
        let [mut weights, mut room, mut pool] = starts.map(Arena::new);
        let (mut programs, mut transfers, mut tables) = (Vec::new(), Transfers::default(), None);
        for (program, ref options) in options.programs(program) {
            let decoder = recognise(program, options, target)?;
            let mut placer =
                Placer { arena: &mut weights, target, precision: options.weights, transfers: &mut transfers };
            let model = Model::lay_out(&decoder, &mut placer);
            let sparse_heads = model.sparse_shape(&options.sparsity).map(|shape| shape.kv_heads);
            let tables = *tables.get_or_insert_with(|| RowTables::lay_out(options, sparse_heads, &mut room));
            let tokens = bucket(options.batching.step_tokens);
            let scratch = Scratch::lay_out(&model, options, tokens, tables, &mut room);
            let mut arrays = Vec::new();
            let mut array = |bytes: usize| {
                arrays.push((pool.take(pages * bytes), bytes));
                arrays[arrays.len() - 1].0
            };
            let layer = |AttentionWeights { shape, .. }: &_| Kv {
                data: array(page_bytes(shape, options.kv)),
                heads: shape.kv_heads as u32,
            };
            let kv: Vec<Kv> = model.attentions().map(layer).collect();
            let mut sparse = SparseRoom::lay_out(&model, options, tokens, &mut room);
            sparse.iter_mut().for_each(|sparse| sparse.place(&kv, &mut array));
            let record = options
                .routing(program)
                .map(|it| (Ptr::new(array(PAGE_TOKENS * it.width() * size_of::<u16>()).0), it.width()));
            programs.push(Placed {
                target,
                model,
                scratch,
                sparse,
                kv,
                kv_precision: options.kv,
                record,
                arrays,
                pages,
            });
        }
        Ok(Self { programs, transfers, ends: [weights, room, pool].map(|arena| arena.end()) })
    }
}
