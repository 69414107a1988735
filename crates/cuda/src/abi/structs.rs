//! The constants and structs that host and kernels share. `abi.cuh` is generated from them, so the two cannot drift.

use std::marker::PhantomData;

use super::ptr::Ptr;
use super::shared::{Shared, declare, shared};

shared! {
    const NONE = u32::MAX;
    const PAGE_TOKENS = tokmill_program::PAGE_TOKENS as u32;
    const MAX_BIASES = tokmill_runtime::MAX_BIASES as u32;
    /// Bytes of a row in one plane: the width of the tensor cores' swizzle.
    const LINE = 128;
    /// The start of shared memory that holds a kernel's barriers, and keeps its tiles aligned.
    const BARRIER_BYTES = 1024;
    /// The ring of the plain matmul kernels. Three of their widest stages fit the smallest card's shared memory.
    const PLAIN_STAGES = 3;
    /// The threads of the plain kernel for packed weights that do nothing but load.
    const PACKED_LOADERS = 128;
    /// The inputs in a slab of packed weights.
    const SLAB_INPUTS = 128;
    /// The channels whose slabs lie together. More take fewer copies to fetch; no tile can be narrower.
    const STRIPE_CHANNELS = 32;
    /// The most that Hopper's attention kernel has for its stages of keys and values.
    const ATTENTION_RING_BYTES = 128 << 10;
    /// Attention items start at multiples of this.
    const BLOCK_KEYS = 128;
    /// Shorter spans spread a long context over more multiprocessors; longer ones fold less often. Changes the bits.
    const SPAN_KEYS = 1024;
    /// Cutting a tile spares it at most all but one span, which must outweigh the merge.
    const NEVER_CUT_KEYS = SPAN_KEYS + 2 * BLOCK_KEYS;
    /// A window that no context reaches.
    const NO_WINDOW = 1 << 31;
    const LOOKUP_REACH = tokmill_runtime::drafts::Lookup::REACH as u32;
    /// The most channels of a value whose totals Hopper's attention kernel keeps in shared memory.
    const SHARED_TOTAL_DIM = 128;
    /// Floats after a partial result's values.
    const PARTIAL_EXTRA = 8;
    const RUN_LOGITS = 512;
    /// Runs in one block of `scan`.
    const SCAN_RUNS = 8;
    /// The pages that a warp of `measure` takes at a time: one for each lane.
    const RUN_PAGES = 32;
    /// Changes the bits of a policy's sums over pages.
    const CHOOSE_THREADS = 512;
    /// The partial sums of a group norm. More read faster, and take longer to add up. Changes the bits.
    const SLICES = 4096;
    /// The bytes of a recurrent state that are contiguous.
    const STATE_CHUNK = 4096;
    /// The value channels that a block of `gated_delta` has.
    const DELTA_COLUMNS = 64;
    /// Its shared memory for each tile of 16 tokens.
    const DELTA_TILE_BYTES = 13328;
    /// The tokens that a thread convolves in a large step. More read their inputs and weights less often, and take more registers.
    const CONV_TOKENS = 8;

    // What a matmul does with its sums.
    const STORE_BF16 = 0;
    const STORE_F32 = 1;
    const SWIGLU = 2;
    const ADD_TO_RESIDUAL = 3;
    const GELU = 4;
    const GELU_TANH = 5;
    /// As SWIGLU, with GELU_TANH on the gate.
    const GEGLU = 6;

    // What it multiplies. FP8 has a scale for each channel, FP8_BLOCKS one for each plane of 16 channels.
    const BF16 = 0;
    const FP8 = 1;
    const FP8_BLOCKS = 2;

    // The codes of a packed weight, its zero points, and the types of its scales and factors. See `SlabFormat`.
    const INT_CODES = 0;
    const TABLE_CODES = 1;
    const CODEBOOK_CODES = 2;
    const FP4_CODES = 3;
    const FP8_CODES = 4;
    const SYMMETRIC = 0;
    const ZERO_POINT = 1;
    const OFFSET = 2;
    const F32_NUMBER = 0;
    const F16_NUMBER = 1;
    const BF16_NUMBER = 2;
    const E4M3_NUMBER = 3;
    const E8M0_NUMBER = 4;
    const I8_NUMBER = 5;

    // What `arrange` reads.
    const FROM_BF16 = 0;
    const FROM_F16 = 1;
    const FROM_F32 = 2;
    const FROM_FP8 = 3;
    ---
    /// The layout of every matmul's operands: `[plane][row][LINE bytes]`, where 16-byte chunk `c` of a line lies at
    /// `c ^ row % 8`. That is how tensor cores want shared memory, so any run of rows is one plain copy.
    struct Planes { data: Ptr<u8>, rows: u32 }

    /// The residual stream and the input of the norm after it; see `residual.cuh`.
    struct Residual {
        /// `[channel / 16][token][16]`, so that a warp's part of a tile is contiguous.
        values: Ptr<f32>,
        normed: Planes,
        gain: Ptr<f32>,
        squares: Ptr<u64>,
    }

    /// Rows that still lack their 1/rms, if `squares` is present.
    struct Normed { values: Planes, squares: Ptr<u64> }

    /// A row's sampling. A temperature of 0 is greedy; `pooled_from` and `logprobs` may be NONE.
    struct Settings {
        seed: u64,
        temperature: f32,
        top_k: u32,
        top_p: f32,
        log_min_p: f32,
        repetition: f32,
        presence: f32,
        frequency: f32,
        prompt_len: u32,
        biases: u32,
        suppressed: u32,
        suppress_until: u32,
        pooled_from: u32,
        logprobs: u32,
        processed: u32,
        policy: u32,
        stateful: u32,
        first_pages: u32,
        last_pages: u32,
    }
    struct Bias { token: u32, value: f32 }

    /// What running requests own. A target and its draft model share it.
    struct RowTables {
        count: u32,
        context: u32,
        table_stride: u32,
        /// A row's tokens, and how many of them are not drafts.
        history: Ptr<u32>,
        lengths: Ptr<u32>,
        /// Each cache group has `group_tables` page tables: one for each row, and after those, one for each KV head of
        /// each sparse token of a step.
        pages: Ptr<u32>,
        group_tables: u32,
        settings: Ptr<Settings>,
        biases: Ptr<Bias>,
        suppress: Ptr<u32>,
        /// For each place in a sparse row's table, the pages that a position there keeps, or 0 for all.
        budgets: Ptr<u32>,
    }

    struct RowSpan {
        row: u32,
        /// As the host planned it. It moves back by as much as `newest` lies past the row's newest token.
        start: u32,
        newest: u32,
        len: u32,
        picks: u32,
        first_token: u32,
        first_draw: u32,
        first_guess: u32,
        /// A lookup guesses what follows its first token.
        guesses: u32,
        /// The keys before it were stored by earlier passes.
        settled: u32,
        /// How many of its last tokens may be sparse, and the first of them among all such tokens.
        selects: u32,
        first_sparse: u32,
        /// In a group: the keys that the group shares, its own partial results, and in the first, the group's tokens.
        shared: u32,
        first_slot: u32,
        group_tokens: u32,
        /// If present, room for a report of each token that may be sparse.
        report_words: u32,
        report: Ptr<u32>,
    }

    /// The sizes of a pass. The device counts the last two: runs of pages to measure, and pages that fill.
    struct Counts { tokens: u32, picks: u32, spans: u32, sparse: u32, group_slots: u32, runs: u32, filled: u32 }
    struct StepPlan { rows: RowTables, counts: Ptr<Counts>, spans: Ptr<RowSpan> }
    struct LookupArgs { step: StepPlan, shortest: u32, longest: u32, guesses: Ptr<u32> }

    /// One pick: the token at `position` of `row`, from the logits of the step's token `token`.
    struct Draw {
        token: u32,
        row: u32,
        position: u32,
        given: u32,
        suppressed: u32,
        /// The place of the drafter's guess at it.
        guess: u32,
        masked: u32,
        /// The row ends with it, whatever was drafted.
        last: u32,
        key: u64,
    }

    struct Token {
        row: u32,
        position: u32,
        /// Page times page size, plus the place in the page.
        slot: u32,
    }

    struct PlaceArgs {
        stamp: Ptr<u64>,
        step: StepPlan,
        /// `[cache group][token]`.
        tokens: Ptr<Token>,
        groups: u32,
        group_stride: u32,
        draws: Ptr<Draw>,
        /// If present, the tokens that fill a page go here.
        filled: Ptr<u32>,
    }

    struct Patch { to: Ptr<u32>, from: u32, words: u32 }
    struct PatchArgs { patches: Ptr<Patch>, words: Ptr<u32> }

    struct ArrangeArgs {
        from: Ptr<u8>,
        format: u32,
        width: u32,
        first_row: u32,
        to: Planes,
        first_channel: u32,
        /// Channels from one group of 16 rows to the next.
        group_stride: u32,
        /// If present, rows are quantised and their scales go here.
        scales: Ptr<f32>,
    }

    /// Whether vectors stand in for a token, and how far each of its coordinates in an M-RoPE is behind its position.
    struct GivenToken { has_vectors: u32, lags: [u32; 3] }
    /// For each token of a pass, that and its vectors: `[part][token][channel]`, with room for `capacity` tokens.
    struct Given { tokens: Ptr<GivenToken>, values: Ptr<f32>, width: u32, capacity: u32 }

    struct EmbedArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        tokens: Ptr<Token>,
        /// If absent, `table` has a row for each token of the step.
        history: Ptr<u32>,
        context: u32,
        table: Planes,
        width: u32,
        factor: f32,
        residual: Residual,
        /// `[norm][token]`, to be cleared.
        squares: Ptr<u64>,
        norms: u32,
        /// For each pair of each rope.
        frequencies: Ptr<f32>,
        rope_scales: Ptr<f32>,
        axes: Ptr<f32>,
        pairs: u32,
        /// For each token, its cosines and then its sines.
        cos_sin: Ptr<f32>,
        given: Given,
        /// If present, a row of `unpadded` to add for each position from `text_start` on.
        positions: Ptr<f32>,
        unpadded: u32,
        text_start: u32,
    }

    struct UnpackRowsArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        tokens: Ptr<Token>,
        history: Ptr<u32>,
        context: u32,
        table: Planes,
        planes: u32,
        to: Planes,
    }

    struct QuantizeArgs { stamp: Ptr<u64>, live: Ptr<u32>, from: Planes, to: Planes, scales: Ptr<f32>, width: u32 }

    struct ExpertTile { expert: u32, row: u32, rows: u32 }

    struct ReorderArgs {
        stamp: Ptr<u64>,
        /// As for the matmul.
        live: Ptr<u32>,
        expert_tiles: Ptr<ExpertTile>,
        from: Planes,
        to: Planes,
        /// Padded.
        width: u32,
        /// `[expert][channel of to]`: the channel of `from`.
        orders: Ptr<f32>,
    }

    struct GemmArgs {
        stamp: Ptr<u64>,
        /// Rows of `x`, or entries of `expert_tiles` if there are any.
        live: Ptr<u32>,
        expert_tiles: Ptr<ExpertTile>,
        x: Planes,
        /// A packed one is slabs, not planes.
        weight: Planes,
        /// Of `x`.
        planes: u32,
        channels: u32,

        /// The most rows of a tile that are live, and so the room for them in a stage.
        x_rows: u32,
        /// Planes in a stage.
        depth: u32,
        stages: u32,
        cluster_m: u32,
        cluster_n: u32,
        read_once: u32,
        /// Planes of the weight to fetch before the previous kernel ends, and the cycles from one to the next.
        early_planes: u32,
        plane_cycles: u32,

        /// If present, each row is multiplied by its 1/rms.
        squares: Ptr<u64>,
        inverse_width: f32,
        eps: f32,
        row_scales: Ptr<f32>,
        weight_scales: Ptr<f32>,
        bias: Ptr<f32>,
        factor: f32,

        out: Planes,
        logits: Ptr<f32>,
        logits_stride: u32,
        residual: Residual,
        /// With packed weights alone, the width of a tile.
        tile_channels: u32,
    }

    /// One part of the pool's pages: `[page][kv head]`, each as `pages.cuh` lays it out.
    struct Kv { data: Ptr<u8>, heads: u32 }

    /// Where attention's results go.
    struct Heads { count: u32, width: u32, out: Planes, partials: Ptr<f32> }

    struct RotateArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        tokens: Ptr<Token>,
        q: Planes,
        k: Planes,
        v: Planes,
        heads: u32,
        key_width: u32,
        value_width: u32,
        q_gain: Ptr<f32>,
        k_gain: Ptr<f32>,
        eps: f32,
        /// Of the rope. Without one, half of `key_width`.
        pairs: u32,
        cos: Ptr<f32>,
        sin: Ptr<f32>,
        cos_sin_stride: u32,
        queries: Ptr<u8>,
        kv: Kv,
        /// Attention's result, whose padding is cleared.
        attended: Planes,
    }

    /// Some tokens' queries against keys `first_key..end_key` of a row.
    struct Item {
        row: u32,
        /// The row is the first of the tables that `choose` has written, one for each KV head.
        chosen: u32,
        /// A token of the step.
        first_member: u32,
        members: u32,
        first_key: u32,
        end_key: u32,
        /// Every member sees keys `seen_from..seen_to`, which therefore need no mask.
        seen_from: u32,
        seen_to: u32,
        /// Keys before this were stored by earlier steps.
        settled: u32,
        /// The item lies in one span, and leaves a partial result.
        saves: u32,
        /// It starts from the partial result that a shared prefix left in the middle of the span.
        resumes: u32,
    }

    /// A token of the step, as attention sees it.
    struct Member {
        position: u32,
        /// The slot of the partial result for span 0, wrapping if a window leaves that span out.
        first_slot: u32,
        cut: u32,
    }
    struct Merge { token: u32, first_slot: u32, spans: u32 }

    struct ItemCounts { items: [u32; 2], merges: u32 }
    /// The second list runs after the first: its items resume a span.
    struct ItemLists { counts: Ptr<ItemCounts>, items: [Ptr<Item>; 2], members: Ptr<Member>, merges: Ptr<Merge> }

    struct CutArgs {
        stamp: Ptr<u64>,
        step: StepPlan,
        lists: ItemLists,
        sparse: u32,
        window: u32,
        /// The positions before the first key.
        skipped: u32,
        /// Unless it is 0, every query sees this many keys.
        source: u32,
        tile_tokens: u32,
        kv_heads: u32,
        multiprocessors: u32,
        /// The pass has a `merge`, and room for this many partial results.
        may_cut: u32,
        slots: u32,
    }

    struct AttentionArgs {
        stamp: Ptr<u64>,
        item_count: Ptr<u32>,
        items: Ptr<Item>,
        members: Ptr<Member>,
        page_tables: Ptr<u32>,
        table_stride: u32,
        q: Ptr<u8>,
        kv: Kv,
        heads: Heads,
        scale_log2: f32,
        window: u32,
    }

    struct MergeArgs { stamp: Ptr<u64>, lists: ItemLists, heads: Heads }

    /// A layer's pages, and their fields: `[page][kv head][policy]`.
    /// `tokens` has their slots in its cache group, and `pairs` is as for `rotate`.
    struct SparseLayer { kv: Kv, fields: Ptr<u8>, tokens: Ptr<Token>, pairs: u32 }
    struct SummarizeArgs { stamp: Ptr<u64>, counts: Ptr<Counts>, filled: Ptr<u32>, layers: Ptr<SparseLayer> }

    /// A token that may be sparse. If it is not, it has no pages and keeps none.
    struct SparseToken {
        token: u32,
        row: u32,
        position: u32,
        policy: u32,
        /// Those before its own, which are scored.
        pages: u32,
        kept: u32,
        first: u32,
        last: u32,
        /// The runs of pages that the tokens before it have.
        first_run: u32,
        /// The page table for its first KV head.
        table: u32,
        /// Pages that have a state.
        with_state: u32,
        /// How many tokens from this one on must be ranked in turn, as a state links them. 0 in all but the first.
        chain: u32,
        /// If present, `[layer][kv head]` of the kept mass and then the kept places.
        report: Ptr<u32>,
    }

    struct BudgetArgs { stamp: Ptr<u64>, step: StepPlan, tokens: Ptr<SparseToken>, kv_heads: u32 }

    struct SparseArgs {
        stamp: Ptr<u64>,
        counts: Ptr<Counts>,
        tokens: Ptr<SparseToken>,
        page_tables: Ptr<u32>,
        table_stride: u32,
        q: Ptr<u8>,
        scale_log2: f32,
        layer: SparseLayer,
        /// Among the sparse layers.
        layer_index: u32,
        /// `[token][kv head][measure][page]`.
        measures: Ptr<f32>,
        measure_count: u32,
        /// `[row][kv head][state][page]`.
        states: Ptr<f32>,
        state_count: u32,
    }

    /// Where one of a page's chunks lies in page 0, and how far on in each later page.
    struct StateChunk { first: Ptr<u8>, page_stride: u64 }
    struct ClearArgs { chunks: Ptr<StateChunk>, pages: Ptr<u32> }

    /// What the device keeps of a row's recurrent state. The host sets `is_new` and the snapshots for one span.
    struct StateRow {
        is_new: u32,
        /// Of the state in its pages.
        position: u32,
        /// Counts the entries that have left its queues of inputs.
        queue_head: u32,
        snapshots: u32,
        snapshot_positions: [u32; tokmill_runtime::MAX_SNAPSHOTS],
    }

    struct StateSave { position: u32, pages: Ptr<u32> }

    /// A span at its true positions, as the runtime's `Replay` describes it.
    struct StateSpan {
        first_token: u32,
        start: u32,
        end: u32,
        first: u32,
        kept_from: u32,
        queue_head: u32,
        is_new: u32,
        save_count: u32,
        /// Absent if the state starts from zero.
        from: Ptr<u32>,
        pages: Ptr<u32>,
        saves: [StateSave; tokmill_runtime::MAX_SNAPSHOTS + 1],
    }

    struct ResumeArgs {
        stamp: Ptr<u64>,
        step: StepPlan,
        rows: Ptr<StateRow>,
        /// For each row: its working pages, those to restore, and those of each snapshot.
        tables: Ptr<u32>,
        row_stride: u32,
        working_pages: u32,
        snapshot_pages: u32,
        spans: Ptr<StateSpan>,
        span_of: Ptr<u32>,
    }

    struct CausalConvArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        spans: Ptr<StateSpan>,
        span_of: Ptr<u32>,
        chunks: Ptr<StateChunk>,
        /// In bytes of a row's state.
        offset: u32,
        ring_offset: u32,
        ring_len: u32,
        /// Padded.
        width: u32,
        tokens_each: u32,
        /// `[tap][channel]`.
        weight: Ptr<f32>,
        x: Planes,
        out: Planes,
    }

    struct GatedDeltaArgs {
        stamp: Ptr<u64>,
        span_count: Ptr<u32>,
        spans: Ptr<StateSpan>,
        chunks: Ptr<StateChunk>,
        /// In bytes of a row's state.
        offset: u32,
        queue_offset: u32,
        entry_bytes: u32,
        /// How many a block fetches at a time: at most one for each warp.
        tiles: u32,
        rate: Ptr<f32>,
        decay_bias: Ptr<f32>,
        qkv: Planes,
        decay: Planes,
        strength: Planes,
        out: Planes,
    }

    struct Choice {
        expert: u32,
        /// After `route`, the place in the expert's queue; after `gather`, the row of the experts' input.
        row: u32,
        share: f32,
    }
    struct Queues { lengths: Ptr<u32>, choices: Ptr<Choice> }

    struct RouteArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        logits: Ptr<f32>,
        logits_stride: u32,
        normalize: u32,
        queues: Queues,
        tokens: Ptr<Token>,
        /// If present, this layer's part of the first slot's record, and the distance to the next slot's.
        record: Ptr<u16>,
        record_width: u32,
    }

    /// Where the experts that come with a draw go, and of how many positions before its own.
    struct RouteQuery { draw: u32, positions: u32, to: Ptr<u16> }
    struct ReadRoutesArgs { queries: Ptr<RouteQuery>, draws: Ptr<Draw>, rows: RowTables, record: Ptr<u16>, width: u32 }

    struct GatherArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        queues: Queues,
        from: Normed,
        to: Normed,
        width: u32,
        tile_rows: u32,
        tiles: Ptr<ExpertTile>,
        tile_count: Ptr<u32>,
        row_count: Ptr<u32>,
    }

    struct ChooseTilesArgs {
        stamp: Ptr<u64>,
        from: Ptr<ExpertTile>,
        from_count: Ptr<u32>,
        /// For each expert, which copy of the matrix is its own, or -1 if none is.
        copies: Ptr<f32>,
        to: Ptr<ExpertTile>,
        to_count: Ptr<u32>,
    }
    struct ApplyGatesArgs { stamp: Ptr<u64>, gates: Planes, ups: Planes, width: u32 }

    struct CombineArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        queues: Queues,
        from: Planes,
        width: u32,
        factor: f32,
        /// The sum is added to what `residual` holds.
        adds: u32,
        residual: Residual,
    }

    struct SelectArgs { stamp: Ptr<u64>, live: Ptr<u32>, draws: Ptr<Draw>, from: Normed, to: Normed, width: u32 }

    /// What `scan` found in a run. `raw_best` is infinite if a logit is not finite.
    struct Run { raw_best: f32, best: f32, winning: f32, winner: u32 }

    struct Alternative { token: u32, logprob: f32 }
    struct Picked {
        token: u32,
        corrupted: u32,
        logprob: f32,
        rank: u32,
        top_count: u32,
        top: [Alternative; tokmill_runtime::MAX_TOP_LOGPROBS],
    }

    struct SampleArgs {
        stamp: Ptr<u64>,
        draws: Ptr<Draw>,
        rows: RowTables,
        /// For each draw.
        masks: Ptr<u32>,
        vocab: u32,
        /// Of `logits` and `scores`, and in bits of `masks`.
        stride: u32,
        logits: Ptr<f32>,
        /// The logits of draws that have masks, biases or penalties, after those.
        scores: Ptr<f32>,
        runs: Ptr<Run>,
        guesses: Ptr<u32>,
        /// Absent for a draft model, whose draws are the guesses.
        picked: Ptr<Picked>,
    }

    /// A buffer or a weight, for each form that it may have. In an encoder, `starts` has each item's first row, and the end.
    struct Operand { planes: Planes, plain: Ptr<f32>, stride: u32, starts: Ptr<u32> }

    struct RowwiseArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        /// One of these three at most says what the rows are.
        starts: Ptr<u32>,
        tokens: Ptr<Token>,
        draws: Ptr<Draw>,
        text_start: u32,
        given: Given,
        operands: [Operand; 32],
    }

    struct GroupArgs {
        x: Operand,
        /// `[item][slice][sums, squares][channel]`.
        sums: Ptr<f32>,
        gain: Ptr<f32>,
        bias: Ptr<f32>,
        eps: f32,
        /// `[item][channel]`.
        slopes: Ptr<f32>,
        shifts: Ptr<f32>,
    }

    /// An item's grid, and how many places a window takes across it.
    struct ItemGrid { first_row: u32, height: u32, width: u32, across: u32 }
    struct WindowArgs {
        from: Planes,
        to: Planes,
        width: u32,
        /// Of the places.
        starts: Ptr<u32>,
        grids: Ptr<ItemGrid>,
        first_place: u32,
        places: u32,
        size: [u32; 2],
        stride: [u32; 2],
        padding: [u32; 2],
        zoom: u32,
    }

    struct AsWeightsArgs { k: Planes, v: Planes, keys: Planes, values: Planes, rows: u32 }
    struct SoftmaxArgs { scores: Ptr<f32>, stride: u32, keys: u32, to: Planes }
}
