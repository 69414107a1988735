//! Turns a program into a [`Plan`].
//!
//! Linear ops that share an input become one instruction, and rope angles are computed once a step. Nothing else is
//! fused: on a CPU the other ops are a few percent of a step.

use std::collections::HashMap;

use tokmill_program::{Op, Program, Rope, Value};
use tokmill_runtime::{Options, Precision};

use crate::experts::Experts;
use crate::kv::Layer;
use crate::plan::{Buffer, Instruction, Kernel, Plan};
use crate::rowwise::Rowwise;
use crate::simd::Kernels;
use crate::weights::Weights;

/// The plan still lacks its [slots](Plan::assign_slots).
pub fn lower(program: &Program, options: &Options, kernels: Kernels) -> (Plan, Weights) {
    let find = |name| program.ops().iter().position(|op| op.name() == name).map(Value);
    let mut plan = Plan {
        logits: program.output().0,
        routing: options.routing(program),
        source_len: program.source_len(),
        text_start: program.text_start(),
        source: find("source"),
        select: find("select"),
        ..Plan::default()
    };
    for value in (0..program.ops().len()).map(Value) {
        plan.buffers.push(Buffer { width: program.width(value), origin: program.origin(value), rows_each: 1, slot: 0 });
    }
    let (mut weights, exempt) = (Weights::new(kernels), deciders(program, options.weights));
    let mut linears = HashMap::<Value, usize>::new();
    let mut turns = Vec::<(&Rope, usize)>::new();
    for (index, op) in program.ops().iter().enumerate() {
        let mut inputs: Vec<usize> = op.inputs().iter().map(|x| x.0).collect();
        let mut outputs = vec![index];
        let earlier = |plan: &Plan| plan.instructions.iter().filter(|earlier| earlier.name == op.name()).count();
        let kernel = match op {
            Op::Embed { table } => {
                Kernel::Embed(if options.updatable { table.detached() } else { table.clone() }, options.embeddings)
            }
            Op::Norm { gain, eps, .. } => Kernel::Rowwise(Rowwise::Norm { gain: gain.row(0), eps: *eps }),
            Op::Linear { x, weight, bias } => {
                let weight = weights
                    .place(weight, if exempt.contains(&Value(index)) { Precision::Auto } else { options.weights });
                let linear = (weight, bias.as_ref().map(|bias| bias.row(0)));
                let shared = *linears.entry(*x).or_insert(plan.instructions.len());
                if let Some(Instruction { kernel: Kernel::Linear(all), outputs, .. }) =
                    plan.instructions.get_mut(shared)
                {
                    all.push(linear);
                    outputs.push(index);
                    continue;
                }
                Kernel::Linear(vec![linear])
            }
            Op::Rope { rope, .. } => {
                let known = turns.iter().find(|(known, _)| *known == &**rope).map(|(_, buffer)| *buffer);
                inputs.push(known.unwrap_or_else(|| {
                    let buffer = plan.add(Buffer { width: 2 * rope.frequencies.len(), ..plan.buffers[index] });
                    let kernel = Kernel::Turns(rope.clone());
                    plan.instructions.push(Instruction { name: "rope", kernel, inputs: vec![], outputs: vec![buffer] });
                    turns.push((rope, buffer));
                    buffer
                }));
                Kernel::Rowwise(Rowwise::Rope)
            }
            Op::Attention { shape, .. } => {
                plan.layers.push(Layer::new(*shape, options.kv));
                Kernel::Attention(plan.layers.len() - 1)
            }
            Op::SwiGlu { .. } => Kernel::Rowwise(Rowwise::SwiGlu),
            Op::Add { .. } => Kernel::Rowwise(Rowwise::Add),
            Op::Scale { factor, .. } => Kernel::Rowwise(Rowwise::Scale(*factor)),
            Op::Route { normalize, .. } => Kernel::Rowwise(Rowwise::Route { normalize: *normalize }),
            Op::Experts { x, route, experts } => {
                let matrices =
                    experts.iter().map(|e| [&e.gate, &e.up, &e.down].map(|w| weights.place(w, options.weights)));
                let hidden = experts.iter().map(|expert| expert.gate.rows).max().unwrap_or(1);
                let experts = Experts { matrices: matrices.collect(), hidden };
                let each_choice = Buffer { rows_each: program.width(*route) / 2, ..plan.buffers[index] };
                outputs
                    .extend(experts.scratch(program.width(*x)).map(|width| plan.add(Buffer { width, ..each_choice })));
                Kernel::Experts(experts, earlier(&plan))
            }
            Op::Select { .. } => Kernel::Select,
            Op::Input { .. } => Kernel::Input(earlier(&plan)),
            Op::Source { .. } => Kernel::Source,
            Op::Positions { table, .. } => Kernel::Positions(table.clone()),
            Op::LayerNorm { affine, .. } => Kernel::Rowwise(Rowwise::LayerNorm(affine.into())),
            Op::GroupNorm { groups, affine, .. } => Kernel::GroupNorm(*groups, affine.into()),
            Op::Activate { function, .. } => Kernel::Rowwise(Rowwise::Activate(*function)),
            Op::Modulate { .. } => Kernel::Mul,
            Op::Rotate { .. } => Kernel::Rowwise(Rowwise::Rope),
            Op::Join { .. } => Kernel::Join,
            Op::Conv { weight, bias, window, .. } => {
                Kernel::Conv([(weights.place(weight, options.weights), bias.as_ref().map(|bias| bias.row(0)))], *window)
            }
            Op::Mul { .. } => Kernel::Rowwise(Rowwise::Mul),
        };
        plan.instructions.push(Instruction { name: op.name(), kernel, inputs, outputs });
    }
    (plan, weights)
}

pub fn lower_decoder(program: &Program, options: &Options, kernels: Kernels) -> (Plan, Weights) {
    let ((mut plan, weights), most) = (lower(program, options, kernels), options.batching);
    plan.assign_slots(plan.step_rows(most.step_tokens, most.picks, most.step_tokens));
    (plan, weights)
}

/// The ops that are not quantised, since rounding there changes decisions directly: those behind each choice of experts,
/// and in FP8, which is the coarser, the one behind the logits.
fn deciders(program: &Program, precision: Precision) -> Vec<Value> {
    let routers = program.ops().iter().filter(|op| matches!(op, Op::Route { .. })).flat_map(Op::inputs);
    let unscaled = |value: Value| if let Op::Scale { x, .. } = program[value] { x } else { value };
    routers.chain((precision == Precision::Fp8).then(|| program.output())).map(unscaled).collect()
}
