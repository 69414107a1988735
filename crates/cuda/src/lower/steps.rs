//! What a program is lowered to: steps over buffers. Each becomes a few launches once the size of a batch is known.

use std::ops::Range;

use tokmill_program::{Attention, DeltaShape, ExpertGroups, LayerCache, Scoring, Value, Window};

use super::activation::OutputActivation;
use super::buffer::{BufferId, Routing};
use super::chain::{Chain, Source};
use super::matrices::Matrix;
use crate::abi::Ptr;

pub enum Step {
    Rowwise(Chain),
    Matmul(Matmul),
    Experts(Box<Experts>),
    Rotate(Rotate),
    Attend(Attend),
    // Decoders alone have these four.
    Embed(Embed),
    CausalConv(CausalConv),
    GatedDelta(GatedDelta),
    /// Takes the selected tokens' rows of a folded norm.
    Select {
        from: MatmulInput,
        to: MatmulInput,
    },
    // Shards alone have these two.
    Gather(Gather),
    /// Sums a buffer over the ranks.
    AllReduce(BufferId),
    // Encoders alone have the rest.
    Conv(Conv),
    WideAttention(WideAttention),
    GroupStatistics(GroupStatistics),
}

/// One row of sums of squares in a buffer of them.
#[derive(Clone, Copy)]
pub struct Squares {
    pub buffer: BufferId,
    pub index: usize,
}

/// An RMS norm that has no kernel: see `kernels/residual.cuh`.
#[derive(Clone, Copy)]
pub struct FoldedNorm {
    pub squares: Squares,
    pub eps: f32,
}

#[derive(Clone, Copy)]
pub struct MatmulInput {
    pub planes: BufferId,
    /// The norm whose 1/rms the planes still lack.
    pub norm: Option<FoldedNorm>,
}

/// A value in the residual form, and perhaps the folded norm that its writer makes too, with that norm's gain.
#[derive(Clone, Copy)]
pub struct ResidualOutput {
    pub values: BufferId,
    pub norm: Option<(MatmulInput, Ptr<f32>)>,
}

/// Gives every rank the whole of a value of which each has a piece.
#[derive(Clone, Copy)]
pub struct Gather {
    pub from: BufferId,
    pub to: BufferId,
    /// The channels that each rank sends.
    pub piece: usize,
    /// Unless the pieces arrive where they belong.
    pub join: Option<Join>,
    /// Those of a folded norm, which are summed over the ranks meanwhile.
    pub squares: Option<Squares>,
}

/// See [`crate::abi::JoinArgs`].
#[derive(Clone, Copy)]
pub struct Join {
    pub pieces: BufferId,
    /// The channels that are moved together, and how many such units a row has.
    pub unit: usize,
    pub units: usize,
    pub sources: Ptr<f32>,
}

/// What becomes of a matmul's sums.
#[derive(Clone, Copy)]
pub enum MatmulOutput {
    Planes { to: BufferId, activation: OutputActivation },
    Plain { to: BufferId, factor: f32 },
    AddTo { residual: ResidualOutput, factor: f32 },
}

impl MatmulOutput {
    /// As they are.
    pub fn planes(to: BufferId) -> Self {
        Self::Planes { to, activation: OutputActivation::default() }
    }
}

pub struct Matmul {
    /// What a profile calls it.
    pub name: &'static str,
    pub input: MatmulInput,
    /// If the matrix is FP8: the input in FP8, and its rows' scales.
    pub quantized: Option<[BufferId; 2]>,
    /// If the matrix has its inputs in another order: the input in that order.
    pub reordered: Option<BufferId>,
    /// If the matrix has updates: the values and the uses of [`crate::abi::Shrunk`].
    pub shrunk: Option<[BufferId; 2]>,
    pub matrix: Matrix,
    /// It is an expert's, even if its rows are the tokens'.
    pub is_of_expert: bool,
    pub output: MatmulOutput,
}

/// A part of the experts' MLP.
#[expect(clippy::large_enum_variant, reason = "nearly all are matmuls")]
pub enum ExpertStep {
    /// For all experts, or for those of one format or of this rank.
    Matmul(Matmul, Option<SomeExperts>),
    /// Replaces the gates with their activations times the ups, where no one matmul could compute both.
    ApplyGates {
        gates: BufferId,
        ups: BufferId,
        activation: OutputActivation,
    },
    /// Where each rank has a piece of every expert: the activations.
    Gather(Gather),
    /// Where each rank has some experts whole: the results are cleared first, and summed over the ranks last.
    Clear(BufferId),
    AllReduce(BufferId),
}

#[derive(Clone, Copy)]
pub struct SomeExperts {
    /// See [`crate::abi::ChooseTilesArgs`].
    pub copies: Ptr<f32>,
    pub tiles: BufferId,
    pub tile_count: BufferId,
}

