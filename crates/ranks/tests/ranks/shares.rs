//! What a rank holds and gathers, for shapes of real models.

use std::collections::HashMap;

use tokmill_conformance::large::{Shape, program, shapes};
use tokmill_program::shard::Split;
use tokmill_program::{Op, Program};
use tokmill_runtime::{Batching, Options, Platform};

use crate::CPU;

fn weight_bytes(program: &Program) -> usize {
    let by_name: HashMap<_, _> =
        program.ops().iter().flat_map(Op::weights).map(|it| (&it.name, it.bytes().len())).collect();
    by_name.values().sum()
}

fn page_bytes(program: &Program) -> u64 {
    let options = Options::new(Batching::new(1, 1, 1), 16, 1);
    let [without, with] = [0, 1].map(|pages| CPU.runner_bytes(program, &options, pages).unwrap());
    with - without
}

#[test]
fn a_rank_holds_its_share_of_the_weights_and_of_the_kv() {
    for shape in shapes() {
        let whole = program(&shape, 2);
        for (ranks, expert_parallel) in [(2, false), (4, true), (8, false), (8, true)] {
            for rank in [0, ranks - 1] {
                let shard = Split { ranks, expert_parallel }.shard(rank, &whole, &[], &[]);
                let weights = (weight_bytes(&shard) * ranks) as f64 / weight_bytes(&whole) as f64;
                println!("width {}, rank {rank} of {ranks}: {weights:.4} of an even share", shape.hidden);
                assert!((0.99..1.1).contains(&weights), "rank {rank} of {ranks} has {weights} times its share");
                let kv_parts = ranks.min(shape.attention.kv_heads) as u64;
                assert_eq!(page_bytes(&shard) * kv_parts, page_bytes(&whole));
            }
        }
    }
}

#[test]
fn a_dense_layer_gathers_four_times_and_whole_experts_exchange_once() {
    let gathers = |shape: &Shape, layers, expert_parallel| {
        let shard = Split { ranks: 8, expert_parallel }.shard(3, &program(shape, layers), &[], &[]);
        shard.ops().iter().filter(|op| matches!(op, Op::AllGather { .. } | Op::ShardedExperts { .. })).count()
    };
    let [dense, mixture] = shapes();
    let each_layer = |shape, expert_parallel| gathers(shape, 3, expert_parallel) - gathers(shape, 2, expert_parallel);
    assert_eq!([each_layer(&dense, false), each_layer(&mixture, false), each_layer(&mixture, true)], [4, 4, 3]);
}

#[test]
fn a_size_that_does_not_divide_is_refused_with_those_that_do() {
    let whole = program(&shapes()[1], 1);
    let error = Split { ranks: 6, expert_parallel: false }.check(&whole).unwrap_err().to_string();
    assert!(error.ends_with("32 attention heads and 4 KV heads; the sizes that do are 1, 2, 4, 8, 16, 32"), "{error}");
}
