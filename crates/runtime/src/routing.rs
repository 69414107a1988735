//! The record of the experts that each token went to. It is a field of the token's page in the first cache group, so a
//! cache hit has it too.

use std::ops::Range;

use tokmill_program::{Op, Program, Value};

/// How a program routes a token: `layers` times, each to `top_k` of up to `experts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub layers: usize,
    pub top_k: usize,
    pub experts: usize,
}

impl Routing {
    /// `None` for a model without experts. Also if its routers differ in `top_k`, since the record is a rectangle.
    pub fn of(program: &Program) -> Option<Self> {
        let shape = |op: &Op| if let Op::Route { logits, top_k, .. } = op { Some((*top_k, *logits)) } else { None };
        let routes: Vec<(usize, Value)> = program.ops().iter().filter_map(shape).collect();
        let &(top_k, _) = routes.first()?;
        let experts = routes.iter().map(|&(_, logits)| program.width(logits)).max()?;
        routes.iter().all(|route| route.0 == top_k).then_some(Self { layers: routes.len(), top_k, experts })
    }

    /// The experts of one token.
    pub fn width(&self) -> usize {
        self.layers * self.top_k
    }

    /// The positions whose experts come with the pick at `position`: a reply's first token brings the whole prompt's.
    pub fn reported(prompt_len: usize, position: usize) -> Range<usize> {
        (if position == prompt_len { 0 } else { (position - 1).max(prompt_len) }).min(position)..position
    }
}

#[cfg(test)]
mod tests {
    use tokmill_program::Weight;

    use super::*;

    /// Each router is its `top_k` and its number of experts.
    fn routing(routers: [(usize, usize); 2]) -> Option<Routing> {
        let mut program = Program::default();
        let x = program.push(Op::Embed { table: Weight::from_values("table", [1, 1], [0.0]) });
        for (top_k, experts) in routers {
            let weight = Weight::from_values("router", [experts, 1], vec![0.0; experts]);
            let logits = program.push(Op::Linear { x, weight, bias: None });
            program.push(Op::route(logits, top_k, true));
        }
        Routing::of(&program)
    }

    #[test]
    fn a_record_is_as_wide_as_the_largest_router_and_needs_one_top_k() {
        assert_eq!(routing([(2, 4), (2, 300)]), Some(Routing { layers: 2, top_k: 2, experts: 300 }));
        assert_eq!(routing([(2, 4), (3, 4)]), None);
    }
}
