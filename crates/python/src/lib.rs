//! `tokmill._native`: the frontend, for the Python package in `python/tokmill`, which has vLLM's names and types.
//!
//! Requests come as JSON text, so that they are read as the server reads them, and without the GIL. No thread of ours
//! ever takes the GIL: results and log lines wait until a Python thread comes for them.
//!
//! Each module imports only from those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `inbox` | Starts requests, and hands Python what they have produced |
//! | `model` | Loads and closes a model, and changes its state |
//! | `generate`, `pool` | One request, from its JSON to its updates |
//! | `tokenizer` | The tokenizer and the chat template |
//! | `dlpack` | A trainer's tensors |
//! | `threads` | Waiting without the GIL, Ctrl-C and forks |
//! | `update`, `error`, `log` | What goes back to Python |

mod dlpack;
mod error;
mod generate;
mod inbox;
mod log;
mod model;
mod pool;
mod threads;
mod tokenizer;
mod update;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;
    use std::io::Write;
    use std::process::ExitCode;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{inbox::Inbox, model::Model, tokenizer::Tokenizer};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The `tokmill` command. `launcher` is a command line that starts it again. Returns whether it succeeded.
    #[pyfunction]
    fn run_command(py: Python, arguments: Vec<OsString>, launcher: Vec<OsString>) -> bool {
        let status = py.detach(|| tokmill::python::run_command(arguments, Some(launcher)));
        // Only a Rust `main` does this by itself.
        std::io::stdout().flush().ok();
        status == ExitCode::SUCCESS
    }
}
