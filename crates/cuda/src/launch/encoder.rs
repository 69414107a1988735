//! The launches of an encoder for one batch, and the tables that they read.
//!
//! Batches differ in size, so the host lists attention's work for each.

use std::cmp::Reverse;
use std::collections::HashMap;

use anyhow::{Result, ensure};
use tokmill_program::{Attention, Extent, Program, Value};
use tokmill_runtime::Fusion;

use super::experts::RouteRecord;
use super::pass::{Batch, Pass};
use super::tiling::{MatmulShape, Tiling};
use crate::abi::*;
use crate::driver::Pinned;
use crate::lower::steps::{Conv, GroupStatistics, Step, WideAttention};
use crate::lower::{
    Arena, BufferId, Kind, Matrix, Operands, PLANE_CHANNELS, Phase, Plan, QUERY_BAND, Runs, Settings, Transfers,
    WINDOW_BAND, WeightMemory,
};

/// Every tiling that a batch may choose is compiled at load, so there are few.
const TILE_WIDTHS: [u32; 4] = [32, 64, 128, 256];

/// An encoder at its addresses.
pub struct EncoderLayout {
    pub plan: Plan,
    /// For each layout of attention's pages.
    kv: Vec<Kv>,
    /// Memory for what the host works out for a batch, and for a stamp that nobody reads.
    pub tables: Ptr<u32>,
    pub table_words: usize,
    stamp: Ptr<u64>,
    /// Of the weights, the buffers, and attention's pages.
    pub ends: [u64; 3],
}

impl EncoderLayout {
    pub fn new(
        program: &Program,
        largest: &Extent,
        fusion: Fusion,
        target: Target,
        starts: [u64; 3],
    ) -> Result<(Self, Transfers)> {
        let mut weights = WeightMemory::new(starts[0], 0);
        let [_, mut scratch, mut pool] = starts.map(Arena::new);
        let mut transfers = Transfers::default();
        // A head's matmul writes whole planes of channels.
        let output_multiple = if program.is_pooled(program.output()) { PLANE_CHANNELS } else { 1 };
        let settings = Settings {
            output_stride: program.width(program.output()).next_multiple_of(output_multiple),
            ..Settings::new(target, fusion, Kind::Encoder(largest.items()), Box::new(|origin| largest.rows(origin)))
        };
        let plan = Plan::new(program, &settings, &mut weights, &mut scratch, &mut transfers)?;
        // The kernels reach a row of a plane by 32 bits.
        let rows = program.values().map(|value| largest.rows(value)).fold(0, usize::max);
        ensure!(rows < 1 << 25, "a batch of {rows} rows is too large for the cuda platform");
        let part = |(shape, pages): &(Attention, usize)| Kv {
            data: pool.take(pages * plan.head_layout(shape).page_bytes()),
            heads: shape.kv_heads as u32,
        };
        let kv = plan.encoder_parts.iter().map(part).collect();
        let (stamp, tables) = (scratch.take(1), scratch.take(0));
        let mut layout = Self { plan, kv, tables, table_words: 0, stamp, ends: [0; 3] };
        // A smaller batch may round up to a few more tiles.
        layout.table_words = 2 * layout.pass(largest).batch.table_words;
        scratch.take::<u32>(layout.table_words);
        layout.ends = [weights.device, scratch, pool].map(|arena| arena.end());
        Ok((layout, transfers))
    }

