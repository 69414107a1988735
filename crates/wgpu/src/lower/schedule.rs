//! Divides a program's live ops into nodes, in the order in which they run.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, bail};
use tokmill_program::{Expert, Kv, Op, Program, Value, Weight, Window};
use tokmill_runtime::Fusion;

use super::graph::{Graph, Layer};
use super::rules::{Fused, Rules};
use crate::kernels::MAX_BUFFERS;

pub enum Node<'p> {
    Embed {
        value: Value,
        table: &'p Weight,
    },
    Input(Value),
    Source(Value),
    Matmul(Value),
    Conv {
        value: Value,
        x: Value,
        window: Window,
    },
    Attention(Layer),
    Route {
        value: Value,
        logits: Value,
        top_k: usize,
        normalize: bool,
    },
    /// All of the op but its sum over a token's experts, which is row-wise.
    Experts {
        value: Value,
        x: Value,
        route: Value,
        experts: &'p [Expert],
    },
    /// The sums of a group norm. The rest of the op is row-wise.
    Moments {
        value: Value,
        x: Value,
        groups: usize,
        eps: f32,
    },
    Run(Run),
    Fused(Fused<'p>),
}

/// Row-wise ops with the same rows and width, which one generated kernel computes.
pub struct Run {
    pub ops: Vec<Value>,
    /// Those of them that are needed outside it, and so are stored.
    pub results: Vec<Value>,
}

/// The ops that make the logits. Their rows are as wide as the vocabulary, so they run for a few picks at a time.
/// An encoder has none.
#[derive(Default)]
pub struct Head {
    /// Without one, the logits are computed for all picks like any other value.
    pub matmul: Option<Value>,
    /// A scale right after the matmul, which that applies itself.
    pub scale: Option<Value>,
    /// The scales and activations after those, such as a soft cap.
    pub runs: Vec<Run>,
}

pub fn schedule(program: &Program, fusion: Fusion) -> Result<(Vec<Node<'_>>, Head)> {
    let graph = Graph::new(program);
    let head = find_head(&graph, fusion);
    let after_matmul = head.runs.iter().flat_map(|run| &run.ops);
    let mut covered: HashSet<Value> = after_matmul.chain(&head.matmul).chain(&head.scale).copied().collect();
    let live = || program.values().filter(|&value| graph.is_live(value));

    // Most rules match the last of their ops, so going backwards finds the largest match first.
    let mut fused = HashMap::new();
    let rules = Rules { graph: &graph, head: head.matmul };
    for value in live().rev() {
        if fusion == Fusion::On
            && !covered.contains(&value)
            && let Some(found) = rules.find(value)
        {
            covered.extend(found.covers);
            fused.insert(value, found.fused);
        }
    }

    let mut nodes = Vec::new();
    for value in live() {
        match program[value] {
            Op::Experts { x, route, ref experts, .. } => nodes.push(Node::Experts { value, x, route, experts }),
            Op::GroupNorm { x, groups, ref affine } => nodes.push(Node::Moments { value, x, groups, eps: affine.eps }),
            _ => {}
        }
        if covered.contains(&value) {
            continue;
        }
        let node = match fused.remove(&value) {
            Some(fused) => Node::Fused(fused),
            None => unfused(&graph, value)?,
        };
        if fusion == Fusion::On
            && let (Some(Node::Run(run)), Node::Run(_)) = (nodes.last_mut(), &node)
            && let Some(longer) = run.extended(&graph, value)
        {
            *run = longer;
        } else {
            nodes.push(node);
        }
    }
    Ok((nodes, head))
}

