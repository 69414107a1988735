//! Lists the launches of a mixture of experts.

use tokmill_program::{ExpertGroups, Scoring};

use super::matmul::Queued;
use super::pass::{Batch, Pass};
use super::tiling::MatmulShape;
use crate::abi::*;
use crate::lower::steps::{ExpertStep, Experts, Matmul};
use crate::lower::{BufferId, PLANE_CHANNELS};

/// Where a layer records its tokens' experts.
#[derive(Clone, Copy, Default)]
pub struct RouteRecord {
    pub tokens: Ptr<Token>,
    /// `[slot][layer][rank]`, or null.
    pub experts: Ptr<u16>,
    /// How many a slot has.
    pub width: usize,
}

fn variant(step: &Experts) -> Variant {
    let shared = usize::from(step.has_shared);
    let groups = step.router.groups.unwrap_or(ExpertGroups { count: 1, kept: 1 });
    let of_gates = |part: &ExpertStep| match part {
        ExpertStep::ApplyGates { activation, .. } => Some(activation.function as usize),
        _ => None,
    };
    let constants = [
        ("EXPERTS", step.routing.experts - shared),
        ("TOP_K", step.routing.top_k - shared),
        ("SHARED", shared),
        ("SIGMOID_SCORES", (step.router.scoring == Scoring::Sigmoid).into()),
        ("BY_LOGITS", step.router.ranks_by_logits.into()),
        ("GROUPS", groups.count),
        ("KEPT_GROUPS", groups.kept),
        ("ACTIVATION", step.mlp.iter().find_map(of_gates).unwrap_or(0)),
    ];
    Variant::with("experts.cu", constants.map(|(name, value)| (name, value as u32)).into())
}

/// The start of a shared expert's first matrix, if that is on the device.
fn shared_weights(step: &Experts) -> Option<(Ptr<u8>, u32)> {
    let ExpertStep::Matmul(Matmul { matrix, .. }, None) = &step.mlp[0] else { return None };
    let start = matrix.values.data.at((step.routing.experts - 1) * matrix.bytes());
    (step.has_shared && !matrix.is_offloaded).then_some((start, matrix.bytes().min(PREFETCH_BYTES as usize) as u32))
}

