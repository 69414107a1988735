//! Programs without KV, like those of real families, and the items to run them on.

use std::sync::Arc;

use tokmill_program::Activation::*;
use tokmill_program::{Attention, Extent, Grid, Op, Program, Reduction, Rope, Slice, Weight, Window};
use tokmill_runtime::Tensor;

use crate::programs::layers::Layers;

/// Rounding to bf16 changes a value by 0.17% rms. These programs have up to about 50 roundings on the way to a result.
const TOLERANCE: f32 = 0.0017 * 7.0;

pub struct EncoderCase {
    pub program: Program,
    /// Each item's inputs.
    pub items: Vec<Vec<Tensor>>,
    /// Whether the items share a batch.
    pub together: bool,
    /// On the rms error of an item's result, relative to that result.
    pub tolerance: f32,
}

impl EncoderCase {
    /// Fills the grids of each item's inputs with random values.
    fn new(layers: Layers, grids: Vec<Vec<Grid>>, together: bool) -> Self {
        let Layers { program, mut random } = layers;
        let inputs = program.values().filter(|&value| matches!(program[value], Op::Input { .. }));
        let widths: Vec<usize> = inputs.map(|value| program.width(value)).collect();
        let mut tensor = |(&grid, &width): (&Grid, &usize)| {
            Tensor::new(grid, (0..grid.rows() * width).map(|_| random.centred(0.8)).collect())
        };
        let items = grids.iter().map(|grids| grids.iter().zip(&widths).map(&mut tensor).collect()).collect();
        Self { program, items, together, tolerance: TOLERANCE }
    }

    /// The extent of its largest batch.
    pub fn largest(&self) -> Extent {
        let batch = if self.together { &self.items } else { &self.items[..1] };
        Extent::new(&self.program, batch.iter().map(|inputs| inputs.iter().map(|input| input.grid).collect()))
    }
}

/// Each with its largest batch, for tests that need no device.
pub fn encoders() -> Vec<(Program, Extent)> {
    [speech(), denoiser(), picture(), vision_tower()].map(|case| (case.program.clone(), case.largest())).into()
}

/// The same, for a platform that has [`tokmill_runtime::Feature::Pooling`].
pub fn pooling_encoder() -> (Program, Extent) {
    let case = embedder();
    (case.program.clone(), case.largest())
}

/// Like the encoders of Whisper and SmolVLM. The first item's keys take two spans.
pub fn speech() -> EncoderCase {
    let mut b = Layers::new();
    let mut x = b.push(Op::Input { width: 24 });
    let window = Window { size: [1, 3], stride: [1, 1], padding: [0, 1], zoom: 1 };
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
    EncoderCase::new(b, [2199, 1, 130, 257].map(|rows| vec![Grid::line(rows)]).into(), true)
}

