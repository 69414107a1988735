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
        let (text, mut setup) = (super::read_text(&self.text)?, self.model.setup().in_process());
        ensure!(!setup.engine.sparse.policies.is_empty(), "there is nothing to trace; add --policy");
        setup.engine.max_num_seqs.get_or_insert(1);
        let model = setup.load()?;
        let (engine, mut out) = (model.engine(), std::io::stdout().lock());
        let (prompt, info) = (engine.tokenizer().encode(&text, true)?, engine.info());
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
                let kept = describe(logprobs.kept.unwrap_or_default(), &info.sparse_layers);
                let (token, text, logprob) = (delta.token, delta.text, logprobs.logprob);
                writeln!(
                    out,
                    "{}",
                    json!({"policy": policy, "token_id": token, "text": text, "logprob": logprob, "kept": kept})
                )?;
            }
        }
        Ok(())
    }
}

fn describe(kept: Kept, layers: &[usize]) -> Vec<Value> {
    let heads = kept.heads.len() / layers.len();
    let describe = |(index, head): (usize, KeptByHead)| json!({"layer": layers[index / heads], "kv_head": index % heads, "mass": head.mass, "pages": head.pages});
    kept.heads.into_iter().enumerate().map(describe).collect()
}
