//! Writes the WGSL of a kernel for row-wise ops, a statement at a time. rowwise.wgsl says how its threads divide a row.
//!
//! An expression is text that may use `row`, the channel `c`, and what earlier statements returned.

use super::builder::Held;
use crate::kernels::{Kernel, REDUCING_THREADS, args};
use crate::plan::{Buffer, Content, Grid, Launch, Plan, Rows, padded};

/// A thread with more channels than this loops over them. That keeps the source short, but takes them out of registers.
const MOST_UNROLLED: usize = 32;

pub struct RowKernel {
    rows: Rows,
    width: usize,
    /// Of its results.
    stride: usize,
    segment: usize,
    /// From binding 1 on.
    buffers: Vec<Buffer>,
    declarations: String,
    /// Gains and factors, at binding 0. They are not in the source, so that layers can share it.
    floats: Vec<f32>,
    body: String,
    variables: usize,
}

impl RowKernel {
    /// Its sums, if it has any, are over `norm_width` channels.
    pub fn new(rows: Rows, width: usize, norm_width: Option<usize>) -> Self {
        Self {
            rows,
            width,
            stride: padded(width),
            segment: norm_width.unwrap_or(REDUCING_THREADS),
            buffers: Vec::new(),
            declarations: "@group(0) @binding(0) var<storage, read> floats: array<f32>;\n".into(),
            floats: Vec::new(),
            body: String::new(),
            variables: 0,
        }
    }

    /// One without sums, whose results have no padding.
    pub fn unpadded(rows: Rows, width: usize) -> Self {
        Self { stride: width, ..Self::new(rows, width, None) }
    }

    /// The name of a buffer that it reads as an array of `element`.
    pub fn input(&mut self, buffer: Buffer, element: &str) -> String {
        self.bind(buffer, "read", element)
    }

    fn bind(&mut self, buffer: Buffer, access: &str, element: &str) -> String {
        if let Some(index) = self.buffers.iter().position(|&bound| bound == buffer) {
            return format!("buffer{}", index + 1);
        }
        self.buffers.push(buffer);
        let binding = self.buffers.len();
        self.declarations +=
            &format!("@group(0) @binding({binding}) var<storage, {access}> buffer{binding}: array<{element}>;\n");
        format!("buffer{binding}")
    }

    /// One of a value's elements.
    pub fn element(&mut self, held: Held, row: &str, channel: &str) -> String {
        format!("{}[({row}) * {}u + {}u + {channel}]", self.input(held.buffer, "f32"), held.stride, held.column)
    }

    pub fn float(&mut self, value: f32) -> String {
        self.floats.push(value);
        format!("floats[{}]", self.floats.len() - 1)
    }

    /// Channel `c` of a vector that repeats along the row.
    pub fn vector(&mut self, values: &[f32]) -> String {
        let start = self.floats.len();
        self.floats.extend(values);
        format!("floats[{start}u + c % {}u]", values.len())
    }

    fn each(&self) -> usize {
        self.segment.div_ceil(REDUCING_THREADS)
    }

    fn variable(&mut self) -> String {
        self.variables += 1;
        format!("v{}", self.variables)
    }

    fn for_each_channel(&mut self, statement: &str) {
        let unroll = if self.each() <= MOST_UNROLLED { "@unroll " } else { "" };
        self.body += &format!(
            "    {unroll}for (var e = 0u; e < EACH; e++) {{ let c = channel(group.y, id, e); {statement} }}\n"
        );
    }

    /// Works an expression out for each channel, and keeps the result.
    pub fn compute(&mut self, expression: &str) -> String {
        let name = self.variable();
        self.body += &format!("    var {name}: array<f32, EACH>;\n");
        self.for_each_channel(&format!("{name}[e] = {expression};"));
        format!("{name}[e]")
    }

    /// The sum of `term` for each `rank` below `count`, from left to right.
    pub fn sum_over_ranks(&mut self, count: usize, term: &str) -> String {
        let sum = self.compute("0.0");
        self.for_each_channel(&format!("for (var rank = 0u; rank < {count}u; rank++) {{ {sum} += {term}; }}"));
        sum
    }

    /// The mean of an expression over the segment.
    pub fn mean(&mut self, expression: &str) -> String {
        let name = self.variable();
        self.body += &format!("    var {name} = 0.0;\n");
        self.for_each_channel(&format!("{name} += select(0.0, {expression}, is_own(group.y, id, e));"));
        self.body += &format!("    {name} = sum_of_all(id, vec4({name})).x / f32(SEGMENT);\n");
        name
    }

    /// It fills the padding with zeros.
    pub fn store(&mut self, expression: &str, to: Buffer) {
        let buffer = self.bind(to, "read_write", "f32");
        self.for_each_channel(&format!("if is_own(group.y, id, e) {{ {buffer}[row * STRIDE + c] = {expression}; }}"));
        self.body += &format!("    if is_padding(group.y, id) {{ {buffer}[row * STRIDE + WIDTH + id] = 0.0; }}\n");
    }

    /// `name` says what it computes.
    pub fn finish(self, name: String, plan: &mut Plan) -> Launch {
        let constants =
            vec![("WIDTH", self.width), ("STRIDE", self.stride), ("SEGMENT", self.segment), ("EACH", self.each())];
        let Self { rows, declarations, body, .. } = self;
        let text = format!(
            "{declarations}\n@compute @workgroup_size(THREADS)\n\
             fn main(@builtin(workgroup_id) dispatched: vec3u, @builtin(local_invocation_index) id: u32) {{\n    \
             let group = in_launch(dispatched);\n    \
             let row = group.x;\n{body}}}\n"
        );
        let floats = plan.constant(Content::Floats(self.floats));
        Launch {
            name: "row-wise",
            kernel: Kernel::row_wise(name, &text),
            constants,
            args: args![first_row: rows.first()],
            buffers: [vec![floats], self.buffers].concat(),
            grid: Grid::Rows(rows, self.width.div_ceil(self.segment)),
        }
    }
}
