//! Sparse attention.

use super::*;

shared! {
    /// The pages that a warp of `measure` takes at a time: one for each lane.
    const RUN_PAGES = 32;
    /// Changes the bits of a policy's sums over pages.
    const CHOOSE_THREADS = 512;
    ---
    /// A layer's pages, and their fields: `[page][kv head][policy]`.
    /// `tokens` has their slots in its cache group, and `lead` and `pairs` are as for `rotate`.
    struct SparseLayer { kv: Kv, fields: Ptr<u8>, tokens: Ptr<Token>, lead: u32, pairs: u32 }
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
}
