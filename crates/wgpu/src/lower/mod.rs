//! Turns a decoder or an encoder into a [`Plan`], without a GPU.
//!
//! 1. `schedule` divides the live ops into nodes: the matches of the fusion `rules`, runs of row-wise ops, and single ops.
//! 2. Each node becomes launches, in the file for its kind of op. Every result gets a scratch buffer of its own.
//! 3. `scratch` lets the buffers whose lives do not meet be one.

mod attention;
mod builder;
mod cache;
mod experts;
mod graph;
mod group_norm;
mod inputs;
mod matmul;
mod row_kernel;
mod rowwise;
mod rules;
mod sampling;
mod schedule;
mod scratch;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use tokmill_program::{Op, Program};
use tokmill_runtime::{Fusion, Options};

pub use self::builder::Limits;
use self::builder::{Builder, Kind};
use self::rules::Fused;
use self::schedule::Node;
use crate::plan::{Buffer, Capacity, Plan};

pub fn decoder(program: &Program, options: &Options, limits: Limits, pages: usize) -> Result<Plan> {
    let has_logits = matches!(program[program.origin(program.output())], Op::Select { .. });
    ensure!(has_logits, "a decoder's last op must have the rows of its selected tokens");
    let (nodes, head) = schedule::schedule(program, options.fusion)?;

    let caches = options.caches(program);
    let mut builder = Builder::new(program, Kind::Decoder(options, &caches), limits);
    builder.reserve_pool(&caches, pages);
    builder.place(options);
    builder.nodes(&nodes)?;
    builder.plan.forward = std::mem::take(&mut builder.launches);
    builder.sample(&head, options)?;
    builder.plan.sample = std::mem::take(&mut builder.launches);
    scratch::share(&mut builder.plan, &builder.scratch_bytes);
    Ok(builder.plan)
}

pub fn encoder(program: &Program, capacity: &Capacity, fusion: Fusion, limits: Limits) -> Result<Plan> {
    let (nodes, _) = schedule::schedule(program, fusion)?;
    let mut builder = Builder::new(program, Kind::Encoder(capacity), limits);
    builder.nodes(&nodes)?;

    let output = program.output();
    builder.plan.reserve::<f32>(Buffer::Output, capacity.rows(output) * program.width(output));
    builder.pack(output, 1.0, Buffer::Output);
    builder.plan.forward = std::mem::take(&mut builder.launches);
    scratch::share(&mut builder.plan, &builder.scratch_bytes);
    Ok(builder.plan)
}

impl Builder<'_> {
    fn nodes(&mut self, nodes: &[Node]) -> Result<()> {
        for node in nodes {
            match node {
                Node::Embed { value, table } => self.embed(*value, table)?,
                Node::Input(value) => self.input(*value),
                Node::Source(value) => self.source(*value),
                Node::Matmul(value) => self.linears(&[*value])?,
                Node::Conv { value, x, window } => self.conv(*value, *x, *window)?,
                Node::Attention(attention) => self.attention(attention, None)?,
                Node::Route { value, logits, top_k, normalize } => self.route(*value, *logits, *top_k, *normalize)?,
                Node::Experts { value, x, route, experts } => self.experts(*value, *x, *route, experts)?,
                Node::Moments { value, x, groups, eps } => self.moments(*value, *x, *groups, *eps),
                Node::Run(run) => self.run(run, self.rows_of(run.ops[0])),
                Node::Fused(Fused::Stack(values)) => self.linears(values)?,
                Node::Fused(Fused::AddNorm(add_norm)) => self.add_norm(add_norm),
                Node::Fused(Fused::SwiGlu { value, gate, up }) => self.stacked_swiglu(*value, *gate, *up),
                Node::Fused(Fused::RopeAttention(attention, rope)) => self.attention(attention, Some(rope))?,
            }
        }
        Ok(())
    }
}
