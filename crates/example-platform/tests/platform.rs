//! `cargo test -- --ignored` runs the whole suite.

use tokmill::platform::conformance::{self, CHECKS};
use tokmill_example_platform::Example;

conformance::tests!(
    #[ignore = "plain loops take minutes"]
    Example
);

#[test]
fn the_short_checks_pass() {
    let short = CHECKS.iter().filter(|check| check.name.starts_with("brief_") || check.name == "drafts_lookup_dense");
    short.for_each(|check| check.assert(&Example));
}

#[test]
fn the_rust_api_knows_a_registered_platform() {
    tokmill::platform::register(&Example);
    let mut options = tokmill::Options::default();
    options.platform = Some("abacus".into());
    let error = tokmill::Model::load("model", &options).unwrap_err().to_string();
    assert!(error.contains("choose one of example, cuda"), "{error}");
}
