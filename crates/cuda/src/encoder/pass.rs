//! The launches of an encoder's steps for one batch, and the tables that they read.

use std::collections::HashMap;

use tokmill_program::{Attention, Extent, Value, Window};
use tokmill_runtime::Precision;

use super::buffers::Form;
use super::chain::{Chain, Source, lanes, row_constants};
use super::lower::{Plan, QUERY_BAND, Step, WINDOW_BAND};
use crate::abi::*;
use crate::driver::Pinned;
use crate::heads;
use crate::launch::{Launch, Variant};
use crate::matrices::{Matrix, PLANE_CHANNELS};
use crate::memory::Ptr;
use crate::scratch::tile_tokens;
use crate::tiling::{Product, SHARED_BYTES, Tiling};

/// Every tiling that a batch may choose is compiled at load, so there are few.
const TILE_WIDTHS: [u32; 3] = [64, 128, 256];

type Table = Box<dyn Fn(&mut Pinned<u32>)>;

/// What decides an attention's tables: each item's first row, and the shape.
type Attended = (Vec<usize>, Attention);

pub struct Pass<'a> {
    plan: &'a Plan,
    extent: &'a Extent,
    /// Each run starts when all before it have ended.
    pub runs: Vec<Vec<Launch>>,
    tables: Vec<Table>,
    pub table_words: usize,
    /// By the product, and whether it has a bias.
    tilings: HashMap<(Product, bool), Tiling>,
    attentions: Vec<(Attended, Ptr<Token>, AttentionArgs)>,
}

/// A matrix from one of its rows on, which is a multiple of 8.
fn from_row(matrix: Planes, row: usize) -> Planes {
    Planes { data: matrix.data.at(row * LINE as usize), ..matrix }
}

impl<'a> Pass<'a> {
    pub fn new(plan: &'a Plan, extent: &'a Extent) -> Self {
        let (runs, tables, attentions) = (vec![Vec::new()], Vec::new(), Vec::new());
        let mut pass = Self { plan, extent, runs, tables, table_words: 0, tilings: HashMap::new(), attentions };
        for step in &plan.steps {
            match *step {
                Step::Chain(ref chain) => pass.chain(chain),
                Step::Product { x, ref matrix, epilogue, out } => {
                    let args = GemmArgs { x: pass.planes(x), out: pass.planes(out), ..GemmArgs::default() };
                    pass.product(matrix, pass.rows(x), epilogue, args);
                }
                Step::Conv { x, window, gathered, ref matrix, out } => pass.conv([x, gathered, out], window, matrix),
                Step::Attention { qkv, turns, q, shape, rotate, out } => {
                    let turns = turns.map_or(Ptr::default(), |turns| plan.buffers[turns].plain());
                    let rotate = RotateArgs { qkv: pass.planes(qkv), turns, q: pass.planes(q).data, ..rotate };
                    pass.attention(shape, rotate, out);
                }
                Step::WideAttention { qkv, scale, weights, scores, shares, out } => {
                    pass.wide_attention(qkv, scale, weights, [scores, shares, out]);
                }
                Step::Fit { x, groups, args, sums, line } => {
                    let [sums, slopes, shifts] = [sums, line[0], line[1]].map(|buffer| plan.buffers[buffer].plain());
                    pass.fit(x, groups, GroupArgs { sums, slopes, shifts, ..args });
                }
            }
        }
        pass
    }

    /// Returns how many words they take.
    pub fn write_tables(&self, to: &mut Pinned<u32>) -> usize {
        self.tables.iter().for_each(|write| write(to));
        self.table_words
    }

    /// One launch or more of every kernel that a smaller batch may need.
    pub fn every_launch(self) -> Vec<Launch> {
        let (target, mut all) = (self.plan.target, Vec::new());
        for &(product, has_bias) in self.tilings.keys() {
            let product = Product { rows: 128, likely_rows: 128, ..product };
            for tiling in self.allowed(&product) {
                let args = GemmArgs { bias: Ptr::new(has_bias.into()), ..GemmArgs::default() };
                let launch = tiling.launch("product", &product, target, args);
                all.push(Launch {
                    shared_bytes: if target.hopper { SHARED_BYTES } else { launch.shared_bytes },
                    ..launch
                });
            }
        }
        all.into_iter().chain(self.runs.into_iter().flatten()).collect()
    }

    fn allowed(&self, product: &Product) -> impl Iterator<Item = Tiling> + use<> {
        product.tilings(self.plan.target).into_iter().filter(|tiling| TILE_WIDTHS.contains(&tiling.tile_n))
    }

    fn push(&mut self, launch: Launch) {
        self.runs.last_mut().expect("there is a run").push(launch);
    }