    pub fn pass<'a>(&'a self, extent: &'a Extent) -> Pass<'a, Items<'a>> {
        let items = Items {
            layout: self,
            extent,
            tables: Vec::new(),
            table_words: 0,
            tilings: HashMap::new(),
            starts: HashMap::new(),
            slots: HashMap::new(),
            worklists: Vec::new(),
        };
        let mut pass = Pass::new(&self.plan, items);
        for step in self.plan.steps_of(Phase::Tokens) {
            match step {
                Step::Rowwise(chain) => pass.rowwise(chain),
                Step::Matmul(matmul) => pass.matmul(matmul),
                Step::Experts(experts) => pass.experts(experts, RouteRecord::default()),
                Step::Rotate(rotate) => {
                    let slots = pass.batch.slots(rotate.origin);
                    pass.rotate(rotate, self.kv[rotate.cache.part], slots, KvPrefetch::default());
                }
                Step::Attend(attend) => {
                    let work = pass.batch.worklist(self.plan[attend.out].rows.origin, attend.keys, attend.shape);
                    let heads = pass.heads(attend, Ptr::default());
                    pass.attention(attend, AttentionArgs { kv: self.kv[attend.cache.part], heads, ..work }, None);
                }
                Step::Conv(conv) => pass.conv(conv),
                Step::WideAttention(attention) => pass.wide_attention(attention),
                Step::GroupStatistics(statistics) => pass.group_statistics(statistics),
                Step::Embed(_)
                | Step::CausalConv(_)
                | Step::GatedDelta(_)
                | Step::Select { .. }
                | Step::Gather(_)
                | Step::AllReduce(_) => {
                    unreachable!("only decoders have this step")
                }
            }
        }
        pass
    }

    /// One launch or more of every kernel that a batch may need.
    pub fn every_launch(&self, largest: &Extent) -> Vec<Launch> {
        let target = self.plan.target;
        let Pass { batch, mut launches, .. } = self.pass(largest);
        // For few rows, `dispatch` takes the place of `route` and `gather`.
        let routes = launches.iter().filter(|launch| launch.entry == "route");
        let dispatch = |route: &Launch| Launch::new(route.variant.clone(), "dispatch", 0, 0, DispatchArgs::default());
        launches.extend(Vec::from_iter(routes.map(dispatch)));
        for &(shape, has_bias) in batch.tilings.keys() {
            // Experts and packed weights take low tiles for few rows, and high ones for many.
            for shape in [8, 16, 32, 64, 256].map(|rows| MatmulShape { rows, likely_rows: rows, ..shape }) {
                for tiling in allowed_tilings(&shape, target) {
                    let args = GemmArgs { bias: Ptr::new(has_bias.into()), ..GemmArgs::default() };
                    let launch = tiling.launch("matmul", &shape, target, args);
                    launches.push(Launch { shared_bytes: target.shared_bytes, ..launch });
                }
            }
        }
        launches
    }
}

fn allowed_tilings(shape: &MatmulShape, target: Target) -> impl Iterator<Item = Tiling> + use<> {
    // The width of a packed tile needs no kernel of its own.
    let is_packed = matches!(shape.operands, Operands::Packed(_));
    shape.tilings(target).into_iter().filter(move |tiling| is_packed || TILE_WIDTHS.contains(&tiling.tile_n))
}

type Table = Box<dyn Fn(&mut Pinned<u32>)>;

/// A batch of items, and the tables that describe it to the kernels. The maps are by origin.
pub struct Items<'a> {
    layout: &'a EncoderLayout,
    extent: &'a Extent,
    tables: Vec<Table>,
    table_words: usize,
    /// By the shape, and whether there is a bias.
    tilings: HashMap<(MatmulShape, bool), Tiling>,
    starts: HashMap<Value, Ptr<u32>>,
    slots: HashMap<Value, Ptr<Token>>,
    /// By the origins of the queries and the keys, and the shape.
    worklists: Vec<((Value, Value, Attention), AttentionArgs)>,
}

impl Batch for Items<'_> {
    fn rows(&self, origin: Value) -> usize {
        self.extent.rows(origin)
    }

    fn live(&mut self, origin: Value) -> Ptr<u32> {
        self.starts(origin).at(self.extent.items())
    }

    fn describe_rows(&mut self, origin: Value) -> RowwiseArgs {
        RowwiseArgs { starts: self.starts(origin), ..RowwiseArgs::default() }
    }

    fn adapters(&self, _: Value) -> Ptr<u32> {
        Ptr::default()
    }

    fn tiling(&mut self, shape: &MatmulShape, has_bias: bool) -> Tiling {
        let target = self.layout.plan.target;
        *self.tilings.entry((*shape, has_bias)).or_insert_with(|| shape.best_of(allowed_tilings(shape, target), target))
    }

    fn stamp(&self, _: usize) -> Ptr<u64> {
        self.layout.stamp
    }
}

