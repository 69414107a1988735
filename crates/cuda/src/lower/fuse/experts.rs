//! The rule that runs a shared expert as one of the routed ones.

use std::mem::discriminant;

use tokmill_program::{Activation, Op, Value, Weight};

use super::Rules;
use crate::lower::node::{Epilogue, ExpertMlp, Mixture, Node, SharedExpert};

/// A lane of a warp holds each of a token's experts.
pub const MOST_CHOICES: usize = 32;

impl<'p> Rules<'p> {
    pub(super) fn shared_expert(&self, value: Value) -> Option<Node<'p>> {
        Some(Node::Experts { mixture: self.mixture(value)?, addend: None })
    }

    /// `Experts`, or their sum with an MLP of the same input and shape. A sigmoid may scale that one.
    pub(super) fn mixture(&self, value: Value) -> Option<Mixture<'p>> {
        let (op, mut added) = match self.program[value] {
            Op::Experts { .. } => return Some(Mixture { op: value, shared: None }),
            Op::Add { a, b } => (self.private(a)?, self.private(b)?),
            _ => return None,
        };
        let Op::Experts { x, route, ref experts, activation } = self.program[op] else { return None };
        let Op::Route { logits, top_k, .. } = self.program[self.private(route)?] else { return None };
        let mut routers = None;
        if let Op::ScaleRows { x: result, by } = self.program[added] {
            let Op::Activate { x: logit, function: Activation::Sigmoid } = self.program[self.private(by)?] else {
                return None;
            };
            let of_input = |value| self.linear(value).filter(|(input, _)| *input == x).map(|(_, linear)| linear);
            (added, routers) = (result, Some([of_input(logits)?, of_input(logit)?]));
        }
        let (inner, down) = self.linear(added)?;
        let Node::Matmul { x: input, epilogue: Epilogue::Bf16(first, own) } = self.node(self.private(inner)?) else {
            return None;
        };
        let format = |weight: &Weight| (discriminant(&weight.format), weight.format.scheme());
        let formats = first.gate.into_iter().chain([first.up, down]).map(|linear| format(linear.weight));
        let fits = (input, own) == (x, activation.into())
            && formats.eq(experts[0].matrices().map(format))
            && first.up.weight.rows == experts[0].up.rows
            && top_k < MOST_CHOICES;
        fits.then_some(Mixture { op, shared: Some(SharedExpert { mlp: ExpertMlp { first, down }, routers }) })
    }
}
