//! Writes sparse policies as C++ for `kernels/sparse.cu`: a line for each node, over the tensors of `tensor.cuh`.

use std::fmt::Write;

use tokmill_program::sparse::{Axis, Binary, Expr, Node, Policy, Shape, Unary};

/// A field's rows are padded to this many values, which a lane loads at once.
const LOADED_VALUES: usize = 8;

fn field_values(shape: Shape) -> usize {
    let row = if shape.has(Axis::Dim) { shape.size(Axis::Dim).next_multiple_of(LOADED_VALUES) } else { 1 };
    (shape.size(Axis::Token) * row).next_multiple_of(LOADED_VALUES)
}

/// The bf16 values that these policies keep for one head of a page.
pub fn stored_values(policies: &[Policy]) -> usize {
    policies.iter().flat_map(|policy| policy.fields.iter().map(|&x| field_values(policy.graph.shape(x)))).sum()
}

/// The numbers that measuring a page leaves for ranking it.
pub fn measured_values(policy: &Policy) -> usize {
    policy.measures().iter().map(|&x| policy.graph.shape(x).values()).sum()
}

/// A struct for each policy, and `with_policy`, which chooses among them.
pub fn source(policies: &[Policy]) -> String {
    let (mut structs, mut cases) = (String::new(), String::new());
    for (index, policy) in policies.iter().enumerate() {
        let [start, end] = [index, index + 1].map(|count| stored_values(&policies[..count]));
        let writer = Writer { policy, measures: policy.measures(), start };
        let (summarize, measure, rank) = (writer.summarize(), writer.measure(), writer.rank());
        structs += &format!(
            "struct Policy{index} {{\nstatic constexpr u32 FIRST_VALUE = {start}, END_VALUE = {end};\n\
             template <class P> DEVICE static void summarize(const P& page) {{\n{summarize}}}\n\
             template <class S> DEVICE static void measure(const S& step) {{\n{measure}}}\n\
             template <class S> DEVICE static void rank(const S& step) {{\n{rank}}}\n}};\n"
        );
        cases += &format!("if (index == {index}) f(Policy{index}());\n");
    }
    format!(
        "constexpr u32 POLICIES = {}, STORED_VALUES = {};\n{structs}\
         template <class F> DEVICE void with_policy(u32 index, F f) {{\n{cases}}}\n",
        policies.len(),
        stored_values(policies)
    )
}

struct Writer<'a> {
    policy: &'a Policy,
    measures: Vec<Expr>,
    /// Of its fields among all that are stored.
    start: usize,
}

/// The arguments of a `Tensor`: heads, tokens, and a lane's channels.
fn sizes(shape: Shape) -> String {
    let channels = if shape.has(Axis::Dim) { "LANE_VALUES" } else { "1" };
    format!("{}, {}, {channels}", shape.size(Axis::Head), shape.size(Axis::Token))
}

/// A reduction's operation, and the value that changes nothing.
fn fold(op: Binary) -> (&'static str, &'static str) {
    match op {
        Binary::Max => ("Max()", "-INFINITY"),
        Binary::Min => ("Min()", "INFINITY"),
        _ => ("Sum()", "0.0f"),
    }
}

fn literal(value: f32) -> String {
    format!("__uint_as_float({}u)", value.to_bits())
}