/// An `Op::Route`, with its weights placed. Those may be null.
pub struct Router {
    pub scoring: Scoring,
    pub normalize: bool,
    pub bias: Ptr<f32>,
    pub groups: Option<ExpertGroups>,
    pub scales: Ptr<f32>,
    /// Whether the best logits win.
    pub ranks_by_logits: bool,
}

/// Routes each row, gathers the rows of each expert, runs the experts' MLPs, and sums each row's results.
pub struct Experts {
    pub input: MatmulInput,
    pub logits: BufferId,
    /// It counts a shared expert, which is the last.
    pub routing: Routing,
    pub has_shared: bool,
    /// The logits have one for that expert too.
    pub shared_is_gated: bool,
    pub router: Router,
    /// How many experts a token has had in the layers before.
    pub recorded: usize,
    pub choices: BufferId,
    pub tiles: BufferId,
    /// Of the tiles, and of the rows that they span.
    pub counts: BufferId,
    /// Where `gather` puts each row's squares.
    pub squares: BufferId,
    /// And its adapter, if there are any.
    pub adapters: Option<BufferId>,
    pub gathered: BufferId,
    pub mlp: Vec<ExpertStep>,
    pub results: BufferId,
    /// The output has the results' channels from this one on.
    pub first_channel: usize,
    /// The shared expert's result for each token, if that has run by itself.
    pub shared_results: Option<BufferId>,
    /// The tokens in a queue are in order, so all ranks have them in the same rows.
    pub is_ordered: bool,
    pub factor: f32,
    /// The sum is added to what the output holds.
    pub adds: bool,
    pub output: ResidualOutput,
}

/// Rows of cosines and then sines, and where a rope's own start in each half.
#[derive(Clone, Copy)]
pub struct CosSin {
    pub buffer: BufferId,
    pub first_pair: usize,
}

#[derive(Clone, Copy)]
pub struct Queries {
    pub from: BufferId,
    pub to: BufferId,
    /// Attention's result.
    pub attended: BufferId,
}

/// The order in which a key's channels are stored: the `lead` as it is, then `pairs` as a rope has them, then the rest.
#[derive(Clone, Copy)]
pub struct KeyOrder {
    pub lead: usize,
    pub pairs: usize,
}

/// Norms and rotates heads, and stores keys and values. Queries and keys with different rows have a step each.
#[derive(Clone, Copy)]
pub struct Rotate {
    pub shape: Attention,
    pub origin: Value,
    pub queries: Option<Queries>,
    pub keys_and_values: Option<[BufferId; 2]>,
    /// Of queries and of keys.
    pub leads: [Option<BufferId>; 2],
    pub cache: LayerCache,
    /// Of queries, keys and values, or null.
    pub gains: [Ptr<f32>; 3],
    pub eps: f32,
    pub order: KeyOrder,
    pub cos_sin: Option<CosSin>,
}

#[derive(Clone, Copy)]
pub struct Attend {
    pub shape: Attention,
    /// Among the program's attention ops.
    pub layer: usize,
    pub cache: LayerCache,
    /// The origin of its keys.
    pub keys: Value,
    pub order: KeyOrder,
    /// As powers of 2, or null.
    pub sinks: Ptr<f32>,
    pub queries: BufferId,
    /// The lead of the queries, if its `Rotate` has left that where it is.
    pub q_lead: Option<BufferId>,
    pub out: BufferId,
}

pub struct Embed {
    pub table: Matrix,
    /// Those that the table has rows for.
    pub tokens: Range<usize>,
    /// The ranks have put the tokens' rows in the output already, and it only finishes them.
    pub is_looked_up: bool,
    /// It gives the vectors that stand in for tokens. Other tables have a placeholder's row there.
    pub takes_vectors: bool,
    /// If the table is packed: the tokens' rows of it.
    pub unpacked: Option<BufferId>,
    pub factor: f32,
    /// A learned row for each position, or null.
    pub positions: Ptr<f32>,
    pub output: ResidualOutput,
}

/// Where a recurrent op has its bytes in a row's state: in the snapshot, and among the inputs that are kept after it.
#[derive(Clone, Copy)]
pub struct StateOffsets {
    pub snapshot: usize,
    pub inputs: usize,
    /// How many tokens' inputs it keeps, and the bytes of each.
    pub entries: usize,
    pub entry_bytes: usize,
}

pub struct CausalConv {
    pub x: BufferId,
    pub taps: usize,
    /// `[tap][padded channel]`.
    pub weight: Ptr<f32>,
    /// It may be null.
    pub bias: Ptr<f32>,
    pub activation: OutputActivation,
    pub state: StateOffsets,
    pub out: BufferId,
}

