//! Lowers a mixture of experts.

use anyhow::{Result, ensure};
use tokmill_program::{Op, Value, Weight};

use super::buffer::{BufferId, Form, Routing, Rows};
use super::builder::Builder;
use super::expert_mlps::Mlps;
use super::fuse::MOST_CHOICES;
use super::matmuls::{Matmuls, Residual};
use super::node::Mixture;
use super::parts::{Linear, stacked};
use super::steps::{Experts, FoldedNorm, MatmulInput, MatmulOutput, ResidualOutput, Router, Squares, Step};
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
        let (Op::Experts { x, route, .. } | Op::ShardedExperts { x, route, .. }) = &program[op] else {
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
        let routing = Routing { experts: program.width(logits) + extra, top_k: top_k + extra };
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
            planes: b.buffer(Form::Planes, queues, program.width(*x)),
            norm: input.norm.map(|norm| FoldedNorm { squares: Squares { buffer: squares, index: 0 }, ..norm }),
        };
        let results = b.buffer(Form::Planes, queues, program.width(op));
        let mut mlps = Mlps::new(program, op, routing.experts);
        let shared_results = shared.and_then(|shared| mlps.add_shared(b, value, shared.mlp, input));
        let mlp = mlps.lower(b, gathered, results);
        let piece = program.shard().zip(b.cut_of(value)).filter(|_| b.cut_of(op).is_none());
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
            first_channel: piece.map_or(0, |(shard, cut)| cut.piece(shard.rank)[0].start),
            shared_results,
            is_ordered: program.shard().is_some(),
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
}
