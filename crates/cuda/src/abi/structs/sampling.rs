//! From logits to tokens.

use super::*;

shared! {
    const RUN_LOGITS = 512;
    /// Runs in one block of `scan`.
    const SCAN_RUNS = 8;
    ---
    /// What `scan` found in a run. `raw_best` is infinite if a logit is not finite.
    struct Run { raw_best: f32, best: f32, winning: f32, winner: u32 }

    struct Alternative { token: u32, logprob: f32 }
    struct Picked {
        position: u32,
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
        /// The draws are a drafter's, and become the guesses. `picked` is then absent, or in the order of those.
        are_drafts: u32,
        picked: Ptr<Picked>,
    }
}
