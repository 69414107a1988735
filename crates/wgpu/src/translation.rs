//! Tests what can be known about the kernels on Metal and DirectX 12 without such a GPU.

use std::collections::BTreeMap;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module};
use tokmill_conformance::{decoders, encoders, random_decoders, random_encoders, varied_decoders};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Batching, Fusion, Options, Platform};

use crate::Wgpu;
use crate::kernels::{MAX_BUFFERS, MAX_THREADS, MAX_WORKGROUP_BYTES};
use crate::lower::{self, Limits};
use crate::plan::{Capacity, Launch};

/// With fusion on, and then with it off.
fn launches((program, options): (Program, Options)) -> impl Iterator<Item = Launch> {
    [Fusion::On, Fusion::Off].into_iter().flat_map(move |fusion| {
        let plan = lower::decoder(&program, &Options { fusion, ..options.clone() }, Limits::NONE, 1).unwrap();
        plan.forward.into_iter().chain(plan.sample)
    })
}

/// The same for an encoder.
fn encoder_launches((program, largest): (Program, Extent)) -> impl Iterator<Item = Launch> {
    let capacity = Capacity::new(&program, &largest, 1);
    let plan = move |fusion| lower::encoder(&program, &capacity, fusion, Limits::NONE).unwrap();
    [Fusion::On, Fusion::Off].map(plan).into_iter().flat_map(|plan| plan.forward)
}

/// Each variant's source, with its kernel's name.
fn variants() -> BTreeMap<String, String> {
    let options = Options { embeddings: true, ..Options::new(Batching::new(64, 64, 512), 4096, 1000) };
    let fixed = decoders().into_iter().chain(varied_decoders()).map(|program| (program, options.clone()));
    // The fixed programs have the other kernels at their largest, and those take long to translate.
    let random = random_decoders(&Wgpu.features()).into_iter().flat_map(launches);
    let random = random.chain(random_encoders(&Wgpu.features()).into_iter().flat_map(encoder_launches));
    let generated = random.filter(|launch| launch.name == "row-wise");
    let variant = |launch: Launch| (launch.kernel.source(&launch.constants, &launch.args), launch.kernel.name.into());
    let fixed = fixed.flat_map(launches).chain(encoders().into_iter().flat_map(encoder_launches));
    fixed.chain(generated).map(variant).collect()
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
    let by_hand = ["route", "merge", "accept", "store_kv", "moments", "stand_in", "pool_tokens"];
    let generated = ["layer norm", "group norm", "rotate", "positions", "experts", "join", "copy", "pack", " + "];
    for name in by_hand.into_iter().chain(generated) {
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
