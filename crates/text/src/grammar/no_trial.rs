//! Stands in for the trials of a compile on systems other than Linux with glibc, where compiles have no limit.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use tokmill_program::TokenId;

use super::factory::Words;
use super::spec::Allowance;

pub fn host_grammar_trials(_: &[OsString], _: Option<Vec<OsString>>) -> Option<ExitCode> {
    None
}

pub struct Trials;

impl Trials {
    pub fn new(_: &Words, _: &[TokenId]) -> Self {
        Self
    }

    pub fn run(&self, _: String, _: Allowance) -> Result<Option<usize>> {
        Ok(Some(0))
    }
}
