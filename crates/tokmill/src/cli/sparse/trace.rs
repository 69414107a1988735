//! `tokmill sparse trace`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use tokmill_engine::{Attend, Request, SparseSettings};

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
        let server = setup.load()?;
        let (engine, mut out) = (server.engine(), std::io::stdout().lock());
        let (prompt, info) = (engine.tokenizer().encode(&text, true)?, engine.info());
        writeln!(out, "{}", json!({"prompt_token_ids": prompt}))?;
        for policy in &info.sparse_policies {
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
                let heads = logprobs.kept.unwrap_or_default().heads;
                let layers =
                    info.sparse_layers.iter().zip(heads.chunks(heads.len().div_ceil(info.sparse_layers.len()).max(1)));
                let kept: Vec<_> = layers
                    .flat_map(|(layer, heads)| heads.iter().enumerate().map(move |(index, head)| (layer, index, head)))
                    .map(|(layer, index, head)| json!({"layer": layer, "kv_head": index, "mass": head.mass, "pages": head.pages}))
                    .collect();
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
