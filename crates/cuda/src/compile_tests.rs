//! What can be checked of whole programs without a GPU: that they lower, and that their kernels compile.

use std::collections::BTreeSet;

use tokmill_conformance::weights::packed_weights;
use tokmill_conformance::{
    decoders, encoders, heads, mixed_decoders, picture_decoder, policies, pooling_encoder, random_decoders,
    random_encoders, recurrent_decoders, varied_decoders,
};
use tokmill_program::shard::Split;
use tokmill_program::{Extent, Grid, Op, Program};
use tokmill_runtime::drafts::{Drafter, Lookup};
use tokmill_runtime::sparse::Sparsity;
use tokmill_runtime::{AdapterLimits, Batching, Fusion, Options, Platform, Precision};

use crate::Cuda;
use crate::abi::*;
use crate::driver::{kernels, parallel};
use crate::launch::{Addresses, DraftHead, EncoderLayout, Layout, Size};
use crate::lower::SlabFormat;

/// With as little shared memory as any card has.
const PLAIN: Target = Target { capability: 80, hopper: false, shared_bytes: 99 << 10, ..Target::H100 };
/// No address is null.
const START: u64 = 1 << 20;
const STARTS: Addresses = Addresses::UNPLACED;

/// Each with an activation.
const EPILOGUES: [(u32, u32); 6] =
    [(STORE_BF16, 0), (STORE_F32, 0), (GATED, SILU), (GATED, CLAMPED_SWIGLU), (ADD_TO_RESIDUAL, 0), (STORE_BF16, GELU)];

fn decoder_launches(program: &Program, options: &Options, target: Target) -> Vec<Launch> {
    let layout = Layout::new(program, options, target, STARTS, 1).unwrap();
    layout.decoders[0].every_launch().chain(layout.head.iter().flat_map(DraftHead::every_launch)).collect()
}

/// With adapters, and with each kind of head.
fn with_extras(program: &Program, options: &Options) -> Vec<Options> {
    let with_head =
        |head| Options { drafter: Some(Drafter::Head(Box::new(head), Lookup::new(2, 5))), ..options.clone() };
    let with_adapters = Options { adapters: Some(AdapterLimits { slots: 2, rank: 20 }), ..options.clone() };
    heads(program).map(with_head).into_iter().chain([with_adapters]).collect()
}

/// One rank's program and options.
fn shard(split: Split, rank: usize, program: &Program, options: &Options) -> (Program, Options) {
    let shard = split.shard(rank, program, &[], options.taps());
    let mut options = options.clone();
    if let Some(Drafter::Head(head, _)) = &mut options.drafter {
        **head = split.shard_head(head, &shard);
    }
    (shard, options)
}

fn encoder_launches(program: &Program, largest: &Extent, fusion: Fusion, target: Target) -> Vec<Launch> {
    EncoderLayout::new(program, largest, fusion, target, [START; 3]).unwrap().0.every_launch(largest)
}

#[test]
fn random_programs_lower_and_rules_only_save_launches() {
    let (mut fused, mut unfused) = (0, 0);
    for (program, options) in random_decoders(&Cuda.features()) {
        let count = |fusion| {
            let layout =
                Layout::new(&program, &Options { fusion, ..options.clone() }, Target::H100, STARTS, 1).unwrap();
            layout.decoders[0].forward(Size::with_everything(8)).len() + layout.decoders[0].logits(8, 8).len()
        };
        fused += count(Fusion::On);
        unfused += count(Fusion::Off);
    }
    for (program, largest) in random_encoders(&Cuda.features()) {
        fused += encoder_launches(&program, &largest, Fusion::On, PLAIN).len();
        unfused += encoder_launches(&program, &largest, Fusion::Off, PLAIN).len();
    }
    assert!(0 < fused && fused < unfused, "{fused} launches with fusion, {unfused} without");
}

