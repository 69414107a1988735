//! Prints a reply as it comes: its text to standard output, and its reasoning and speed to standard error.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::Result;
use console::style;

use super::source::{Piece, Usage, printable};

pub struct Printer {
    asked: Instant,
    /// When the first and the latest tokens came.
    arrivals: Option<[Instant; 2]>,
    usage: Usage,
    text: String,
    is_reasoning: bool,
    is_cut_off: bool,
}

impl Printer {
    pub fn new() -> Self {
        let (asked, usage) = (Instant::now(), Usage::default());
        Self { asked, arrivals: None, usage, text: String::new(), is_reasoning: false, is_cut_off: false }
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
                let now = Instant::now();
                self.arrivals.get_or_insert([now; 2])[1] = now;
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
        let ([first, latest], usage) = (self.arrivals?, self.usage);
        let mut figures = vec![format!("{} tokens", usage.completion_tokens)];
        if latest > first {
            let rate = (usage.completion_tokens - 1) as f64 / (latest - first).as_secs_f64();
            figures.push(format!("{rate:.1} tokens/s"));
        }
        figures.push(format!("first after {} ms", (first - self.asked).as_millis()));
        figures.push(format!("{} of {} prompt tokens cached", usage.cached_tokens, usage.prompt_tokens));
        Some(figures.join(", "))
    }
}
