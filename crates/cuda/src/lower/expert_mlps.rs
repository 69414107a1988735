//! Lowers the MLPs of a mixture of experts: from the rows in the experts' queues to their results.

use tokmill_program::shard::{Cut, Spread};
use tokmill_program::{Expert, Op, Program, Value};

use super::activation::OutputActivation;
use super::buffer::{BufferId, Form, Rows};
use super::builder::Builder;
use super::node::ExpertMlp;
use super::parts::{GateAndUp, Linear, Parts, alone};
use super::steps::{ExpertStep, Matmul, MatmulInput, MatmulOutput, SomeExperts, Step};
use crate::abi::ExpertTile;

pub struct Mlps<'p> {
    op: Value,
    /// Those that this rank has, or has pieces of. They are neighbours among all the `queues`, from the `first` on.
    own: Vec<ExpertMlp<'p>>,
    first: usize,
    queues: usize,
    activation: OutputActivation,
    spread: Option<&'p Spread>,
    /// Whether the experts of all ranks have one format, in which a gate and its up are one matrix.
    are_alike: bool,
}

fn mlp_of(expert: &Expert) -> ExpertMlp<'_> {
    let linears: Vec<_> = expert.linears().map(|(weight, bias)| Linear { weight, bias }).collect();
    let [ref gate @ .., up, down] = linears[..] else { unreachable!("an expert has an up and a down") };
    ExpertMlp { first: GateAndUp { gate: gate.first().copied(), up }, down }
}

fn mlps_of(op: &Op) -> (Vec<ExpertMlp<'_>>, OutputActivation) {
    let (Op::Experts { experts, activation, .. } | Op::ShardedExperts { experts, activation, .. }) = op else {
        unreachable!("the op is of experts")
    };
    (experts.iter().map(mlp_of).collect(), (*activation).into())
}

impl<'p> Mlps<'p> {
    pub fn new(program: &'p Program, op: Value, queues: usize) -> Self {
        let (own, activation) = mlps_of(&program[op]);
        let (all, _) = mlps_of(program.shard().map_or(&program[op], |shard| &shard.whole[shard.parts[op.0].of]));
        let schemes = |mlp: &ExpertMlp| [mlp.first.up, mlp.down].map(|linear| linear.weight.format.scheme());
        let are_alike = all.iter().all(|mlp| schemes(mlp) == schemes(&all[0]) && mlp.first.pack_alike());
        let spread = if let Op::ShardedExperts { spread, .. } = &program[op] { Some(spread) } else { None };
        let first = match (spread, program.shard()) {
            (Some(Spread::Experts(owners)), Some(shard)) => owners.piece(shard.rank)[0].start,
            _ => 0,
        };
        Self { op, own, first, queues, activation, spread, are_alike }
    }

    /// Takes a shared expert as the last one. If ranks have the others whole, it runs at once instead, on the `input` of all
    /// tokens, and this returns its results.
    pub fn add_shared(
        &mut self,
        b: &mut Builder,
        value: Value,
        mlp: ExpertMlp<'p>,
        input: MatmulInput,
    ) -> Option<BufferId> {
        let Some(Spread::Experts(owners)) = self.spread else {
            self.own.push(mlp);
            return None;
        };
        let (rows, cut) = (b.rows_of(value), Cut::of_channels(mlp.down.weight.cols, owners.ranks()));
        let widths = [mlp.first.up.weight.rows, cut.width(), mlp.down.weight.rows];
        let [piece, inner, results] = widths.map(|width| b.buffer(Form::Planes, rows, width));
        let activated = MatmulOutput::Planes { to: piece, activation: self.activation };
        let first = self.matmul(b, "gate and up", vec![mlp.first.parts()], input, activated);
        let gather = b.gather_into(inner, piece, &cut);
        let down = self.matmul(b, "down", vec![alone(mlp.down)], unnormed(inner), MatmulOutput::planes(results));
        for step in [Step::Matmul(first), Step::Gather(gather), Step::Matmul(down)] {
            b.push(value, step);
        }
        Some(results)
    }