    fn table<T: Shared>(&mut self, values: Vec<T>) -> Ptr<T> {
        let first = self.table_words;
        self.table_words += size_of_val(&values[..]) / 4;
        self.tables.push(Box::new(move |to| to.write(first, &values)));
        Ptr::new(self.plan.tables.at(first).0)
    }

    fn starts(&mut self, value: Value) -> Ptr<u32> {
        self.table(self.extent.starts(value).into_iter().map(|start| start as u32).collect())
    }

    fn rows(&self, buffer: usize) -> usize {
        self.extent.rows(self.plan.buffers[buffer].rows)
    }

    fn planes(&self, buffer: usize) -> Planes {
        self.plan.buffers[buffer].planes(self.rows(buffer))
    }

    fn operand(&mut self, index: usize) -> Operand {
        let buffer = &self.plan.buffers[index];
        Operand { planes: self.planes(index), plain: buffer.plain(), starts: self.starts(buffer.rows) }
    }

    fn chain(&mut self, chain: &Chain) {
        let rows = self.extent.rows(chain.origin);
        let mut args = ChainArgs { starts: self.starts(chain.origin), rows: rows as u32, ..ChainArgs::default() };
        for (index, source) in chain.operands.iter().enumerate() {
            args.operands[index] = match *source {
                Source::Buffer(buffer) => self.operand(buffer),
                Source::Weight(plain) => Operand { plain, ..Operand::default() },
            };
        }
        if rows > 0 {
            self.push(Launch::new(chain.variant(), "chain", rows.div_ceil(256 / lanes(chain.width)), 256, args));
        }
    }

    /// `args` says where the input is, and where the result goes.
    fn product(&mut self, matrix: &Matrix, rows: usize, epilogue: u32, args: GemmArgs) {
        if rows == 0 {
            return;
        }
        let (target, rows, channels, planes) =
            (self.plan.target, rows as u32, matrix.channels() as u32, matrix.planes() as u32);
        let product =
            Product { epilogue, operands: BF16, channels, planes, rows, experts: 1, likely_rows: rows, routed: false };
        let allowed = self.allowed(&product);
        let tiling =
            *self.tilings.entry((product, matrix.bias.0 != 0)).or_insert_with(|| product.best_of(allowed, target));
        let (stamp, live, weight, bias) = (self.plan.stamp, self.table(vec![rows]), matrix.values, matrix.bias);
        self.push(tiling.launch(
            "product",
            &product,
            target,
            GemmArgs { stamp, live, weight, planes, channels, bias, ..args },
        ));
    }

    fn conv(&mut self, [x, gathered, out]: [usize; 3], window: Window, matrix: &Matrix) {
        let (buffers, extent) = (&self.plan.buffers, self.extent);
        let item_grid = |(item, first_row): (usize, usize)| {
            let grid = extent.grid(item, buffers[x].rows);
            let [first_row, height, width, across] =
                [first_row, grid.height, grid.width, window.over(grid).width].map(|n| n as u32);
            ItemGrid { first_row, height, width, across }
        };
        let [size, stride, padding] = [window.size, window.stride, window.padding].map(|pair| pair.map(|n| n as u32));
        let common = WindowArgs {
            from: self.planes(x),
            width: buffers[x].width as u32,
            starts: self.starts(buffers[out].rows),
            grids: self.table((0..extent.items()).zip(extent.starts(buffers[x].rows)).map(item_grid).collect()),
            size,
            stride,
            padding,
            zoom: window.zoom as u32,
            ..WindowArgs::default()
        };
        for first in (0..self.rows(out)).step_by(WINDOW_BAND) {
            let places = WINDOW_BAND.min(self.rows(out) - first);
            let args = WindowArgs {
                to: buffers[gathered].planes(places),
                first_place: first as u32,
                places: places as u32,
                ..common
            };
            let launch = Launch::new(Variant::of("windows.cu"), "gather_windows", 0, 256, args);
            self.push(Launch { grid: [places.div_ceil(32) as u32, matrix.planes() as u32], ..launch });
            let args = GemmArgs { x: args.to, out: from_row(self.planes(out), first), ..GemmArgs::default() };
            self.product(matrix, places, STORE_BF16, args);
        }
    }

