mod adapters;
mod bench;
mod bugs;
mod device;
mod fairness;
mod recurrent;
mod rules;
mod scoring;
mod simulation;
mod transfers;
mod windows;
mod workloads;

use tokmill_program::TokenId;
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::{Batching, Cost, Pick, Sampling};

use crate::{Job, PageScores, Prompt, Scheduler, Speculation};

/// On this device, drafts cost next to nothing.
fn start(
    batching: Batching,
    shape: &device::Shape,
    pages: usize,
    drafter: Option<(Drafter, usize)>,
) -> (Scheduler, device::Device) {
    let cost = |common| Cost { common, experts: 0.0, routed: 0.0, break_even: 1000.0 };
    let speculation =
        drafter.as_ref().map(|(drafter, most)| Speculation::new(*most, cost(1.0), drafter, |_| cost(0.01)));
    let device = device::Device::new(batching, shape, pages, drafter.as_ref().map(|(drafter, _)| drafter));
    let scheduler = Scheduler::new(batching, pages, speculation).with_groups(&shape.groups).with_state(shape.state());
    let scheduler = scheduler.with_whole_embeddings(shape.whole_embeddings);
    (scheduler.with_cost(Cost { break_even: 8.0, ..cost(1.0) }).with_score_cache(1 << 20), device)
}

/// A job for [`device::Device`], which tells tenants apart by `top_k`.
fn job(prompt: &[TokenId], max_tokens: usize, tenant: u8) -> Job {
    Job::new(
        Prompt::new(prompt.into(), &[tenant][..tenant.into()]),
        max_tokens,
        Sampling { top_k: tenant.into(), ..Sampling::default() },
    )
}

/// A prompt's scores, in the form that [`device::solo`] gives.
fn scored_picks(job: &Job, scores: &[PageScores]) -> Vec<Pick> {
    let scores: Vec<_> = scores.iter().flat_map(|page| page.iter().cloned()).collect();
    assert_eq!(scores.len() + 1, job.prompt_len());
    let mut picks = Vec::new();
    for (&token, mut logprobs) in job.prompt.tokens[1..].iter().zip(scores) {
        logprobs.top.truncate(job.sampling.logprobs.unwrap_or(0));
        picks.push(Pick { token, logprobs: Some(logprobs), ..Pick::default() });
    }
    picks
}
