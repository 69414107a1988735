//! Calls a script's functions in a sandbox, and checks what they return.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use rhai::packages::{Package, StandardPackage};
use rhai::{AST, Dynamic, Engine, EvalAltResult, FLOAT, FuncArgs, INT, Map, OptimizationLevel, Scope};
use tokmill_program::sparse::{Axis, Expr, Graph, Node, Policy, Shape, State};
use tokmill_program::{Attention, PAGE_TOKENS};

use crate::Script;
use crate::functions::{Tracer, number, register};

/// Of the script's own steps: this many, and a few more for each call of `budget`.
const MOST_STEPS: u64 = 1_000_000;
const STEPS_PER_BUDGET: u64 = 200;
const MOST_STATES: usize = 4;
const FUNCTIONS: [&str; 4] = ["summarize", "score", "budget", "state"];

struct Run<'a> {
    script: &'a Script,
    engine: Engine,
    ast: AST,
    tracer: Tracer,
}

/// An engine that cannot reach files, wait, or run or grow without bound.
fn sandbox(file: &str, steps: u64) -> Engine {
    // A raw engine has no way to import.
    let mut engine = Engine::new_raw();
    StandardPackage::new().register_into_engine(&mut engine);
    engine.disable_symbol("eval").set_optimization_level(OptimizationLevel::None);
    engine.set_max_call_levels(16).set_max_expr_depths(64, 64).set_fail_on_invalid_map_property(true);
    engine.set_max_string_size(4096).set_max_array_size(4096).set_max_map_size(256);
    let refusal = || Err::<(), Box<EvalAltResult>>("a policy cannot sleep".into());
    engine.register_fn("sleep", move |_: INT| refusal()).register_fn("sleep", move |_: FLOAT| refusal());
    let (taken, file) = (Cell::new(0), file.to_owned());
    engine.on_progress(move |_| (taken.replace(taken.get() + 1) > steps).then_some(Dynamic::UNIT));
    engine.on_print(move |text| tracing::warn!(file, text, "the policy printed"));
    engine
}

pub fn trace(script: &Script, shape: &Attention, context: usize) -> Result<Policy> {
    let pages = context.div_ceil(PAGE_TOKENS) + 1;
    let (mut engine, tracer) = (sandbox(&script.file, MOST_STEPS + STEPS_PER_BUDGET * pages as u64), Tracer::default());
    register(&mut engine, &tracer, shape.scale);
    let ast = engine.compile(&script.text).map_err(|error| script.error(error.1.line(), error.0))?;
    let run = Run { script, engine, ast, tracer };

    run.check_functions()?;
    let (fields, page) = run.summarize(shape)?;
    let queries = Shape::default().with(Axis::Head, shape.heads / shape.kv_heads).with(Axis::Dim, shape.head_dim);
    let queries = run.input(Node::Queries, queries)?;
    let (score, states) = if run.defines("state") {
        run.stateful_score(queries, page)?
    } else {
        (run.per_page("the score", run.call("score", "q, page", (queries, page))?)?, Vec::new())
    };
    let budget = run.defines("budget").then(|| run.budget(pages)).transpose()?;
    Ok(Policy { name: script.name.clone(), graph: run.tracer.0.take(), fields, score, states, budget })
}

impl Script {
    fn error(&self, line: Option<usize>, message: impl std::fmt::Display) -> Error {
        anyhow!("{}{}: {message}", self.file, line.map_or(String::new(), |line| format!(":{line}")))
    }

    /// An error at the line where a function starts.
    fn error_in(&self, function: &str, message: impl std::fmt::Display) -> Error {
        let starts =
            |line: &str| line.split("fn ").skip(1).any(|rest| rest.split('(').next().map(str::trim) == Some(function));
        self.error(self.text.lines().position(starts).map(|index| index + 1), message)
    }
}

