//! Every kernel path that this processor has, against the interpreter.

mod loading;
mod lockstep;
mod odd_shapes;

use std::io::Write;

use tokmill_cpu::{CpuWith, Kernels};
use tokmill_runtime::Platform;

use crate::lockstep::Lockstep;

fn cpu(kernels: Kernels, threads: usize) -> CpuWith {
    CpuWith { kernels, threads: threads.try_into().unwrap() }
}

fn passes(platform: &dyn Platform, wanted: impl Fn(&str) -> bool) {
    let checks: Vec<_> = tokmill_conformance::CHECKS.iter().filter(|check| wanted(check.name)).collect();
    assert!(!checks.is_empty());
    for check in checks.iter() {
        check.assert(platform);
    }
}

/// The fastest path that does not round to bf16, on one thread, with it and the slower x86 paths on more threads held
/// to the same bits.
mod on_any_threads_and_vector_path {
    use super::*;

    fn all() -> Lockstep {
        let paths: Vec<_> = Kernels::available().into_iter().filter(|path| !path.has_pairs()).collect();
        let others = paths[1..].iter().filter(|path| path.name() != "portable").map(|&path| cpu(path, 2));
        Lockstep([cpu(paths[0], 1), cpu(paths[0], 3)].into_iter().chain(others).collect())
    }

    tokmill_conformance::tests!(all());
}

/// They differ from the others in their matmuls alone, so they skip the checks of long texts.
#[test]
fn the_paths_with_bf16_pairs_are_accurate_and_give_the_same_bits_on_any_threads() {
    for path in Kernels::available().into_iter().filter(|path| path.has_pairs()) {
        let platform = Lockstep(vec![cpu(path, 1), cpu(path, 3)]);
        passes(&platform, |name| {
            let kinds = ["accuracy_", "same_bits_", "encoder_", "random_decoders_1", "random_encoders_0"];
            kinds.iter().any(|kind| name.starts_with(kind)) && !name.contains("long")
        });
    }
}

/// Where it is the only path, it has had every check above. Elsewhere it skips the sampler, which no path touches, and
/// the largest cases, which would double the time of the suite.
mod portable {
    use super::*;

    fn portable() -> CpuWith {
        cpu(Kernels::available().pop().unwrap(), 2)
    }

    #[test]
    fn matches_the_interpreter() {
        let large = ["wide", "long", "llama", "qwen3", "fp8_weights", "gemma", "keys_576", "unfused"];
        passes(&portable(), |name| name.strip_prefix("accuracy_").is_some_and(|case| !large.contains(&case)));
    }

    #[test]
    fn gives_the_same_bits() {
        passes(&portable(), |name| {
            ["same_bits_window", "same_bits_moe_40", "same_bits_fp8_kv", "brief_shared_pages"].contains(&name)
                || name == "state_snapshots_odd_heads"
        });
    }
}

#[test]
fn the_portable_path_is_always_there() {
    let names: Vec<_> = Kernels::available().into_iter().map(Kernels::name).collect();
    // Past the harness's capture, so that every run says what it covered.
    writeln!(std::io::stderr(), "kernel paths under test: {}", names.join(", ")).unwrap();
    assert_eq!(names.last(), Some(&"portable"));
}
