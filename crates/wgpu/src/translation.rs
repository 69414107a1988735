//! Tests what can be known about the kernels on Metal and DirectX 12 without such a GPU.

use std::collections::BTreeMap;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module};
use tokmill_conformance::{decoders, random_decoders, varied_decoders};
use tokmill_program::Program;
use tokmill_runtime::{Batching, Fusion, Options, Platform};

use crate::Wgpu;
use crate::kernels::{MAX_BUFFERS, MAX_THREADS, MAX_WORKGROUP_BYTES};
use crate::lower::{Limits, lower};
use crate::plan::Launch;

/// With fusion on, and then with it off.
fn launches((program, options): (Program, Options)) -> impl Iterator<Item = Launch> {
    let limits = Limits { binding_bytes: usize::MAX, piece_bytes: usize::MAX };
    [Fusion::On, Fusion::Off].into_iter().flat_map(move |fusion| {
        let plan = lower(&program, &Options { fusion, ..options.clone() }, limits, 1).unwrap();
        plan.forward.into_iter().chain(plan.sample)
    })
}

/// Each variant's source, with its kernel's name.
fn variants() -> BTreeMap<String, String> {
    let options = Options::new(Batching::new(64, 64, 512), 4096, 1000);
    let fixed = decoders().into_iter().chain(varied_decoders()).map(|program| (program, options.clone()));
    // The fixed programs have the other kernels at their largest, and those take long to translate.
    let random = random_decoders(&Wgpu.features()).into_iter().flat_map(launches);
    let generated = random.filter(|launch| launch.name == "row-wise");
    let variant = |launch: Launch| (launch.kernel.source(&launch.constants, &launch.args), launch.kernel.name.into());
    fixed.flat_map(launches).chain(generated).map(variant).collect()
}

fn assert_fits(name: &str, module: &Module, info: &ModuleInfo) {
    let used = module.global_variables.iter().filter(|(handle, _)| !info.get_entry_point(0)[*handle].is_empty());
    let shared = used.filter(|(_, global)| global.space == AddressSpace::WorkGroup);
    let bytes = shared.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16));
    let buffers = module.global_variables.iter().filter(|(_, global)| global.binding.is_some());
    assert!(bytes.sum::<u32>() as usize <= MAX_WORKGROUP_BYTES, "{name}");
    assert!(module.entry_points[0].workgroup_size.iter().product::<u32>() as usize <= MAX_THREADS, "{name}");
    assert!(buffers.count() <= MAX_BUFFERS, "{name}");
}

#[test]
fn every_kernel_fits_the_least_gpu_and_translates_to_msl_and_hlsl() {
    let variants = variants();
    for name in ["route", "merge", "accept", "store_kv", "layer norm", "rotate", "positions", "experts", "copy", " + "]
    {
        assert!(variants.values().any(|found| found.contains(name)), "no kernel is named like {name:?}");
    }
    for (source, name) in &variants {
        let module = naga::front::wgsl::parse_str(source).expect(name);
        let info = Validator::new(ValidationFlags::all(), Capabilities::IMMEDIATES).validate(&module).expect(name);
        assert_fits(name, &module, &info);

        let options = msl::Options { lang_version: (2, 0), ..Default::default() };
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default()).expect(name);
        assert!(written.entry_point_names[0].is_ok(), "{name}");

        let options = hlsl::Options { immediates_target: Some(Default::default()), ..Default::default() };
        let mut text = String::new();
        let written = hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None);
        assert!(written.expect(name).entry_point_names[0].is_ok(), "{name}");
    }
}