fn unfused<'p>(graph: &Graph<'p>, value: Value) -> Result<Node<'p>> {
    let op = &graph.program[value];
    Ok(match *op {
        Op::Embed { ref table } => Node::Embed { value, table },
        Op::Input { .. } => Node::Input(value),
        Op::Source { .. } => Node::Source(value),
        Op::Linear { .. } => Node::Matmul(value),
        Op::Conv { x, window, .. } => Node::Conv { value, x, window },
        Op::Attention { q, kv: Kv::Pair { k, v }, shape, .. } => Node::Attention(Layer { value, q, k, v, shape }),
        Op::Route { logits, top_k, normalize, .. } => Node::Route { value, logits, top_k, normalize },
        Op::Norm { .. }
        | Op::LayerNorm { .. }
        | Op::GroupNorm { .. }
        | Op::Rope { .. }
        | Op::Rotate { .. }
        | Op::Positions { .. }
        | Op::SwiGlu { .. }
        | Op::Activate { .. }
        | Op::Add { .. }
        | Op::Mul { .. }
        | Op::Scale { .. }
        | Op::ScaleRows { .. }
        | Op::Modulate { .. }
        | Op::Join { .. }
        | Op::Select { .. }
        | Op::Experts { .. } => Node::Run(Run::new(graph, vec![value])),
        Op::Attention { .. }
        | Op::HeadLinear { .. }
        | Op::Concat { .. }
        | Op::Mamba { .. }
        | Op::Clamp { .. }
        | Op::Gather { .. }
        | Op::Pool { .. }
        | Op::AllGather { .. }
        | Op::AllReduce { .. }
        | Op::ShardedExperts { .. }
        | Op::AddEmbedding { .. }
        | Op::CausalConv { .. }
        | Op::GatedDelta { .. } => {
            bail!("the wgpu platform has no kernel for {}", op.name())
        }
    })
}

fn find_head(graph: &Graph, fusion: Fusion) -> Head {
    let program = graph.program;
    let mut matmul = program.output();
    let mut after = Vec::new();
    while let Op::Scale { x, .. } | Op::Activate { x, .. } = program[matmul] {
        after.insert(0, matmul);
        matmul = x;
    }
    let is_selected = matches!(program[program.origin(matmul)], Op::Select { .. });
    if !is_selected || graph.linear_input(matmul).is_none() {
        return Head::default();
    }
    let mut head = Head { matmul: Some(matmul), ..Head::default() };
    if fusion == Fusion::Off {
        head.runs = after.into_iter().map(|value| Run::new(graph, vec![value])).collect();
        return head;
    }
    if after.first().is_some_and(|&first| matches!(program[first], Op::Scale { .. })) {
        head.scale = Some(after.remove(0));
    }
    if !after.is_empty() {
        head.runs.push(Run::new(graph, after));
    }
    head
}

impl Run {
    fn new(graph: &Graph, ops: Vec<Value>) -> Self {
        let is_needed_outside = |value: &Value| {
            *value == graph.program.output() || graph.users(*value).iter().any(|user| !ops.contains(user))
        };
        Self { results: ops.iter().copied().filter(is_needed_outside).collect(), ops }
    }

    /// The run with one more op, if one kernel can compute that.
    fn extended(&self, graph: &Graph, value: Value) -> Option<Self> {
        let program = graph.program;
        let op = &program[value];
        let first = self.ops[0];
        let has_same_shape =
            program.origin(value) == program.origin(first) && program.width(value) == program.width(first);
        let has_same_norms = norm_width(op).zip(self.norm_width(program)).is_none_or(|(own, others)| own == others);
        // A thread has only its own channels of what the run computes, and these ops need another's.
        let read_across = match *op {
            Op::Rope { .. } | Op::Rotate { .. } | Op::ScaleRows { .. } => op.inputs(),
            Op::Modulate { by, .. } => vec![by],
            _ => Vec::new(),
        };
        let lacks_channels = read_across.iter().any(|input| self.ops.contains(input));

        let longer = Self::new(graph, [&self.ops[..], &[value]].concat());
        (has_same_shape && has_same_norms && !lacks_channels && longer.most_buffers(program) <= MAX_BUFFERS)
            .then_some(longer)
    }

    /// The channels that each of its norms sums over, if it has any.
    pub fn norm_width(&self, program: &Program) -> Option<usize> {
        self.ops.iter().find_map(|&value| norm_width(&program[value]))
    }

    /// Its kernel binds no more than its inputs, its results, its ops' tables, and one buffer of gains and factors.
    fn most_buffers(&self, program: &Program) -> usize {
        let ops = || self.ops.iter().map(|&value| &program[value]);
        let inputs: BTreeSet<Value> = ops().flat_map(Op::inputs).filter(|input| !self.ops.contains(input)).collect();
        let tables = |op: &Op| match op {
            Op::Rope { .. } | Op::Positions { .. } | Op::GroupNorm { .. } => 2,
            Op::Select { .. } | Op::Experts { .. } | Op::Modulate { .. } | Op::Join { .. } => 1,
            _ => 0,
        };
        inputs.len() + self.results.len() + ops().map(tables).sum::<usize>() + 1
    }
}

fn norm_width(op: &Op) -> Option<usize> {
    match op {
        Op::Norm { gain, .. } => Some(gain.cols),
        Op::LayerNorm { affine, .. } => Some(affine.gain.cols),
        _ => None,
    }
}
