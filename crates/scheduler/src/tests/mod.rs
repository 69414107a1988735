mod bench;
mod device;
mod recurrent;
mod rules;
mod simulation;
mod transfers;
mod windows;

use tokmill_program::TokenId;
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::{Batching, Cost, Sampling};

use crate::{Job, Prompt, Scheduler, Speculation};

/// On this device, drafts cost next to nothing.
fn start(
    batching: Batching,
    shape: &device::Shape,
    pages: usize,
    drafter: Option<(Drafter, usize)>,
) -> (Scheduler, device::Device) {
    let cost = |common| Cost { common, experts: 0.0, routed: 0.0, break_even: 1000.0 };
    let speculation = drafter.as_ref().map(|(drafter, most)| Speculation {
        most: *most,
        target: cost(1.0),
        model: drafter.model().map(|_| cost(0.01)),
    });
    let device = device::Device::new(batching, shape, pages, drafter.as_ref().map(|(drafter, _)| drafter));
    let scheduler = Scheduler::new(batching, pages, speculation).with_groups(&shape.groups).with_state(shape.state());
    (scheduler.with_whole_embeddings(shape.whole_embeddings), device)
}

/// A job for [`device::Device`], which tells tenants apart by `top_k`.
fn job(prompt: &[TokenId], max_tokens: usize, tenant: u8) -> Job {
    Job::new(
        Prompt::new(prompt.into(), &[tenant][..tenant.into()]),
        max_tokens,
        Sampling { top_k: tenant.into(), ..Sampling::default() },
    )
}