impl<B: Batch> Pass<'_, B> {
    pub fn experts(&mut self, step: &Experts, record: RouteRecord) {
        let plan = self.plan;
        let origin = plan[step.logits].rows.origin;
        let (tokens, live) = (self.batch.rows(origin), self.batch.live(origin));
        let variant = variant(step);
        let queues = Queues { lengths: plan.queue_lengths, choices: plan[step.choices].ptr() };
        let counts = plan[step.counts].ptr();
        let padded = |buffer: BufferId| plan[buffer].width.next_multiple_of(PLANE_CHANNELS) as u32;

        let route = RouteArgs {
            stamp: self.stamp(),
            live,
            logits: plan[step.logits].ptr(),
            logits_stride: plan[step.logits].width as u32,
            normalize: step.router.normalize.into(),
            bias: step.router.bias,
            scales: step.router.scales,
            shared_is_gated: step.shared_is_gated.into(),
            queues,
            tokens: record.tokens,
            record: if record.experts.is_null() { record.experts } else { record.experts.at(step.recorded) },
            record_width: record.width as u32,
        };
        let tile_m = |part: &ExpertStep| {
            let ExpertStep::Matmul(Matmul { matrix, .. }, _) = part else { return None };
            Some(MatmulShape::new(matrix, STORE_BF16, tokens, Some(step.routing)).routed_tile_m(plan.target))
        };
        let tile_rows = step.mlp.iter().filter_map(tile_m).min().expect("experts have matmuls");
        let choices = tokens * step.routing.top_k;
        let queued = Queued {
            tiles: plan[step.tiles].ptr(),
            tile_count: counts,
            row_count: counts.at(1),
            most_tiles: choices.min(step.routing.experts + choices / tile_rows as usize),
            adapters: step.adapters.map_or(Ptr::default(), |adapters| plan[adapters].ptr()),
            are_new: true,
        };
        let gather = GatherArgs {
            stamp: self.stamp(),
            live,
            queues,
            from: self.normed(step.input),
            to: Normed { values: self.planes(step.gathered), squares: plan[step.squares].ptr() },
            from_adapters: self.batch.adapters(origin),
            to_adapters: queued.adapters,
            width: padded(step.gathered),
            tile_rows,
            tiles: queued.tiles,
            tile_count: queued.tile_count,
            row_count: queued.row_count,
        };
        if tokens <= FEW_TOKENS as usize {
            let (shared, shared_bytes) = shared_weights(step).filter(|_| plan.target.hopper).unwrap_or_default();
            let blocks = tokens + if shared_bytes > 0 { PREFETCH_BLOCKS as usize } else { 0 };
            let args = DispatchArgs { route, gather, shared, shared_bytes };
            self.push(Launch::new(variant.clone(), "dispatch", blocks, 32 * FEW_TOKENS, args));
        } else {
            self.push(Launch::new(variant.clone(), "route", tokens.div_ceil(4), 128, route));
            if step.is_ordered {
                let args = OrderArgs { stamp: self.stamp(), live, queues };
                self.push(Launch::new(variant.clone(), "order", step.routing.experts, 1024, args));
            }
            self.push(Launch::new(
                variant.clone(),
                "gather",
                tokens,
                256,
                GatherArgs { stamp: self.stamp(), ..gather },
            ));
        }
        for (index, part) in step.mlp.iter().enumerate() {
            self.expert_step(part, Queued { are_new: index == 0, ..queued }, &variant);
        }
        let width = padded(step.output.values);
        let args = CombineArgs {
            stamp: self.stamp(),
            live,
            queues,
            from: self.planes(step.results),
            first: step.first_channel as u32,
            channels: plan[step.output.values].width as u32,
            shared: step.shared_results.map_or(Planes::default(), |shared| self.planes(shared)),
            width,
            factor: step.factor,
            adds: step.adds.into(),
            residual: self.residual(step.output),
        };
        let launch = Launch::new(variant, "combine", 0, 32 * tokens.min(8) as u32, args);
        self.push(Launch { grid: [tokens.div_ceil(8) as u32, width.div_ceil(128)], ..launch });
    }

    fn expert_step(&mut self, step: &ExpertStep, all: Queued, variant: &Variant) {
        let plan = self.plan;
        match *step {
            ExpertStep::Matmul(ref matmul, None) => self.queued_matmul(matmul, Some(all)),
            ExpertStep::Matmul(ref matmul, Some(some)) => {
                let own = Queued { tiles: plan[some.tiles].ptr(), tile_count: plan[some.tile_count].ptr(), ..all };
                let args = ChooseTilesArgs {
                    stamp: self.stamp(),
                    from: all.tiles,
                    from_count: all.tile_count,
                    copies: some.copies,
                    to: own.tiles,
                    to_count: own.tile_count,
                };
                self.push(Launch::new(variant.clone(), "choose_tiles", 1, 32, args));
                let next = self.launches.len();
                self.queued_matmul(matmul, Some(own));
                // A matmul reads its tiles before the kernel in front of it has ended.
                if let Some(launch) = self.launches.get_mut(next) {
                    launch.waits = true;
                }
            }
            ExpertStep::Gather(ref gather) => self.gather(gather),
            ExpertStep::Clear(results) => self.clear(results),
            ExpertStep::AllReduce(results) => self.all_reduce(results),
            ExpertStep::ApplyGates { gates, ups, activation } => {
                let width = plan[gates].width.next_multiple_of(PLANE_CHANNELS) as u32;
                let args = ApplyGatesArgs {
                    stamp: self.stamp(),
                    gates: self.planes(gates),
                    ups: self.planes(ups),
                    width,
                    clamp: activation.clamp,
                };
                self.push(Launch::new(variant.clone(), "apply_gates", self.rows(gates), 256, args));
            }
        }
    }
}
