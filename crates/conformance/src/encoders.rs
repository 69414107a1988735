//! Programs without KV: against the interpreter, and against themselves in other batches.

use anyhow::{Result, ensure};
use tokmill_program::Activation::*;
use tokmill_program::{Attention, Extent, Grid, Op, Program, Window};
use tokmill_runtime::{Fusion, Interpreter, Platform, Tensor};

use crate::layers::Layers;

/// Rounding to bf16 changes a value by 0.17% rms. These programs have up to about 50 roundings on the way to a result.
const TOLERANCE: f32 = 0.0017 * 7.0;
/// How far one row's error may exceed that.
const WORST_ROW: f32 = 4.0;

pub struct Case {
    layers: Layers,
    /// The grids of each item's inputs.
    items: Vec<Vec<Grid>>,
    /// Whether the items share a batch.
    together: bool,
}

impl Case {
    fn largest(&self) -> Extent {
        Extent::new(&self.layers.program, self.items.iter().take(if self.together { usize::MAX } else { 1 }).cloned())
    }
}

/// Each with its largest batch.
pub fn encoders() -> Vec<(Program, Extent)> {
    [speech(), denoiser(), picture()].map(|case| (case.layers.program.clone(), case.largest())).into()
}

/// Like the encoders of Whisper and SmolVLM. The first item's keys take two spans.
pub fn speech() -> Case {
    let mut b = Layers::new();
    let (mut x, window) =
        (b.push(Op::Input { width: 24 }), Window { size: [1, 3], stride: [1, 1], padding: [0, 1], zoom: 1 });
    for window in [window, Window { stride: [1, 2], ..window }] {
        x = b.conv(x, 72, window);
        x = b.activate(x, Gelu);
    }
    x = b.positions(x, 1100);
    for function in [Gelu, GeluTanh] {
        x = b.residual(x, |b, x| b.attention(x, x, Attention { causal: false, ..Attention::new(2, 2, 32) }, None));
        x = b.residual(x, |b, x| b.mlp(x, function));
    }
    b.layer_norm(x);
    Case { layers: b, items: [2199, 1, 130, 257].map(|rows| vec![Grid::line(rows)]).into(), together: true }
}

/// Like Z-Image's transformer and its text encoder. One item has no rows to join.
pub fn denoiser() -> Case {
    const WIDTH: usize = 1096;
    let mut b = Layers::new();
    let [x, more, turns, time] = [20, 1, 128, 32].map(|width| b.push(Op::Input { width }));
    let [x, more] = [x, more].map(|x| b.linear(x, WIDTH));
    let (mut x, time) = (b.push(Op::Join { a: x, b: more }), b.activate(time, Silu));
    for shape in [Some(Attention { causal: false, ..Attention::new(2, 2, 128) }), Some(Attention::new(3, 1, 128)), None]
    {
        let [scale, gate] = [(); 2].map(|()| b.linear(time, WIDTH));
        let (normed, gate) = (b.norm(x, WIDTH), b.activate(gate, Tanh));
        let normed = b.push(Op::Modulate { x: normed, by: scale });
        let branch = if let Some(shape) = shape {
            b.attention(normed, normed, shape, Some(turns))
        } else {
            let [gate, up] = [(); 2].map(|()| b.linear(normed, 136));
            let gated = b.push(Op::SwiGlu { gate, up });
            b.linear(gated, WIDTH)
        };
        let branch = b.norm(branch, WIDTH);
        let branch = b.push(Op::Modulate { x: branch, by: gate });
        x = b.push(Op::Add { a: x, b: branch });
    }
    x = b.push(Op::Scale { x, factor: -0.5 });
    b.linear(x, 20);
    let item = |[rows, more]: [usize; 2]| [rows, more, rows + more, 1].map(Grid::line).to_vec();
    Case { layers: b, items: [[150, 7], [9, 0], [64, 31]].map(item).into(), together: true }
}

