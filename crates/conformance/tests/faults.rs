//! The checks pass the interpreter, and fail it once a fault is planted in it.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use tokmill_conformance::{
    CHECKS, Check, check_random_decoder, check_random_encoder, random_decoders, random_encoders,
};
use tokmill_program::{Activation, Attention, ExpertActivation, Extent, Format, Op, Program, Rope, TokenId, Weight};
use tokmill_runtime::{
    Device, Encoder, Feature, Fusion, Interpreter, Mask, Options, Pick, Platform, Runner, Sampling, StatePages, Step,
    StepOutput, Unavailable,
};

/// The interpreter, with one thing changed on its way in or out.
#[derive(Clone, Copy)]
enum Fault {
    Ops(fn(&mut Op)),
    /// Changes ops only while fusion is off.
    Unfused(fn(&mut Op)),
    Options(fn(&mut Options)),
    Steps(fn(&mut Step)),
    Sampling(fn(&mut Sampling)),
    Masks(fn(&mut Vec<Mask>)),
    /// Given every step so far, changes the picks of the last.
    Picks(fn(&[Step], &mut [Pick])),
    /// Each span runs to its end before the next one starts.
    SpanBySpan,
}

impl Fault {
    fn planted_in(self, program: &Program, fusion: Fusion) -> Program {
        let mut changed = Program::default();
        for mut op in program.ops().iter().cloned() {
            match (self, fusion) {
                (Fault::Ops(change), _) | (Fault::Unfused(change), Fusion::Off) => change(&mut op),
                _ => {}
            }
            changed.push(op);
        }
        changed
    }
}

impl Platform for Fault {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn features(&self) -> Vec<Feature> {
        Interpreter.features()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        Interpreter.probe()
    }

    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        Interpreter.state_pages(program, options)
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let mut options = options.clone();
        if let Fault::Options(change) = self {
            change(&mut options);
        }
        let inner = Interpreter.compile(&self.planted_in(program, options.fusion), &options)?;
        Ok(Box::new(Faulty { fault: *self, inner, steps: Vec::new(), done: VecDeque::new() }))
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Interpreter.compile_encoder(&self.planted_in(program, fusion), largest, fusion)
    }
}

struct Faulty {
    fault: Fault,
    inner: Box<dyn Runner>,
    steps: Vec<Step>,
    done: VecDeque<StepOutput>,
}

impl Runner for Faulty {
    fn pages(&self) -> usize {
        self.inner.pages()
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.steps.push(step);
        Ok(())
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        anyhow::bail!("a step starts only when it is sampled")
    }

    fn sample(&mut self, mut masks: Vec<Mask>) -> Result<()> {
        let mut parts = vec![self.steps.last().unwrap().clone()];
        match self.fault {
            Fault::Steps(change) => change(&mut parts[0]),
            Fault::Sampling(change) => parts[0].admissions.iter_mut().for_each(|new| change(&mut new.sampling)),
            Fault::Masks(change) => change(&mut masks),
            Fault::SpanBySpan => {
                let later = parts[0].spans.split_off(1);
                parts.extend(later.into_iter().map(|span| Step { spans: vec![span], ..Step::default() }));
            }
            _ => {}
        }
        let mut output = StepOutput::default();
        for part in parts {
            self.inner.forward(part)?;
            self.inner.sample(masks.clone())?;
            let part = self.inner.wait()?;
            output.picks.extend(part.picks);
            output.verdicts.extend(part.verdicts);
        }
        if let Fault::Picks(change) = self.fault {
            change(&self.steps, &mut output.picks);
        }
        self.done.push_back(output);
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        Ok(self.done.pop_front().unwrap())
    }
}

#[track_caller]
fn assert_caught(check: &str, says: &str, fault: Fault) {
    match (Check::named(check).run)(&fault) {
        Ok(measured) => panic!("{check} missed the fault: {measured}"),
        Err(error) => assert!(format!("{error:#}").contains(says), "{check} failed for another reason: {error:#}"),
    }
}

/// Plants a fault in each op that matches a pattern, and expects an accuracy check to catch it.
macro_rules! assert_inaccurate {
    ($check:literal, $op:pat $(if $guard:expr)? => $change:expr) => {
        let change = |op: &mut Op| match op {
            $op $(if $guard)? => $change,
            _ => {}
        };
        assert_caught($check, "mean error", Fault::Ops(change))
    };
}

