//! Lowers a mixture of experts.

use anyhow::{Result, ensure};
use tokmill_program::{Expert, Op, Value, Weight};

use super::activation::OutputActivation;
use super::buffer::{BufferId, Form, Routing, Rows};
use super::builder::Builder;
use super::fuse::MOST_CHOICES;
use super::matmuls::{Matmuls, Residual};
use super::node::{ExpertMlp, Mixture};
use super::parts::{GateAndUp, Linear, alone, stacked};
use super::steps::{
    ExpertStep, Experts, FoldedNorm, MatmulInput, MatmulOutput, ResidualOutput, Router, SomeExperts, Squares, Step,
};
use crate::abi::{Choice, ExpertTile, Ptr};

/// A lane of a warp holds the merit of each.
const MOST_GROUPS: usize = 32;

impl Matmuls {
    pub fn experts(
        &mut self,
        b: &mut Builder,
        value: Value,
        Mixture { op, shared }: Mixture,
        residual: Option<Residual>,
    ) -> Result<()> {
        let program = b.program;
        let Op::Experts { x, route, experts, activation } = &program[op] else {
            unreachable!("the node is of experts")
        };
        let Op::Route { logits, top_k, normalize, ref router } = program[*route] else {
            unreachable!("experts read a route")
        };
        ensure!(top_k <= MOST_CHOICES, "a token goes to {top_k} experts; the cuda platform takes up to {MOST_CHOICES}");
        let groups = router.groups.map_or(1, |groups| groups.count);
        ensure!(
            groups <= MOST_GROUPS,
            "the experts are in {groups} groups; the cuda platform takes up to {MOST_GROUPS}"
        );
        let choices_of = |op: &Op| if let Op::Route { top_k, .. } = op { *top_k } else { 0 };
        let recorded = program.ops()[..route.0].iter().map(choices_of).sum();
        let extra = usize::from(shared.is_some());
        let routing = Routing { experts: experts.len() + extra, top_k: top_k + extra };
        self.experts = self.experts.max(routing.experts);

        let input = b.matmul_input(*x);
        let routers = shared.and_then(|shared| shared.routers);
        let logits = match routers {
            Some(routers) => b.routers(value, input, routers),
            None => b.in_form(logits, Form::Plain),
        };
        let output = match residual {
            Some(residual) => self.add_to(b, value, residual),
            None => ResidualOutput { values: b.result(value, Form::Residual), norm: None },
        };

        let queues = Rows { routing: Some(routing), ..b.rows_of(value) };
        let squares = b.table::<u64>(queues);
        let gathered = MatmulInput {
            planes: b.buffer(Form::Planes, queues, program.width(value)),
            norm: input.norm.map(|norm| FoldedNorm { squares: Squares { buffer: squares, index: 0 }, ..norm }),
        };
        let results = b.buffer(Form::Planes, queues, program.width(value));
        let mlps: Vec<_> = experts.iter().map(mlp_of).chain(shared.map(|shared| shared.mlp)).collect();
        let mlp = b.expert_mlp(value, &mlps, (*activation).into(), gathered, results);
        let mut table = |weight: &Option<Weight>| weight.as_ref().map_or(Ptr::default(), |it| b.placer.table(it));
        let router = Router {
            scoring: router.scoring,
            normalize,
            bias: table(&router.bias),
            groups: router.groups,
            scales: table(&router.scales),
            ranks_by_logits: router.ranks_by_logits(),
        };
        let step = Experts {
            input,
            logits,
            routing,
            has_shared: shared.is_some(),
            shared_is_gated: routers.is_some(),
            router,
            recorded,
            choices: b.table::<Choice>(queues),
            tiles: b.table::<ExpertTile>(queues),
            counts: b.buffer_of(Form::Plain, queues, 2, 1),
            squares,
            adapters: b.settings.adapters.map(|_| b.table::<u32>(queues)),
            gathered: gathered.planes,
            mlp,
            results,
            factor: residual.map_or(1.0, |residual| residual.addend.factor),
            adds: residual.is_some(),
            output,
        };
        b.push(value, Step::Experts(Box::new(step)));
        Ok(())
    }
}