/// Like a VAE's decoder.
pub fn picture() -> Case {
    let mut b = Layers::new();
    let (x, window) =
        (b.push(Op::Input { width: 16 }), Window { size: [3, 3], stride: [1, 1], padding: [1, 1], zoom: 1 });
    let mut x = b.conv(x, 160, window);
    for (groups, width) in [(32, 160), (8, 40), (4, 3)] {
        let affine = b.affine(x);
        let normed = b.push(Op::GroupNorm { x, groups, affine });
        if width == b.program.width(x) {
            let branch = b.attention(normed, normed, Attention { causal: false, ..Attention::new(1, 1, width) }, None);
            x = b.push(Op::Add { a: x, b: branch });
        } else {
            let activated = b.activate(normed, Silu);
            x = b.conv(activated, width, Window { zoom: if width == 3 { 6 } else { 2 }, ..window });
        }
    }
    let items = [[14, 18], [3, 5]].map(|[height, width]| vec![Grid { height, width }]).into();
    Case { layers: b, items, together: false }
}

pub fn check(platform: &dyn Platform, mut case: Case) -> Result<String> {
    let (largest, Layers { program, random }) = (case.largest(), &mut case.layers);
    let widths = program.ops().iter().filter_map(|op| if let Op::Input { width } = op { Some(*width) } else { None });
    let mut tensor = |(&grid, width): (&Grid, usize)| {
        Tensor::new(grid, (0..grid.rows() * width).map(|_| random.centred(0.8)).collect())
    };
    let items: Vec<Vec<_>> =
        case.items.iter().map(|grids| grids.iter().zip(widths.clone()).map(&mut tensor).collect()).collect();

    let mut encoder = platform.compile_encoder(program, &largest, Fusion::On)?;
    let alone = items.chunks(1).map(|item| Ok(encoder.run(item)?.remove(0))).collect::<Result<Vec<_>>>()?;
    let (width, mut worst) = (program.width(program.output()), [0f32; 2]);
    for (index, (got, wanted)) in
        alone.iter().zip(Interpreter.compile_encoder(program, &largest, Fusion::On)?.run(&items)?).enumerate()
    {
        ensure!(got.len() == wanted.len(), "item {index} has {} values, not {}", got.len(), wanted.len());
        let size = wanted.iter().map(|value| value * value).sum::<f32>() / wanted.len() as f32;
        let error = |(a, b): (&[f32], &[f32])| {
            (a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / a.len() as f32 / size).sqrt()
        };
        let (overall, rows) = (error((got, &wanted)), got.chunks(width).zip(wanted.chunks(width)).map(error));
        let (row, in_row) = rows.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).expect("an item has rows");
        ensure!(
            overall <= TOLERANCE && in_row <= WORST_ROW * TOLERANCE,
            "item {index} is off by {overall} of its size, and its row {row} by {in_row}; the tolerance is {TOLERANCE}"
        );
        worst = [worst[0].max(overall), worst[1].max(in_row)];
    }

    // A batch that is not finite must leave nothing behind, and must not reach its neighbours.
    let spoil = |tensor: &Tensor| Tensor::new(tensor.grid, vec![f32::NAN; tensor.values.len()]);
    let mut spoilt = items[..largest.items()].to_vec();
    spoilt[0] = items[0].iter().map(spoil).collect();
    ensure!(encoder.run(&spoilt)?[1..] == alone[1..spoilt.len()], "one item's NaN changes another's result");
    for parks in [false, true] {
        if parks {
            encoder.park()?;
            encoder.wake()?;
        }
        let reversed: Vec<_> = items.iter().rev().cloned().collect();
        let batches = reversed.chunks(largest.items()).map(|batch| encoder.run(batch)).collect::<Result<Vec<_>>>()?;
        ensure!(batches.concat().iter().eq(alone.iter().rev()), "results differ in another batch (parked: {parks})");
    }
    Ok(format!("off by {:.4} of {TOLERANCE:.4}, and {:.4} in the worst row", worst[0], worst[1]))
}
