//! The kernels' sources, and how one is put together for a launch.
//!
//! The sources are WGSL with one addition: `@unroll` before `for (var i = 0u; i < COUNT; i++)`, where the count is a
//! number or one of the host's constants. Arrays stay in registers only under constant indices, and a driver may leave
//! any loop rolled.

pub mod abi;

use std::borrow::Cow;

/// The most that any kernel needs, and so the least that a GPU must have. Metal and DirectX 12 have no more workgroup
/// memory than this.
pub const MAX_WORKGROUP_BYTES: usize = 32 << 10;
pub const MAX_THREADS: usize = 256;
pub const MAX_BUFFERS: usize = 7;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// That of its last file, or for a generated one, its ops.
    pub name: Cow<'static, str>,
    text: Cow<'static, str>,
}

/// A file of `kernels/`, after those that it builds on.
macro_rules! kernel {
    ($name:literal $(after $($header:literal),+)?) => {
        Kernel {
            name: Cow::Borrowed($name),
            text: Cow::Borrowed(concat!(
                include_str!("../../kernels/common.wgsl"),
                $($(include_str!(concat!("../../kernels/", $header, ".wgsl")),)+)?
                include_str!(concat!("../../kernels/", $name, ".wgsl")),
            )),
        }
    };
}

pub const PLACE: Kernel = kernel!("place");
pub const EMBED: Kernel = kernel!("embed" after "weights");
pub const STAND_IN: Kernel = kernel!("stand_in");
pub const ADD_NORM: Kernel = kernel!("add_norm" after "reduce");
pub const MATMUL_SLICES: Kernel = kernel!("matmul_slices" after "weights", "matmul", "matmul_rows");
pub const MATMUL_PANELS: Kernel = kernel!("matmul_panels" after "weights", "matmul", "matmul_rows");
pub const CONV: Kernel = kernel!("matmul_panels" after "weights", "matmul", "matmul_windows");
pub const MOMENTS: Kernel = kernel!("moments" after "reduce");
pub const ROPE: Kernel = kernel!("rope" after "pool");
pub const STORE_KV: Kernel = kernel!("store_kv" after "pool");
pub const ATTENTION: Kernel = kernel!("attention" after "pool", "fold");
pub const MERGE: Kernel = kernel!("merge" after "fold");
pub const SWIGLU: Kernel = kernel!("swiglu");
pub const ROUTE: Kernel = kernel!("route" after "reduce");
pub const GROUP: Kernel = kernel!("group");
pub const ADJUST: Kernel = kernel!("adjust");
pub const POOL_TOKENS: Kernel = kernel!("pool_tokens" after "reduce");
pub const PICK: Kernel = kernel!("pick" after "reduce", "noise");
pub const ACCEPT: Kernel = kernel!("accept");
const ROW_WISE: Kernel = kernel!("rowwise" after "reduce");

/// The threads of a kernel that includes reduce.wgsl.
pub const REDUCING_THREADS: usize = 256;

/// A kernel's `args` are the step's size, and from this offset on, its launch's own.
pub const SIZE_BYTES: usize = size_of::<abi::Size>().next_multiple_of(16);
pub const ARGS_BYTES: usize = 96;

pub type Constants = Vec<(&'static str, usize)>;
pub type Args = Vec<(&'static str, Arg)>;

#[derive(Clone, Copy)]
pub enum Arg {
    Count(usize),
    Float(f32),
}

impl From<usize> for Arg {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<bool> for Arg {
    fn from(flag: bool) -> Self {
        Self::Count(flag.into())
    }
}

impl From<f32> for Arg {
    fn from(float: f32) -> Self {
        Self::Float(float)
    }
}

/// The fields of a kernel's `args`, written as in a struct expression.
macro_rules! args {
    (@ $name:ident) => { $name };
    (@ $name:ident $value:expr) => { $value };
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        vec![$((stringify!($name), $crate::kernels::Arg::from($crate::kernels::args!(@ $name $($value)?)))),*]
    };
}
pub(crate) use args;

impl Kernel {
    /// `text` has the bindings and the entry point, and builds on rowwise.wgsl.
    pub fn row_wise(name: String, text: &str) -> Self {
        Self { name: name.into(), text: format!("{}{text}", ROW_WISE.text).into() }
    }

    /// The whole of its WGSL. It has the names and types of `args`, but not their values.
    pub fn source(&self, constants: &Constants, args: &Args) -> String {
        let constants = [constants, &abi::CONSTANTS[..]].concat();
        let mut source = String::new();
        for (name, value) in &constants {
            source += &format!("const {name} = {value}u;\n");
        }
        source += abi::STRUCTS;
        source += &format!("struct Args {{ @size({SIZE_BYTES}) size: Size, ");
        for (name, arg) in args {
            source += &format!("{name}: {}, ", if let Arg::Float(_) = arg { "f32" } else { "u32" });
        }
        source + "}\n" + &unroll(&self.text, &constants)
    }
}

fn unroll(text: &str, constants: &[(&str, usize)]) -> String {
    let Some((before, rest)) = text.split_once("@unroll for (var ") else { return text.into() };
    let (header, rest) = rest.split_once('{').expect("a loop has a body");
    let words: Vec<_> = header.split([' ', ';']).collect();
    let [index, "=", "0u", "", _, "<", count, ..] = words[..] else { panic!("cannot unroll {header}") };
    let constant = constants.iter().find(|constant| constant.0 == count).map(|constant| constant.1);
    let count = constant.or(count.parse().ok()).unwrap_or_else(|| panic!("{count} is not a constant of the host's"));
    let mut depth = 1;
    let closes = |letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        depth == 0
    };
    let (body, after) = rest.split_once(closes).expect("braces match");
    let body = unroll(body, constants);
    let copies: String = (0..count).map(|value| format!("{{ const {index} = {value}u;{body}}}")).collect();
    format!("{before}{copies}{}", unroll(after, constants))
}
