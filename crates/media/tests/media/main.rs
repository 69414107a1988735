//! The files in `data` come from its `make.py`.

mod pictures;
mod sounds;
mod transformers;

fn file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[track_caller]
fn refused<T>(result: anyhow::Result<T>, reason: &str) {
    let error = result.err().expect("it was accepted").to_string();
    assert!(error.contains(reason), "{error}");
}

/// Copies of a file with one bit flipped, at `count` places through it.
fn flipped(bytes: &[u8], count: usize) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len()).step_by(bytes.len().div_ceil(count)).map(|at| {
        let mut bytes = bytes.to_vec();
        bytes[at] ^= 1 << (at % 7);
        bytes
    })
}
