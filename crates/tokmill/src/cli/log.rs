//! Everything that the commands write to standard error.
//!
//! A write to a pipe that nobody reads blocks for ever. So a command that must not stall hands its lines to a queue,
//! and one thread writes them. When the queue is full its oldest lines are dropped, and a later line gives their count.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use clap::ValueEnum;
use serde_json::json;
use tracing::Level;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// The most text that waits for a slow reader: some thousands of lines.
const QUEUE_BYTES: usize = 1 << 20;
/// At exit, the queue gets this long to drain. Then its last `LAST_LINES` get as long again.
const EXIT_WAIT: Duration = Duration::from_secs(1);
const LAST_LINES: usize = 16;

/// Unset if lines are written directly.
static QUEUE: OnceLock<Queue> = OnceLock::new();

static SETTINGS: OnceLock<(Format, Level)> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// It takes Python's names for the levels too, as vLLM does.
pub fn level(name: &str) -> Result<Level, tracing::metadata::ParseLevelError> {
    match name.to_ascii_lowercase().as_str() {
        "warning" => Ok(Level::WARN),
        "critical" => Ok(Level::ERROR),
        other => other.parse(),
    }
}

/// Sends `tracing`'s events to standard error. With `never_block`, no thread ever waits for its reader.
pub fn init(format: Format, level: Level, never_block: bool) -> FlushOnDrop {
    SETTINGS.get_or_init(|| (format, level));
    let subscriber = tracing_subscriber::fmt().with_max_level(level).with_target(false).log_internal_errors(false);
    let subscriber = subscriber.with_writer(|| EventWriter);
    match format {
        Format::Text => subscriber.init(),
        Format::Json => subscriber.json().flatten_event(true).init(),
    }
    if never_block {
        let queue = QUEUE.get_or_init(Queue::default);
        let writer = std::thread::Builder::new().name("log".into());
        writer.spawn(move || queue.write_for_ever(format)).expect("a process that has just started can have a thread");
        // The usual hook writes to standard error itself.
        std::panic::set_hook(Box::new(|panic| {
            let backtrace = Backtrace::capture();
            let backtrace = (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.to_string());
            tracing::error!(thread = std::thread::current().name(), backtrace, "{panic}");
        }));
    }
    FlushOnDrop
}

/// The flags with which a child process logs as this one does.
pub fn flags() -> Vec<String> {
    let Some((format, level)) = SETTINGS.get() else { return Vec::new() };
    let format = if *format == Format::Json { "json" } else { "text" };
    vec![format!("--log-format={format}"), format!("--log-level={level}")]
}

/// Calls [`flush`] when `main` returns or panics.
#[must_use]
pub struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        flush();
    }
}

/// Writes one line for the user, whatever the level of the log. Unlike `eprintln!`, it does not panic on a closed pipe.
pub fn print(text: &str) {
    let line = escape(text) + "\n";
    match QUEUE.get() {
        Some(queue) => queue.push(line),
        None => drop(io::stderr().write_all(line.as_bytes())),
    }
}

/// For just before the process ends: gives the last lines a moment to reach a reader, if there is one.
pub fn flush() {
    let Some(queue) = QUEUE.get() else { return };
    if !queue.wait_until_written() {
        queue.lock().drop_oldest_while(|state| state.lines.len() > LAST_LINES);
        queue.wait_until_written();
    }
}

/// Escapes whatever could end a line, steer a terminal or reorder the text around it. The escapes are JSON's, so a
/// JSON line stays valid and keeps its meaning.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let is_separator_or_bidi = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character == '\n' {
            escaped.push_str("\\n");
        } else if character.is_control() || is_separator_or_bidi {
            write!(escaped, "\\u{:04x}", u32::from(character)).expect("a string takes any text");
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// The subscriber formats a whole event, and then writes it in one call.
struct EventWriter;

impl Write for EventWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        print(&String::from_utf8_lossy(event.strip_suffix(b"\n").unwrap_or(event)));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    has_lines: Condvar,
    is_written: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    bytes: usize,
    /// The lines that were lost since the last count was written.
    dropped: u64,
    is_writing: bool,
}

impl State {
    fn pop(&mut self) -> Option<String> {
        let line = self.lines.pop_front()?;
        self.bytes -= line.len();
        Some(line)
    }

    fn drop_oldest_while(&mut self, has_too_many: impl Fn(&Self) -> bool) {
        while has_too_many(self) && self.pop().is_some() {
            self.dropped += 1;
        }
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, line: String) {
        let mut state = self.lock();
        state.drop_oldest_while(|state| state.bytes + line.len() > QUEUE_BYTES);
        state.bytes += line.len();
        state.lines.push_back(line);
        self.has_lines.notify_one();
    }

    fn write_for_ever(&self, format: Format) {
        let mut state = self.lock();
        loop {
            let Some(line) = state.pop() else {
                state.is_writing = false;
                self.is_written.notify_all();
                state = self.has_lines.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.is_writing = true;
            let dropped = std::mem::take(&mut state.dropped);
            drop(state);

            let text = if dropped == 0 { line } else { dropped_notice(format, dropped) + &line };
            let result = io::stderr().write_all(text.as_bytes());
            state = self.lock();
            // A full disk may get space again, and a named pipe a new reader.
            if result.is_err() {
                state.dropped += dropped + 1;
            }
        }
    }

    /// False if [`EXIT_WAIT`] passes first.
    fn wait_until_written(&self) -> bool {
        let is_busy = |state: &mut State| state.is_writing || !state.lines.is_empty();
        let waited = self.is_written.wait_timeout_while(self.lock(), EXIT_WAIT, is_busy);
        waited.is_ok_and(|(_, wait)| !wait.timed_out())
    }
}

/// A line in the subscriber's format. It cannot be an event, since the queue or the log's level could drop that too.
fn dropped_notice(format: Format, dropped: u64) -> String {
    let message = "log lines were dropped, because standard error did not take them";
    let mut timestamp = String::new();
    SystemTime.format_time(&mut Writer::new(&mut timestamp)).expect("a string takes any text");
    match format {
        Format::Text => format!("{timestamp}  WARN {message} dropped={dropped}\n"),
        Format::Json => {
            format!("{}\n", json!({"timestamp": timestamp, "level": "WARN", "message": message, "dropped": dropped}))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_start_a_line_or_steer_a_terminal() {
        let text = "é\r\nERROR \u{1b}[2J\u{9b}\u{85}\u{2028}\u{202e}";
        assert_eq!(escape(text), r"é\u000d\nERROR \u001b[2J\u009b\u0085\u2028\u202e");
        assert_eq!(serde_json::from_str::<String>(&escape(&json!(text).to_string())).unwrap(), text);
    }
}
