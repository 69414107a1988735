//! Lowers a mixture of experts.

use anyhow::{Result, ensure};
use tokmill_program::{Op, Value, Weight};

use super::buffer::{BufferId, Form, Routing, Rows};
use super::builder::Builder;
use super::fuse::MOST_CHOICES;
use super::matmuls::{Matmuls, Residual};
use super::node::Mixture;
use super::parts::{Linear, alone, interleaved, pack_alike, stacked};
use super::steps::{
    ExpertStep, Experts, FoldedNorm, MatmulInput, MatmulOutput, ResidualOutput, SomeExperts, Squares, Step,
};
use crate::abi::{Choice, ExpertTile, STORE_BF16, SWIGLU};

impl Matmuls {
    pub fn experts(
        &mut self,
        b: &mut Builder,
        value: Value,
        Mixture { op, shared }: Mixture,
        residual: Option<Residual>,
    ) -> Result<()> {
        let program = b.program;
        let Op::Experts { x, route, experts, .. } = &program[op] else { unreachable!("the node is of experts") };
        let Op::Route { logits, top_k, normalize, .. } = program[*route] else { unreachable!("experts read a route") };
        ensure!(top_k <= MOST_CHOICES, "a token goes to {top_k} experts; the cuda platform takes up to {MOST_CHOICES}");
        let choices_of = |op: &Op| if let Op::Route { top_k, .. } = op { *top_k } else { 0 };
        let recorded = program.ops()[..route.0].iter().map(choices_of).sum();
        let extra = usize::from(shared.is_some());
        let routing = Routing { experts: experts.len() + extra, top_k: top_k + extra };
        self.experts = self.experts.max(routing.experts);

        let input = b.matmul_input(*x);
        let logits = match shared {
            Some(shared) => b.routers(value, input, shared.routers),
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
        let weights = experts
            .iter()
            .map(|it| [it.gate.as_ref().expect("SwiGLU has a gate"), &it.up, &it.down])
            .chain(shared.map(|shared| shared.mlp));
        let mlp = b.expert_mlp(value, &Vec::from_iter(weights), gathered, results);
        let step = Experts {
            input,
            logits,
            routing,
            has_shared: shared.is_some(),
            normalize,
            recorded,
            choices: b.table::<Choice>(queues),
            tiles: b.table::<ExpertTile>(queues),
            counts: b.buffer_of(Form::Plain, queues, 2, 1),
            squares,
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

impl Builder<'_> {
    /// The logits of several routers, each from the start of a plane.
    fn routers(&mut self, value: Value, input: MatmulInput, routers: [Linear; 2]) -> BufferId {
        let matrix = self.placer.bf16(vec![stacked(routers)]);
        let to = self.buffer(Form::Plain, self.rows_of(value), matrix.channels());
        let matmul = self.matmul("router", input, matrix, MatmulOutput::Plain { to, factor: 1.0 });
        self.push(value, Step::Matmul(matmul));
        to
    }

    /// From the gathered rows to their results, given each expert's gate, up and down.
    fn expert_mlp(
        &mut self,
        value: Value,
        experts: &[[&Weight; 3]],
        gathered: MatmulInput,
        results: BufferId,
    ) -> Vec<ExpertStep> {
        let queues = self.buffers[results.0].rows;
        let gated = self.buffer(Form::Planes, queues, experts[0][0].rows);
        let down_input = MatmulInput { planes: gated, norm: None };
        let schemes = |mlp: &[&Weight; 3]| mlp.map(|weight| weight.format.scheme());
        if experts.iter().all(|mlp| schemes(mlp) == schemes(&experts[0]) && pack_alike(mlp[0], mlp[1])) {
            let mlps = experts.iter().map(|weights| weights.map(Linear::unbiased));
            let (gate_up, down) = mlps.map(|[gate, up, down]| (interleaved([gate, up]), alone(down))).unzip();
            let [gate_up, down] = [gate_up, down].map(|copies| self.matrix(value, copies));
            let matmuls = [
                self.matmul("gate and up", gathered, gate_up, MatmulOutput::Planes { to: gated, epilogue: SWIGLU }),
                self.matmul("down", down_input, down, MatmulOutput::Planes { to: results, epilogue: STORE_BF16 }),
            ];
            return matmuls.map(|matmul| ExpertStep::Matmul(matmul, None)).into();
        }
        let ups = self.buffer(Form::Planes, queues, experts[0][0].rows);
        let [gate, up, down] = [0, 1, 2].map(|role| Vec::from_iter(experts.iter().map(|mlp| mlp[role])));
        let mut steps = self.by_scheme("gate", value, &gate, gathered, gated);
        steps.extend(self.by_scheme("up", value, &up, gathered, ups));
        steps.push(ExpertStep::ApplyGates { gates: gated, ups });
        steps.extend(self.by_scheme("down", value, &down, down_input, results));
        steps
    }

    /// Multiplies each expert's rows by its weight, with a matmul for each scheme among the weights.
    fn by_scheme(
        &mut self,
        name: &'static str,
        value: Value,
        weights: &[&Weight],
        input: MatmulInput,
        to: BufferId,
    ) -> Vec<ExpertStep> {
        let queues = self.buffers[to.0].rows;
        let mut schemes = Vec::new();
        let mut steps = Vec::new();
        for scheme in weights.iter().map(|weight| weight.format.scheme()) {
            if schemes.contains(&scheme) {
                continue;
            }
            schemes.push(scheme);
            let mut copies = Vec::new();
            let mut copy_of = vec![-1.0; weights.len()];
            for (expert, weight) in weights.iter().enumerate().filter(|(_, it)| it.format.scheme() == scheme) {
                copy_of[expert] = copies.len() as f32;
                copies.push(alone(Linear::unbiased(weight)));
            }
            let matrix = self.matrix(value, copies);
            let some = SomeExperts {
                copies: self.placer.vector(copy_of),
                tiles: self.table::<ExpertTile>(queues),
                tile_count: self.buffer_of(Form::Plain, queues, 1, 1),
            };
            let matmul = self.matmul(name, input, matrix, MatmulOutput::Planes { to, epilogue: STORE_BF16 });
            steps.push(ExpertStep::Matmul(matmul, Some(some)));
        }
        steps
    }
}