impl Writer<'_> {
    fn shape(&self, x: Expr) -> Shape {
        self.policy.graph.shape(x)
    }

    /// A field's tokens, its channels or 0, and where it starts.
    fn field(&self, index: usize) -> String {
        let (fields, shape) = (&self.policy.fields, self.shape(self.policy.fields[index]));
        let start = self.start + fields[..index].iter().map(|&x| field_values(self.shape(x))).sum::<usize>();
        format!("{}, {}, {start}", shape.size(Axis::Token), shape.size(Axis::Dim) * usize::from(shape.has(Axis::Dim)))
    }

    fn measure_start(&self, x: Expr) -> usize {
        self.measures.iter().take_while(|&&other| other != x).map(|&other| self.shape(other).values()).sum()
    }

    fn summarize(&self) -> String {
        let lines = self.policy.graph.order(&self.policy.fields, |_| false).into_iter().map(|x| self.line(x));
        let store = |(index, x): (usize, &Expr)| format!("page.template store<{}>(v{});\n", self.field(index), x.0);
        lines.chain(self.policy.fields.iter().enumerate().map(store)).collect()
    }

    fn measure(&self) -> String {
        let order = self.policy.graph.order(&self.measures, |_| false);
        let (of_page, once): (Vec<_>, Vec<_>) = order.into_iter().partition(|&x| self.shape(x).has(Axis::Page));
        let keep = |&x: &Expr| format!("page.keep({}, v{});\n", self.measure_start(x), x.0);
        let body: String = of_page.into_iter().map(|x| self.line(x)).chain(self.measures.iter().map(keep)).collect();
        let once: String = once.into_iter().map(|x| self.line(x)).collect();
        format!("{once}step.each_page([&](auto page) {{\n{body}}});\n")
    }

    /// A pass over the pages for each reduction over them, then one for the results.
    fn rank(&self) -> String {
        let (graph, results, mut text) = (&self.policy.graph, self.policy.results(), String::new());
        let order = graph.order(&results, |x| self.measures.contains(&x));
        for &x in order.iter().filter(|&&x| !self.shape(x).has(Axis::Page)) {
            text += &match graph.node(x) {
                Node::Reduce { op, x: input, axis: Axis::Page } => {
                    let ((lanes, body), sizes, (fold, neutral)) = (self.pass(&[input]), sizes(self.shape(x)), fold(op));
                    let call = format!("step.template across_pages<{lanes}, {sizes}>({fold}, {neutral}");
                    format!("auto v{} = {call}, [&](auto page) {{\n{body}return v{};\n}});\n", x.0, input.0)
                }
                _ => self.line(x),
            };
        }
        let (lanes, mut body) = self.pass(&results);
        for (index, x) in results.iter().enumerate() {
            let method = if index == 0 { "score(".into() } else { format!("set_state({}, ", index - 1) };
            writeln!(body, "page.{method}v{}.at(0, 0, 0));", x.0).expect("writing to a string");
        }
        format!("{text}step.template each_page<{lanes}>([&](auto page) {{\n{body}}});\n")
    }

    /// The lanes that a page needs, and the lines that compute `wanted` from measures and what all pages share.
    fn pass(&self, wanted: &[Expr]) -> (&'static str, String) {
        let is_shared = |x: Expr| !self.shape(x).has(Axis::Page);
        let order = self.policy.graph.order(wanted, |x| self.measures.contains(&x) || is_shared(x));
        let lanes = if order.iter().any(|&x| self.shape(x).has(Axis::Dim)) { "DIM_LANES" } else { "1" };
        let measured = |x: Expr| {
            let (start, sizes, tokens) = (self.measure_start(x), sizes(self.shape(x)), self.shape(x).size(Axis::Token));
            format!("auto v{} = EACH({sizes}, page.kept({start} + h * {tokens} + t));\n", x.0)
        };
        let line = |x: Expr| if self.measures.contains(&x) { measured(x) } else { self.line(x) };
        (lanes, order.into_iter().filter(|&x| !is_shared(x)).map(line).collect())
    }

    fn line(&self, x: Expr) -> String {
        let (shape, at) = (self.shape(x), |x: Expr| format!("v{}.at(h, t, d)", x.0));
        let element = match self.policy.graph.node(x) {
            Node::Field(index) => return format!("auto v{} = page.template field<{}>();\n", x.0, self.field(index)),
            Node::Keys => "page.key(t, d)".into(),
            Node::Values => "page.value(t, d)".into(),
            Node::Queries => "step.query(h, d)".into(),
            Node::State(index) => format!("page.state({index}, {})", literal(self.policy.states[index].initial)),
            Node::PageCount => "(f32)step.token.pages".into(),
            Node::Constant(value) => literal(value),
            Node::Unary(op, x) => match op {
                Unary::Exp => format!("expf({})", at(x)),
                Unary::Log => format!("logf({})", at(x)),
                Unary::Abs => format!("fabsf({})", at(x)),
                Unary::Sqrt => format!("sqrtf({})", at(x)),
            },
            Node::Binary(op, a, b) => {
                let (a, b) = (at(a), at(b));
                match op {
                    Binary::Add => format!("{a} + {b}"),
                    Binary::Subtract => format!("{a} - {b}"),
                    Binary::Multiply => format!("{a} * {b}"),
                    Binary::Divide => format!("{a} / {b}"),
                    Binary::Max => format!("fmaxf({a}, {b})"),
                    Binary::Min => format!("fminf({a}, {b})"),
                    Binary::Less => format!("(f32)({a} < {b})"),
                    Binary::Equal => format!("(f32)({a} == {b})"),
                }
            }
            Node::Select(condition, a, b) => format!("{} != 0 ? {} : {}", at(condition), at(a), at(b)),
            Node::Reduce { op, x, axis } => {
                let (run, (fold, neutral)) = (self.shape(x).size(axis) / shape.size(axis), fold(op));
                match axis {
                    Axis::Head => format!("FOLD({run}, {fold}, v{}.at(i, t, d))", x.0),
                    Axis::Token => format!("FOLD({run}, {fold}, v{}.at(h, t * {run} + i, d))", x.0),
                    Axis::Dim => format!("across_channels<{run}>({fold}, {neutral}, v{}, h, t)", x.0),
                    Axis::Page => unreachable!("`rank` reduces over pages"),
                }
            }
            Node::Channels { x, start } => format!("channel_after(v{}, h, t, d + {start})", x.0),
        };
        format!("auto v{} = EACH({}, {element});\n", x.0, sizes(shape))
    }
}
