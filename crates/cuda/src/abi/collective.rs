//! What the ranks of a model exchange, as plain data.

use std::fmt;

use super::ptr::Ptr;

#[derive(Clone, Copy, Debug)]
pub enum Element {
    Bf16,
    F32,
    U64,
}

#[derive(Clone, Copy)]
pub enum Collective {
    /// `to` gets these bytes of each rank in turn.
    AllGather { from: Ptr<u8>, to: Ptr<u8>, bytes: usize },
    /// Replaces values with their sums over the ranks. They are integers, or zero on all ranks but one, so the order of the
    /// sums changes no bit.
    AllReduce { values: Ptr<u8>, element: Element, count: usize },
}

impl Collective {
    /// What a rank puts in.
    pub fn bytes(&self) -> usize {
        match *self {
            Self::AllGather { bytes, .. } => bytes,
            Self::AllReduce { element: Element::Bf16, count, .. } => 2 * count,
            Self::AllReduce { element: Element::F32, count, .. } => 4 * count,
            Self::AllReduce { element: Element::U64, count, .. } => 8 * count,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = if let Self::AllGather { .. } = self { "all-gather" } else { "all-reduce" };
        write!(f, "{name}={}", self.bytes())
    }
}
