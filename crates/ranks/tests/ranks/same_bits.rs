//! The conformance checks, with every step run on one device and on several, which must agree to the bit.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_conformance::Check;
use tokmill_program::{Adapter, Head, Program, TokenId};
use tokmill_ranks::{Layout, Ranks};
use tokmill_runtime::{
    AdapterSlot, Device, Feature, Mask, Moves, Options, Platform, Runner, Slots, StatePages, Step, StepOutput,
    Unavailable,
};

use crate::{CPU, ranks};

struct BesideOne(Ranks);

fn beside_one(count: usize, expert_parallel: bool) -> BesideOne {
    BesideOne(ranks(&*CPU, Layout { ranks: count, expert_parallel, ..Layout::default() }))
}

impl Platform for BesideOne {
    fn name(&self) -> &'static str {
        "ranks"
    }

    fn features(&self) -> Vec<Feature> {
        CPU.features().into_iter().filter(|&feature| feature != Feature::Encoders).collect()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        self.0.probe()
    }

    /// Enough for both. Each uses the first of them.
    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        let [one, several] = [CPU.state_pages(program, options)?, self.0.state_pages(program, options)?];
        Ok(StatePages { snapshot: one.snapshot.max(several.snapshot), working: one.working.max(several.working) })
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Runners(vec![self.0.compile(program, options)?, CPU.compile(program, options)?])))
    }
}

/// That of the ranks is first.
struct Runners(Vec<Box<dyn Runner>>);

impl Runners {
    fn each(&mut self, call: impl Fn(&mut dyn Runner) -> Result<()>) -> Result<()> {
        self.0.iter_mut().try_for_each(|runner| call(&mut **runner))
    }
}

impl Runner for Runners {
    fn pages(&self) -> usize {
        self.0[0].pages()
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.each(|runner| runner.forward(step.clone()))
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        let drafts = self.0[0].drafts()?;
        ensure!(self.0[1].drafts()? == drafts, "the drafts differ from one device's");
        Ok(drafts)
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.each(|runner| runner.sample(masks.clone()))
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let output = self.0[0].wait()?;
        if let Some(one) = self.0.get_mut(1) {
            let expected = one.wait()?;
            ensure!((&output.picks, &output.verdicts) == (&expected.picks, &expected.verdicts), "one device differs");
        }
        Ok(output)
    }

    /// Their pages differ, so the ranks go on alone.
    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        self.0.truncate(1);
        self.0[0].add_slots(bytes)
    }

    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        self.0[0].start_moves(moves)
    }

    fn has_moved(&mut self) -> Result<bool> {
        self.0[0].has_moved()
    }

    fn start_adapter_load(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        self.each(|runner| runner.start_adapter_load(slot, adapter.clone()))
    }

    fn has_loaded_adapter(&mut self) -> Result<bool> {
        self.0[0].has_loaded_adapter()
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.each(|runner| runner.sleep(park))
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.each(|runner| runner.load_weights(program))
    }

    fn load_head(&mut self, head: &Head, target: &Program) -> Result<()> {
        self.each(|runner| runner.load_head(head, target))
    }
}

/// Each check runs with the count of ranks beside it.
fn pass(checks: &[(&str, usize)], expert_parallel: bool) {
    for &(name, count) in checks {
        Check::named(name).assert(&beside_one(count, expert_parallel));
    }
}

#[test]
fn every_weight_format_gives_one_devices_bits() {
    let checks = [
        ("brief_dense", 2),
        ("brief_fp8", 4),
        ("accuracy_grouped", 4),
        ("accuracy_partial_groups", 8),
        ("accuracy_quantised_table", 2),
        ("accuracy_int8_weights", 2),
        ("accuracy_fp8_partial_blocks", 3),
    ];
    pass(&checks, false);
}

#[test]
fn experts_give_one_devices_bits_whether_cut_or_whole() {
    for expert_parallel in [false, true] {
        pass(
            &[("accuracy_grouped_moe", 4), ("accuracy_adapters_gpt_oss", 2), ("accuracy_glm_q8_0", 3)],
            expert_parallel,
        );
    }
}

#[test]
fn windows_and_recurrent_layers_give_one_devices_bits() {
    pass(
        &[("brief_groups", 2), ("accuracy_shared_kv", 4), ("brief_state", 4), ("state_accuracy_nemotron_nvfp4", 2)],
        false,
    );
}

#[test]
fn drafters_draft_what_they_do_on_one_device() {
    pass(&[("drafts_head_chain", 2), ("drafts_head_block", 2), ("drafts_head_on_target_cache", 2)], false);
}

#[test]
fn sparse_attention_keeps_the_same_pages_even_where_a_kv_head_is_repeated() {
    pass(&[("brief_sparse", 2), ("brief_sparse", 4)], false);
}

#[test]
fn pictures_moves_and_new_weights_reach_every_rank() {
    pass(&[("embeddings_placeholder", 2), ("moves_moe", 2), ("checkpoint_new_weights", 2)], false);
}

#[test]
fn random_programs_give_one_devices_bits_on_a_count_that_divides_little() {
    pass(&[("random_decoders_2", 3), ("random_decoders_11", 2)], false);
}

#[test]
#[ignore = "it takes minutes; run it after a change to the rewrite"]
fn every_check_gives_one_devices_bits() {
    for (index, check) in tokmill_conformance::CHECKS.iter().enumerate() {
        check.assert(&beside_one([2, 3, 4, 8][index % 4], index % 3 == 0));
    }
}