/// Replaces each value of a weight, given its column.
fn rewrite(weight: &mut Weight, change: impl Fn(usize, f32) -> f32) {
    let values = (0..weight.rows).flat_map(|row| weight.row(row).into_iter().enumerate());
    let bytes: Vec<u8> = values.flat_map(|(col, value)| change(col, value).to_le_bytes()).collect();
    *weight = Weight::new(&weight.name, [weight.rows, weight.cols], Format::F32, Arc::new(bytes), 0);
}

fn round_to_bits(weight: &mut Weight, significant: u32) {
    let dropped = 24 - significant;
    rewrite(weight, |_, value| f32::from_bits((value.to_bits() + (1 << (dropped - 1))) >> dropped << dropped));
}

fn edit_rope(rope: &mut Arc<Rope>, change: fn(&mut Rope)) {
    change(Arc::make_mut(rope));
}

fn flip_last_bits(picks: &mut [Pick]) {
    for logprobs in picks.iter_mut().filter_map(|pick| pick.logprobs.as_mut()) {
        logprobs.logprob = logprobs.logprob.next_up();
    }
}

fn corrupt(picks: &mut [Pick]) {
    picks.iter_mut().for_each(|pick| (pick.corrupted, pick.logprobs) = (true, None));
}

#[test]
fn the_interpreter_passes() {
    for name in [
        "brief_dense",
        "brief_window",
        "brief_moe",
        "brief_groups",
        "state_snapshots_odd_heads",
        "same_bits_small",
        "sampler_everything",
    ] {
        Check::named(name).assert(&Interpreter);
    }
}

#[test]
fn rounding_to_bf16_passes_and_three_bits_fewer_fails() {
    let to_bf16 = |op: &mut Op| {
        if let Op::Linear { weight, .. } | Op::Embed { table: weight } | Op::Norm { gain: weight, .. } = op {
            round_to_bits(weight, 8);
        }
    };
    Check::named("accuracy_f32").assert(&Fault::Ops(to_bf16));
    assert_inaccurate!("accuracy_f32", Op::Linear { weight, .. } => round_to_bits(weight, 5));
}

#[test]
fn faults_in_attention_are_caught() {
    assert_inaccurate!("brief_dense", Op::Attention { shape, .. } => shape.scale *= 1.04);
    assert_inaccurate!("brief_dense", Op::Attention { shape, .. } => shape.window = Some(165));
    assert_inaccurate!("brief_window", Op::Attention { shape, .. } => shape.window = shape.window.map(|w| w + 1));
    assert_inaccurate!("brief_window", Op::Attention { shape, .. } => shape.window = Some(37));
    assert_inaccurate!("brief_window", Op::Rope { rope, .. } => edit_rope(rope, |rope| rope.scale = 1.0));
    assert_inaccurate!("brief_dense", Op::Rope { rope, .. } => edit_rope(rope, |rope| rope.frequencies[5] *= 1.05));
    assert_inaccurate!("accuracy_fp8_kv", Op::Attention { shape, .. } => shape.window = Some(256));
}

#[test]
fn faults_in_norms_and_products_are_caught() {
    assert_inaccurate!("brief_dense", Op::Norm { eps, .. } => *eps = 0.0);
    assert_inaccurate!("brief_dense", Op::Norm { gain, .. } if gain.cols == 128 => rewrite(gain, |_, g| g.max(1.0)));
    assert_inaccurate!("brief_window", Op::Linear { bias, weight, .. } if weight.rows == 64 => *bias = None);
    assert_inaccurate!("brief_moe", Op::Scale { factor, .. } if *factor == 0.22 => *factor = 0.25);
    assert_inaccurate!("brief_multiples_of_8", Op::Linear { weight, .. } if weight.cols == 328 => {
        rewrite(weight, |col, value| if col < 320 { value } else { 0.0 })
    });
    assert_inaccurate!("accuracy_fp8_per_tensor", Op::Linear { weight, .. } if weight.cols == 384 => {
        rewrite(weight, |_, value| 2.0 * value)
    });
    assert_inaccurate!("accuracy_fp8_partial_blocks", Op::Linear { weight, .. } => {
        let Format::Fp8(blocks) = &mut weight.format else { return };
        let scales = Arc::make_mut(&mut blocks.values);
        scales[scales.len() - 1] = scales[scales.len() - 2];
    });
    assert_caught("brief_dense", "mean error", Fault::Options(|options| options.vocab += 1));
}

