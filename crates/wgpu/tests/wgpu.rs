//! These run on the device that the platform chooses, which is a software rasteriser if there is no other.

use anyhow::Result;
use tokmill_conformance::Check;
use tokmill_program::Program;
use tokmill_runtime::{Device, Feature, Options, Platform, Runner, Unavailable};
use tokmill_wgpu::Wgpu;

tokmill_conformance::tests!(
    #[ignore = "needs a GPU or lavapipe"]
    Wgpu
);

/// With bindings of this many bytes for weights and KV.
struct Cramped(usize);

impl Platform for Cramped {
    fn name(&self) -> &'static str {
        Wgpu.name()
    }

    fn features(&self) -> Vec<Feature> {
        Wgpu.features()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        Wgpu.probe()
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        Wgpu::compile_in_pieces(program, options, self.0)
    }
}

/// Each limit holds 64 rows of the widest matrix and not much more, and less than one KV head.
#[test]
#[ignore = "needs a GPU or lavapipe"]
fn cutting_weights_and_kv_into_pieces_changes_no_error() {
    for (name, bytes) in [("brief_dense", 70_000), ("brief_window", 60_000), ("brief_moe", 1_000_000)] {
        let check = Check::named(name).run;
        assert_eq!(check(&Cramped(bytes)).unwrap(), check(&Wgpu).unwrap(), "{name}");
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_matrix_that_cannot_be_cut_small_enough_is_refused() {
    let error = (Check::named("brief_dense").run)(&Cramped(1000)).unwrap_err();
    assert!(format!("{error:#}").contains("do not fit in the 1000 bytes of a binding"), "{error:#}");
}