impl Run<'_> {
    fn defines(&self, function: &str) -> bool {
        self.ast.iter_functions().any(|defined| defined.name == function)
    }

    /// A misspelt `budget` or `state` would otherwise go unnoticed.
    fn check_functions(&self) -> Result<()> {
        for function in self.ast.iter_functions() {
            let (name, is_known) = (function.name, FUNCTIONS.contains(&function.name));
            if name == "score" && function.params.len() == 3 && !self.defines("state") {
                return Err(self.script.error_in(name, "score takes a state, so the policy needs `fn state()`"));
            }
            if !is_known && !name.starts_with("anon$") && self.script.text.matches(name).count() == 1 {
                return Err(self.script.error_in(name, format!("nothing calls {name}; tokmill calls {FUNCTIONS:?}")));
            }
        }
        Ok(())
    }

    fn input(&self, node: Node, shape: Shape) -> Result<Expr> {
        self.tracer.0.borrow_mut().add(node, shape).map_err(|error| self.script.error(None, error))
    }

    fn call(&self, function: &str, parameters: &str, arguments: impl FuncArgs) -> Result<Dynamic> {
        let count = parameters.split_terminator(',').count();
        if !self.ast.iter_functions().any(|defined| defined.name == function && defined.params.len() == count) {
            return Err(self.script.error_in(function, format!("the policy needs `fn {function}({parameters})`")));
        }
        self.engine.call_fn(&mut Scope::new(), &self.ast, function, arguments).map_err(|error| {
            let error = error.unwrap_inner();
            let message = match error {
                EvalAltResult::ErrorRuntime(message, _) => message.to_string(),
                EvalAltResult::ErrorTerminated(..) => "the policy runs for too long".into(),
                EvalAltResult::ErrorModuleNotFound(..) => "a policy cannot import".into(),
                EvalAltResult::ErrorMismatchDataType(_, got, _) if got == std::any::type_name::<Expr>() => {
                    "a value is not known while the script runs, so it cannot branch; use select, & and |".into()
                }
                EvalAltResult::ErrorVariableNotFound(name, _)
                    if self.script.text.contains(&format!("const {name}")) =>
                {
                    format!("a function reads the top-level const {name} as global::{name}")
                }
                other => other.to_string().replace(&format!(" ({})", other.position()), ""),
            };
            match error.position().line() {
                None => self.script.error_in(function, message),
                line => self.script.error(line, message),
            }
        })
    }

    fn map(&self, function: &str, result: Dynamic, example: &str) -> Result<Map> {
        let wrong = || self.script.error_in(function, format!("{function} must return a map, such as {example}"));
        result.flatten().try_cast::<Map>().filter(|map| !map.is_empty()).ok_or_else(wrong)
    }

    /// The fields, and the map of them that `score` gets.
    fn summarize(&self, shape: &Attention) -> Result<(Vec<Expr>, Map)> {
        let keys = self.input(Node::Keys, Graph::page_shape(shape.head_dim))?;
        let values = self.input(Node::Values, Graph::page_shape(shape.value_dim))?;
        let result = self.call("summarize", "keys, values", (keys, values))?;
        let (mut fields, mut page) = (Vec::new(), Map::new());
        for (name, field) in self.map("summarize", result, r#"#{ centroid: keys.mean("token") }"#)? {
            let wrong = || self.script.error_in("summarize", format!("the field {name} must come from keys or values"));
            let field = field.try_cast::<Expr>().ok_or_else(wrong)?;
            let shape = self.tracer.0.borrow().shape(field).with(Axis::Page, 1);
            page.insert(name, Dynamic::from(self.input(Node::Field(fields.len()), shape)?));
            fields.push(field);
        }
        Ok((fields, page))
    }

    fn per_page(&self, what: &str, result: Dynamic) -> Result<Expr> {
        let graph = self.tracer.0.borrow();
        let found = match result.try_cast_result::<Expr>() {
            Ok(x) if graph.shape(x) == Shape::PER_PAGE => return Ok(x),
            Ok(x) => graph.shape(x).to_string(),
            Err(other) if other.is_unit() => "missing".into(),
            Err(other) => format!("a plain {}", self.engine.map_type_name(other.type_name())),
        };
        Err(self.script.error_in("score", format!("{what} is {found}; it must be [page], one number for each page")))
    }

    fn stateful_score(&self, queries: Expr, page: Map) -> Result<(Expr, Vec<State>)> {
        let initial = self.map("state", self.call("state", "", ())?, "#{ average: 0.0 }")?;
        let numbers: Option<Vec<f64>> = initial.values().map(|value| number(value).filter(|x| !x.is_nan())).collect();
        let Some(numbers) = numbers.filter(|all| all.len() <= MOST_STATES && !initial.contains_key("score")) else {
            let rule = format!("state must return at most {MOST_STATES} numbers, none of them named score");
            return Err(self.script.error_in("state", rule));
        };
        let symbol =
            |(index, name): (usize, _)| Ok((name, Dynamic::from(self.input(Node::State(index), Shape::PER_PAGE)?)));
        let state: Map = initial.keys().cloned().enumerate().map(symbol).collect::<Result<_>>()?;
        let result = self.call("score", "q, page, state", (queries, page, state))?;
        let mut result = self.map("score", result, "#{ score: x, average: x }, with the next value of each state")?;
        let mut take =
            |name: &str| self.per_page(&format!("the returned {name}"), result.remove(name).unwrap_or_default());
        let score = take("score")?;
        let state = |(name, initial): (&str, f64)| Ok(State { initial: initial as f32, next: take(name)? });
        let states = initial.keys().map(|name| name.as_str()).zip(numbers).map(state).collect::<Result<_>>()?;
        match result.keys().next() {
            Some(name) => Err(self.script.error_in("score", format!("score returns {name}, which state does not"))),
            None => Ok((score, states)),
        }
    }

    /// Its result for every page count, rounded down and never below 0.
    fn budget(&self, most_pages: usize) -> Result<Arc<[u32]>> {
        let kept = |pages: usize| {
            let result = self.call("budget", "pages", (pages.max(1) as INT,))?;
            let wrong = || format!("budget({}) is {result:?}; it must be a number of pages", pages.max(1));
            // A share, given in place of a count, is below one page however many there are.
            let is_share = |kept: &f64| pages == most_pages && *kept > 0.0 && *kept < 1.0;
            let kept = number(&result).filter(|kept| !kept.is_nan() && !is_share(kept));
            kept.map(|kept| kept as u32).ok_or_else(|| self.script.error_in("budget", wrong()))
        };
        (0..=most_pages).map(kept).collect()
    }
}
