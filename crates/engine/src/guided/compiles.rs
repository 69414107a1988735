//! Compiles grammars beside the steps, at a low priority, so that slow compiles hold up neither streams nor quick ones.

use std::fmt::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::anyhow;
use tokmill_text::{Allowance, Grammar, GrammarCompiler, Matcher};

use super::threads::{Priority, Task, ThreadPool, cores};
use crate::error::{Error, catch_panic};
use crate::memory::{Budget, Reservation};

/// A grammar that prints longer than this is large. A schema of about 200 properties does.
const LARGE_BYTES: u64 = 16 << 10;
/// What a grammar's masks may add to it outside the budget. Ordinary ones add less.
const OWN_GROWTH_BYTES: usize = 2 << 20;
/// What each mask may add to that. A string with a `maxLength` adds about half as much, for as long as it goes on.
const OWN_BYTES_PER_MASK: usize = 32 << 10;
/// A grammar with its copies for a request's choices.
const MAX_COMPILED_BYTES: usize = 192 << 20;
/// A compile is tried within each of these in turn. The first is its thread's own, and is enough for ordinary grammars.
const ALLOWANCES: [Allowance; 3] = [
    Allowance { bytes: 8 << 20, seconds: 1 },
    Allowance { bytes: 32 << 20, seconds: 5 },
    Allowance { bytes: 128 << 20, seconds: 30 },
];

/// A grammar, with its parts of the memory budget.
#[derive(Clone)]
pub(crate) struct Compiled {
    /// Shared with the other choices until first used, so that waiting ones cost no copy.
    pub matcher: Arc<Matcher>,
    pub growth: Arc<Growth>,
    _memory: Reservation,
}

/// The memory that the masks of a request's choices add to its grammar.
pub(crate) struct Growth {
    masks: AtomicUsize,
    memory: Reservation,
}

impl Growth {
    fn new(budget: &Budget) -> Self {
        Self { masks: AtomicUsize::new(0), memory: budget.reservation(OWN_GROWTH_BYTES) }
    }

    /// After each mask, with what all of them have added.
    pub fn count_mask(&self, grown_bytes: usize) -> Result<(), Error> {
        let masks = self.masks.fetch_add(1, Relaxed) + 1;
        self.memory.try_grow_to(grown_bytes.saturating_sub(masks * OWN_BYTES_PER_MASK))
    }
}

/// Whoever waits for a grammar.
pub(crate) trait Waiter: Send + 'static {
    fn is_gone(&self) -> bool;
    fn choices(&self) -> usize;
    fn may_wait_for_memory(&self) -> bool;
    fn compiled(self, grammar: Result<Compiled, Error>);
}

struct CompileTask<W: Waiter> {
    compiler: Arc<GrammarCompiler>,
    grammar: Grammar,
    /// The index in [`ALLOWANCES`] of the next trial.
    allowance: usize,
    /// What `memory` must have for the next attempt.
    needed_bytes: usize,
    memory: Reservation,
    growth: Arc<Growth>,
    /// The threads that wait for memory: for the last allowance, and for less.
    retries: Arc<[ThreadPool<Self>; 2]>,
    waiter: W,
}

impl<W: Waiter> CompileTask<W> {
    /// `None` if it needs more memory. Only a compile tells a grammar's size, so one that gets none is dropped, and made again.
    fn attempt(&mut self) -> Result<Option<Matcher>, Error> {
        if self.waiter.may_wait_for_memory() {
            pollster::block_on(self.memory.grow_to(self.needed_bytes));
        }
        self.memory.try_grow_to(self.needed_bytes)?;
        let allowance = ALLOWANCES[self.allowance];
        let trial = catch_panic(|| self.compiler.trial(&self.grammar, allowance));
        let Some(trial_bytes) = trial.map_err(|error| Error::Failed(format!("{error:#}")))? else {
            self.allowance += 1;
            self.needed_bytes = ALLOWANCES.get(self.allowance).ok_or_else(|| too_costly(allowance))?.bytes;
            return Ok(None);
        };
        let matcher = catch_panic(|| self.compiler.compile(&self.grammar)).map_err(Error::grammar)?;
        let choices = self.waiter.choices();
        let bytes = matcher.compiled_bytes(choices, trial_bytes);
        if bytes > MAX_COMPILED_BYTES {
            return Err(Error::grammar(anyhow!(
                "the constraint takes {} MiB for {choices} choices, and the limit is {}; simplify it, or ask for fewer",
                bytes >> 20,
                MAX_COMPILED_BYTES >> 20
            )));
        }
        self.needed_bytes = self.needed_bytes.max(bytes);
        self.memory.shrink_to(bytes);
        Ok(self.memory.try_grow_to(bytes).ok().map(|()| matcher))
    }
}

fn too_costly(Allowance { bytes, seconds }: Allowance) -> Error {
    let limits = format!("{} MiB or {seconds} seconds", bytes >> 20);
    Error::grammar(anyhow!("the constraint cannot be used: it takes more than {limits} to compile; simplify it"))
}

impl<W: Waiter> Task for CompileTask<W> {
    fn run(mut self) {
        while !self.waiter.is_gone() {
            match self.attempt() {
                Ok(Some(matcher)) => {
                    let compiled = Compiled { matcher: Arc::new(matcher), growth: self.growth, _memory: self.memory };
                    return self.waiter.compiled(Ok(compiled));
                }
                Ok(None) if self.waiter.may_wait_for_memory() => {
                    self.memory.shrink_to(0);
                    let retries = self.retries.clone();
                    let pool = &retries[usize::from(self.allowance + 1 < ALLOWANCES.len())];
                    return pool.push([(self.needed_bytes as u64, self)]);
                }
                Ok(None) => {}
                Err(error) => return self.waiter.compiled(Err(error)),
            }
        }
    }
}