/// Another fusion would round in another way.
#[test]
fn heads_and_adapters_change_no_matmul_of_their_target() {
    let options = Options::new(Batching::new(8, 8, 8), 4096, 1000);
    for program in [varied_decoders(), recurrent_decoders()].concat().iter().filter(|it| it.attentions().count() > 0) {
        let matmuls = |options: &Options| {
            let layout = Layout::new(program, options, Target::H100, STARTS, 1).unwrap();
            let mut launches = layout.decoders[0].forward(Size::with_everything(8));
            launches.retain(|launch| launch.entry == "gemm");
            launches.iter().map(|launch| launch.to_string().replace(" ADAPTERS=1", "")).collect::<Vec<_>>()
        };
        let expected = matmuls(&options);
        for extended in with_extras(program, &options) {
            assert_eq!(matmuls(&extended)[..expected.len()], expected);
        }
    }
}

/// NCCL would wait for ever if they differed.
#[test]
fn all_ranks_of_a_program_start_the_same_exchanges() {
    let plain = Options::new(Batching::new(2, 2, 8), 4096, 1000);
    let splits = [(2, false), (4, true), (8, false)].map(|(ranks, expert_parallel)| Split { ranks, expert_parallel });
    let mut checked = 0;
    for program in [varied_decoders(), recurrent_decoders(), mixed_decoders()].concat() {
        let extras = if program.attentions().count() > 0 { with_extras(&program, &plain) } else { Vec::new() };
        for split in splits.into_iter().filter(|split| split.check(&program).is_ok()) {
            for options in extras.iter().chain([&plain]) {
                let [first, last] = [0, split.ranks - 1].map(|rank| {
                    let (shard, options) = shard(split, rank, &program, options);
                    let launches = decoder_launches(&shard, &options, Target::H100);
                    Vec::from_iter(launches.iter().filter(|it| it.collectives().is_some()).map(Launch::to_string))
                });
                assert!(first == last && !first.is_empty(), "{split:?}: {first:?} and {last:?}");
                checked += 1;
            }
        }
    }
    assert!(checked > 30, "{checked}");
}

#[test]
fn new_weights_without_a_head_go_where_the_served_ones_are() {
    let (plain, split) = (Options::new(Batching::new(2, 2, 8), 4096, 1000), Split { ranks: 2, expert_parallel: false });
    let program = &decoders()[0];
    for options in with_extras(program, &plain) {
        let (shard, served) = shard(split, 0, program, &options);
        let places = |options: &Options| {
            let layout = Layout::with_taps(&shard, options, served.taps(), Target::H100, STARTS, 1).unwrap();
            (Vec::from_iter(layout.transfers.vectors.iter().map(|(to, _)| to.0)), layout.ends.weights)
        };
        assert_eq!(places(&served), places(&Options { drafter: None, ..served.clone() }));
    }
}

#[test]
fn a_window_of_any_length_loads_the_kernels_of_every_pass() {
    for window in (800..1400).step_by(50) {
        let mut program = Program::default();
        for mut op in decoders()[0].ops().iter().cloned() {
            if let Op::Attention { shape, .. } = &mut op {
                shape.window = Some(window);
            }
            program.push(op);
        }
        let options = Options::new(Batching::new(1, 1, 1), 4096, 1000);
        let decoder = &Layout::new(&program, &options, Target::H100, STARTS, 1).unwrap().decoders[0];
        let loaded: BTreeSet<_> = decoder.every_launch().map(|launch| launch.variant).collect();
        for (merges, clustered_items) in [(false, 0), (true, 0), (false, 1), (true, 2)] {
            for launch in decoder.forward(Size { tokens: 1, merges, clustered_items, ..Size::default() }) {
                assert!(loaded.contains(&launch.variant), "a window of {window}: {launch}");
            }
        }
    }
}

#[test]
fn a_lone_token_attends_in_clusters_unless_the_weights_are_quantised() {
    let items = |weights| {
        let options = Options { weights, ..Options::new(Batching::new(1, 1, 1), 4096, 1000) };
        Layout::new(&decoders()[0], &options, Target::H100, STARTS, 1).unwrap().decoders[0].clustered_items(&[[1, 30]])
    };
    assert_eq!([Precision::Auto, Precision::Fp8, Precision::Int8].map(|it| items(it) > 0), [true, false, false]);
}