#[test]
fn faults_in_recurrent_layers_are_caught() {
    assert_inaccurate!("brief_state", Op::GatedDelta { rule, .. } => rule.shape.heads_alternate = true);
    assert_inaccurate!("brief_state", Op::GatedDelta { rule, .. } => rewrite(&mut rule.rate, |_, rate| 1.3 * rate));
    assert_inaccurate!("brief_state", Op::CausalConv { weight, .. } => {
        rewrite(weight, |tap, value| if tap == 0 { 0.9 * value } else { value })
    });
    let one_page_early = |step: &mut Step| {
        for span in step.spans.iter_mut().filter(|span| span.start == 0) {
            for snapshot in &mut span.snapshots {
                snapshot.position -= 16;
            }
        }
    };
    assert_caught("state_snapshots_odd_heads", "after its snapshot was overwritten:", Fault::Steps(one_page_early));
}

#[test]
fn faults_in_sinks_routers_and_mamba_are_caught() {
    assert_inaccurate!("accuracy_gpt_oss", Op::Attention { sinks: Some(sinks), .. } => rewrite(sinks, |_, sink| sink + 0.7));
    assert_inaccurate!("accuracy_gpt_oss", Op::Experts { activation: ExpertActivation::Clamped { limit, .. }, .. } => *limit *= 1.2);
    assert_inaccurate!("accuracy_deepseek", Op::Route { router, .. } => router.groups = None);
    assert_inaccurate!("accuracy_deepseek", Op::Route { router, .. } => router.bias = None);
    assert_inaccurate!("state_accuracy_mamba_alone", Op::Mamba { rule, .. } => rewrite(&mut rule.rate, |_, rate| 1.3 * rate));
    assert_inaccurate!("state_accuracy_mamba_alone", Op::Mamba { skip, .. } => rewrite(skip, |_, skip| 1.2 * skip));
}

#[test]
fn faults_in_pictures_are_caught() {
    assert_inaccurate!("embeddings_bidirectional", Op::Attention { shape, .. } if shape.window.is_none() => {
        shape.bidirectional_embeddings = true
    });
    assert_caught("embeddings_placeholder", "mean error", Fault::Options(|options| options.placeholder = 0));
}

#[test]
fn faults_in_experts_are_caught() {
    assert_inaccurate!("brief_moe", Op::Route { normalize, .. } => *normalize = false);
    assert_inaccurate!("brief_moe", Op::Route { top_k, .. } => *top_k -= 1);
    assert_inaccurate!("brief_moe", Op::Experts { experts, .. } => experts[39] = experts[38].clone());
    assert_inaccurate!("brief_moe", Op::Linear { weight, .. } if weight.rows == 40 => rewrite(weight, |_, w| 0.7 * w));
}

/// The programs of the seeds from 0 up, and the check of one seed.
struct RandomPrograms {
    programs: Vec<Program>,
    check: fn(&dyn Platform, u64) -> Result<String>,
}

impl RandomPrograms {
    /// Only the seeds whose programs the fault reaches are run.
    #[track_caller]
    fn assert_catch(&self, is_reached: fn(&Op) -> bool, change: fn(&mut Op)) {
        let mut seeds = (0..).zip(&self.programs).filter(|(_, program)| program.ops().iter().any(is_reached));
        let error = seeds.find_map(|(seed, _)| (self.check)(&Fault::Ops(change), seed).err());
        let error = error.expect("the fault was missed").to_string();
        assert!(error.contains("FAILED: mean error") || error.contains("is off by"), "{error}");
    }
}

/// Plants a fault in each op that matches a pattern, and expects one of the random programs to show it.
macro_rules! assert_random_catches {
    ($programs:ident, $op:pat $(if $guard:expr)? => $change:expr) => {
        #[allow(unused_variables)]
        let is_reached = |op: &Op| matches!(op, $op $(if $guard)?);
        $programs.assert_catch(is_reached, |op| match op {
            $op $(if $guard)? => $change,
            _ => {}
        });
    };
}