/// A compile's time grows with its grammar's size, so large grammars have threads of their own.
pub(crate) struct Compiles<W: Waiter> {
    compiler: Arc<GrammarCompiler>,
    budget: Budget,
    small: ThreadPool<CompileTask<W>>,
    large: ThreadPool<CompileTask<W>>,
    retries: Arc<[ThreadPool<CompileTask<W>>; 2]>,
}

impl<W: Waiter> Compiles<W> {
    pub fn new(compiler: GrammarCompiler, budget: &Budget) -> std::io::Result<Self> {
        let cores = cores();
        let retries = || ThreadPool::new("waiting-grammar", 1, Priority::Low);
        Ok(Self {
            compiler: Arc::new(compiler),
            budget: budget.clone(),
            small: ThreadPool::new("grammar", (cores / 4).clamp(2, 8), Priority::Low)?,
            large: ThreadPool::new("large-grammar", (cores / 4).clamp(1, 8), Priority::Low)?,
            retries: Arc::new([retries()?, retries()?]),
        })
    }

    pub fn start(&self, grammar: Grammar, waiter: W) {
        let mut size = Size(0);
        let pool = if write!(size, "{grammar:?}").is_ok() { &self.small } else { &self.large };
        let task = CompileTask {
            compiler: self.compiler.clone(),
            grammar,
            allowance: 0,
            needed_bytes: 0,
            memory: self.budget.for_request(0),
            growth: Growth::new(&self.budget).into(),
            retries: self.retries.clone(),
            waiter,
        };
        pool.push([(size.0.min(LARGE_BYTES), task)]);
    }
}

/// Counts the bytes that are written to it, and fails once they are many.
struct Size(u64);

impl Write for Size {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text.len() as u64;
        if self.0 <= LARGE_BYTES { Ok(()) } else { Err(fmt::Error) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use tokmill_text::{Constraint, Tokenizer};

    use super::*;

    /// Keeps its thread until `hold` hangs up, as a slow compile would.
    struct Client {
        hold: Option<Receiver<()>>,
        may_wait: bool,
        done: Sender<Result<(), Error>>,
    }

    impl Waiter for Client {
        fn is_gone(&self) -> bool {
            self.hold.as_ref().is_some_and(|hold| hold.recv().is_err())
        }

        fn choices(&self) -> usize {
            4
        }

        fn may_wait_for_memory(&self) -> bool {
            self.may_wait
        }

        fn compiled(self, grammar: Result<Compiled, Error>) {
            self.done.send(grammar.map(drop)).unwrap();
        }
    }

    fn compiles(budget: &Budget) -> Compiles<Client> {
        let folder = tempfile::tempdir().unwrap();
        tokmill_text::testing::write_tokenizer(folder.path()).unwrap();
        let tokenizer = Arc::new(Tokenizer::load(folder.path()).unwrap());
        Compiles::new(GrammarCompiler::new(tokenizer, &[tokmill_text::testing::EOS]), budget).unwrap()
    }

    #[test]
    fn a_large_grammar_waits_for_memory_while_an_ordinary_one_goes_on() {
        let budget = Budget::default();
        let compiles = compiles(&budget);
        let others = budget.reservation(0);
        others.try_grow_to(budget.most_bytes()).unwrap();
        let start = |constraint: Constraint, may_wait| {
            let (done, compiled) = channel();
            compiles.start(constraint.into(), Client { hold: None, may_wait, done });
            compiled
        };
        let large = || Constraint::Choice((0..10_000).map(|number| format!("{number}{:x}", number * 7919)).collect());
        let waiting = start(large(), true);
        assert_eq!(start(large(), false).recv(), Ok(Err(Error::Overloaded)));
        assert_eq!(start(Constraint::JsonObject, true).recv(), Ok(Ok(())));
        assert!(waiting.try_recv().is_err());
        drop(others);
        assert_eq!(waiting.recv(), Ok(Ok(())));
    }

    #[test]
    fn grammars_that_grow_fast_fail_together_at_one_limit_and_those_that_grow_slowly_never_do() {
        let budget = Budget::default();
        let grow = |bytes_per_mask: usize, masks| {
            let growth = Growth::new(&budget);
            (1..=masks).try_for_each(|mask| growth.count_mask(mask * bytes_per_mask)).map(|()| growth)
        };
        let _first = grow(1 << 20, 150).unwrap();
        assert_eq!(grow(1 << 20, 150).err(), Some(Error::Overloaded));
        assert!(grow(16 << 10, 8000).is_ok());
    }

    #[test]
    fn an_ordinary_grammar_does_not_wait_for_large_ones() {
        let compiles = compiles(&crate::memory::SHARED);
        let (done, compiled) = channel();
        let large = Grammar::from(Constraint::Choice((0..5000).map(|number| number.to_string()).collect()));
        let mut holds = Vec::new();
        for _ in 0..20 {
            let (release, hold) = channel();
            holds.push(release);
            compiles.start(large.clone(), Client { hold: Some(hold), may_wait: true, done: done.clone() });
        }
        compiles.start(Constraint::JsonObject.into(), Client { hold: None, may_wait: true, done });
        assert_eq!(compiled.recv(), Ok(Ok(())));
    }
}
