//! One check, and how it is run as a test.

use std::fmt;
use std::io::{Write, stderr};
use std::time::Instant;

use anyhow::Result;
use tokmill_runtime::{Platform, Unsupported};

/// One behaviour that a platform must have.
pub struct Check {
    pub name: &'static str,
    /// Returns what it measured, or what differed.
    pub run: fn(&dyn Platform) -> Result<String>,
}

/// What became of a check that did not fail.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// With what it measured.
    Passed(String),
    /// With the reason.
    Skipped(String),
}

/// The error of a check that was left with nothing to do.
#[derive(Debug)]
pub struct NothingToRun(pub String);

impl fmt::Display for NothingToRun {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NothingToRun {}

impl Check {
    /// A check that needs more than the platform's features is skipped. To refuse a feature that is listed is a failure.
    pub fn outcome(&self, platform: &dyn Platform) -> Result<Outcome> {
        let is_lacking = |refusal: &Unsupported| refusal.feature.require(platform).is_err();
        match (self.run)(platform) {
            Ok(measured) => Ok(Outcome::Passed(measured)),
            Err(error) if error.is::<NothingToRun>() => Ok(Outcome::Skipped(error.to_string())),
            Err(error) => match error.downcast_ref().filter(|refusal| is_lacking(refusal)) {
                Some(refusal) => Ok(Outcome::Skipped(format!("{} lacks {}", platform.name(), refusal.feature))),
                None => Err(error),
            },
        }
    }

    /// Runs the check as a test: prints what it measured or why it was skipped, or panics with what differed.
    pub fn assert(&self, platform: &dyn Platform) {
        let start = Instant::now();
        match self.outcome(platform) {
            Ok(Outcome::Passed(measured)) => println!("{}: {measured} ({:.1?})", self.name, start.elapsed()),
            // Rust's harness cannot skip a test that has started, and it hides what `eprintln!` writes.
            Ok(Outcome::Skipped(reason)) => {
                let line = format!("check {} ... SKIPPED: {reason}\n", self.name);
                stderr().write_all(line.as_bytes()).expect("standard error is open");
            }
            Err(error) => panic!("{} failed on {}: {error:#}", self.name, platform.name()),
        }
    }
}
