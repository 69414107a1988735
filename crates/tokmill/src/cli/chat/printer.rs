//! Prints a reply as it comes: its text to standard output, and its reasoning and speed to standard error.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::Result;
use console::style;

use super::source::{Piece, Usage, printable};

/// When a reply had this many tokens.
#[derive(Clone, Copy)]
struct Arrival {
    time: Instant,
    tokens: u64,
}

pub struct Printer {
    asked: Instant,
    /// The first and the latest. Several tokens may come at once.
    arrivals: Option<(Arrival, Arrival)>,
    usage: Usage,
    text: String,
    is_reasoning: bool,
    is_cut_off: bool,
}

impl Printer {
    pub fn new() -> Self {
        Self {
            asked: Instant::now(),
            arrivals: None,
            usage: Usage::default(),
            text: String::new(),
            is_reasoning: false,
            is_cut_off: false,
        }
    }

    /// Returns the reply's text.
    pub fn print(mut self, mut pieces: impl Iterator<Item = Result<Piece>>) -> Result<String> {
        let outcome = pieces.try_for_each(|piece| self.add(piece?));
        self.end_reasoning();
        if outcome.is_ok() || !self.text.is_empty() {
            writeln!(io::stdout())?;
        }
        outcome?;
        if self.is_cut_off {
            eprintln!("(cut off at the token limit)");
        }
        if let Some(speed) = self.speed().filter(|_| io::stderr().is_terminal()) {
            eprintln!("{}\n", style(speed).for_stderr().dim());
        }
        Ok(self.text)
    }

    fn add(&mut self, piece: Piece) -> Result<()> {
        if let Some(usage) = piece.usage {
            if usage.completion_tokens > self.usage.completion_tokens {
                let latest = Arrival { time: Instant::now(), tokens: usage.completion_tokens };
                let first = self.arrivals.map_or(latest, |(first, _)| first);
                self.arrivals = Some((first, latest));
            }
            self.usage = usage;
        }
        if !piece.reasoning.is_empty() {
            self.is_reasoning = true;
            eprint!("{}", style(printable(&piece.reasoning)).for_stderr().dim());
        }
        if !piece.text.is_empty() {
            self.end_reasoning();
            let mut out = io::stdout();
            write!(out, "{}", printable(&piece.text))?;
            out.flush()?;
            self.text += &piece.text;
        }
        self.is_cut_off |= piece.is_cut_off;
        Ok(())
    }

    fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.is_reasoning) {
            eprintln!("\n");
        }
    }

    fn speed(&self) -> Option<String> {
        let (first, latest) = self.arrivals?;
        let usage = self.usage;
        let mut figures = vec![format!("{} tokens", usage.completion_tokens)];
        if latest.time > first.time {
            let rate = (latest.tokens - first.tokens) as f64 / (latest.time - first.time).as_secs_f64();
            figures.push(format!("{rate:.1} tokens/s"));
        }
        figures.push(format!("first after {} ms", (first.time - self.asked).as_millis()));
        figures.push(format!("{} of {} prompt tokens cached", usage.cached_tokens, usage.prompt_tokens));
        Some(figures.join(", "))
    }
}
