//! What a script can do with symbols. Each function adds nodes to the graph.

use std::cell::RefCell;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use rhai::{Dynamic, Engine, EvalAltResult, FLOAT, INT, ImmutableString};
use tokmill_program::sparse::{Axis, Binary, Expr, Graph, Node, Shape, Unary};

/// The graph that a script is building.
#[derive(Clone, Default)]
pub struct Tracer(pub Rc<RefCell<Graph>>);

impl Tracer {
    fn apply(&self, step: impl FnOnce(&mut Graph) -> Result<Expr>) -> Result<Expr, Box<EvalAltResult>> {
        step(&mut self.0.borrow_mut()).map_err(|error| error.to_string().into())
    }
}

type OneValue = fn(&mut Graph, Expr) -> Result<Expr>;
type TwoValues = fn(&mut Graph, Expr, Expr) -> Result<Expr>;
type Reduction = fn(&mut Graph, Expr, Axis, Option<usize>) -> Result<Expr>;

const ONE_VALUE: [(&str, OneValue); 7] = [
    ("exp", |g, x| g.unary(Unary::Exp, x)),
    ("log", |g, x| g.unary(Unary::Log, x)),
    ("abs", |g, x| g.unary(Unary::Abs, x)),
    ("sqrt", |g, x| g.unary(Unary::Sqrt, x)),
    ("-", |g, x| with_number(g, -1.0, Binary::Multiply, x)),
    ("relu", |g, x| with_number(g, 0.0, Binary::Max, x)),
    ("sigmoid", |g, x| {
        let negated = with_number(g, -1.0, Binary::Multiply, x)?;
        let power = g.unary(Unary::Exp, negated)?;
        let sum = with_number(g, 1.0, Binary::Add, power)?;
        with_number(g, 1.0, Binary::Divide, sum)
    }),
];

const TWO_VALUES: [(&str, TwoValues); 15] = [
    ("+", |g, a, b| g.binary(Binary::Add, a, b)),
    ("-", |g, a, b| g.binary(Binary::Subtract, a, b)),
    ("*", |g, a, b| g.binary(Binary::Multiply, a, b)),
    ("/", |g, a, b| g.binary(Binary::Divide, a, b)),
    ("max", |g, a, b| g.binary(Binary::Max, a, b)),
    ("min", |g, a, b| g.binary(Binary::Min, a, b)),
    ("<", |g, a, b| g.binary(Binary::Less, a, b)),
    (">", |g, a, b| g.binary(Binary::Less, b, a)),
    ("==", |g, a, b| g.binary(Binary::Equal, a, b)),
    (">=", |g, a, b| unless(g, Binary::Less, a, b)),
    ("<=", |g, a, b| unless(g, Binary::Less, b, a)),
    ("!=", |g, a, b| unless(g, Binary::Equal, a, b)),
    ("&", |g, a, b| g.binary(Binary::Min, a, b)),
    ("|", |g, a, b| g.binary(Binary::Max, a, b)),
    ("dot", |g, a, b| {
        let (left, right) = (g.shape(a), g.shape(b));
        ensure!(left.has(Axis::Dim) && right.has(Axis::Dim), "dot needs a dim axis in both {left} and {right}");
        let products = g.binary(Binary::Multiply, a, b)?;
        g.reduce(Binary::Add, products, Axis::Dim, None)
    }),
];

const REDUCTIONS: [(&str, Reduction); 5] = [
    ("sum", |g, x, axis, run| g.reduce(Binary::Add, x, axis, run)),
    ("max", |g, x, axis, run| g.reduce(Binary::Max, x, axis, run)),
    ("min", |g, x, axis, run| g.reduce(Binary::Min, x, axis, run)),
    ("mean", |g, x, axis, run| {
        let sum = g.reduce(Binary::Add, x, axis, run)?;
        if axis == Axis::Page {
            let count = g.add(Node::PageCount, Shape::default())?;
            return g.binary(Binary::Divide, sum, count);
        }
        with_number(g, 1.0 / run.unwrap_or(g.shape(x).size(axis)) as f32, Binary::Multiply, sum)
    }),
    ("norm", |g, x, axis, run| {
        let squares = g.binary(Binary::Multiply, x, x)?;
        let sum = g.reduce(Binary::Add, squares, axis, run)?;
        g.unary(Unary::Sqrt, sum)
    }),
];

fn with_number(graph: &mut Graph, number: f32, op: Binary, x: Expr) -> Result<Expr> {
    let number = graph.constant(number)?;
    graph.binary(op, number, x)
}

fn unless(graph: &mut Graph, comparison: Binary, a: Expr, b: Expr) -> Result<Expr> {
    let holds = graph.binary(comparison, a, b)?;
    with_number(graph, 1.0, Binary::Subtract, holds)
}

fn softmax(graph: &mut Graph, x: Expr, axis: Axis) -> Result<Expr> {
    let top = graph.reduce(Binary::Max, x, axis, None)?;
    let below = graph.binary(Binary::Subtract, x, top)?;
    let powers = graph.unary(Unary::Exp, below)?;
    let sum = graph.reduce(Binary::Add, powers, axis, None)?;
    graph.binary(Binary::Divide, powers, sum)
}

