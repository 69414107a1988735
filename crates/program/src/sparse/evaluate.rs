//! Runs a policy on the host, a node at a time, in loops along the channels.
//!
//! Everything is inlined, so that a caller's vector instructions reach those loops. No result depends on them.

use half::bf16;

use super::{Axis, Binary, Expr, Graph, Node, Policy, Unary};

/// Pages measured together. More spends less on each node; fewer keeps their values in the nearest caches.
const BATCH_PAGES: usize = 16;
const LANES: usize = 16;

/// The sizes of the four axes.
type Sizes = [usize; 4];

/// The values of a graph's nodes, over some pages.
struct Frame<'a> {
    graph: &'a Graph,
    pages: usize,
    values: Vec<Vec<f32>>,
}

impl Policy {
    /// Writes the fields of a page, whose keys and values are `[token][dim]`.
    #[inline(always)]
    pub fn summarize(&self, keys: &[f32], values: &[f32], mut fields: &mut [bf16]) {
        let mut frame = Frame::new(&self.graph, 1);
        for x in self.graph.order(&self.fields, |_| false) {
            match self.graph.node(x) {
                Node::Keys => frame.values[x.0] = keys.to_vec(),
                Node::Values => frame.values[x.0] = values.to_vec(),
                _ => frame.compute(x),
            }
        }
        for field in &self.fields {
            let values = &frame.values[field.0];
            let to = fields.split_off_mut(..values.len()).expect("there is room for every field");
            to.iter_mut().zip(values).for_each(|(to, &value)| *to = bf16::from_f32(value));
        }
    }

    /// Scores pages, given the fields of each, and updates `states`: for each state, a number for each page so far.
    #[inline(always)]
    pub fn scores(&self, queries: &[f32], fields: &[&[bf16]], states: &mut [Vec<f32>]) -> Vec<f32> {
        let (measures, results) = (self.measures(), self.results());
        let (mut all, mut batch) = (Frame::new(&self.graph, fields.len()), Frame::new(&self.graph, 0));
        let order = self.graph.order(&measures, |_| false);
        for (index, fields) in fields.chunks(BATCH_PAGES).enumerate() {
            batch.pages = fields.len();
            for &x in order.iter().filter(|&&x| index == 0 || self.graph.shape(x).has(Axis::Page)) {
                self.fill(&mut batch, x, queries, fields);
            }
            measures.iter().for_each(|x| all.values[x.0].extend(&batch.values[x.0]));
        }
        for x in self.graph.order(&results, |x| measures.contains(&x)) {
            if let Node::State(index) = self.graph.node(x) {
                all.values[x.0].clone_from(&states[index]);
                all.values[x.0].resize(fields.len(), self.states[index].initial);
            } else if !measures.contains(&x) {
                self.fill(&mut all, x, queries, fields);
            }
        }
        states.iter_mut().zip(&results[1..]).for_each(|(state, next)| state.clone_from(&all.values[next.0]));
        all.values.swap_remove(self.score.0)
    }

    #[inline(always)]
    fn fill(&self, frame: &mut Frame, x: Expr, queries: &[f32], fields: &[&[bf16]]) {
        match self.graph.node(x) {
            Node::Queries => frame.values[x.0] = queries.to_vec(),
            Node::Field(index) => {
                let len = |field: &Expr| self.graph.shape(*field).values();
                let (start, len) = (self.fields[..index].iter().map(len).sum(), len(&self.fields[index]));
                let out = &mut frame.values[x.0];
                out.resize(fields.len() * len, 0.0);
                for (out, page) in out.chunks_mut(len).zip(fields) {
                    for (out, value) in out.iter_mut().zip(&page[start..]) {
                        *out = f32::from_bits(u32::from(value.to_bits()) << 16);
                    }
                }
            }
            _ => frame.compute(x),
        }
    }
}

/// Evaluates `$body` with `$f` as the operation, so that each has a loop of its own.
macro_rules! with_operation {
    ($op:expr, $f:ident, $body:expr) => {
        with_operation!($op, $f, $body,
            Add: |a, b| a + b, Subtract: |a, b| a - b, Multiply: |a, b| a * b, Divide: |a, b| a / b,
            Max: |a, b| a.max(b), Min: |a, b| a.min(b),
            Less: |a, b| f32::from(a < b), Equal: |a, b| f32::from(a == b))
    };
    ($op:expr, $f:ident, $body:expr, $($name:ident: |$a:ident, $b:ident| $value:expr),*) => {
        match $op {
            $(Binary::$name => {
                let $f = |$a: f32, $b: f32| $value;
                $body
            })*
        }
    };
}

impl<'a> Frame<'a> {
    fn new(graph: &'a Graph, pages: usize) -> Self {
        Self { graph, pages, values: vec![Vec::new(); graph.nodes().len()] }
    }