#[test]
fn small_faults_in_random_decoders_are_caught() {
    let programs = random_decoders(&Feature::all()).into_iter().map(|(program, _)| program).collect();
    let decoders = RandomPrograms { programs, check: check_random_decoder };
    assert_random_catches!(decoders, Op::Attention { shape, .. } => shape.scale *= 1.05);
    assert_random_catches!(decoders, Op::Attention { shape: Attention { window: Some(window), .. }, .. } => *window += 1);
    assert_random_catches!(decoders, Op::Attention { shape, .. } if shape.head_dim == 576 => shape.scale *= 1.1);
    assert_random_catches!(decoders, Op::Attention { shape, .. } if !shape.causal => shape.scale *= 1.15);
    assert_random_catches!(decoders, Op::Rope { rope, .. } if rope.is_partial() => {
        edit_rope(rope, |rope| rope.frequencies[1] *= 1.05)
    });
    assert_random_catches!(decoders, Op::Norm { eps, .. } => *eps = 0.0);
    assert_random_catches!(decoders, Op::LayerNorm { affine, .. } => affine.eps = 0.0);
    assert_random_catches!(decoders, Op::Activate { function: f @ Activation::GeluTanh, .. } => *f = Activation::Silu);
    assert_random_catches!(decoders, Op::SwiGlu { gate, up } => std::mem::swap(gate, up));
    assert_random_catches!(decoders, Op::Scale { factor, .. } => *factor *= 1.03);
    assert_random_catches!(decoders, Op::Positions { table, .. } => rewrite(table, |_, value| 0.9 * value));
    assert_random_catches!(decoders, Op::Route { normalize: normalize @ false, .. } => *normalize = true);
    assert_random_catches!(decoders, Op::Linear { weight, .. } if weight.cols % 2 == 1 => {
        let last = weight.cols - 1;
        rewrite(weight, |col, value| if col == last { 0.0 } else { value })
    });
}

#[test]
fn small_faults_in_random_encoders_are_caught() {
    let programs = random_encoders(&Feature::all()).into_iter().map(|(program, _)| program).collect();
    let encoders = RandomPrograms { programs, check: check_random_encoder };
    assert_random_catches!(encoders, Op::Attention { shape, .. } => shape.scale *= 1.05);
    assert_random_catches!(encoders, Op::Attention { shape: Attention { window: Some(window), .. }, .. } => *window += 1);
    assert_random_catches!(encoders, Op::GroupNorm { groups, .. } => *groups = 1);
    assert_random_catches!(encoders, Op::Join { a, b } => std::mem::swap(a, b));
    assert_random_catches!(encoders, Op::Conv { bias, .. } => *bias = None);
    assert_random_catches!(encoders, Op::Rope { rope, .. } => edit_rope(rope, |rope| rope.frequencies[1] *= 1.05));
}

#[test]
fn a_random_program_that_fails_is_printed_with_its_seed_and_fusion() {
    let without_eps = |op: &mut Op| {
        if let Op::Norm { eps, .. } = op {
            *eps = 0.0;
        }
    };
    let error = (Check::named("random_decoders_3").run)(&Fault::Unfused(without_eps)).unwrap_err().to_string();
    for says in ["(TOKMILL_SEEDS=", "fusion On: mean error", "fusion Off: FAILED", "] embed() weight"] {
        assert!(error.contains(says), "{error}");
    }
}

#[test]
fn a_last_bit_that_depends_on_the_step_is_caught_in_a_random_program() {
    let in_company = |steps: &[Step], picks: &mut [Pick]| {
        if steps.last().unwrap().spans.len() == 3 {
            flip_last_bits(picks);
        }
    };
    assert_caught("random_decoders_7", "token by token: the bits differ", Fault::Picks(in_company));
}

#[test]
fn reading_a_page_that_a_window_has_left_is_caught() {
    // The window group keeps its pages for a window of 37, and the layer then reads one page more.
    let wider = |op: &mut Op| {
        if let Op::Attention { shape, .. } = op {
            shape.window = shape.window.map(|window| window + 16);
        }
    };
    assert_caught("groups_same_bits_no_full_layer", "with NaN behind the window:", Fault::Ops(wider));
}