#[test]
fn an_encoder_loads_the_kernels_of_smaller_batches_too() {
    for (program, largest) in random_encoders(&Cuda.features()).into_iter().chain(encoders()) {
        let (layout, _) = EncoderLayout::new(&program, &largest, Fusion::On, Target::H100, [START; 3]).unwrap();
        let loaded: BTreeSet<_> = layout.every_launch(&largest).into_iter().map(|it| (it.variant, it.entry)).collect();
        let inputs = || program.values().filter(|value| program[*value].inputs().is_empty());
        for side in [3, 6, 12] {
            let grids = inputs().map(|input| largest.grid(0, input));
            let small = grids.map(|grid| Grid { height: grid.height.min(side), width: grid.width.min(side) });
            for launch in layout.pass(&largest.with([small.collect()])).launches {
                assert!(loaded.contains(&(launch.variant.clone(), launch.entry)), "{launch}");
            }
        }
    }
}

#[test]
fn every_launch_fits_the_shared_memory_of_its_card() {
    let quantised = [Precision::Auto, Precision::Fp8, Precision::Int8];
    for (program, weights) in
        [varied_decoders(), mixed_decoders()].concat().iter().flat_map(|program| quantised.map(|it| (program, it)))
    {
        for (target, kv) in
            [Target::H100, PLAIN].into_iter().flat_map(|it| [(it, Precision::Auto), (it, Precision::Fp8)])
        {
            let lossless_weights = kv == Precision::Fp8;
            let options =
                Options { weights, lossless_weights, kv, ..Options::new(Batching::new(64, 64, 512), 4096, 1000) };
            for launch in decoder_launches(program, &options, target) {
                assert!(launch.shared_bytes <= target.shared_bytes, "{launch}");
            }
        }
    }
}

#[test]
fn a_step_whose_queries_pass_4_gib_is_refused() {
    let options = Options::new(Batching::new(1, 1, 1 << 20), 4096, 1000);
    let refusal = Layout::new(&mixed_decoders()[1], &options, Target::H100, STARTS, 1).err().unwrap();
    assert!(refusal.to_string().contains("lower --max-num-batched-tokens"), "{refusal}");
}

/// Each epilogue and kind of operand, with the narrowest and the widest tiles.
fn matmul_variants(target: Target) -> Vec<Variant> {
    let file = if target.hopper { "gemm_hopper.cu" } else { "gemm_plain.cu" };
    let widest: &[_] = if target.hopper { &[(BF16, 256), (FP8, 256), (FP8_BLOCKS, 128)] } else { &[(BF16, 128)] };
    let mut variants = Vec::new();
    for (epilogue, activation) in EPILOGUES {
        for (m, (operands, n)) in widest.iter().map(|tile| (128, *tile)).chain([(64, (BF16, 32))]) {
            let constants = vec![
                ("TILE_M", m),
                ("TILE_N", n),
                ("EPILOGUE", epilogue),
                ("ACTIVATION", activation),
                ("OPERANDS", operands),
                ("BIAS", u32::from(m == 64)),
            ];
            variants.push(Variant::with(file, constants));
        }
    }
    let last = variants.last().unwrap().constants.iter().filter(|(name, _)| *name != "TILE_N");
    variants.push(Variant::with(file, last.copied().chain([("TILE_N", 16), ("PLANES_AT_ONCE", 12)]).collect()));
    with_adapters_in_turn(variants)
}

/// Each format once, while the epilogues and the heights of tiles take turns.
fn packed_variants(target: Target) -> Vec<Variant> {
    let epilogues = EPILOGUES.into_iter().cycle();
    let heights: &[u32] = if target.hopper { &[8, 256, 16, 64, 128] } else { &[8, 64] };
    let mut variants = vec![Variant::with("packed_rows.cu", SlabFormat::FP8.constants())];
    let low_bit = packed_weights(16, 256).into_iter().map(|weight| SlabFormat::of(&weight).unwrap());
    for ((format, (epilogue, activation)), &height) in
        low_bit.chain([SlabFormat::Lossless; 3]).zip(epilogues).zip(heights.iter().cycle())
    {
        let halves = if epilogue == ADD_TO_RESIDUAL { 2 } else { 1 };
        let mut constants = format.constants();
        constants.extend([
            ("TILE_M", height),
            ("EPILOGUE", epilogue),
            ("ACTIVATION", activation),
            ("BIAS", u32::from(activation > SILU)),
        ]);
        constants.extend([
            ("HALVES", halves),
            ("ROUTED", u32::from(halves == 1)),
            ("PAIRED", u32::from(halves == 2 && height <= 16)),
            ("WARP_GROUPS", height.div_ceil(32)),
        ]);
        variants.push(Variant::with(if target.hopper { "packed_hopper.cu" } else { "packed_plain.cu" }, constants));
    }
    with_adapters_in_turn(variants)
}

