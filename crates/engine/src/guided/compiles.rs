//! Compiles grammars beside the steps, at a low priority, so that slow compiles hold up neither streams nor quick ones.

use std::fmt::{self, Write};
use std::sync::Arc;

use tokmill_text::{Grammar, GrammarCompiler, Matcher};

use super::threads::{Priority, Task, ThreadPool, cores};
use crate::error::{Error, catch_panic};

/// A grammar that prints longer than this is large. A schema of about 200 properties does.
const LARGE_BYTES: u64 = 16 << 10;

/// Whoever waits for a grammar.
pub(crate) trait Waiter: Send + 'static {
    fn is_gone(&self) -> bool;
    fn compiled(self, matcher: Result<Matcher, Error>);
}

struct CompileTask<W> {
    compiler: Arc<GrammarCompiler>,
    grammar: Grammar,
    waiter: W,
}

impl<W: Waiter> Task for CompileTask<W> {
    fn run(self) {
        if !self.waiter.is_gone() {
            self.waiter.compiled(catch_panic(|| self.compiler.compile(&self.grammar)).map_err(Error::grammar));
        }
    }
}

/// A compile's time grows with its grammar's size, so large grammars have threads of their own.
pub(crate) struct Compiles<W: Waiter> {
    compiler: Arc<GrammarCompiler>,
    small: ThreadPool<CompileTask<W>>,
    large: ThreadPool<CompileTask<W>>,
}

impl<W: Waiter> Compiles<W> {
    pub fn new(compiler: GrammarCompiler) -> std::io::Result<Self> {
        let cores = cores();
        Ok(Self {
            compiler: Arc::new(compiler),
            small: ThreadPool::new("grammar", (cores / 4).clamp(2, 8), Priority::Low)?,
            large: ThreadPool::new("large-grammar", (cores / 4).clamp(1, 8), Priority::Low)?,
        })
    }

    pub fn start(&self, grammar: Grammar, waiter: W) {
        let mut size = Size(0);
        let pool = if write!(size, "{grammar:?}").is_ok() { &self.small } else { &self.large };
        pool.push([(size.0.min(LARGE_BYTES), CompileTask { compiler: self.compiler.clone(), grammar, waiter })]);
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
        done: Sender<bool>,
    }

    impl Waiter for Client {
        fn is_gone(&self) -> bool {
            self.hold.as_ref().is_some_and(|hold| hold.recv().is_err())
        }

        fn compiled(self, matcher: Result<Matcher, Error>) {
            self.done.send(matcher.is_ok()).unwrap();
        }
    }

    #[test]
    fn an_ordinary_grammar_does_not_wait_for_large_ones() {
        let folder = tempfile::tempdir().unwrap();
        tokmill_text::testing::write_tokenizer(folder.path()).unwrap();
        let tokenizer = Arc::new(Tokenizer::load(folder.path()).unwrap());
        let compiles = Compiles::new(GrammarCompiler::new(tokenizer, &[tokmill_text::testing::EOS])).unwrap();
        let (done, compiled) = channel();
        let large = Grammar::from(Constraint::Choice((0..5000).map(|number| number.to_string()).collect()));
        let mut holds = Vec::new();
        for _ in 0..20 {
            let (release, hold) = channel();
            holds.push(release);
            compiles.start(large.clone(), Client { hold: Some(hold), done: done.clone() });
        }
        compiles.start(Constraint::JsonObject.into(), Client { hold: None, done });
        assert_eq!(compiled.recv(), Ok(true));
    }
}
