//! What weights cost in memory, while they are loaded and after.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use tokmill_cpu::Cpu;
use tokmill_program::{Activation, Format, Op, Program, Quant, Storage, Weight};
use tokmill_runtime::{Batching, Options, Platform, Precision};

const VOCAB: usize = 40_000;
const HIDDEN: usize = 256;

/// Zeros that remember which of them were released.
struct File {
    bytes: Vec<u8>,
    released: Mutex<Vec<Range<usize>>>,
}

impl AsRef<[u8]> for File {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Storage for File {
    fn evict(&self, range: Range<usize>) {
        self.released.lock().unwrap().push(range);
    }
}

fn table(format: Format) -> (Weight, Arc<File>) {
    let file = Arc::new(File { bytes: vec![0; VOCAB * format.bytes(HIDDEN)], released: Mutex::default() });
    (Weight::new("table", [VOCAB, HIDDEN], format, file.clone(), 0), file)
}

/// Its logits have a soft cap.
fn decoder(table: &Weight, head: &Weight) -> Program {
    let mut program = Program::default();
    let x = program.push(Op::Embed { table: table.clone() });
    let x = program.push(Op::Select { x });
    let x = program.push(Op::Linear { x, weight: head.clone(), bias: None });
    let x = program.push(Op::Scale { x, factor: 1.0 / 30.0 });
    let x = program.push(Op::Activate { x, function: Activation::Tanh });
    program.push(Op::Scale { x, factor: 30.0 });
    program
}

fn options(weights: Precision) -> Options {
    Options { weights, ..Options::new(Batching::new(1, 1, 1), 16, VOCAB) }
}

fn bytes(program: &Program, weights: Precision) -> f64 {
    Cpu.runner_bytes(program, &options(weights), 0).unwrap() as f64
}

#[test]
fn a_tied_table_is_held_once_and_an_untied_one_as_it_is_stored() {
    let q4_k = Format::Blocks(Quant::Q4K);
    for (format, precision) in
        [(Format::Bf16, Precision::Auto), (Format::Bf16, Precision::Int8), (q4_k, Precision::Auto)]
    {
        let (head, _) = table(format.clone());
        let (untied, file) = table(format);
        let more = bytes(&decoder(&untied, &head), precision) - bytes(&decoder(&head, &head), precision);
        // A K-quant's 6-bit factors take a byte each, which adds 3%.
        assert!((1.0..1.04).contains(&(more / file.bytes.len() as f64)), "{more} more bytes with {precision:?}");
    }
}

#[test]
fn fp8_leaves_the_head_behind_a_soft_cap_as_it_is() {
    let program = decoder(&table(Format::Bf16).0, &table(Format::Bf16).0);
    assert_eq!(bytes(&program, Precision::Fp8), bytes(&program, Precision::Auto));
}

#[test]
fn a_large_table_is_released_piece_by_piece_as_it_is_copied() {
    let (table, file) = table(Format::Bf16);
    crate::cpu(tokmill_cpu::Kernels::available()[0], 2)
        .compile(&decoder(&table, &table), &options(Precision::Auto))
        .unwrap();
    let released = file.released.lock().unwrap();
    assert!(released.len() > 1 && released.windows(2).all(|pair| pair[0].end == pair[1].start), "{released:?}");
    assert_eq!(released[0].start..released[released.len() - 1].end, 0..file.bytes.len());
}
