//! These run on the device that the platform chooses, which is a software rasteriser if there is no other.

mod packed;

use anyhow::Result;
use tokmill_conformance::Check;
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Device, Encoder, Feature, Fusion, Options, Platform, Runner, Unavailable};
use tokmill_wgpu::{Limits, Wgpu};

tokmill_conformance::tests!(
    #[ignore = "needs a GPU or lavapipe"]
    Wgpu
);

/// A GPU that allows less.
struct Cramped(Limits);

impl Cramped {
    /// With bindings of this many bytes for weights and KV.
    fn pieces(piece_bytes: usize) -> Self {
        Self(Limits { piece_bytes, ..Limits::NONE })
    }

    /// The same for every buffer.
    fn bindings(binding_bytes: usize) -> Self {
        Self(Limits { binding_bytes, ..Limits::NONE })
    }
}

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
        Wgpu::compile_within(program, options, self.0)
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Wgpu::compile_encoder_within(program, largest, fusion, self.0)
    }
}

/// Each limit holds 64 rows of the widest matrix and not much more, and less than one KV head.
#[test]
#[ignore = "needs a GPU or lavapipe"]
fn cutting_weights_and_kv_into_pieces_changes_no_error() {
    for (name, bytes) in [("brief_dense", 70_000), ("brief_window", 60_000), ("brief_moe", 1_000_000)] {
        let check = Check::named(name).run;
        assert_eq!(check(&Cramped::pieces(bytes)).unwrap(), check(&Wgpu).unwrap(), "{name}");
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_matrix_that_cannot_be_cut_small_enough_is_refused() {
    let error = (Check::named("brief_dense").run)(&Cramped::pieces(1000)).unwrap_err();
    assert!(format!("{error:#}").contains("do not fit in the 1000 bytes of a binding"), "{error:#}");
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn cutting_launches_into_dispatches_changes_no_error() {
    let cramped = Cramped(Limits { workgroups: 2, ..Limits::NONE });
    for name in ["brief_moe", "embeddings_short_source", "random_encoders_0"] {
        let check = Check::named(name).run;
        assert_eq!(check(&cramped).unwrap(), check(&Wgpu).unwrap(), "{name}");
    }
}

/// Its widest rows take 4,608 bytes. The batch has 261 of them, and its largest item 157.
#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_batch_too_large_for_a_binding_takes_several_passes_and_an_item_is_refused() {
    let check = Check::named("encoder_denoiser").run;
    assert_eq!(check(&Cramped::bindings(157 * 4608)).unwrap(), check(&Wgpu).unwrap());
    let error = check(&Cramped::bindings(156 * 4608)).unwrap_err();
    assert!(error.to_string().contains("one item needs a buffer of 723456 bytes"), "{error:#}");
}
