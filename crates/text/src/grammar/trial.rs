//! Tries a grammar's compile in a child process, which the system holds to a limit of memory and time.
//!
//! llguidance bounds its steps, but not what each one copies: a schema of 3 KB can take all of a machine's memory. Nor can
//! a thread be stopped halfway. A compile that has ended in the child takes about as much here.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Output, Stdio};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokTrie;
use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal, getrlimit, set_dumpable_behavior, setrlimit};
use serde::{Deserialize, Serialize};
use tokmill_program::TokenId;

use super::factory::{self, Words};
use super::spec::Allowance;

/// The first argument of a child.
const ARGUMENT: &str = "--try-grammar";
/// Outcomes are kept, since clients repeat their grammars. Past this many, all are forgotten.
const KEPT_OUTCOMES: usize = 4096;

/// Set if this program calls [`host_grammar_trials`], so that a copy of it can be the child.
static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

/// Call it at the start of `main`, and exit with the status if it gives one: then this process was started for a trial.
/// In a program that does not call it, compiles have no limit.
///
/// `arguments` start with the program's name. Under an interpreter, `launcher` is the command line that starts it.
pub fn host_grammar_trials(arguments: &[OsString], launcher: Option<Vec<OsString>>) -> Option<ExitCode> {
    if arguments.get(1).is_none_or(|argument| argument != ARGUMENT) {
        // This path is the running program even after an upgrade has replaced its file.
        LAUNCHER.get_or_init(|| launcher.unwrap_or_else(|| vec!["/proc/self/exe".into()]));
        return None;
    }
    Some(if run_child().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// What the child reads from its standard input.
#[derive(Serialize, Deserialize)]
struct Trial {
    source: String,
    allowance: Allowance,
    vocab_size: usize,
    eos: Vec<TokenId>,
    /// The special tokens and the single bytes. A whole vocabulary would take far longer to set up than most compiles.
    words: Vec<(usize, Vec<u8>)>,
}

pub struct Trials {
    vocab_size: usize,
    eos: Vec<TokenId>,
    words: Vec<(usize, Vec<u8>)>,
    outcomes: Mutex<HashMap<(blake3::Hash, Allowance), Option<usize>>>,
}

impl Trials {
    pub fn new(words: &Words, eos: &[TokenId]) -> Self {
        let kept = words
            .iter()
            .enumerate()
            .filter(|(_, word)| word.len() == 1 || word.starts_with(&[TokTrie::SPECIAL_TOKEN_MARKER]));
        Self {
            vocab_size: words.len(),
            eos: eos.to_vec(),
            words: kept.map(|(id, word)| (id, word.clone())).collect(),
            outcomes: Mutex::default(),
        }
    }

    /// The bytes that this Lark keeps once compiled, or `None` if its compile does not end within the allowance.
    pub fn run(&self, source: String, allowance: Allowance) -> Result<Option<usize>> {
        let Some(launcher) = LAUNCHER.get() else { return Ok(Some(0)) };
        let outcomes = || self.outcomes.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (blake3::hash(source.as_bytes()), allowance);
        if let Some(&outcome) = outcomes().get(&key) {
            return Ok(outcome);
        }
        let (eos, words) = (self.eos.clone(), self.words.clone());
        let outcome = start_child(launcher, &Trial { source, allowance, vocab_size: self.vocab_size, eos, words })
            .context("cannot try the constraint in a child process")?;
        let mut outcomes = outcomes();
        if outcomes.len() >= KEPT_OUTCOMES {
            outcomes.clear();
        }
        outcomes.insert(key, outcome);
        Ok(outcome)
    }
}

fn start_child(launcher: &[OsString], trial: &Trial) -> Result<Option<usize>> {
    let (program, arguments) = launcher.split_first().context("the command that starts it is empty")?;
    let mut command = Command::new(program);
    command.args(arguments);
    // A backtrace for each error would count against the limit.
    command.arg(ARGUMENT).env("RUST_BACKTRACE", "0").env("RUST_LIB_BACKTRACE", "0");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let sent = child.stdin.take().expect("it is piped").write_all(&serde_json::to_vec(trial)?);
    let Output { status, stdout, .. } = child.wait_with_output()?;
    sent?;
    // A failed allocation aborts, and a stack that cannot grow faults.
    let limits = [Signal::ABORT, Signal::SEGV, Signal::XCPU].map(Signal::as_raw);
    match status.signal() {
        _ if status.success() => Ok(Some(last_number(&stdout).context("it reported no size")?)),
        Some(signal) if limits.contains(&signal) => Ok(None),
        _ => bail!("it ended with {status}"),
    }
}

fn run_child() -> Result<()> {
    let Trial { source, allowance, vocab_size, eos, words } = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let mut all_words = vec![Vec::new(); vocab_size];
    for (id, word) in words {
        all_words[id] = word;
    }
    let factory = factory::new(&all_words, &eos, &[])?;
    limit(allowance)?;
    let before = allocated_bytes();
    let mut matcher = llguidance::Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(source.clone())));
    // The parent meets the same error, and reports it.
    matcher.compute_mask_or_eos().ok();
    println!("\n{}", allocated_bytes().saturating_sub(before));
    Ok(())
}

/// The program's `main` may have printed something first.
fn last_number(output: &[u8]) -> Option<usize> {
    String::from_utf8_lossy(output).lines().next_back()?.parse().ok()
}

#[allow(unsafe_code)]
fn allocated_bytes() -> usize {
    // SAFETY: It takes no arguments, and only reads the allocator's counts.
    let counts = unsafe { libc::mallinfo() };
    counts.uordblks as usize + counts.hblkhd as usize
}

/// Lets this process map so many more bytes, which the main thread's stack may take too.
fn limit(Allowance { bytes, seconds }: Allowance) -> Result<()> {
    let status = fs::read_to_string("/proc/self/status")?;
    let mapped = status.split_once("VmSize:").and_then(|(_, rest)| rest.split_whitespace().next());
    let mapped_kib: u64 = mapped.context("the system does not tell the process's size")?.parse()?;
    // Running into a limit is no crash to report, and a core file would hold the client's grammar.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let bytes = bytes as u64;
    for (resource, limit) in
        [(Resource::As, (mapped_kib << 10) + bytes), (Resource::Stack, bytes), (Resource::Cpu, seconds)]
    {
        let maximum = getrlimit(resource).maximum;
        setrlimit(resource, Rlimit { current: Some(limit.min(maximum.unwrap_or(u64::MAX))), maximum })?;
    }
    Ok(())
}
