//! Sparse attention: a platform keeps the pages that the interpreter keeps, with the same bits by any route.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use tokmill_policy::{BUILT_IN, Script};
use tokmill_program::sparse::Policy;
use tokmill_program::{Attention, PAGE_TOKENS, TokenId};
use tokmill_runtime::sparse::{Budget, Sparse, Sparsity};
use tokmill_runtime::{Interpreter, Logprobs, Options, Platform, Precision, Sampling};

use crate::checks::accuracy::{LARGEST_OVER_MEAN, tolerance};
use crate::driver::scoring::reporting;
use crate::driver::{CONTEXT, Driver, RequestId};
use crate::programs::model::Model;
use crate::programs::texts::texts;

/// What the built-in policies leave out: slices off any grid, channels and runs of tokens after a sum over pages,
/// comparisons, two states, and a budget under which a request turns dense again.
const EVERYTHING: &str = r#"
fn summarize(keys, values) {
    #{ odd: keys.channels(3..40).sum("token", 8), size: values.channels(5..22).abs().max("dim").min("token", 4) }
}
fn state() { #{ a: 1.0, b: -2 } }
fn budget(pages) { if pages % 3 == 0 { pages } else { 4 + pages / 8 } }
fn score(q, page, state) {
    let near = (page.odd - page.odd.mean("page")).dot(q.channels(20..57)) / 16;
    let soft = near.softmax("page").sum("token").mean("head").log();
    let size = page.size.norm("token");
    let least = select(near > 0, near.relu(), 0).min("token").max("head");
    let now = soft + (size / size.max("page")).sigmoid() * 8 + least;
    #{ score: now + state.a / 2 - state.b / 4, a: now, b: state.a }
}"#;

/// Every score is zero or minus zero, so no rounding can excuse another choice of pages.
const TIES: &str = r#"
fn summarize(keys, values) { #{ mean: keys.mean("token") } }
fn score(q, page) { page.mean.sum("dim") * 0 }"#;

/// One whose scores tie, the built-in policies, and one that uses the rest of the language. That needs heads of 57
/// channels or more.
pub fn policies(shape: &Attention) -> Result<Vec<Policy>> {
    let own = |name: &str, text: &str| Ok(Script { name: name.into(), file: name.into(), text: text.into() });
    let built_in = BUILT_IN.iter().map(|(name, _)| Script::find(name));
    let scripts = [own("ties", TIES)].into_iter().chain(built_in).chain([own("everything", EVERYTHING)]);
    scripts.map(|script| script?.trace(shape, CONTEXT)).collect()
}

/// A driver with every policy, and settings for each that keep `top_k` pages beside the ends.
fn start(platform: &dyn Platform, model: Model, dense_layers: &[usize], top_k: usize) -> Result<(Driver, Vec<Sparse>)> {
    let program = model.program();
    let shape = program.attentions().next().context("the model has no attention")?;
    let policies = policies(&shape)?;
    let settings = policies.iter().enumerate().map(|(index, policy)| Sparse {
        policy: index,
        stateful: !policy.states.is_empty(),
        first: 1 + index % 2,
        last: 1 + index % 3,
        budget: policy.budget.clone().map_or(Budget::Formula { top_k, ratio: 0.1 }, Budget::Table),
        report: true,
    });
    let settings = settings.collect();
    let sparsity = Sparsity { policies, dense_layers: dense_layers.into() };
    let options = Options { sparsity, ..model.options() };
    Ok((Driver::new(platform, &program, &options)?, settings))
}

/// A text whose tokens from `prompt_len` on count as generated, and a request that has computed its prompt.
struct Prefilled<'a> {
    text: &'a [TokenId],
    prompt_len: usize,
    owner: RequestId,
}

impl<'a> Prefilled<'a> {
    fn new(driver: &mut Driver, text: &'a [TokenId], prompt_len: usize) -> Result<Self> {
        let owner = driver.add_owner(text);
        for chunk in text[..prompt_len].chunks(1000) {
            driver.step(vec![owner.work(chunk.len(), 0)])?;
        }
        Ok(Self { text, prompt_len, owner })
    }

    /// A request that starts from the prompt's pages, but for the last whole one.
    fn reader(&self, driver: &mut Driver, sparse: Option<&Sparse>) -> RequestId {
        let id = driver.add_replay(self.text, self.prompt_len, Sampling { sparse: sparse.cloned(), ..reporting(0) });
        driver.share(id, self.owner, self.prompt_len / PAGE_TOKENS - 1);
        id
    }
}

/// Runs the requests to their ends, together, in spans of these lengths and round again. Gives each one's reports.
fn run(driver: &mut Driver, ids: &[RequestId], lengths: &[usize]) -> Result<Vec<Vec<Logprobs>>> {
    let mut lengths = lengths.iter().cycle();
    while ids.iter().any(|&id| driver.unscored(id) > 0) {
        let open = ids.iter().filter(|&&id| driver.unscored(id) > 0);
        let spans = open.zip(&mut lengths).map(|(&id, &len)| (id, len.min(driver.unscored(id))));
        driver.step(spans.map(|(id, len)| id.work(len, len)).collect())?;
    }
    let mut reports = HashMap::<_, Vec<_>>::new();
    for seen in driver.finish()? {
        reports.entry(seen.request).or_default().push(seen.logprobs()?.clone());
    }
    for &id in ids.iter() {
        driver.release(id);
    }
    Ok(ids.iter().map(|id| reports.remove(id).unwrap_or_default()).collect())
}

/// Only the last layer is sparse, so a selection that differs at one position does not reach the next.
pub fn matches(platform: &dyn Platform, model: Model, generated: usize) -> Result<String> {
    let text = &texts(&[570 + generated])[0];
    let dense_layers = Vec::from_iter(0..model.attention_layers() - 1);
    let reports = |platform: &dyn Platform| {
        let (mut driver, settings) = start(platform, model, &dense_layers, 3)?;
        let prefilled = Prefilled::new(&mut driver, text, 570)?;
        let ids: Vec<_> = settings.iter().map(|sparse| prefilled.reader(&mut driver, Some(sparse))).collect();
        run(&mut driver, &ids, &[1, 20, 3, 1])
    };
    // Rounding swaps pages whose scores nearly tie. A wrong formula hardly ever gives the same pages.
    let least_share = if model.kv == Precision::Fp8 { 0.4 } else { 0.7 };
    let limit = tolerance(&model) * LARGEST_OVER_MEAN;
    let mut shares = Vec::new();
    for (policy, (got, expected)) in reports(platform)?.into_iter().zip(reports(&Interpreter)?).enumerate() {
        let mut agree = Vec::new();
        for (got, expected) in got.iter().zip(&expected) {
            let [ours, theirs] = [got, expected].map(|report| report.kept.clone().unwrap_or_default().heads);
            let heads: Vec<_> = ours.iter().zip(&theirs).collect();
            let sized = ours.len() == theirs.len() && heads.iter().all(|(a, b)| a.pages.len() == b.pages.len());
            agree.extend(heads.iter().map(|(a, b)| a.pages == b.pages));
            let is_near = (got.logprob - expected.logprob).abs() <= limit
                && heads.iter().all(|(a, b)| (a.mass - b.mass).abs() <= limit / 4.0);
            let differs = heads.iter().any(|(a, b)| a.pages != b.pages);
            ensure!(sized && (is_near || differs), "policy {policy} gave {got:?}, and the interpreter {expected:?}");
        }
        let share = agree.iter().filter(|&&same| same).count() as f32 / agree.len() as f32;
        let least_share = if policy == 0 { 1.0 } else { least_share };
        ensure!(share >= least_share, "policy {policy} keeps the interpreter's pages in {share} of its selections");
        shares.push(share);
    }
    Ok(format!("each policy's share of equal selections: {shares:.2?}"))
}

pub fn same_bits(platform: &dyn Platform, model: Model, prompt_len: usize, top_k: usize) -> Result<String> {
    let text = &texts(&[prompt_len + 40])[0];
    let (mut driver, settings) = start(platform, model, &[], top_k)?;
    let prefilled = Prefilled::new(&mut driver, text, prompt_len)?;
    let covering = Sparse { budget: Budget::Formula { top_k: 0, ratio: 1.0 }, ..settings[0].clone() };
    let kinds: Vec<_> = [None, Some(&covering)].into_iter().chain(settings.iter().map(Some)).collect();
    let mut alone = Vec::new();
    for &kind in &kinds {
        let id = prefilled.reader(&mut driver, kind);
        alone.extend(run(&mut driver, &[id], &[100])?);
    }
    ensure!(alone[0] == alone[1], "a budget that covers every page differs from dense attention");
    let is_dense = |reports: &Vec<Logprobs>| reports.iter().map(|r| r.logprob).eq(alone[0].iter().map(|r| r.logprob));
    ensure!(!alone[2..].iter().any(is_dense), "a policy changed nothing");

    for (route, lengths) in [("token by token", &[1][..]), ("chunked differently", &[7, 1, 1, 18, 2])] {
        let ids: Vec<_> = kinds.iter().map(|&kind| prefilled.reader(&mut driver, kind)).collect();
        for (kind, (got, expected)) in kinds.iter().zip(run(&mut driver, &ids, lengths)?.iter().zip(&alone)) {
            let first = got.iter().zip(expected).find(|(got, expected)| got != expected);
            ensure!(got == expected, "{kind:?} differs in a crowd, {route}: {first:?}");
        }
    }
    // As after a preemption that left nothing in the cache, on the rows and pages of other policies.
    for (sparse, expected) in settings.iter().zip(&alone[2..]).skip(settings.len() - 2) {
        let id = driver.add_replay(text, prompt_len, Sampling { sparse: Some(sparse.clone()), ..reporting(0) });
        ensure!(run(&mut driver, &[id], &[290])?[0].ends_with(expected), "{sparse:?} differs when it is recomputed");
    }
    Ok(format!("{} picks bit-equal", 2 * alone.iter().map(Vec::len).sum::<usize>()))
}