    pub fn lower(&self, b: &mut Builder, gathered: MatmulInput, results: BufferId) -> Vec<ExpertStep> {
        let queues = b.buffers[results.0].rows;
        let mut inner = b.buffer(Form::Planes, queues, self.own[0].first.up.weight.rows);
        let mut steps = self.first_half(b, gathered, inner);
        if let Some(Spread::Channels(cut)) = self.spread {
            let piece = std::mem::replace(&mut inner, b.buffer(Form::Planes, queues, cut.width()));
            steps.push(ExpertStep::Gather(b.gather_into(inner, piece, cut)));
        }
        let down = self.by_scheme(b, "down", |mlp| alone(mlp.down), unnormed(inner), MatmulOutput::planes(results));
        if let Some(Spread::Experts(_)) = self.spread {
            steps.extend([ExpertStep::Clear(results)].into_iter().chain(down).chain([ExpertStep::AllReduce(results)]));
        } else {
            steps.extend(down);
        }
        steps
    }

    /// From the gathered rows to their activations.
    fn first_half(&self, b: &mut Builder, gathered: MatmulInput, inner: BufferId) -> Vec<ExpertStep> {
        let activation = self.activation;
        if self.are_alike || !activation.is_gated {
            let name = if activation.is_gated { "gate and up" } else { "up" };
            return self.by_scheme(
                b,
                name,
                |mlp| mlp.first.parts(),
                gathered,
                MatmulOutput::Planes { to: inner, activation },
            );
        }
        let ups = b.buffer(Form::Planes, b.buffers[inner.0].rows, b.buffers[inner.0].width);
        let gate = |mlp: &ExpertMlp<'p>| alone(mlp.first.gate.expect("it is gated"));
        let mut steps = self.by_scheme(b, "gate", gate, gathered, MatmulOutput::planes(inner));
        steps.extend(self.by_scheme(b, "up", |mlp| alone(mlp.first.up), gathered, MatmulOutput::planes(ups)));
        steps.push(ExpertStep::ApplyGates { gates: inner, ups, activation });
        steps
    }

    /// Multiplies each expert's rows by one of its matrices, with a matmul for each scheme among those.
    fn by_scheme(
        &self,
        b: &mut Builder,
        name: &'static str,
        matrix: impl Fn(&ExpertMlp<'p>) -> Parts<'p>,
        input: MatmulInput,
        output: MatmulOutput,
    ) -> Vec<ExpertStep> {
        let scheme_of = |mlp: &ExpertMlp<'p>| matrix(mlp)[0].0.weight.format.scheme();
        let mut schemes = Vec::new();
        let mut steps = Vec::new();
        for scheme in self.own.iter().map(scheme_of) {
            if schemes.contains(&scheme) {
                continue;
            }
            schemes.push(scheme);
            let mut copies = Vec::new();
            let mut copy_of = vec![-1.0; self.queues];
            for (expert, mlp) in (self.first..).zip(&self.own).filter(|(_, mlp)| scheme_of(mlp) == scheme) {
                copy_of[expert] = copies.len() as f32;
                copies.push(matrix(mlp));
            }
            let some = (copies.len() < self.queues).then(|| some_experts(b, copy_of, b.buffers[input.planes.0].rows));
            steps.push(ExpertStep::Matmul(self.matmul(b, name, copies, input, output), some));
        }
        steps
    }

    fn matmul(
        &self,
        b: &mut Builder,
        name: &'static str,
        copies: Vec<Parts>,
        input: MatmulInput,
        output: MatmulOutput,
    ) -> Matmul {
        let matrix = b.matrix(self.op, copies);
        Matmul { is_of_expert: true, ..b.matmul(name, input, matrix, output) }
    }
}

fn unnormed(planes: BufferId) -> MatmulInput {
    MatmulInput { planes, norm: None }
}

fn some_experts(b: &mut Builder, copy_of: Vec<f32>, queues: Rows) -> SomeExperts {
    SomeExperts {
        copies: b.placer.vector(copy_of),
        tiles: b.table::<ExpertTile>(queues),
        tile_count: b.buffer_of(Form::Plain, queues, 1, 1),
    }
}
