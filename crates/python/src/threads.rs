//! How a Python thread waits for ours.
//!
//! Work that may touch a device gets a thread of its own, since it would change the current CUDA device of the caller's.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::log;

/// How long Ctrl-C may go unnoticed.
const PATIENCE: Duration = Duration::from_millis(50);

/// The id of the process that loaded a model first.
static OWNER: OnceLock<u32> = OnceLock::new();

/// Whether this process was forked from one that had loaded a model. It then has the pools of threads, but no threads.
pub fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != std::process::id())
}

/// It comes before all that needs our threads.
pub fn claim_process() -> PyResult<()> {
    OWNER.get_or_init(std::process::id);
    if !is_forked() {
        return Ok(());
    }
    Err(PyRuntimeError::new_err(
        "this process was forked from one that had loaded a model, and a fork copies no threads; fork before the \
         first LLM is made, or use multiprocessing's \"spawn\" method",
    ))
}

/// Calls `wait` without the GIL until it gives a value, or a signal's handler raises.
pub fn wait_for<T: Send>(py: Python, mut wait: impl FnMut(Duration) -> Option<T> + Send) -> PyResult<T> {
    loop {
        let value = py.detach(|| wait(PATIENCE));
        log::forward(py)?;
        match value {
            Some(value) => return Ok(value),
            None => py.check_signals()?,
        }
    }
}

/// After Ctrl-C the work goes on, and its result is dropped.
pub fn interruptible<T: Send + 'static>(py: Python, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
    let (sender, result) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(work()).ok())?;
    let wait =
        move |patience| Some(result.recv_timeout(patience)).filter(|it| !matches!(it, Err(RecvTimeoutError::Timeout)));
    wait_for(py, wait)?.map_err(|_| panicked())
}

/// Ctrl-C takes effect once the work has ended.
pub fn uninterruptible<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let result = py.detach(|| thread::scope(|scope| scope.spawn(work).join()));
    log::forward(py)?;
    result.map_err(|_| panicked())
}

fn panicked() -> PyErr {
    PyRuntimeError::new_err("a thread of the engine panicked; standard error has the cause")
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
