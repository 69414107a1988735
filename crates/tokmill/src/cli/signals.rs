//! The ways in which the process is asked to stop.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
pub use tokio::signal::windows::{ctrl_break as terminations, ctrl_c as interrupts};

#[cfg(unix)]
pub fn interrupts() -> io::Result<Signal> {
    signal(SignalKind::interrupt())
}

#[cfg(unix)]
fn terminations() -> io::Result<Signal> {
    signal(SignalKind::terminate())
}

/// Resolves at the first signal of either kind. A second one ends the process at once.
pub fn stop() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (terminations()?, interrupts()?);
    let mut next = async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    Ok(async move {
        next().await;
        tokio::spawn(async move {
            next().await;
            tracing::warn!("stopped by a second signal");
            super::log::flush();
            std::process::exit(1);
        });
    })
}
