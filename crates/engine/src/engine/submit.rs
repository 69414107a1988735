//! Turns a request into work for the step loop, on the caller's thread.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokmill_program::TokenId;
use tokmill_runtime::Sampling;
use tokmill_runtime::sampler::noise_key;
use tokmill_runtime::sparse::Sparse;
use tokmill_scheduler::Job;
use tokmill_text::Detokenizer;

use super::generation::Generation;
use super::handle::{Engine, Inner};
use super::replicas::Replica;
use crate::error::Error;
use crate::guided::Guide;
use crate::memory::SHARED;
use crate::request::{Prompt, Request};
use crate::settings::Policy;
use crate::state::Mailbox;
use crate::step_loop::Submission;
use crate::transfer::{Lease, Prefill};

impl Engine {
    /// Checks a request and queues it, without waiting. Its grammar is checked later: see [`Generation::accepted`].
    pub fn submit(&self, mut request: Request) -> Result<Generation, Error> {
        let prompt = Prompt { tokens: take(&mut request.prompt), prefill: take(&mut request.prefill) };
        Ok(self.submit_all(request, vec![prompt])?.remove(0))
    }

    /// [`Self::submit`] with each of `prompts` in place of the request's own. They share what is built from its other
    /// fields, such as the compiled grammar, so a large field costs its memory once.
    pub fn submit_all(&self, request: Request, prompts: Vec<Prompt>) -> Result<Vec<Generation>, Error> {
        let Inner { replicas, requests, config, info, tokenizer, .. } = &*self.0;
        let arrived = Instant::now();
        request.check_all(prompts.iter().map(|prompt| &prompt.tokens[..]), info)?;
        let sparse = config.sparse.resolve(&self.0.sparsity, &request.attend)?;
        let guide = request.is_guided().then(|| Guide::new(&request, info, tokenizer)).transpose()?;
        let detokenizer = Arc::new(Detokenizer::new(tokenizer.clone(), &[], &request.text));
        let salt = request.tenant.salt(request.cache_salt.as_deref());
        let max_unread_bytes = config.max_unread_bytes / prompts.len().max(1);
        let max_open = info.max_num_seqs.saturating_add(config.max_waiting);

        let mut submissions: Vec<Vec<Submission>> = replicas.iter().map(|_| Vec::new()).collect();
        let mut generations = Vec::new();
        for Prompt { tokens, prefill } in prompts {
            let mailbox = Arc::new(Mailbox::new(max_unread_bytes, &SHARED));
            let number = requests.fetch_add(1, Relaxed) + 1;
            let tokens = Arc::<[_]>::from(tokens);
            let mut job = self.job(&request, number, &tokens, &salt, sparse.clone());
            let replica = replicas.choose(&job.prompt, max_open)?;
            let Replica { step_loop, peering } = &replicas[replica];
            let ticket = step_loop.shared.open(number, request.id.clone(), &mailbox, request.n, max_open)?;
            let mut source = None;
            let mut lease = None;
            match (prefill, peering) {
                (Prefill::Here, _) | (_, None) => {}
                (Prefill::ForAnother, Some(link)) => lease = Some(Lease { request: number, link: link.clone() }),
                (Prefill::Elsewhere(sender), Some(_)) => source = Some(sender),
            }
            job.lends = lease.is_some();
            job.is_remote = source.is_some();
            submissions[replica].push(Submission {
                source,
                ticket,
                hold: request.hold.clone(),
                job: Arc::new(job),
                priority: if config.policy == Policy::Priority { request.priority } else { 0 },
                n: request.n,
                prompt_len: tokens.len(),
                prefix_caching: config.prefix_caching,
                guides: guide.clone().map_or(Vec::new(), |guide| vec![guide; request.n]),
                arrived,
            });
            let mut generation = Generation::new(
                self.clone(),
                (replica, number),
                mailbox,
                tokens,
                &request,
                detokenizer.clone(),
                arrived,
            );
            generation.lease = lease;
            generations.push(generation);
        }
        for (replica, own) in replicas.iter().zip(submissions).filter(|(_, own)| !own.is_empty()) {
            replica.step_loop.submit(own, request.grammar.clone());
        }
        Ok(generations)
    }

    /// What the scheduler needs of one prompt of a request. This hashes the prompt.
    fn job(&self, request: &Request, number: u64, tokens: &Arc<[TokenId]>, salt: &str, sparse: Option<Sparse>) -> Job {
        let Inner { config, info, seed, .. } = &*self.0;
        // A salt of its own keeps a request from others' pages, and still lets its choices share the prompt.
        let salt = if config.prefix_caching { salt } else { &format!("request {number}") };
        let adapter = request.adapter.as_ref().or_else(|| self.adapters()?.default()).cloned();
        let digest = adapter.as_ref().map_or(&[][..], |adapter| &adapter.weights.digest);
        let salt = [salt.as_bytes(), digest].concat();
        let embeddings = request.embeddings.clone();
        let mut prompt = tokmill_scheduler::Prompt::with_embeddings(tokens.clone(), &salt, embeddings);
        if config.prefix_caching && request.cache_salt.is_none() {
            prompt = prompt.announced();
        }
        let sampling = request.sampling(info, noise_key(*seed, number as usize), config.processed_logprobs);
        let max_tokens = request.max_tokens.unwrap_or(usize::MAX).min(info.max_model_len - tokens.len());
        Job {
            forced: request.forced.iter().copied().take(max_tokens).collect(),
            stop_tokens: request.stops_and(if request.ignore_eos { &[] } else { &info.eos }),
            score_prompt: request.prompt_logprobs.is_some(),
            adapter,
            ..Job::new(prompt, max_tokens, Sampling { sparse, ..sampling })
        }
    }
}