impl Items<'_> {
    /// Returns how many words they take.
    pub fn write_tables(&self, to: &mut Pinned<u32>) -> usize {
        self.tables.iter().for_each(|write| write(to));
        self.table_words
    }

    fn table<T: Shared>(&mut self, values: Vec<T>) -> Ptr<T> {
        let first = self.table_words;
        self.table_words += size_of_val(&values[..]) / 4;
        self.tables.push(Box::new(move |to| to.write(first, &values)));
        Ptr::new(self.layout.tables.at(first).0)
    }

    /// Each item's first row, and then the end of the last.
    fn starts(&mut self, origin: Value) -> Ptr<u32> {
        if !self.starts.contains_key(&origin) {
            let table = self.table(self.extent.starts(origin).into_iter().map(|start| start as u32).collect());
            self.starts.insert(origin, table);
        }
        self.starts[&origin]
    }

    fn lengths(&self, origin: Value) -> Vec<u32> {
        (0..self.extent.items()).map(|item| self.extent.grid(item, origin).rows() as u32).collect()
    }

    /// An item's keys fill pages in order, and the next item starts a new page.
    fn slots(&mut self, origin: Value) -> Ptr<Token> {
        if !self.slots.contains_key(&origin) {
            let mut slots = Vec::new();
            let mut first = 0;
            for len in self.lengths(origin) {
                slots.extend((first..first + len).map(|slot| Token { slot, ..Token::default() }));
                first += len.next_multiple_of(PAGE_TOKENS);
            }
            let table = self.table(slots);
            self.slots.insert(origin, table);
        }
        self.slots[&origin]
    }

    /// One page table that counts up serves all items: each starts further in.
    fn worklist(&mut self, queries: Value, keys: Value, shape: Attention) -> AttentionArgs {
        if let Some((_, known)) = self.worklists.iter().find(|(of, _)| *of == (queries, keys, shape)) {
            return *known;
        }
        let layout = self.layout.plan.head_layout(&shape);
        let tile = layout.tile_tokens();
        let (mut members, mut items, mut pages) = (Vec::new(), Vec::new(), 0);
        for (len, key_count) in self.lengths(queries).into_iter().zip(self.lengths(keys)) {
            let end = |position: u32| shape.sees(position as usize, key_count as usize).end as u32;
            let start = |position: u32| shape.sees(position as usize, key_count as usize).start as u32;
            for first in (0..len).step_by(tile as usize) {
                let last = (first + tile).min(len) - 1;
                let whole = Item {
                    row: pages,
                    first_member: members.len() as u32 + first,
                    members: last + 1 - first,
                    first_key: start(first) / BLOCK_KEYS * BLOCK_KEYS,
                    end_key: end(last),
                    seen_from: start(last),
                    seen_to: end(first),
                    ..Item::default()
                };
                let item = |index| Item { first_query: (index * layout.tile_queries()) as u32, ..whole };
                items.extend((0..layout.items(whole.members)).map(item));
            }
            // A query takes the place of the last key that it sees.
            let member = |at: u32| Member { position: end(at) - 1, window: end(at) - start(at), ..Member::default() };
            members.extend((0..len).map(member));
            pages += key_count.div_ceil(PAGE_TOKENS);
        }
        items.sort_by_key(|item| Reverse((item.end_key - item.first_key, item.members)));
        let args = AttentionArgs {
            item_count: self.table(vec![items.len() as u32]),
            items: self.table(items),
            members: self.table(members),
            page_tables: self.table((0..pages).collect()),
            table_stride: 1,
            ..AttentionArgs::default()
        };
        self.worklists.push(((queries, keys, shape), args));
        args
    }
}

/// A matrix from one of its rows on, which is a multiple of 8.
fn from_row(matrix: Planes, row: usize) -> Planes {
    Planes { data: matrix.data.at(row * LINE as usize), ..matrix }
}

impl Pass<'_, Items<'_>> {
    /// A matmul over some of a buffer's rows.
    fn band(&mut self, matrix: &Matrix, rows: usize, epilogue: u32, args: GemmArgs) {
        let live = self.batch.table(vec![rows as u32]);
        self.gemm("matmul", matrix, MatmulShape::new(matrix, epilogue, rows, None), GemmArgs { live, ..args });
    }

