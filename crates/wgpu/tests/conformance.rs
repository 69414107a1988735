use tokmill_program::Feature::*;

tokmill_conformance::tests!(tokmill_wgpu::Wgpu, lacking: [Fp8Weights, Fp8Kv, DraftModel, SparseAttention, Sleep, RoutedExperts]);