    #[inline(always)]
    fn sizes(&self, x: Expr) -> Sizes {
        let shape = self.graph.shape(x);
        let [_, heads, tokens, dims] = Axis::ALL.map(|axis| shape.size(axis));
        [if shape.has(Axis::Page) { self.pages } else { 1 }, heads, tokens, dims]
    }

    /// The runs of channels that `x` has for each page, head and token of a result with these sizes.
    #[inline(always)]
    fn rows(&self, x: Expr, [_, heads, tokens, _]: Sizes) -> impl Iterator<Item = &[f32]> {
        let (own, values, mut at) = (self.sizes(x), &self.values[x.0], [0; 3]);
        let stride = |axis: usize| if own[axis] == 1 { 0 } else { own[axis + 1..].iter().product() };
        let strides: [usize; 3] = std::array::from_fn(stride);
        std::iter::from_fn(move || {
            let row = values.get(at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]..)?.get(..own[3]);
            at = match at {
                [page, head, token] if token + 1 < tokens => [page, head, token + 1],
                [page, head, _] if head + 1 < heads => [page, head + 1, 0],
                [page, ..] => [page + 1, 0, 0],
            };
            row
        })
    }

    /// Computes a node that is not an input, from those before it.
    #[inline(always)]
    fn compute(&mut self, x: Expr) {
        let (sizes, mut out) = (self.sizes(x), std::mem::take(&mut self.values[x.0]));
        out.resize(sizes.iter().product(), 0.0);
        match self.graph.node(x) {
            Node::Constant(value) => out[0] = value,
            Node::PageCount => out[0] = self.pages as f32,
            Node::Unary(op, x) => match op {
                Unary::Exp => map(&mut out, &self.values[x.0], f32::exp),
                Unary::Log => map(&mut out, &self.values[x.0], f32::ln),
                Unary::Abs => map(&mut out, &self.values[x.0], f32::abs),
                Unary::Sqrt => map(&mut out, &self.values[x.0], f32::sqrt),
            },
            Node::Binary(op, a, b) => with_operation!(op, f, self.combine(&mut out, sizes, a, b, f)),
            Node::Select(condition, a, b) => {
                let inputs = self.rows(condition, sizes).zip(self.rows(a, sizes)).zip(self.rows(b, sizes));
                for (out, ((condition, a), b)) in out.chunks_mut(sizes[3]).zip(inputs) {
                    for (index, out) in out.iter_mut().enumerate() {
                        let of = |row: &[f32]| row[index.min(row.len() - 1)];
                        *out = if of(condition) != 0.0 { of(a) } else { of(b) };
                    }
                }
            }
            Node::Reduce { op, x, axis } => {
                let inner = sizes[axis as usize + 1..].iter().product();
                with_operation!(op, f, reduce(&mut out, &self.values[x.0], inner, f));
            }
            Node::Channels { x, start } => {
                for (out, row) in out.chunks_mut(sizes[3]).zip(self.rows(x, sizes)) {
                    out.copy_from_slice(&row[start..][..sizes[3]]);
                }
            }
            input => unreachable!("{input:?} is given"),
        }
        self.values[x.0] = out;
    }

    #[inline(always)]
    fn combine(&self, out: &mut [f32], sizes: Sizes, a: Expr, b: Expr, f: impl Fn(f32, f32) -> f32) {
        for (out, rows) in out.chunks_mut(sizes[3]).zip(self.rows(a, sizes).zip(self.rows(b, sizes))) {
            match rows {
                (&[a], b) => map(out, b, |b| f(a, b)),
                (a, &[b]) => map(out, a, |a| f(a, b)),
                (a, b) => {
                    for (out, (a, b)) in out.iter_mut().zip(a.iter().zip(b)) {
                        *out = f(*a, *b);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn map(out: &mut [f32], x: &[f32], f: impl Fn(f32) -> f32) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = f(*x);
    }
}

/// Folds runs of consecutive rows of `x`, each of `inner` values, into the rows of `out`.
#[inline(always)]
fn reduce(out: &mut [f32], x: &[f32], inner: usize, f: impl Fn(f32, f32) -> f32) {
    let run = x.len() / out.len();
    for (out, x) in out.chunks_mut(inner).zip(x.chunks(run * inner)) {
        if let ([out], ([first, vectors @ ..], rest)) = (&mut *out, x.as_chunks::<LANES>()) {
            let mut lanes = *first;
            for vector in vectors {
                lanes = std::array::from_fn(|lane| f(lanes[lane], vector[lane]));
            }
            let half: [f32; 8] = std::array::from_fn(|lane| f(lanes[lane], lanes[lane + 8]));
            let [a, b, c, d] = std::array::from_fn(|lane| f(half[lane], half[lane + 4]));
            *out = rest.iter().fold(f(f(a, c), f(b, d)), |sum, &x| f(sum, x));
            continue;
        }
        out.copy_from_slice(&x[..inner]);
        for row in x.chunks(inner).skip(1) {
            for (out, x) in out.iter_mut().zip(row) {
                *out = f(*out, *x);
            }
        }
    }
}
