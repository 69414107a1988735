//! Runs matmuls in every tiling: to compare their bits, and to time them for the estimate in `Tiling::cycles`.

use std::time::Instant;

use tokmill_program::Quant;
use tokmill_program::quant::{Codes, Number, Scheme, Zero};

use super::*;
use crate::abi::{ADD_TO_RESIDUAL, GATED, Planes, Ptr, Residual, SILU, STORE_BF16, STORE_F32};
use crate::driver::{Allocation, Kernels, Pinned, Stream, device};
use crate::lower::Operands::{Bf16, Fp8, Fp8Blocks, Packed};
use crate::lower::SlabFormat;

const W4A16: Operands = Packed(SlabFormat::low_bit(Scheme {
    codes: Codes::Int(4),
    block: 128,
    scale: Number::Bf16,
    zero: Zero::Symmetric,
    factors: None,
}));
const Q4_K: Operands = Packed(SlabFormat::low_bit(Quant::Q4K.scheme()));

const PATTERN: usize = 16 << 20;
/// Several times L2, so that weights come from memory.
const WEIGHTS: usize = 192 * PATTERN;

struct Bench {
    target: Target,
    stream: Stream,
    /// Random data; three outputs; zeros; the row count.
    memory: Allocation,
    host: Pinned<u8>,
}

fn dense(epilogue: u32, operands: Operands, [rows, channels, inputs]: [u32; 3]) -> MatmulShape {
    let matrix = Matrix::new(Planes { data: Ptr::default(), rows: channels }, inputs as usize, operands);
    let activation = if epilogue == GATED { SILU } else { 0 };
    MatmulShape { activation, ..MatmulShape::new(&matrix, epilogue, rows as usize, None) }
}

impl Bench {
    fn new() -> Self {
        let gpu = device::gpu().unwrap();
        let stream = Stream::new(gpu).unwrap();
        let memory = Allocation::new(stream.gpu(), 2 * WEIGHTS).unwrap();
        stream.zero(Ptr::new(memory.address()), 2 * WEIGHTS).unwrap();
        let mut host = Pinned::<u8>::new(gpu, PATTERN).unwrap();
        let mut bytes = vec![0; PATTERN];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        // Small and finite, whether read as E4M3, bf16 or f32.
        bytes.iter_mut().enumerate().for_each(|(i, b)| *b = if i % 2 == 1 { *b & 0x81 | 0x3c } else { *b & 0xbf });
        host.write(0, &bytes);
        let bench = Self { target: device::target(gpu).unwrap(), stream, memory, host };
        bench.stream.copy(bench.part(0), bench.host.ptr(), PATTERN).unwrap();
        (1..WEIGHTS / PATTERN)
            .for_each(|i| bench.stream.copy(bench.part::<u8>(0).at(i * PATTERN), bench.part(0), PATTERN).unwrap());
        bench.stream.wait().unwrap();
        bench
    }

    /// Part 0 is the random data; the others are room for results.
    fn part<T>(&self, index: usize) -> Ptr<T> {
        Ptr::new(self.memory.address() + if index == 0 { 0 } else { WEIGHTS + (index - 1) * WEIGHTS / 8 } as u64)
    }

    fn set_rows(&mut self, rows: u32) {
        self.host.write(0, &[rows]);
        self.stream.copy(self.part(5), self.host.ptr(), 4).unwrap();
        self.stream.wait().unwrap();
    }

    /// Each `turn` reads other weights.
    fn launch(&self, matmul: &MatmulShape, tiling: &Tiling, turn: usize) -> Launch {
        let (rows, bytes) = (matmul.rows.next_multiple_of(8), matmul.bytes as usize);
        let weight = self.part::<u8>(0).at(8 * PATTERN + turn % ((WEIGHTS - 9 * PATTERN) / bytes) * bytes);
        let out = Planes { data: self.part(1), rows };
        let args = GemmArgs {
            stamp: self.part::<u64>(5).at(1),
            live: self.part(5),
            x: Planes { data: self.part::<u8>(0).at(1 << 20), rows },
            weight: Planes { data: weight, rows: matmul.channels },
            planes: matmul.planes,
            channels: matmul.channels,
            row_scales: self.part(0),
            weight_scales: self.part(0),
            factor: 1.0,
            out,
            logits: self.part(2),
            logits_stride: matmul.channels,
            residual: Residual { values: self.part(2), normed: out, gain: self.part(0), squares: self.part(3) },
            ..GemmArgs::default()
        };
        tiling.launch("matmul", matmul, self.target, args)
    }

    fn kernels(&self, cases: &[(MatmulShape, Vec<Tiling>)]) -> Kernels {
        let launches = cases.iter().flat_map(|(matmul, tilings)| tilings.iter().map(|t| self.launch(matmul, t, 0)));
        Kernels::load(self.stream.gpu(), self.target, launches).unwrap()
    }

