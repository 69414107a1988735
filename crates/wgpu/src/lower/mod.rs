//! Turns a decoder into a [`Plan`], without a GPU.
//!
//! 1. `schedule` divides the live ops into nodes: the matches of the fusion `rules`, runs of row-wise ops, and single ops.
//! 2. Each node becomes launches, in the file for its kind of op. Every result gets a scratch buffer of its own.
//! 3. `scratch` lets the buffers whose lives do not meet be one.

mod attention;
mod builder;
mod experts;
mod graph;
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
use tokmill_runtime::Options;

use self::builder::Builder;
pub use self::builder::Limits;
use self::rules::Fused;
use self::schedule::Node;
use crate::plan::Plan;

pub fn lower(program: &Program, options: &Options, limits: Limits, pages: usize) -> Result<Plan> {
    let has_logits = matches!(program[program.origin(program.output())], Op::Select { .. });
    ensure!(has_logits, "a decoder's last op must have the rows of its selected tokens");
    let (nodes, head) = schedule::schedule(program, options.fusion)?;

    let mut builder = Builder::new(program, options, limits, pages);
    builder.reserve_pool();
    builder.place();
    for node in &nodes {
        match node {
            Node::Embed { value, table } => builder.embed(*value, table)?,
            Node::Matmul(value) => builder.linears(&[*value])?,
            Node::Attention(attention) => builder.attention(attention, None)?,
            Node::Route { value, logits, top_k, normalize } => builder.route(*value, *logits, *top_k, *normalize)?,
            Node::Experts { value, x, route, experts } => builder.experts(*value, *x, *route, experts)?,
            Node::Run(run) => builder.run(run, builder.rows_of(run.ops[0])),
            Node::Fused(Fused::Stack(values)) => builder.linears(values)?,
            Node::Fused(Fused::AddNorm(add_norm)) => builder.add_norm(add_norm),
            Node::Fused(Fused::SwiGlu { value, gate, up }) => builder.stacked_swiglu(*value, *gate, *up),
            Node::Fused(Fused::RopeAttention(attention, rope)) => builder.attention(attention, Some(rope))?,
        }
    }
    builder.plan.forward = std::mem::take(&mut builder.launches);
    builder.sample(&head)?;
    builder.plan.sample = std::mem::take(&mut builder.launches);
    scratch::share(&mut builder.plan, &builder.scratch_bytes);
    Ok(builder.plan)
}