    fn attention(&mut self, shape: Attention, rotate: RotateArgs, out: usize) {
        let (key, rows) = ((self.extent.starts(self.plan.buffers[out].rows), shape), self.rows(out));
        if self.attentions.iter().all(|known| known.0 != key) {
            let (tokens, args) = self.attention_tables(&key.0, &shape);
            self.attentions.push((key.clone(), tokens, args));
        }
        let &(_, tokens, args) = self.attentions.iter().find(|known| known.0 == key).expect("it was added");
        let (stamp, live) = (self.plan.stamp, self.table(vec![rows as u32]));
        self.push(heads::rotate(&shape, Precision::Auto, rows, RotateArgs { stamp, live, tokens, ..rotate }));
        let heads = Heads { count: rotate.heads, width: rotate.width, out: self.planes(out), partials: Ptr::default() };
        let args = AttentionArgs { stamp, q: rotate.q, kv: rotate.kv, heads, ..args };
        self.push(heads::attention(&shape, Precision::Auto, self.plan.target, args));
    }

    /// An item's keys fill pages in order, so one table that counts up serves all: each item starts further in.
    fn attention_tables(&mut self, starts: &[usize], shape: &Attention) -> (Ptr<Token>, AttentionArgs) {
        let (mut tokens, mut members, mut items, mut pages) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for rows in starts.windows(2) {
            let (first, len, tile) = (rows[0] as u32, (rows[1] - rows[0]) as u32, tile_tokens(shape));
            // A query that sees all its item's keys takes the place of the last.
            let seen = |position: u32| shape.sees(position as usize, len as usize).end as u32;
            tokens.extend((0..len).map(|at| Token { slot: pages * PAGE_TOKENS + at, ..Token::default() }));
            members.extend((0..len).map(|at| Member { position: seen(at) - 1, ..Member::default() }));
            items.extend((0..len).step_by(tile as usize).map(|at| Item {
                row: pages,
                first_member: first + at,
                members: tile.min(len - at),
                end_key: seen((at + tile).min(len) - 1),
                seen_to: seen(at),
                ..Item::default()
            }));
            pages += len.div_ceil(PAGE_TOKENS);
        }
        items.sort_by_key(|item| std::cmp::Reverse((item.end_key, item.members)));
        let args = AttentionArgs {
            item_count: self.table(vec![items.len() as u32]),
            items: self.table(items),
            members: self.table(members),
            page_tables: self.table((0..pages).collect()),
            table_stride: 1,
            ..AttentionArgs::default()
        };
        (self.table(tokens), args)
    }

    fn wide_attention(
        &mut self,
        [q, k, v]: [usize; 3],
        scale: f32,
        weights: [usize; 2],
        [scores, shares, out]: [usize; 3],
    ) {
        let (buffers, rows) = (&self.plan.buffers, self.rows(out));
        let [padded, width] = [rows, buffers[out].width].map(|size| size.next_multiple_of(PLANE_CHANNELS));
        let matrix = |buffer: usize, channels, inputs| {
            let values = buffers[buffer].planes(channels);
            Matrix { values, inputs, operands: BF16, scales: Ptr::default(), bias: Ptr::default() }
        };
        let (keys, values) = (matrix(weights[0], padded, width), matrix(weights[1], width, padded));
        let args = AsWeightsArgs {
            k: self.planes(k),
            v: self.planes(v),
            keys: keys.values,
            values: values.values,
            rows: rows as u32,
        };
        self.push(Launch::new(Variant::of("wide.cu"), "as_weights", padded / 8, 256, args));
        // A product reads its weight before the kernel in front of it has ended.
        self.runs.push(Vec::new());
        for first in (0..rows).step_by(QUERY_BAND) {
            let (band, logits, stride) = (QUERY_BAND.min(rows - first), buffers[scores].plain(), padded as u32);
            let (x, to) = (from_row(self.planes(q), first), buffers[shares].planes(band));
            self.product(
                &keys,
                band,
                STORE_F32,
                GemmArgs { x, logits, logits_stride: stride, factor: scale, ..GemmArgs::default() },
            );
            let args = SoftmaxArgs { scores: logits, stride, keys: rows as u32, to };
            self.push(Launch::new(Variant::of("wide.cu"), "softmax", band, 256, args));
            self.product(
                &values,
                band,
                STORE_BF16,
                GemmArgs { x: to, out: from_row(self.planes(out), first), ..GemmArgs::default() },
            );
        }
    }

    fn fit(&mut self, x: usize, groups: usize, args: GroupArgs) {
        let (buffer, items) = (&self.plan.buffers[x], self.extent.items() as u32);
        let constants = [row_constants(buffer.width), vec![("X_FORM", u32::from(buffer.form == Form::Plain))]].concat();
        let (variant, args) = (Variant::with("group_norm.cu", constants), GroupArgs { x: self.operand(x), ..args });
        let blocks = SLICES / (256 / lanes(buffer.width) as u32);
        self.push(Launch { grid: [blocks, items], ..Launch::new(variant.clone(), "sum_slices", 0, 256, args) });
        self.push(Launch { grid: [groups as u32, items], ..Launch::new(variant, "fit", 0, 1024, args) });
    }
}
