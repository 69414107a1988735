//! A launch as plain data: its kernel, its arguments, and how its workgroups follow from a step's size.

use std::fmt;
use std::ops::RangeInclusive;

use tokmill_program::Value;

use super::buffer::Buffer;
use crate::kernels::abi::Size;
use crate::kernels::{Arg, Args, Constants, Kernel};

pub struct Launch {
    /// What a profile calls it.
    pub name: &'static str,
    pub kernel: Kernel,
    /// Each set of these is compiled anew, so what differs between layers is in `args`.
    pub constants: Constants,
    pub args: Args,
    /// In the order of its bindings.
    pub buffers: Vec<Buffer>,
    pub grid: Grid,
}

/// What a value has a row for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rows {
    Tokens,
    Picks,
    /// Each of a token's experts, of which it has this many.
    Choices(usize),
    /// The picks whose logits are held at one time.
    Round {
        first: usize,
        most: usize,
    },
    /// Each row of this origin, which is a source or a value of an encoder.
    Of(Value),
    /// Each expert of those rows.
    ChoicesOf(Value, usize),
}

impl Rows {
    pub fn count(self, size: &Size) -> usize {
        match self {
            Self::Tokens | Self::Of(_) => size.tokens as usize,
            Self::Picks => size.picks as usize,
            Self::Choices(top_k) | Self::ChoicesOf(_, top_k) => size.tokens as usize * top_k,
            Self::Round { first, most } => (size.picks as usize).saturating_sub(first).min(most),
        }
    }

    /// The first of them among all picks, if they are a round.
    pub fn first(self) -> usize {
        if let Self::Round { first, .. } = self { first } else { 0 }
    }

    /// 0 unless the rows are choices.
    pub fn top_k(self) -> usize {
        if let Self::Choices(top_k) | Self::ChoicesOf(_, top_k) = self { top_k } else { 0 }
    }

    /// A row for each of their experts.
    pub fn choices(self, top_k: usize) -> Self {
        self.origin().map_or(Self::Choices(top_k), |origin| Self::ChoicesOf(origin, top_k))
    }

    /// If they have one, their launches see its rows in place of a step's tokens.
    pub fn origin(self) -> Option<Value> {
        if let Self::Of(origin) | Self::ChoicesOf(origin, _) = self { Some(origin) } else { None }
    }
}

/// A matmul's rows, in groups that share an expert. A dense layer has one expert.
#[derive(Clone, Debug)]
pub struct Groups {
    pub rows: Rows,
    pub experts: usize,
    pub group_rows: usize,
    /// A step with another number of rows for each expert has none of these groups.
    pub serves: RangeInclusive<usize>,
}

impl Groups {
    /// The most that a step's rows can make, whichever experts they choose.
    fn count(&self, size: &Size) -> usize {
        let rows = self.rows.count(size);
        if !self.serves.contains(&rows.div_ceil(self.experts)) {
            0
        } else if self.experts == 1 || self.group_rows == 1 {
            rows.div_ceil(self.group_rows)
        } else {
            rows / self.group_rows + rows.min(self.experts)
        }
    }
}

/// A launch's workgroups. A step that gives it none does without it.
#[derive(Clone, Debug)]
pub enum Grid {
    /// One for each span.
    Spans,
    /// This many for each of an encoder's items.
    Items(usize),
    /// This many for each row.
    Rows(Rows, usize),
    /// This many for each group.
    Groups(Groups, usize),
    /// One, if there are any groups.
    AnyGroups(Groups),
    /// One for each tile and KV head, if the step's tiles have this many queries. A split step has that for each block.
    Tiles { tiling: usize, queries: usize, kv_heads: usize },
    /// This many for each token, if the step is split.
    Split { tiling: usize, each: usize },
}

impl Grid {
    /// Which of the plan's tilings fills in the size that it takes.
    pub fn tiling(&self) -> Option<usize> {
        if let Self::Tiles { tiling, .. } | Self::Split { tiling, .. } = *self { Some(tiling) } else { None }
    }

    /// The [`Rows::origin`] of the rows that it has workgroups for.
    pub fn origin(&self) -> Option<Value> {
        match self {
            Self::Rows(rows, _) | Self::Groups(Groups { rows, .. }, _) | Self::AnyGroups(Groups { rows, .. }) => {
                rows.origin()
            }
            Self::Spans | Self::Items(_) | Self::Tiles { .. } | Self::Split { .. } => None,
        }
    }

    pub fn workgroups(&self, size: &Size) -> [usize; 3] {
        match *self {
            Self::Spans => [size.spans as usize, 1, 1],
            Self::Items(each) => [size.spans as usize, each, 1],
            Self::Rows(rows, each) => [rows.count(size), each, 1],
            Self::Groups(ref groups, each) => [groups.count(size), each, 1],
            Self::AnyGroups(ref groups) => [groups.count(size).min(1), 1, 1],
            Self::Tiles { queries, kv_heads, .. } => {
                let tiles = if size.tile_queries as usize == queries { size.tiles } else { 0 };
                [tiles as usize, kv_heads, size.blocks.max(1) as usize]
            }
            Self::Split { each, .. } => [if size.blocks > 0 { size.tokens as usize } else { 0 }, each, 1],
        }
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.kernel.name)?;
        for (name, value) in &self.constants {
            write!(f, " {name}={value}")?;
        }
        write!(f, "\n    grid {:?}\n    args", self.grid)?;
        for (name, arg) in &self.args {
            match arg {
                Arg::Count(count) => write!(f, " {name}={count}")?,
                Arg::Float(float) => write!(f, " {name}={float:?}")?,
            }
        }
        writeln!(f, "\n    buffers {:?}", self.buffers)
    }
}