    fn conv(&mut self, &Conv { x, window, gathered, ref matrix, out }: &Conv) {
        let (plan, extent) = (self.plan, self.batch.extent);
        let origin = plan[x].rows.origin;
        let item_grid = |(item, first_row): (usize, usize)| {
            let grid = extent.grid(item, origin);
            let [first_row, height, width, across] =
                [first_row, grid.height, grid.width, window.over(grid).width].map(|n| n as u32);
            ItemGrid { first_row, height, width, across }
        };
        let [size, stride, padding] = [window.size, window.stride, window.padding].map(|pair| pair.map(|n| n as u32));
        let common = WindowArgs {
            from: self.planes(x),
            width: plan[x].width as u32,
            starts: self.batch.starts(plan[out].rows.origin),
            grids: self.batch.table((0..extent.items()).zip(extent.starts(origin)).map(item_grid).collect()),
            size,
            stride,
            padding,
            zoom: window.zoom as u32,
            ..WindowArgs::default()
        };
        for first in (0..self.rows(out)).step_by(WINDOW_BAND) {
            let places = WINDOW_BAND.min(self.rows(out) - first);
            let to = plan[gathered].planes(places);
            let args = WindowArgs { to, first_place: first as u32, places: places as u32, ..common };
            let launch = Launch::new(Variant::of("windows.cu"), "gather_windows", 0, 256, args);
            self.push(Launch { grid: [places.div_ceil(32) as u32, matrix.planes() as u32], ..launch });
            let args = GemmArgs { x: to, out: from_row(self.planes(out), first), ..GemmArgs::default() };
            self.band(matrix, places, STORE_BF16, args);
        }
    }

    fn wide_attention(
        &mut self,
        &WideAttention { qkv: [q, k, v], scale, weights, scores, shares, out }: &WideAttention,
    ) {
        let (plan, rows) = (self.plan, self.rows(out));
        let [padded, width] = [rows, plan[out].width].map(|size| size.next_multiple_of(PLANE_CHANNELS));
        let matrix =
            |buffer: BufferId, channels, inputs| Matrix::new(plan[buffer].planes(channels), inputs, Operands::Bf16);
        let (keys, values) = (matrix(weights[0], padded, width), matrix(weights[1], width, padded));
        let args = AsWeightsArgs {
            k: self.planes(k),
            v: self.planes(v),
            keys: keys.values,
            values: values.values,
            rows: rows as u32,
        };
        self.push(Launch::new(Variant::of("wide.cu"), "as_weights", padded / 8, 256, args));
        let first_matmul = self.launches.len();
        for first in (0..rows).step_by(QUERY_BAND) {
            let band = QUERY_BAND.min(rows - first);
            let (logits, stride) = (plan[scores].ptr(), padded as u32);
            let x = from_row(self.planes(q), first);
            let args = GemmArgs { x, logits, logits_stride: stride, factor: scale, ..GemmArgs::default() };
            self.band(&keys, band, STORE_F32, args);
            let args = SoftmaxArgs { scores: logits, stride, keys: rows as u32, to: plan[shares].planes(band) };
            self.push(Launch::new(Variant::of("wide.cu"), "softmax", band, 256, args));
            let args = GemmArgs { x: args.to, out: from_row(self.planes(out), first), ..GemmArgs::default() };
            self.band(&values, band, STORE_BF16, args);
        }
        // A matmul reads its weight before the kernel in front of it has ended.
        if let Some(launch) = self.launches.get_mut(first_matmul) {
            launch.waits = true;
        }
    }

    fn group_statistics(&mut self, step: &GroupStatistics) {
        let plan = self.plan;
        let items = self.batch.extent.items() as u32;
        let runs = Runs { width: plan[step.slopes].width, run: plan[step.slopes].width };
        let mut constants = runs.constants();
        constants.push(("X_FORM", plan[step.x].form as u32));
        let variant = Variant::with("group_norm.cu", constants);
        let args = GroupArgs {
            x: self.operand(step.x),
            sums: plan[step.sums].ptr(),
            gain: step.gain,
            bias: step.bias,
            eps: step.eps,
            slopes: plan[step.slopes].ptr(),
            shifts: plan[step.shifts].ptr(),
        };
        let sum_slices = Launch::new(variant.clone(), "sum_slices", 0, 256, args);
        self.push(Launch { grid: [runs.blocks(SLICES as usize) as u32, items], ..sum_slices });
        self.push(Launch { grid: [step.groups as u32, items], ..Launch::new(variant, "fit", 0, 1024, args) });
    }
}
