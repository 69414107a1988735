//! `tokmill chat`.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::flags::ModelFlags;
use crate::{Error, ErrorKind, Finish, Message, Model, Params};

#[derive(Args)]
pub struct Chat {
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// 0 always picks the likeliest token [default: the model's]
    #[arg(long)]
    temperature: Option<f32>,
    /// The longest reply [default: the rest of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Chat {
    pub fn run(self) -> Result<()> {
        let mut setup = self.model.setup();
        setup.engine.max_num_seqs.get_or_insert(1);
        let model = Model::start(setup)?;
        let params = Params { temperature: self.temperature, max_tokens: self.max_tokens, ..Params::default() };
        let opening = Vec::from_iter(self.system_prompt.map(Message::system));
        let interactive = io::stdin().is_terminal();

        let interrupted = Arc::new(AtomicBool::new(false));
        let runtime = super::new_runtime()?;
        if interactive {
            eprintln!("Ctrl-C stops a reply, /reset starts again, and Ctrl-D leaves.");
            let mut interrupts = runtime.block_on(async { super::signals::interrupts() })?;
            let flag = interrupted.clone();
            runtime.spawn(async move {
                while interrupts.recv().await.is_some() {
                    flag.store(true, Ordering::Relaxed);
                }
            });
        }

        let mut editor = DefaultEditor::new()?;
        let mut messages = opening.clone();
        loop {
            let line = match editor.readline(if interactive { "> " } else { "" }) {
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
                line => line?,
            };
            editor.add_history_entry(&line)?;
            match line.trim() {
                "" => continue,
                "/reset" => {
                    messages.clone_from(&opening);
                    continue;
                }
                _ => messages.push(Message::user(line)),
            }
            interrupted.store(false, Ordering::Relaxed);
            match answer(&model, &messages, &params, &interrupted) {
                Ok(text) => messages.push(Message::assistant(text)),
                Err(error)
                    if interactive && error.downcast_ref().map(Error::kind) == Some(ErrorKind::InvalidRequest) =>
                {
                    messages.pop();
                    eprintln!("error: {error} (/reset starts again)");
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Prints a reply as it comes, and returns it.
fn answer(model: &Model, messages: &[Message], params: &Params, interrupted: &AtomicBool) -> Result<String> {
    let mut out = io::stdout();
    let mut text = String::new();
    let mut finish = None;
    for piece in model.chat(messages, params)?.take_while(|_| !interrupted.load(Ordering::Relaxed)) {
        let piece = piece?;
        // Other control characters would be commands to the terminal.
        write!(out, "{}", piece.text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', ""))?;
        out.flush()?;
        text += &piece.text;
        finish = piece.finish;
    }
    writeln!(out)?;
    if finish == Some(Finish::Length) {
        eprintln!("(cut off at the token limit)");
    }
    Ok(text)
}
