//! Tests what can be known about the kernels on Metal and DirectX 12 without such a GPU.

use std::collections::BTreeMap;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module};
use tokmill_runtime::{Batching, Options};

use crate::adapter::{KERNEL_BUFFERS, WORKGROUP_BYTES, WORKGROUP_THREADS};
use crate::kernels::source;
use crate::lower::lower;

/// Each variant's source, with the name of a launch that uses it.
fn variants() -> BTreeMap<String, &'static str> {
    let options = Options::new(Batching::new(64, 64, 512), 4096, 1000);
    let plan = |program| lower(&program, &options, [usize::MAX; 2], 1).unwrap();
    let plans = tokmill_conformance::decoders().into_iter().map(plan);
    let launches = plans.flat_map(|plan| plan.forward.into_iter().chain(plan.sample));
    launches.map(|launch| (source(&launch), launch.name)).collect()
}

fn assert_fits(name: &str, module: &Module, info: &ModuleInfo) {
    let used = module.global_variables.iter().filter(|(handle, _)| !info.get_entry_point(0)[*handle].is_empty());
    let shared = used.filter(|(_, global)| global.space == AddressSpace::WorkGroup);
    let bytes = shared.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16));
    let buffers = module.global_variables.iter().filter(|(_, global)| global.binding.is_some());
    assert!(bytes.sum::<u32>() <= WORKGROUP_BYTES, "{name}");
    assert!(module.entry_points[0].workgroup_size.iter().product::<u32>() <= WORKGROUP_THREADS, "{name}");
    assert!(buffers.count() as u32 <= KERNEL_BUFFERS, "{name}");
}

#[test]
fn every_kernel_fits_the_least_gpu_and_translates_to_msl_and_hlsl() {
    let variants = variants();
    assert!(["route", "merge", "accept"].iter().all(|name| variants.values().any(|found| found == name)));
    for (source, name) in variants {
        let module = naga::front::wgsl::parse_str(&source).expect(name);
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