pub struct GatedDelta {
    pub shape: DeltaShape,
    /// The op's `qkv`, `decay` and `strength`. Mamba's `step` stands for the last two.
    pub inputs: [BufferId; 3],
    pub rate: Ptr<f32>,
    pub decay_bias: Ptr<f32>,
    /// Null, unless the op is Mamba.
    pub skip: Ptr<f32>,
    pub state: StateOffsets,
    pub out: BufferId,
}

/// A matmul over gathered windows.
pub struct Conv {
    pub x: BufferId,
    pub window: Window,
    pub gathered: BufferId,
    pub matrix: Matrix,
    pub out: BufferId,
}

/// One head that sees all of one item, as two matmuls with a softmax between.
pub struct WideAttention {
    pub qkv: [BufferId; 3],
    pub scale: f32,
    /// The keys and the values, laid out as weights.
    pub weights: [BufferId; 2],
    pub scores: BufferId,
    pub shares: BufferId,
    pub out: BufferId,
}

/// Turns a group norm into a slope and a shift for each item and channel.
pub struct GroupStatistics {
    pub x: BufferId,
    pub groups: usize,
    pub gain: Ptr<f32>,
    pub bias: Ptr<f32>,
    pub eps: f32,
    pub sums: BufferId,
    pub slopes: BufferId,
    pub shifts: BufferId,
}

impl MatmulInput {
    fn buffers(&self) -> Vec<BufferId> {
        [self.planes].into_iter().chain(self.norm.map(|norm| norm.squares.buffer)).collect()
    }
}

impl ResidualOutput {
    fn buffers(&self) -> Vec<BufferId> {
        [self.values].into_iter().chain(self.norm.iter().flat_map(|(normed, _)| normed.buffers())).collect()
    }
}

impl Gather {
    fn buffers(&self) -> Vec<BufferId> {
        let optional = [self.join.map(|join| join.pieces), self.squares.map(|squares| squares.buffer)];
        optional.into_iter().flatten().chain([self.from, self.to]).collect()
    }
}

impl Matmul {
    fn buffers(&self) -> Vec<BufferId> {
        let written = match self.output {
            MatmulOutput::Planes { to, .. } | MatmulOutput::Plain { to, .. } => vec![to],
            MatmulOutput::AddTo { residual, .. } => residual.buffers(),
        };
        let prepared = self.quantized.into_iter().chain(self.shrunk).flatten().chain(self.reordered);
        [written, self.input.buffers(), prepared.collect()].concat()
    }
}

impl ExpertStep {
    fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Matmul(matmul, some) => {
                matmul.buffers().into_iter().chain(some.iter().flat_map(|it| [it.tiles, it.tile_count])).collect()
            }
            Self::ApplyGates { gates, ups, .. } => vec![*gates, *ups],
            Self::Gather(gather) => gather.buffers(),
            Self::Clear(buffer) | Self::AllReduce(buffer) => vec![*buffer],
        }
    }
}

impl Step {
    /// All that it reads or writes.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Rowwise(chain) => {
                let buffer = |source: &Source| if let Source::Buffer(id) = source { Some(*id) } else { None };
                chain.operands.iter().filter_map(buffer).collect()
            }
            Self::Matmul(matmul) => matmul.buffers(),
            Self::Experts(it) => {
                let own = vec![it.logits, it.choices, it.tiles, it.counts, it.squares];
                let mlp = it.mlp.iter().flat_map(ExpertStep::buffers).collect();
                [
                    it.output.buffers(),
                    it.input.buffers(),
                    own,
                    it.adapters.into_iter().chain(it.shared_results).collect(),
                    mlp,
                ]
                .concat()
            }
            Self::Rotate(it) => {
                let optional = it.leads.into_iter().chain([it.cos_sin.map(|it| it.buffer)]).flatten();
                let read = it.keys_and_values.into_iter().flatten().chain(optional);
                read.chain(it.queries.iter().flat_map(|it| [it.from, it.to, it.attended])).collect()
            }
            Self::Attend(it) => [it.out, it.queries].into_iter().chain(it.q_lead).collect(),
            Self::CausalConv(it) => vec![it.out, it.x],
            Self::GatedDelta(it) => [&[it.out], &it.inputs[..]].concat(),
            Self::Embed(it) => it.output.buffers().into_iter().chain(it.unpacked).collect(),
            Self::Select { from, to } => [to.buffers(), from.buffers()].concat(),
            Self::Gather(gather) => gather.buffers(),
            Self::AllReduce(buffer) => vec![*buffer],
            Self::Conv(it) => vec![it.out, it.x, it.gathered],
            Self::WideAttention(it) => [&[it.out, it.scores, it.shares], &it.qkv[..], &it.weights].concat(),
            Self::GroupStatistics(it) => vec![it.x, it.sums, it.slopes, it.shifts],
        }
    }
}
