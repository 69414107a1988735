//! A decoder's rows, and the plan of one step.

use super::*;

shared! {
    const MAX_BIASES = tokmill_runtime::MAX_BIASES as u32;
    const LOOKUP_REACH = tokmill_runtime::drafts::Lookup::REACH as u32;

    // What the lookup does for a span, where 0 is nothing.
    const DRAFTS = 1;
    /// A head drafts. The lookup's guess of the first token takes the place of the span's last guess, which has no draft.
    const GUESSES_ASIDE = 2;
    ---
    /// A row's sampling. A temperature of 0 is greedy; `pooled_from`, `logprobs` and `adapter` may be NONE.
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
        adapter: u32,
    }
    struct Bias { token: u32, value: f32 }

    /// What running requests own. A target and its drafter share it.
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

    /// What only the spans of a draft head's passes have.
    struct HeadSpan {
        /// It moves back no further than this. Its picks do, and the tokens after them are then computed in vain.
        least_start: u32,
        /// Its tokens and draws are those of this many positions later.
        ahead: u32,
        /// Unless it is NONE, all its tokens but the first are this one.
        mask: u32,
        /// Unless it is NONE, the pick of the decoder's latest pass that it goes on from.
        from_pick: u32,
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
        /// It is 0 unless the span has a `Draft`.
        lookup: u32,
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
        of_head: HeadSpan,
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
        /// If present, the adapter slot of each token and of each draw.
        token_adapters: Ptr<u32>,
        draw_adapters: Ptr<u32>,
    }

    struct Patch { to: Ptr<u32>, from: u32, words: u32 }
    struct PatchArgs { patches: Ptr<Patch>, words: Ptr<u32> }
}
