mod device;
mod rules;
mod simulation;

use tokmill_program::{Sampling, TokenId};

use crate::{Job, Prompt};

/// A job for [`device::Device`], which tells tenants apart by `top_k`.
fn job(prompt: &[TokenId], max_tokens: usize, tenant: u8) -> Job {
    Job {
        prompt: Prompt::new(prompt.into(), &[tenant]),
        forced: Vec::new(),
        max_tokens,
        sampling: Sampling { top_k: tenant.into(), ..Sampling::default() },
        stop_tokens: Vec::new(),
        score_prompt: false,
    }
}