    /// Everything that one launch writes, starting from zeros.
    fn results(&self, kernels: &Kernels, matmul: &MatmulShape, tiling: &Tiling) -> Vec<u8> {
        let bytes = 4 * (matmul.rows.next_multiple_of(8) * matmul.channels) as usize;
        (1..=3).for_each(|part| self.stream.copy(self.part::<u8>(part), self.part(4), bytes).unwrap());
        kernels.run(&self.stream, &[self.launch(matmul, tiling, 0)]).unwrap();
        (0..3).for_each(|i| self.stream.copy(self.host.ptr().at(i * bytes), self.part(i + 1), bytes).unwrap());
        self.stream.wait().unwrap_or_else(|error| panic!("{matmul:?} {tiling:?}: {error}"));
        self.host.read(0..3 * bytes)
    }

    fn microseconds(&self, kernels: &Kernels, matmul: &MatmulShape, tiling: &Tiling, turns: usize) -> f64 {
        let launches: Vec<_> = (0..turns).map(|turn| self.launch(matmul, tiling, turn)).collect();
        let graph = self.stream.capture(|| kernels.run(&self.stream, &launches)).unwrap();
        let time = |_| {
            let start = Instant::now();
            self.stream.replay(&graph).and_then(|()| self.stream.wait()).unwrap();
            start.elapsed()
        };
        (0..2).map(time).min().unwrap().as_secs_f64() * 1e6 / turns as f64
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_tiling_gives_the_same_bits() {
    let mut bench = Bench::new();
    let mut kinds = vec![(STORE_BF16, Bf16), (STORE_F32, Bf16), (GATED, Bf16), (ADD_TO_RESIDUAL, Bf16)];
    kinds.extend([(STORE_F32, W4A16), (ADD_TO_RESIDUAL, W4A16), (GATED, Q4_K)]);
    kinds.extend([(ADD_TO_RESIDUAL, Fp8), (GATED, Fp8Blocks)].into_iter().filter(|_| bench.target.hopper));
    let matmuls = kinds.into_iter().flat_map(|(e, o)| [3, 40, 300].map(|rows| dense(e, o, [rows, 2176, 2432])));
    // Its rings come round many times.
    let long = dense(ADD_TO_RESIDUAL, W4A16, [3, 2176, 19_200]);
    let cases: Vec<_> = matmuls.chain([long]).map(|matmul| (matmul, matmul.tilings(bench.target))).collect();
    let kernels = bench.kernels(&cases);
    for (matmul, tilings) in &cases {
        bench.set_rows(matmul.rows);
        let first = bench.results(&kernels, matmul, &tilings[0]);
        assert!(first.iter().filter(|byte| **byte != 0).take(1000).count() == 1000, "{matmul:?} wrote nothing");
        for tiling in &tilings[1..] {
            assert!(bench.results(&kernels, matmul, tiling) == first, "{matmul:?} differs with {tiling:?}");
        }
    }
}

/// Times the likeliest tilings of a layer's matmuls, given the widths of its stream, its queries and its MLP.
fn check_estimate(layers: &[(Operands, [u32; 3])]) {
    let mut bench = Bench::new();
    let mut cases = Vec::new();
    for &(operands, [width, q, mlp]) in layers.iter().filter(|layer| bench.target.hopper || !layer.0.is_fp8()) {
        let layer = [
            (STORE_BF16, q + 2048, width),
            (ADD_TO_RESIDUAL, width, q),
            (GATED, 2 * mlp, width),
            (ADD_TO_RESIDUAL, width, mlp),
        ];
        for (epilogue, channels, inputs) in layer {
            for rows in [1, 16, 32, 64, 128, 256, 512, 1024, 2048] {
                let matmul = dense(epilogue, operands, [rows, channels, inputs]);
                let mut tilings = matmul.tilings(bench.target);
                tilings.sort_by(|a, b| a.cycles(&matmul, bench.target).total_cmp(&b.cycles(&matmul, bench.target)));
                tilings.truncate(12);
                cases.push((matmul, tilings));
            }
        }
    }
    let kernels = bench.kernels(&cases);
    let mut loss = 0.0;
    for (matmul, tilings) in &cases {
        bench.set_rows(matmul.rows);
        let turns = (1e6 / tilings[0].cycles(matmul, bench.target)).clamp(4.0, 64.0) as usize;
        let times: Vec<f64> =
            tilings.iter().map(|tiling| bench.microseconds(&kernels, matmul, tiling, turns)).collect();
        for (tiling, time) in tilings.iter().zip(&times) {
            let MatmulShape { rows, channels, planes, bytes, .. } = matmul;
            println!("{time:.2} us: {rows} rows, {channels} channels, {planes} planes, {bytes} bytes, {tiling:?}");
        }
        loss += (times[0] / times.iter().copied().fold(f64::MAX, f64::min) - 1.0) / cases.len() as f64;
    }
    println!("the chosen tilings are {:.1}% slower than the fastest", 100.0 * loss);
    assert!(loss < 0.1);
}

#[test]
#[ignore = "needs a GPU to itself"]
fn the_estimate_chooses_tilings_near_the_fastest_for_planes() {
    check_estimate(&[(Bf16, [4096, 4096, 12288]), (Bf16, [1024, 2048, 3072]), (Fp8, [4096, 4096, 12288])]);
}

#[test]
#[ignore = "needs a GPU to itself"]
fn the_estimate_chooses_tilings_near_the_fastest_for_slabs() {
    check_estimate(&[(W4A16, [4096, 4096, 12288]), (Q4_K, [4096, 4096, 12288])]);
}
