//! Every kernel path that this processor has, against the interpreter.

mod lockstep;
mod odd_shapes;

use std::io::Write;

use tokmill_cpu::{CpuWith, Kernels};

fn cpu(kernels: Kernels, threads: usize) -> CpuWith {
    CpuWith { kernels, threads: threads.try_into().unwrap() }
}

/// The fastest path on one thread, with it and every other x86 path on more threads held to the same bits.
mod on_any_threads_and_vector_path {
    use super::lockstep::Lockstep;
    use super::*;

    fn all() -> Lockstep {
        let paths = Kernels::available();
        let others = paths[1..].iter().filter(|path| path.name() != "portable").map(|&path| cpu(path, 2));
        Lockstep([cpu(paths[0], 1), cpu(paths[0], 3)].into_iter().chain(others).collect())
    }

    tokmill_conformance::tests!(all());
}

mod portable {
    use super::*;

    tokmill_conformance::tests!(cpu(Kernels::available().pop().unwrap(), 2));
}

#[test]
fn the_portable_path_is_always_there() {
    let names: Vec<_> = Kernels::available().into_iter().map(Kernels::name).collect();
    // Past the harness's capture, so that every run says what it covered.
    writeln!(std::io::stderr(), "kernel paths under test: {}", names.join(", ")).unwrap();
    assert_eq!(names.last(), Some(&"portable"));
}
