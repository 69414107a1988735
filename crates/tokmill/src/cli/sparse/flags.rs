//! The flags that turn sparse attention on.

use anyhow::{Context, Result};
use clap::Args;
use tokmill_engine::{SparseConfig, SparseSettings};

#[derive(Args)]
#[command(next_help_heading = "Sparse attention")]
pub struct SparseFlags {
    /// Load a built-in policy or a script; --policy is the same. Repeat it for more; the first is the default
    #[arg(long, alias = "policy", value_name = "NAME_OR_FILE")]
    sparse_policy: Vec<String>,
    /// The best-scoring pages to keep, beside the first and last [default: 61, or the policy's budget]
    #[arg(long, value_name = "PAGES")]
    sparse_top_k: Option<usize>,
    /// The oldest pages, which are always kept [default: 1]
    #[arg(long, value_name = "PAGES")]
    sparse_first: Option<usize>,
    /// The newest pages, which are always kept [default: 2]
    #[arg(long, value_name = "PAGES")]
    sparse_last: Option<usize>,
    /// Keep this share of all pages, if that is more [default: 0]
    #[arg(long, value_name = "SHARE")]
    sparse_ratio: Option<f64>,
    /// The layers that read every page, or `none` [default: 0,1]
    #[arg(long, value_name = "LAYERS", value_parser = layers)]
    sparse_dense_layers: Option<Layers>,
}

#[derive(Clone)]
struct Layers(Vec<usize>);

fn layers(text: &str) -> Result<Layers> {
    let listed = text.split(',').map(str::trim).filter(|layer| !layer.is_empty() && text != "none");
    listed.map(str::parse).collect::<Result<_, _>>().map(Layers).context("give numbers such as 0,1, or none")
}

impl SparseFlags {
    pub fn config(self) -> SparseConfig {
        let Self { sparse_top_k: top_k, sparse_first: first, sparse_last: last, sparse_ratio: ratio, .. } = self;
        SparseConfig {
            policies: self.sparse_policy,
            settings: SparseSettings { top_k, first, last, ratio, ..SparseSettings::default() },
            dense_layers: self.sparse_dense_layers.map(|layers| layers.0),
        }
    }
}