/// Epilogues, heights and operands take turns of other lengths, so each of them comes with and without.
fn with_adapters_in_turn(mut variants: Vec<Variant>) -> Vec<Variant> {
    for (_, variant) in variants.iter_mut().enumerate().filter(|(index, _)| index % 7 < 3) {
        variant.constants.push(("ADAPTERS", 1));
    }
    variants
}

/// All other kernels, as some programs of every kind use them. Those of random programs are alike on both paths.
fn other_variants(target: Target) -> BTreeSet<Variant> {
    let mut launches = Vec::new();
    for program in varied_decoders() {
        let shape = program.attentions().last().unwrap();
        let mut options = Options::new(Batching::new(1, 1, 1), 4096, 1000);
        launches.extend(decoder_launches(&program, &options, target));
        // All policies take minutes to compile for the widest heads.
        let count = if shape.head_dim == shape.value_dim { usize::MAX } else { 2 };
        let policies = policies(&shape).unwrap().into_iter().take(count).collect();
        options.sparsity = Sparsity { policies, dense_layers: Vec::new() };
        options.kv = Precision::Fp8;
        launches.extend(decoder_launches(&program, &options, target));
    }
    for program in recurrent_decoders().iter().take(2).chain(&mixed_decoders()) {
        let options = Options::new(Batching::new(1, 1, 1), 4096, 1000);
        launches.extend(decoder_launches(program, &options, target));
    }
    let program = &mixed_decoders()[0];
    for options in with_extras(program, &Options::new(Batching::new(1, 1, 512), 4096, 1000)) {
        launches.extend(decoder_launches(program, &options, target).into_iter().filter(|it| it.entry != "rowwise"));
    }
    for expert_parallel in [false, true] {
        let (split, options) = (Split { ranks: 2, expert_parallel }, Options::new(Batching::new(1, 1, 1), 4096, 1000));
        let (shard, options) = shard(split, 1, program, &options);
        launches.extend(decoder_launches(&shard, &options, target).into_iter().filter(|it| it.collectives().is_none()));
    }
    let with_embeddings = Options { embeddings: true, ..Options::new(Batching::new(1, 1, 1), 4096, 1000) };
    for fusion in [Fusion::On, Fusion::Off] {
        launches.extend(decoder_launches(&picture_decoder(), &Options { fusion, ..with_embeddings.clone() }, target));
    }
    for (program, largest) in encoders().into_iter().chain([pooling_encoder()]) {
        launches.extend(encoder_launches(&program, &largest, Fusion::On, target));
    }
    for (program, options) in random_decoders(&Cuda.features()).iter().take(if target.hopper { 3 } else { 0 }) {
        let rowwise = decoder_launches(program, options, target).into_iter().filter(|launch| launch.entry == "rowwise");
        launches.extend(rowwise);
    }
    launches.into_iter().filter(|launch| launch.entry != "gemm").map(|launch| launch.variant).collect()
}

#[test]
#[ignore = "needs NVRTC, but no GPU"]
fn every_kernel_compiles_without_warnings() {
    for target in [Target::H100, PLAIN] {
        let variants: Vec<_> =
            other_variants(target).into_iter().chain(matmul_variants(target)).chain(packed_variants(target)).collect();
        let compile = |(): &mut (), variant: &Variant| {
            let report = kernels::compile(variant, target).map_or_else(|error| format!("{error:#}"), |it| it.1);
            println!("{} {:?}\n{report}", variant.file, variant.constants);
            Ok(report)
        };
        for report in parallel::map(&variants, usize::MAX, || Ok(()), compile).unwrap() {
            assert!(["error", "warning", "Performance Loss"].iter().all(|word| !report.contains(word)), "{report}");
        }
    }
}
