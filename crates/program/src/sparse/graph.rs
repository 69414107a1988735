//! A policy's arithmetic: expressions over values whose axes have names.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::PAGE_TOKENS;

/// Platforms unroll a graph into straight code, so its size is bounded: in nodes, and in values for one page.
const MOST_NODES: usize = 512;
const MOST_VALUES: usize = 1 << 18;

/// In the order of memory: channels are adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Axis {
    Page,
    Head,
    Token,
    Dim,
}

impl Axis {
    pub const ALL: [Self; 4] = [Self::Page, Self::Head, Self::Token, Self::Dim];

    pub fn name(self) -> &'static str {
        ["page", "head", "token", "dim"][self as usize]
    }
}

/// The size of each axis, or 0 for one that a value lacks. The page count changes from step to step, and stands as 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape([usize; 4]);

impl Shape {
    pub const PER_PAGE: Self = Self([1, 0, 0, 0]);

    pub fn has(self, axis: Axis) -> bool {
        self.0[axis as usize] > 0
    }

    /// 1 for an axis that the value lacks.
    pub fn size(self, axis: Axis) -> usize {
        self.0[axis as usize].max(1)
    }

    /// In one page.
    pub fn values(self) -> usize {
        Axis::ALL.map(|axis| self.size(axis)).iter().product()
    }

    pub fn with(mut self, axis: Axis, size: usize) -> Self {
        self.0[axis as usize] = size;
        self
    }

    /// Axes match by name, and a value is repeated along those that it lacks.
    fn broadcast(self, other: Self) -> Result<Self> {
        for axis in Axis::ALL.into_iter().filter(|&axis| self.has(axis) && other.has(axis)) {
            ensure!(self.size(axis) == other.size(axis), "{self} and {other} differ in the {} axis", axis.name());
        }
        Ok(Self(std::array::from_fn(|axis| self.0[axis].max(other.0[axis]))))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let describe = |axis: Axis| match axis {
            Axis::Page => "page".into(),
            _ => format!("{} {}", axis.name(), self.size(axis)),
        };
        let axes: Vec<String> = Axis::ALL.into_iter().filter(|&axis| self.has(axis)).map(describe).collect();
        write!(f, "[{}]", axes.join(", "))
    }
}

/// A node's index in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expr(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unary {
    Exp,
    Log,
    Abs,
    Sqrt,
}

/// Comparisons give 1 or 0. `Max` and `Min` pass over NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Max,
    Min,
    Less,
    Equal,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    /// Of the page being summarised.
    Keys,
    Values,
    /// Of the KV head's group, before any scaling.
    Queries,
    /// An index into the policy's fields, or its states.
    Field(usize),
    State(usize),
    /// How many pages are scored.
    PageCount,
    Constant(f32),
    Unary(Unary, Expr),
    Binary(Binary, Expr, Expr),
    /// The second where the first is not 0, and the third elsewhere.
    Select(Expr, Expr, Expr),
    /// Folds an axis with `Add`, `Max` or `Min`. If the node's shape still has the axis, it folds equal runs.
    Reduce {
        op: Binary,
        x: Expr,
        axis: Axis,
    },
    /// As many channels as the node's shape has, from `start` on.
    Channels {
        x: Expr,
        start: usize,
    },
}

impl Node {
    pub fn inputs(&self) -> Vec<Expr> {
        match *self {
            Node::Unary(_, x) | Node::Reduce { x, .. } | Node::Channels { x, .. } => vec![x],
            Node::Binary(_, a, b) => vec![a, b],
            Node::Select(condition, a, b) => vec![condition, a, b],
            _ => Vec::new(),
        }
    }
}

/// Nodes in an order of evaluation, no two alike. Its methods check shapes, and their errors are for a script's author.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Graph {
    nodes: Vec<(Node, Shape)>,
}

impl Graph {
    pub fn nodes(&self) -> &[(Node, Shape)] {
        &self.nodes
    }

    pub fn node(&self, x: Expr) -> Node {
        self.nodes[x.0].0
    }

    pub fn shape(&self, x: Expr) -> Shape {
        self.nodes[x.0].1
    }

    /// Adds a node as it is. Only those without inputs need this; the methods below make the others.
    pub fn add(&mut self, node: Node, shape: Shape) -> Result<Expr> {
        if let Some(known) = self.nodes.iter().position(|known| *known == (node, shape)) {
            return Ok(Expr(known));
        }
        self.nodes.push((node, shape));
        ensure!(self.nodes.len() <= MOST_NODES, "the policy has more than {MOST_NODES} operations");
        let values: usize = self.nodes.iter().map(|(_, shape)| shape.values()).sum();
        ensure!(values <= MOST_VALUES, "the policy computes more than {MOST_VALUES} values for one page");
        Ok(Expr(self.nodes.len() - 1))
    }

    /// The shape of [`Node::Keys`] and [`Node::Values`].
    pub fn page_shape(head_dim: usize) -> Shape {
        Shape([0, 0, PAGE_TOKENS, head_dim])
    }

    pub fn constant(&mut self, value: f32) -> Result<Expr> {
        ensure!(!value.is_nan(), "a constant is not a number");
        self.add(Node::Constant(value), Shape::default())
    }

    pub fn unary(&mut self, op: Unary, x: Expr) -> Result<Expr> {
        self.add(Node::Unary(op, x), self.shape(x))
    }

    pub fn binary(&mut self, op: Binary, a: Expr, b: Expr) -> Result<Expr> {
        self.add(Node::Binary(op, a, b), self.shape(a).broadcast(self.shape(b))?)
    }

    pub fn select(&mut self, condition: Expr, a: Expr, b: Expr) -> Result<Expr> {
        let shape = self.shape(a).broadcast(self.shape(b))?.broadcast(self.shape(condition))?;
        self.add(Node::Select(condition, a, b), shape)
    }

    /// Over a whole axis, or over each `run` of tokens.
    pub fn reduce(&mut self, op: Binary, x: Expr, axis: Axis, run: Option<usize>) -> Result<Expr> {
        let shape = self.shape(x);
        ensure!(shape.has(axis), "{shape} has no {} axis", axis.name());
        let left = match run {
            None => 0,
            Some(run) => {
                ensure!(axis == Axis::Token, "runs are of tokens, not of the {} axis", axis.name());
                ensure!(run > 0 && shape.size(axis).is_multiple_of(run), "runs of {run} do not divide {shape}");
                shape.size(axis) / run
            }
        };
        self.add(Node::Reduce { op, x, axis }, shape.with(axis, left))
    }

    pub fn channels(&mut self, x: Expr, start: usize, end: usize) -> Result<Expr> {
        let shape = self.shape(x);
        let fits = shape.has(Axis::Dim) && start < end && end <= shape.size(Axis::Dim);
        ensure!(fits, "{shape} has no channels {start}..{end}");
        self.add(Node::Channels { x, start }, shape.with(Axis::Dim, end - start))
    }

    /// `wanted` and all that it needs, in an order of evaluation. The inputs of `is_given` nodes are not needed.
    pub fn order(&self, wanted: &[Expr], is_given: impl Fn(Expr) -> bool) -> Vec<Expr> {
        let mut needed = vec![false; self.nodes.len()];
        wanted.iter().for_each(|x| needed[x.0] = true);
        for index in (0..needed.len()).rev() {
            if needed[index] && !is_given(Expr(index)) {
                self.nodes[index].0.inputs().iter().for_each(|input| needed[input.0] = true);
            }
        }
        (0..needed.len()).filter(|&index| needed[index]).map(Expr).collect()
    }
}
