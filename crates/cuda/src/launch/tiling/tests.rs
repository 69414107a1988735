//! Runs matmuls in every tiling: to compare their bits, and to time them for the estimate in `Tiling::cycles`.

use std::time::Instant;

use super::*;
use crate::abi::{BF16, FP8, Planes, Ptr, Residual, STORE_BF16, STORE_F32};
use crate::driver::{Allocation, Kernels, Pinned, Stream, device};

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

fn dense(epilogue: u32, operands: u32, [rows, channels, inputs]: [u32; 3]) -> MatmulShape {
    let planes = inputs / if operands == BF16 { 64 } else { 128 };
    MatmulShape { epilogue, operands, channels, planes, rows, experts: 1, likely_rows: rows, routed: false }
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
        let (rows, bytes) = (matmul.rows.next_multiple_of(8), (matmul.channels * matmul.planes * LINE) as usize);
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
    let mut kinds = vec![(STORE_BF16, BF16), (STORE_F32, BF16), (SWIGLU, BF16), (ADD_TO_RESIDUAL, BF16)];
    kinds.extend([(ADD_TO_RESIDUAL, FP8), (SWIGLU, FP8_BLOCKS)].into_iter().filter(|_| bench.target.hopper));
    let matmuls = kinds.into_iter().flat_map(|(e, o)| [3, 300].map(|rows| dense(e, o, [rows, 2176, 2432])));
    let cases: Vec<_> = matmuls.map(|matmul| (matmul, matmul.tilings(bench.target))).collect();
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

#[test]
#[ignore = "needs a GPU to itself"]
fn the_estimate_chooses_tilings_near_the_fastest() {
    let mut bench = Bench::new();
    let layer = |width: u32, q: u32, mlp: u32| {
        [
            (STORE_BF16, q + 2048, width),
            (ADD_TO_RESIDUAL, width, q),
            (SWIGLU, 2 * mlp, width),
            (ADD_TO_RESIDUAL, width, mlp),
        ]
    };
    let mut cases = Vec::new();
    for (operands, layer) in
        [(BF16, layer(4096, 4096, 12288)), (BF16, layer(1024, 2048, 3072)), (FP8, layer(4096, 4096, 12288))]
    {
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
            println!("{time:.2} us: {matmul:?} {tiling:?} {:?}", tiling.ring(matmul, bench.target));
        }
        loss += (times[0] / times.iter().copied().fold(f64::MAX, f64::min) - 1.0) / cases.len() as f64;
    }
    println!("the chosen tilings are {:.1}% slower than the fastest", 100.0 * loss);
    assert!(loss < 0.1);
}
