//! What the user types: commands, and messages of one line or several.

use anyhow::{Context, Result};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

pub const HELP: &str = r#"/help    Show this
/reset   Start the conversation again
/exit    Leave, as Ctrl-D does
Ctrl-C   Stop a reply, or drop a message of several lines
For several lines, paste them, end each but the last with \, or put a line of """ before and after them."#;

const QUOTES: &str = r#"""""#;

const UNREADABLE: &str = "cannot read standard input as UTF-8 text";

pub enum Entry {
    Message(String),
    Help,
    Reset,
    Exit,
}

pub struct Input {
    editor: DefaultEditor,
    /// Otherwise each line is a message, as it stands.
    interactive: bool,
}

impl Input {
    pub fn new(interactive: bool) -> Result<Self> {
        Ok(Self { editor: DefaultEditor::new()?, interactive })
    }

    pub fn read(&mut self) -> Result<Entry> {
        loop {
            let Some(line) = self.line(if self.interactive { "> " } else { "" })? else { return Ok(Entry::Exit) };
            let message = match line.trim() {
                "/help" => return Ok(Entry::Help),
                "/reset" => return Ok(Entry::Reset),
                "/exit" => return Ok(Entry::Exit),
                _ if self.interactive => self.complete(line)?,
                _ => Some(line),
            };
            if let Some(message) = message.filter(|message| !message.trim().is_empty()) {
                self.editor.add_history_entry(&message)?;
                return Ok(Entry::Message(message));
            }
        }
    }

    /// Reads the rest of the message that starts with this line. `None` if the user gives it up.
    fn complete(&mut self, first: String) -> Result<Option<String>> {
        let is_quoted = first.trim() == QUOTES;
        let mut lines = if is_quoted { Vec::new() } else { vec![first] };
        while is_quoted || lines.last_mut().is_some_and(remove_backslash) {
            match self.line(". ")? {
                None => return Ok(None),
                Some(line) if is_quoted && line.trim_end() == QUOTES => break,
                Some(line) => lines.push(line),
            }
        }
        Ok(Some(lines.join("\n")))
    }

    /// `None` at Ctrl-C or Ctrl-D.
    fn line(&mut self, prompt: &str) -> Result<Option<String>> {
        match self.editor.readline(prompt) {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => Ok(None),
            // A file in a pipe may start with a byte order mark.
            line => Ok(Some(line.context(UNREADABLE)?.trim_start_matches('\u{feff}').to_owned())),
        }
    }
}

/// Whether the line ended with one.
fn remove_backslash(line: &mut String) -> bool {
    line.ends_with('\\') && line.pop().is_some()
}