fn mlp_of(expert: &Expert) -> ExpertMlp<'_> {
    let linears: Vec<_> = expert.linears().map(|(weight, bias)| Linear { weight, bias }).collect();
    let [ref gate @ .., up, down] = linears[..] else { unreachable!("an expert has an up and a down") };
    ExpertMlp { first: GateAndUp { gate: gate.first().copied(), up }, down }
}

impl Builder<'_> {
    /// The logits of several routers, each from the start of a plane.
    fn routers(&mut self, value: Value, input: MatmulInput, routers: [Linear; 2]) -> BufferId {
        let matrix = self.placer.bf16(vec![stacked(routers)]);
        let to = self.buffer(Form::Plain, self.rows_of(value), matrix.channels());
        let matmul = self.matmul("router", input, matrix, MatmulOutput::Plain { to, factor: 1.0 });
        self.push(value, Step::Matmul(matmul));
        to
    }

    /// From the gathered rows to their results.
    fn expert_mlp(
        &mut self,
        value: Value,
        experts: &[ExpertMlp],
        activation: OutputActivation,
        gathered: MatmulInput,
        results: BufferId,
    ) -> Vec<ExpertStep> {
        let (queues, width) = (self.buffers[results.0].rows, experts[0].down.weight.cols);
        let inner = self.buffer(Form::Planes, queues, width);
        let activated = MatmulOutput::Planes { to: inner, activation };
        let down_input = MatmulInput { planes: inner, norm: None };
        let schemes = |mlp: &ExpertMlp| [mlp.first.up, mlp.down].map(|linear| linear.weight.format.scheme());
        if experts.iter().all(|mlp| schemes(mlp) == schemes(&experts[0]) && mlp.first.pack_alike()) {
            let (first, down) = experts.iter().map(|mlp| (mlp.first.parts(), alone(mlp.down))).unzip();
            let [first, down] = [first, down].map(|copies| self.matrix(value, copies));
            let matmuls = [
                self.matmul(if activation.is_gated { "gate and up" } else { "up" }, gathered, first, activated),
                self.matmul("down", down_input, down, MatmulOutput::planes(results)),
            ];
            return matmuls.map(|matmul| ExpertStep::Matmul(matmul, None)).into();
        }
        let up: Vec<_> = experts.iter().map(|mlp| mlp.first.up).collect();
        let down: Vec<_> = experts.iter().map(|mlp| mlp.down).collect();
        let mut steps = Vec::new();
        if activation.is_gated {
            let gate: Vec<_> = experts.iter().filter_map(|mlp| mlp.first.gate).collect();
            let ups = self.buffer(Form::Planes, queues, width);
            steps.extend(self.by_scheme("gate", value, &gate, gathered, MatmulOutput::planes(inner)));
            steps.extend(self.by_scheme("up", value, &up, gathered, MatmulOutput::planes(ups)));
            steps.push(ExpertStep::ApplyGates { gates: inner, ups, activation });
        } else {
            steps.extend(self.by_scheme("up", value, &up, gathered, activated));
        }
        steps.extend(self.by_scheme("down", value, &down, down_input, MatmulOutput::planes(results)));
        steps
    }

    /// Multiplies each expert's rows by its weight, with a matmul for each scheme among the weights.
    fn by_scheme(
        &mut self,
        name: &'static str,
        value: Value,
        linears: &[Linear],
        input: MatmulInput,
        output: MatmulOutput,
    ) -> Vec<ExpertStep> {
        let queues = self.buffers[input.planes.0].rows;
        let mut schemes = Vec::new();
        let mut steps = Vec::new();
        for scheme in linears.iter().map(|linear| linear.weight.format.scheme()) {
            if schemes.contains(&scheme) {
                continue;
            }
            schemes.push(scheme);
            let mut copies = Vec::new();
            let mut copy_of = vec![-1.0; linears.len()];
            for (expert, linear) in linears.iter().enumerate().filter(|(_, it)| it.weight.format.scheme() == scheme) {
                copy_of[expert] = copies.len() as f32;
                copies.push(alone(*linear));
            }
            let matrix = self.matrix(value, copies);
            let some = SomeExperts {
                copies: self.placer.vector(copy_of),
                tiles: self.table::<ExpertTile>(queues),
                tile_count: self.buffer_of(Form::Plain, queues, 1, 1),
            };
            steps.push(ExpertStep::Matmul(self.matmul(name, input, matrix, output), Some(some)));
        }
        steps
    }
}
