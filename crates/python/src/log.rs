//! Hands `tracing`'s events to Python's `logging`, under the name `tokmill`.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Mutex;

use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::error::with_keywords;

/// Past this many, the oldest lines that no call has come for are dropped.
const WAITING_LINES: usize = 1024;

static LINES: Mutex<VecDeque<(Level, String)>> = Mutex::new(VecDeque::new());

/// Only the first call has an effect.
pub fn collect() {
    // A line for each request suits a server alone.
    let filter = Targets::new().with_default(Level::INFO).with_target("tokmill_frontend::reply", LevelFilter::OFF);
    let lines = tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false).with_writer(Queue);
    tracing_subscriber::registry().with(lines).with(filter).try_init().ok();
}

pub fn forward(py: Python) -> PyResult<()> {
    let lines = LINES.lock().map(|mut lines| std::mem::take(&mut *lines)).unwrap_or_default();
    for (level, line) in lines {
        let method = match level {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "info",
        };
        let logger = py.import("logging")?.call_method1("getLogger", ("tokmill",))?;
        logger.call_method1(method, ("%s", with_keywords(line.trim())))?;
    }
    Ok(())
}

struct Queue;

/// The subscriber formats a whole event, and then writes it in one call.
struct Event(Level);

impl MakeWriter<'_> for Queue {
    type Writer = Event;

    fn make_writer(&self) -> Event {
        Event(Level::INFO)
    }

    fn make_writer_for(&self, event: &Metadata) -> Event {
        Event(*event.level())
    }
}

impl Write for Event {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if let Ok(mut lines) = LINES.lock() {
            if lines.len() == WAITING_LINES {
                lines.pop_front();
            }
            lines.push_back((self.0, String::from_utf8_lossy(line).into_owned()));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
