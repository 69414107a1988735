//! The launches of the benchmark's shapes, as snapshots: a lost fusion or another tiling shows here, with no GPU.
//!
//! After a change that is meant, `INSTA_UPDATE=always cargo test -p tokmill-cuda --test launch_lists` rewrites them.

mod checkpoint;
mod others;
mod pooling;
mod qwen;

use std::sync::LazyLock;

use tokmill_conformance::large;
use tokmill_program::shard::Split;
use tokmill_program::{Extent, Grid, Program};
use tokmill_runtime::sparse::Sparsity;
use tokmill_runtime::{Batching, Options, Precision};

use crate::qwen::*;

/// Loading reads every weight, so the tests share this one.
static PROGRAM_8B: LazyLock<Program> = LazyLock::new(|| QWEN3_8B.program());

fn options() -> Options {
    Options::new(Batching::new(512, 512, 2048), 40_960, VOCAB)
}

fn step(program: &Program, options: &Options, (tokens, picks): (usize, usize)) -> String {
    let list = tokmill_cuda::launch_list(program, options, tokens, picks).unwrap();
    format!("# {tokens} tokens, {picks} picks\n{list}")
}

/// Decode steps of four sizes, and a prefill.
fn launch_lists(program: &Program, options: &Options) -> String {
    [(1, 1), (16, 16), (64, 64), (256, 256), (2048, 1)].map(|size| step(program, options, size)).join("\n")
}

#[test]
fn qwen3_8b() {
    insta::assert_snapshot!(launch_lists(&PROGRAM_8B, &options()));
}

#[test]
fn qwen3_8b_fp8() {
    insta::assert_snapshot!(launch_lists(&PROGRAM_8B, &Options { weights: Precision::Fp8, ..options() }));
}

#[test]
fn qwen3_8b_w4a16() {
    insta::assert_snapshot!(launch_lists(&QWEN3_8B_W4A16.program(), &options()));
}

#[test]
fn qwen3_8b_sparse() {
    let program = &*PROGRAM_8B;
    let policies = tokmill_conformance::policies(&program.attentions().next().unwrap()).unwrap();
    let options = Options { sparsity: Sparsity { policies, dense_layers: vec![0] }, ..options() };
    insta::assert_snapshot!(tokmill_cuda::launch_list(program, &options, 8, 8).unwrap());
}

#[test]
fn qwen3_0_6b() {
    insta::assert_snapshot!(launch_lists(&QWEN3_0_6B.program(), &options()));
}

#[test]
fn qwen3_moe() {
    insta::assert_snapshot!(launch_lists(&QWEN3_MOE.program(), &options()));
}

#[test]
fn qwen3_5_9b() {
    insta::assert_snapshot!(launch_lists(&QWEN3_5_9B.program(), &options()));
}

/// A decode step and a prefill.
fn short_launch_lists(program: &Program) -> String {
    let options = Options { cache_groups: true, ..Options::new(Batching::new(512, 512, 4096), 40_960, others::VOCAB) };
    [(1, 1), (4096, 1)].map(|size| step(program, &options, size)).join("\n")
}

#[test]
fn gpt_oss_20b() {
    insta::assert_snapshot!(short_launch_lists(&others::gpt_oss()));
}

#[test]
fn glm4_7_flash() {
    insta::assert_snapshot!(short_launch_lists(&others::glm()));
}

#[test]
fn gemma4_moe() {
    insta::assert_snapshot!(short_launch_lists(&others::gemma4()));
}

#[test]
fn shards() {
    let [dense, mixture] = large::shapes().map(|shape| large::program(&shape, 2));
    let lists = [(&dense, false), (&mixture, false), (&mixture, true)].map(|(whole, expert_parallel)| {
        let shard = Split { ranks: 8, expert_parallel }.shard(0, whole, &[], &[]);
        step(&shard, &Options::new(Batching::new(512, 512, 2048), 40_960, 49_155), (1, 1))
    });
    insta::assert_snapshot!(lists.join("\n"));
}

/// A pass over so many texts of one length.
fn pass(program: &Program, (texts, tokens): (usize, usize)) -> String {
    let batch = Extent::new(program, vec![vec![Grid::line(tokens), Grid::line(1)]; texts]);
    format!("# {texts} texts of {tokens} tokens\n{}", tokmill_cuda::encoder_launch_list(program, &batch).unwrap())
}

#[test]
fn bert_large() {
    let program = pooling::bert_large();
    insta::assert_snapshot!([(1, 24), (56, 282)].map(|size| pass(&program, size)).join("\n"));
}

#[test]
fn modernbert() {
    insta::assert_snapshot!(pass(&pooling::modernbert(), (56, 282)));
}

#[test]
fn embedding_gemma() {
    insta::assert_snapshot!(pass(&pooling::embedding_gemma(), (56, 282)));
}

#[test]
fn qwen3_embedding() {
    let options = Options::new(Batching::new(512, 512, 2048), 32_768, 1024);
    insta::assert_snapshot!(step(&pooling::qwen3_embedding(), &options, (2048, 8)));
}