#[test]
fn a_runner_that_keeps_the_checkpoint_is_caught() {
    // The interpreter computes straight from the checkpoint.
    for check in CHECKS.iter().filter(|check| check.name.starts_with("checkpoint_")) {
        assert_caught(check.name, "are still referred to after compile", Fault::Options(|_| ()));
    }
}

#[test]
fn a_last_bit_that_depends_on_the_step_is_caught() {
    let in_crowds = |steps: &[Step], picks: &mut [Pick]| {
        if steps.last().unwrap().spans.len() == 257 {
            flip_last_bits(picks);
        }
    };
    assert_caught("same_bits_small", "in a crowd: 257 of", Fault::Picks(in_crowds));
    let past_a_span = |steps: &[Step], picks: &mut [Pick]| {
        if steps.last().unwrap().spans.iter().filter(|span| span.len == 1 && span.start > 2048).count() > 1 {
            flip_last_bits(picks);
        }
    };
    assert_caught("brief_shared_pages", "in groups that share pages:", Fault::Picks(past_a_span));
}

#[test]
fn attending_before_a_later_span_has_stored_is_caught() {
    assert_caught("same_bits_small", "over pages filled in the same step:", Fault::SpanBySpan);
}

#[test]
fn reading_nan_from_an_old_page_is_caught() {
    let stale = |steps: &[Step], picks: &mut [Pick]| {
        let pages = |step: &Step| step.spans.iter().flat_map(|span| span.new_pages.clone()).collect::<HashSet<_>>();
        let all_poison =
            |step: &Step| step.admissions.iter().any(|new| new.tokens.iter().all(|&id| id == new.tokens[0]));
        if let [.., before, last] = steps
            && all_poison(before)
            && !pages(before).is_disjoint(&pages(last))
        {
            corrupt(picks);
        }
    };
    assert_caught("same_bits_small", "on and beside pages of NaN:", Fault::Picks(stale));
}

#[test]
fn nan_that_goes_unreported_is_caught() {
    let flush = |op: &mut Op| {
        if let Op::Embed { table } = op {
            rewrite(table, |_, value| if value.is_nan() { 0.0 } else { value });
        }
    };
    assert_caught("same_bits_small", "must give a corrupted pick", Fault::Ops(flush));
}

#[test]
fn faults_in_sampling_are_caught() {
    let caught = |check, fault| assert_caught(check, "picks differ", fault);
    caught("sampler_temperature", Fault::Sampling(|sampling| sampling.seed &= 0xffff_ffff));
    caught("sampler_temperature", Fault::Sampling(|sampling| sampling.temperature *= 1.001));
    caught("sampler_greedy", Fault::Sampling(|sampling| sampling.temperature += 1e-4));
    caught("sampler_top_k", Fault::Sampling(|sampling| sampling.top_k += usize::from(sampling.top_k > 0)));
    caught("sampler_top_p", Fault::Sampling(|sampling| sampling.top_p *= 1.001));
    caught("sampler_min_p", Fault::Sampling(|sampling| sampling.min_p *= 0.98));
    caught("sampler_penalties", Fault::Sampling(|sampling| sampling.presence_penalty = 0.0));
    caught("sampler_bias", Fault::Sampling(|sampling| sampling.bias.truncate(512)));
    caught("sampler_min_tokens", Fault::Sampling(|sampling| sampling.min_tokens += 1));
    caught("sampler_scoring", Fault::Sampling(|sampling| sampling.processed_logprobs = false));
    caught("sampler_masks", Fault::Masks(|masks| masks.retain(|mask| !mask.allowed[0].is_empty())));
    caught("sampler_masks", Fault::Masks(|masks| masks.iter_mut().for_each(|mask| mask.allowed[0].resize(32, !0))));
    let forget_generated =
        |step: &mut Step| step.admissions.iter_mut().for_each(|new| new.prompt_len = new.tokens.len());
    caught("sampler_penalties", Fault::Steps(forget_generated));
    caught("sampler_min_tokens", Fault::Steps(forget_generated));
}
