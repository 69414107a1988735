//! `tokmill sparse trace`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use tokmill_engine::{Attend, Request, SparseSettings};
use tokmill_runtime::sparse::{Kept, KeptByHead};

use crate::cli::flags::ModelFlags;

#[derive(Args)]
pub struct Trace {
    /// A UTF-8 file to continue, greedily
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    #[arg(long, value_name = "N", default_value = "16")]
    max_tokens: usize,
    #[command(flatten)]
    model: ModelFlags,
}

impl Trace {
    pub fn run(self) -> Result<()> {
        let text = super::read_text(&self.text)?;
        let mut setup = self.model.setup().in_process();
        ensure!(!setup.engine.sparse.policies.is_empty(), "there is nothing to trace; add --policy");
        setup.engine.max_num_seqs.get_or_insert(1);
        let model = setup.load()?;
        let engine = model.engine();
        let mut out = std::io::stdout().lock();
        let prompt = engine.tokenizer().encode(&text, true)?;
        writeln!(out, "{}", json!({"prompt_token_ids": prompt}))?;
        for policy in engine.policies().iter().map(|policy| &policy.name) {
            let settings = SparseSettings { policy: Some(policy.clone()), report: true, ..SparseSettings::default() };
            let request = Request {
                prompt: prompt.clone(),
                max_tokens: Some(self.max_tokens),
                temperature: 0.0,
                ignore_eos: true,
                logprobs: Some(0),
                attend: Attend::Sparsely(settings),
                ..Request::default()
            };
            for delta in super::deltas(engine.submit(request)?)? {
                let Some(logprobs) = delta.logprobs else { continue };
                let line = json!({
                    "policy": policy,
                    "token_id": delta.token,
                    "text": delta.text,
                    "logprob": logprobs.logprob,
                    "kept": describe(logprobs.kept.unwrap_or_default(), &engine.info().sparse_layers),
                });
                writeln!(out, "{line}")?;
            }
        }
        Ok(())
    }
}

fn describe(kept: Kept, layers: &[usize]) -> Vec<Value> {
    let heads = kept.heads.len() / layers.len();
    let mut described = Vec::new();
    for (index, KeptByHead { mass, pages, .. }) in kept.heads.into_iter().enumerate() {
        described.push(json!({"layer": layers[index / heads], "kv_head": index % heads, "mass": mass, "pages": pages}));
    }
    described
}
