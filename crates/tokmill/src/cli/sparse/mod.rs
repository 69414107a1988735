//! `tokmill sparse`.

mod chart;
mod eval;
mod flags;
mod haystack;
mod trace;

use std::path::Path;

use anyhow::Result;
use clap::Subcommand;
use tokmill_engine::{Delta, Generation};
use tokmill_policy::{BUILT_IN, Script};

pub use flags::SparseFlags;

#[derive(Subcommand)]
pub enum Sparse {
    /// Measure policies at several budgets, beside dense attention and beside keeping only the newest pages
    Eval(eval::Eval),
    /// Continue a text, and print the pages that each token kept as JSON lines
    Trace(trace::Trace),
    /// Print a built-in policy's script, or list them all
    Show {
        #[arg(value_parser = BUILT_IN.iter().map(|(name, _)| *name).collect::<Vec<_>>())]
        name: Option<String>,
    },
}

impl Sparse {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Eval(eval) => eval.run()?,
            Self::Trace(trace) => trace.run()?,
            Self::Show { name: Some(name) } => print!("{}", Script::find(&name)?.text),
            Self::Show { name: None } => BUILT_IN.iter().for_each(|(name, _)| println!("{name}")),
        }
        Ok(())
    }
}

fn read_text(path: &Path) -> Result<String> {
    Ok(tokmill_text::read_text(path)?.replace("\r\n", "\n"))
}

fn deltas(mut generation: Generation) -> Result<Vec<Delta>> {
    Ok(std::iter::from_fn(|| generation.blocking_next()).collect::<Result<_, _>>()?)
}
