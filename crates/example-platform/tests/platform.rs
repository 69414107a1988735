//! `cargo test -- --ignored` runs the whole suite.

use std::process::Command;

use tokmill::platform::conformance::{self, CHECKS};
use tokmill_example_platform::Example;

conformance::tests!(
    #[ignore = "plain loops take minutes"]
    Example
);

#[test]
fn the_short_checks_pass() {
    let short = ["brief_", "checkpoint_", "drafts_lookup_dense", "random_decoders_0", "random_decoders_5"];
    for check in CHECKS.iter().filter(|check| short.iter().any(|start| check.name.starts_with(start))) {
        check.assert(&Example);
    }
}

#[test]
fn a_check_that_needs_a_missing_feature_says_that_it_was_skipped() {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    let output = tests.args(["--ignored", "--exact", "brief_moe"]).output().unwrap();
    assert!(output.status.success());
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("check brief_moe ... SKIPPED: example lacks mixtures of experts"), "{said}");
}

#[test]
fn the_rust_api_knows_a_registered_platform() {
    tokmill::platform::register(&Example);
    let mut options = tokmill::Options::default();
    options.platform = Some("abacus".into());
    let error = tokmill::Model::load("model", &options).unwrap_err().to_string();
    assert!(error.contains("choose one of example, cuda"), "{error}");
}
