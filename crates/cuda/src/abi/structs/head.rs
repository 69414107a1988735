//! What a draft head needs beside its programs.

use super::*;

shared! {
    /// The logits that a block of `spread` writes.
    const SPREAD_LOGITS = 4096;
    ---
    /// Each token's head state in the pool, as bf16: `[slot][channel]`.
    struct HeadStates { values: Ptr<u16>, width: u32 }

    /// F32 rows, `stride` apart.
    struct PlainRows { values: Ptr<f32>, stride: u32 }

    struct KeepStatesArgs { stamp: Ptr<u64>, live: Ptr<u32>, tokens: Ptr<Token>, from: PlainRows, to: HeadStates }

    struct LoadStatesArgs {
        stamp: Ptr<u64>,
        step: StepPlan,
        from: HeadStates,
        /// A token gets the state of this many positions before its own.
        lag: u32,
        /// For each pick of the pass before, what stands in for a state.
        carried: PlainRows,
        to: PlainRows,
    }

    struct SpreadArgs {
        stamp: Ptr<u64>,
        /// If `is_block`, a draw's span says which row of `from` is its own.
        step: StepPlan,
        draws: Ptr<Draw>,
        is_block: u32,
        from: PlainRows,
        /// Absent, or a row for each draw.
        bias: PlainRows,
        /// Absent, or for each token the index of its logit or else of its cluster, and -1 if it has none.
        indices: Ptr<f32>,
        /// If present, only the tokens of the `kept` best of these `clusters` have logits.
        cluster_scores: PlainRows,
        clusters: u32,
        kept: u32,
        vocab: u32,
        to: PlainRows,
    }
}
