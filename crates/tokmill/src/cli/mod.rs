//! The `tokmill` command.

mod batch;
mod chat;
mod doctor;
mod flags;
pub mod keywords;
mod log;
mod lora;
mod parallel;
mod pipeline;
mod serve;
mod signals;
mod sparse;
mod speculative;
mod tls;
mod vllm;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::OnceLock;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::runtime::{self, Runtime};
use tracing::Level;

/// See [`run`].
static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

#[derive(Parser)]
#[command(name = "tokmill", version, about, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over HTTP, to OpenAI and Anthropic clients
    Serve(Box<serve::Serve>),
    /// Talk to a model in the terminal
    Chat(chat::Chat),
    /// Answer an OpenAI batch file; a rerun continues where the last run stopped
    RunBatch(batch::RunBatch),
    /// Measure and inspect sparse attention policies
    #[command(subcommand)]
    Sparse(sparse::Sparse),
    /// List the platforms and devices found, and what each missing one needs
    Doctor,
    /// One device of a model that has several; the other commands start it
    #[command(hide = true)]
    Rank,
}

#[derive(Args)]
#[command(next_help_heading = "Logs")]
struct Logs {
    /// Logs go to standard error, and never hold prompts or replies
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    log_format: log::Format,
    /// `info` has a line for each request [default: info for serve, else warn]
    #[arg(long, global = true, value_name = "LEVEL", value_parser = log::level)]
    log_level: Option<Level>,
}

/// The whole of the `tokmill` command, for a binary that has [registered](crate::platform::register) a platform.
/// It reads the process's arguments and sets up its logs, so call it once, from `main`. It also starts copies of the program
/// to try grammars in and to drive devices, so what `main` does before it should be quick.
pub fn main() -> ExitCode {
    run(std::env::args_os().collect(), None)
}

/// [`main`] with these arguments. Under an interpreter, `launcher` is the command line that starts a copy.
pub fn run(arguments: Vec<OsString>, launcher: Option<Vec<OsString>>) -> ExitCode {
    LAUNCHER.get_or_init(|| launcher.clone().unwrap_or_default());
    if let Some(status) = tokmill_text::host_grammar_trials(&arguments, launcher) {
        return status;
    }
    let mut command = vllm::add_flags(Cli::command());
    let arguments = vllm::translate(&command, arguments)
        .unwrap_or_else(|error| command.error(ErrorKind::InvalidValue, format!("{error:#}")).exit());
    let matches = command.get_matches_from(arguments);
    let Cli { command, logs } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());

    let usual_level = if matches!(command, Command::Serve(_)) { Level::INFO } else { Level::WARN };
    let never_block = match command {
        Command::Serve(_) | Command::Rank => true,
        // In a terminal, its lines must keep in step with its progress bar.
        Command::RunBatch(_) => !std::io::stderr().is_terminal(),
        _ => false,
    };
    let _flush = log::init(logs.log_format, logs.log_level.unwrap_or(usual_level), never_block);

    let reviewed = matches.subcommand().map_or(Ok(()), |(_, flags)| vllm::review(flags));
    let result = reviewed.and_then(|()| match command {
        Command::Serve(serve) => serve.run(matches.subcommand_matches("serve").expect("it is the command")),
        Command::Chat(chat) => chat.run(matches.subcommand_matches("chat").expect("it is the command")),
        Command::RunBatch(batch) => batch.run(matches.subcommand_matches("run-batch").expect("it is the command")),
        Command::Sparse(sparse) => sparse.run(),
        Command::Doctor => doctor::run(),
        Command::Rank => parallel::run_rank(),
    });
    match (result, logs.log_format) {
        (Ok(()), _) => return ExitCode::SUCCESS,
        (Err(error), log::Format::Text) => format!("error: {error:#}").lines().for_each(log::print),
        (Err(error), log::Format::Json) => tracing::error!("{error:#}"),
    }
    ExitCode::FAILURE
}

/// Runs a command's future. It does not wait for other threads afterwards, since one may be stuck.
fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = new_runtime()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// The threads that serve requests.
pub fn new_runtime() -> std::io::Result<Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // A few threads write all streams; the blocking ones parse, render and tokenize.
    let mut builder = runtime::Builder::new_multi_thread();
    builder.worker_threads(cores.min(4)).max_blocking_threads(cores.max(16)).enable_all().build()
}