/// Like Z-Image's transformer and its text encoder. One item has no rows to join.
pub fn denoiser() -> EncoderCase {
    const WIDTH: usize = 1096;
    let mut b = Layers::new();
    let [x, more, cos_sin, time] = [20, 1, 128, 32].map(|width| b.push(Op::Input { width }));
    let [x, more] = [x, more].map(|x| b.linear(x, WIDTH));
    let mut x = b.push(Op::Join { a: x, b: more });
    let time = b.activate(time, Silu);
    for shape in [Some(Attention { causal: false, ..Attention::new(2, 2, 128) }), Some(Attention::new(3, 1, 128)), None]
    {
        let [scale, gate] = [(); 2].map(|()| b.linear(time, WIDTH));
        let normed = b.norm(x, WIDTH);
        let gate = b.activate(gate, Tanh);
        let normed = b.push(Op::Modulate { x: normed, by: scale });
        let branch = if let Some(shape) = shape {
            b.attention(normed, normed, shape, Some(cos_sin))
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
    EncoderCase::new(b, [[150, 7], [9, 0], [64, 31]].map(item).into(), true)
}

/// Like Qwen's: heads of 72, and a merger after each layer, whose results are joined.
pub fn vision_tower() -> EncoderCase {
    const WIDTH: usize = 144;
    let mut b = Layers::new();
    let [x, positions, cos_sin] = [48, WIDTH, 72].map(|width| b.push(Op::Input { width }));
    let x = b.linear(x, WIDTH);
    let mut x = b.push(Op::Add { a: x, b: positions });
    let window = Window::blocks(2);
    let shape = Attention { causal: false, ..Attention::new(2, 2, 72) };
    let [first, second] = [(); 2].map(|()| {
        x = b.residual(x, |b, x| b.attention(x, x, shape, Some(cos_sin)));
        x = b.residual(x, |b, x| b.mlp(x, GeluTanh));
        let merged = b.conv(x, 4 * WIDTH, window);
        let merged = b.layer_norm(merged);
        b.linear(merged, 64)
    });
    b.push(Op::Join { a: second, b: first });
    let items = [[10, 14], [2, 2], [18, 4]].map(|[height, width]| vec![Grid { height, width }; 3]).into();
    EncoderCase::new(b, items, true)
}

/// Like the tower of the small sizes of Gemma 4: clamps around a `Linear`, and tokens of 3 by 3 patches.
pub fn clamped_tower() -> EncoderCase {
    const WIDTH: usize = 128;
    let mut b = Layers::new();
    let clamp = |b: &mut Layers, x, name, bounds: [f32; 2]| {
        b.push(Op::Clamp { x, bounds: Weight::from_values(name, [1, 2], bounds) })
    };
    let [x, cos_sin] = [48, 64].map(|width| b.push(Op::Input { width }));
    let x = b.linear(x, WIDTH);
    let normed = b.norm(x, WIDTH);
    let normed = clamp(&mut b, normed, "input", [-0.75, 1.25]);
    let shape = Attention { causal: false, ..Attention::new(2, 2, 64) };
    let branch = b.attention(normed, normed, shape, Some(cos_sin));
    let branch = clamp(&mut b, branch, "output", [-0.5, 0.625]);
    let x = b.push(Op::Add { a: x, b: branch });
    b.conv(x, WIDTH, Window::blocks(3));
    let items = [[9, 15], [3, 3], [18, 6]].map(|[height, width]| vec![Grid { height, width }; 2]).into();
    EncoderCase::new(b, items, true)
}

/// Like a VAE's decoder.
pub fn picture() -> EncoderCase {
    let mut b = Layers::new();
    let x = b.push(Op::Input { width: 16 });
    let window = Window { size: [3, 3], stride: [1, 1], padding: [1, 1], zoom: 1 };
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
    EncoderCase::new(b, items, false)
}

/// A layer like BERT's, one like ModernBERT's, every reduction, and a classifier's head.
pub fn embedder() -> EncoderCase {
    use Reduction::*;
    const WIDTH: usize = 96;
    const TABLES: [usize; 2] = [70_000, 2];

    let mut b = Layers::new();
    let ids = b.push(Op::Input { width: TABLES.len() });
    let [a, types] = [0, 1].map(|channel| {
        let table = b.weight([TABLES[channel], WIDTH], 0.0, 0.7);
        b.push(Op::Gather { ids, channel, table })
    });
    let x = b.push(Op::Add { a, b: types });
    let mut x = b.layer_norm(x);

    let add_and_norm = |b: &mut Layers, a, branch| {
        let sum = b.push(Op::Add { a, b: branch });
        b.layer_norm(sum)
    };
    let branch = b.attention(x, x, Attention { causal: false, ..Attention::new(3, 3, 32) }, None);
    x = add_and_norm(&mut b, x, branch);
    let branch = b.mlp(x, Gelu);
    x = add_and_norm(&mut b, x, branch);

    let rope = Arc::new(Rope::new((0..32).map(|pair| 0.75f32.powi(pair)).collect(), 1.0));
    x = b.residual(x, |b, x| {
        let [q, k, v] = [128, 64, 64].map(|width| b.linear(x, width));
        let [q, k] = [q, k].map(|x| b.push(Op::Rope { x, rope: rope.clone() }));
        let shape = Attention { causal: false, window: Some(17), ..Attention::new(2, 1, 64) };
        let mixed = b.push(Op::attention([q, k, v], shape));
        b.linear(mixed, WIDTH)
    });

    let ranges = b.push(Op::Input { width: 2 });
    let pool = |reduction| Slice { x: b.push(Op::Pool { ranges, x, reduction }), channels: 0..WIDTH };
    let slices = [First, Last, Max, Mean, RootMean, WeightedMean].map(pool).into();
    let x = b.push(Op::Concat { slices, heads: 1 });
    let x = b.linear(x, WIDTH);
    let x = b.activate(x, Tanh);
    let x = b.layer_norm(x);
    b.linear(x, 21);

    // Some ids are past their table, and the last range is past its item.
    let Layers { program, mut random } = b;
    let mut item = |len: usize| {
        let ids = (0..len).flat_map(|_| TABLES).map(|rows| random.within(0..rows + 1) as f32).collect();
        let ranges = [0, len, len / 2, len / 2 + 1, len / 3, len + 5].map(|end| end as f32);
        vec![Tensor::new(Grid::line(len), ids), Tensor::new(Grid::line(3), ranges.into())]
    };
    EncoderCase { program, items: [300, 1, 24, 129].map(&mut item).into(), together: true, tolerance: TOLERANCE }
}
