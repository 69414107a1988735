//! Puts a kernel's source together, and compiles it.
//!
//! The sources are WGSL with one addition: `@unroll` before `for (var i = 0u; i < COUNT; i++)`, where the count is a
//! number or one of the host's constants. Arrays stay in registers only under constant indices, and a driver may leave
//! any loop rolled.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, anyhow};
use wgpu::{BindGroupLayout, BufferBindingType, ComputePipeline, ShaderRuntimeChecks};

use crate::abi;
use crate::gpu::Gpu;
use crate::launch::Launch;

/// The name of its last file, and the text of all.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub name: &'static str,
    text: &'static str,
}

macro_rules! kernel {
    ($name:literal $(after $($header:literal),+)?) => {
        Kernel { name: $name, text: concat!(
            include_str!("../kernels/common.wgsl"),
            $($(include_str!(concat!("../kernels/", $header, ".wgsl")),)+)?
            include_str!(concat!("../kernels/", $name, ".wgsl")),
        ) }
    };
}

pub const PLACE: Kernel = kernel!("place");
pub const EMBED: Kernel = kernel!("embed" after "weights");
pub const ADD_NORM: Kernel = kernel!("add_norm" after "reduce");
pub const MATMUL_SLICES: Kernel = kernel!("matmul_slices" after "weights", "matmul");
pub const MATMUL_PANELS: Kernel = kernel!("matmul_panels" after "weights", "matmul");
pub const ROPE: Kernel = kernel!("rope");
pub const ATTENTION: Kernel = kernel!("attention" after "fold");
pub const MERGE: Kernel = kernel!("merge" after "fold");
pub const SWIGLU: Kernel = kernel!("swiglu");
pub const ROUTE: Kernel = kernel!("route" after "reduce");
pub const GROUP: Kernel = kernel!("group");
pub const ADJUST: Kernel = kernel!("adjust");
pub const PICK: Kernel = kernel!("pick" after "reduce", "noise");
pub const ACCEPT: Kernel = kernel!("accept");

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

#[derive(Clone)]
pub struct Pipeline {
    pub compiled: ComputePipeline,
    pub layout: BindGroupLayout,
}

type Compiled = Arc<OnceLock<Result<Pipeline, String>>>;

#[derive(Default)]
pub struct Pipelines(Mutex<HashMap<(&'static str, Constants), Compiled>>);

impl Gpu {
    pub fn pipeline(&self, launch: &Launch) -> Result<Pipeline> {
        let (Kernel { name, .. }, constants) = (launch.kernel, launch.constants.clone());
        let once = self.pipelines.0.lock().expect("no lookup panics").entry((name, constants)).or_default().clone();
        let compile = || self.checked(|| Ok(self.compile(name, source(launch)))).map_err(|error| format!("{error:#}"));
        once.get_or_init(compile).clone().map_err(|error| anyhow!("the {name} kernel does not compile: {error}"))
    }

    #[allow(unsafe_code)]
    fn compile(&self, name: &str, source: String) -> Pipeline {
        let (device, label) = (&self.device, Some(name));
        let bindings = (0..).zip(source.lines().filter(|line| line.starts_with("@group(0)")));
        let entry = |(binding, line): (u32, &str)| {
            let ty = BufferBindingType::Storage { read_only: !line.contains("read_write") };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        };
        let entries = &bindings.map(entry).collect::<Vec<_>>();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
        let whole = wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: ARGS_BYTES as u32,
        };

        let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
        let checks = ShaderRuntimeChecks { force_loop_bounding: false, ..ShaderRuntimeChecks::checked() };
        // SAFETY: every loop in the kernels counts towards a bound that it does not change, or narrows a range.
        let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
        let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&whole)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { compiled, layout }
    }
}

pub fn source(Launch { kernel, constants, args, .. }: &Launch) -> String {
    let field =
        |(name, arg): &(&str, Arg)| format!("{name}: {}, ", if let Arg::Float(_) = arg { "f32" } else { "u32" });
    let fields: String = args.iter().map(field).collect();
    let constants = [constants, &abi::CONSTANTS[..]].concat();
    let declared: String = constants.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect();
    let (structs, text) = (abi::STRUCTS, unroll(kernel.text, &constants));
    format!("{declared}{structs}struct Args {{ @size({SIZE_BYTES}) size: Size, {fields}}}\n{text}")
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