fn channels(graph: &mut Graph, x: Expr, start: INT, end: INT) -> Result<Expr> {
    ensure!(start >= 0 && end >= 0, "{} has no channels {start}..{end}", graph.shape(x));
    graph.channels(x, start as usize, end as usize)
}

fn axis(name: &str) -> Result<Axis> {
    let found = Axis::ALL.into_iter().find(|axis| axis.name() == name);
    found.with_context(|| format!(r#"there is no axis {name:?}; the axes are "page", "head", "token" and "dim""#))
}

pub fn number(value: &Dynamic) -> Option<f64> {
    value.as_float().ok().or(value.as_int().ok().map(|int| int as f64))
}

/// A symbol, or a number as one.
fn operand(graph: &mut Graph, value: Dynamic) -> Result<Expr> {
    match number(&value) {
        Some(number) => graph.constant(number as f32),
        None => value.try_cast_result().map_err(|value| anyhow!("expected a value or a number, not {value:?}")),
    }
}

/// `scale` multiplies `q . k` in the model's attention.
pub fn register(engine: &mut Engine, tracer: &Tracer, scale: f32) {
    // Registers a function whose body has the graph as `$graph`.
    macro_rules! define {
        ($name:expr, |$graph:ident, $($argument:ident: $type:ty),*| $body:expr) => {{
            let tracer = tracer.clone();
            engine.register_fn($name, move |$($argument: $type),*| tracer.apply(|$graph| $body));
        }};
    }
    for (name, f) in ONE_VALUE {
        define!(name, |g, x: Expr| f(g, x));
    }
    for (name, f) in TWO_VALUES {
        define!(name, |g, a: Expr, b: Dynamic| operand(g, b).and_then(|b| f(g, a, b)));
        define!(name, |g, a: INT, b: Expr| g.constant(a as f32).and_then(|a| f(g, a, b)));
        define!(name, |g, a: FLOAT, b: Expr| g.constant(a as f32).and_then(|a| f(g, a, b)));
    }
    for (name, f) in REDUCTIONS {
        define!(name, |g, x: Expr, over: ImmutableString| f(g, x, axis(&over)?, None));
        define!(name, |g, x: Expr, over: ImmutableString, run: INT| {
            ensure!(run > 0, "a run has {run} tokens; it needs at least 1");
            f(g, x, axis(&over)?, Some(run as usize))
        });
    }
    for name in ["sum", "mean", "norm", "softmax", "max", "min"] {
        let needs_axis = move |shape: Shape| anyhow!(r#"{name} of {shape} needs an axis by name, as in {name}("dim")"#);
        define!(name, |g, x: Expr| Err(needs_axis(g.shape(x))));
        if !TWO_VALUES.iter().any(|(other, _)| *other == name) {
            define!(name, |g, x: Expr, _index: INT| Err(needs_axis(g.shape(x))));
        }
    }
    define!("softmax", |g, x: Expr, over: ImmutableString| softmax(g, x, axis(&over)?));
    define!("channels", |g, x: Expr, range: Range<INT>| channels(g, x, range.start, range.end));
    define!("channels", |g, x: Expr, range: RangeInclusive<INT>| {
        channels(g, x, *range.start(), range.end().saturating_add(1))
    });
    define!("select", |g, condition: Expr, a: Dynamic, b: Dynamic| {
        let (a, b) = (operand(g, a)?, operand(g, b)?);
        g.select(condition, a, b)
    });

    let graph = tracer.0.clone();
    engine.register_fn("size", move |x: Expr, of: ImmutableString| {
        let shape = graph.borrow().shape(x);
        let size = axis(&of).and_then(|axis| {
            ensure!(axis != Axis::Page, "the page count changes from step to step; use mean or softmax over pages");
            ensure!(shape.has(axis), "{shape} has no {of} axis");
            Ok(shape.size(axis) as INT)
        });
        size.map_err(|error| Box::<EvalAltResult>::from(error.to_string()))
    });
    for name in ["to_string", "to_debug"] {
        let graph = tracer.0.clone();
        engine.register_fn(name, move |x: &mut Expr| graph.borrow().shape(*x).to_string());
    }
    engine.register_fn("scale", move || FLOAT::from(scale));
    engine.register_type_with_name::<Expr>("value");
    register_numbers(engine);
}

/// Makes plain numbers behave as values do. In rhai itself, `1 / 2` is 0 and `log` has the base 10.
fn register_numbers(engine: &mut Engine) {
    engine.set_fast_operators(false).register_fn("/", |a: INT, b: INT| match a.checked_rem(b) {
        Some(0) => Dynamic::from(a / b),
        _ => Dynamic::from(a as FLOAT / b as FLOAT),
    });
    for (name, f) in [("log", FLOAT::ln as fn(FLOAT) -> FLOAT), ("exp", FLOAT::exp), ("sqrt", FLOAT::sqrt)] {
        engine.register_fn(name, move |x: INT| f(x as FLOAT)).register_fn(name, f);
    }
}
