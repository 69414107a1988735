//! The structs that host and kernels share. Their WGSL is generated.

use bytemuck::{Pod, Zeroable};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::drafts::Lookup;
use tokmill_runtime::{Batching, MAX_BIASES, MAX_TOP_LOGPROBS};

pub const NONE: u32 = u32::MAX;

/// A field is a `u32`, an `f32`, or `[one of these structs; one of CONSTANTS]`.
macro_rules! shared {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$about:meta])* $field:ident: $type:tt,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$about])* pub $field: $type,)* }
        )*

        pub const STRUCTS: &str =
            concat!($("struct ", stringify!($name), " { ", $(stringify!($field), ": ", shared!(@ $type), ", ",)* "}\n",)*);
    };
    (@ [$type:ident; $len:ident]) => { concat!("array<", stringify!($type), ", ", stringify!($len), ">") };
    (@ $type:ident) => { stringify!($type) };
}

shared! {
    /// A pass's size as one launch sees it, which decides its workgroups.
    struct Size {
        /// A step's spans, or an encoder's items.
        spans: u32,
        /// A step's tokens of text. For a launch over other rows, those.
        tokens: u32,
        picks: u32,
        /// The tiles of a launch of attention, and the most queries in one.
        tiles: u32,
        tile_queries: u32,
        /// If attention is split, no token has more blocks of keys than this. Otherwise it is 0.
        blocks: u32,
        /// The positions of a row that come before its text.
        text_start: u32,
        /// The launch's workgroups along x that earlier dispatches had.
        first_workgroup: u32,
    }

    struct RowSpan {
        row: u32,
        start: u32,
        len: u32,
        picks: u32,
        first_token: u32,
        first_pick: u32,
        /// How many of its first picks the drafter guesses.
        guesses: u32,
        /// How many of its first draws have a mask. If any has, nothing is drawn after the last.
        masks: u32,
        first_mask: u32,
    }

    /// A run of a span's queries of one KV head, which are numbered token by token through the step.
    struct Tile {
        first: u32,
        count: u32,
    }

    /// One of a step's tokens, or a row of a source or of an encoder.
    struct Place {
        /// Its request's row, or its item.
        row: u32,
        /// In its text, its source or its item.
        position: u32,
        page: u32,
        token: u32,
    }

    /// A row of a join: its row in one of the two operands, and 0 for the other.
    struct Joined {
        a: u32,
        b: u32,
        is_b: u32,
    }

    /// One of a step's picks.
    struct Draw {
        /// The token whose logits it has.
        place: u32,
        span: u32,
        row: u32,
        position: u32,
        /// The token to score, or NONE.
        given: u32,
        /// How many drafts come before it.
        ahead: u32,
    }

    /// A row's [`tokmill_runtime::Sampling`].
    struct Settings {
        seed_low: u32,
        seed_high: u32,
        /// 0 is greedy.
        temperature: f32,
        /// How far below the best score min-p cuts.
        reach: f32,
        top_k: u32,
        top_p: f32,
        repetition: f32,
        presence: f32,
        frequency: f32,
        prompt_len: u32,
        biases: u32,
        suppressed: u32,
        suppress_until: u32,
        /// The alternatives to report, or NONE.
        logprobs: u32,
        is_processed: u32,
    }

    /// A score, and the token or expert that it belongs to.
    struct Entry {
        score: f32,
        index: u32,
    }

    struct Picked {
        token: u32,
        is_corrupted: u32,
        /// 0 if there are no logprobs.
        rank: u32,
        logprob: f32,
        top_count: u32,
        top: [Entry; MAX_TOP_LOGPROBS],
    }
}

impl Size {
    /// Without the fields for attention.
    pub fn largest(batching: Batching) -> Self {
        let [spans, tokens, picks] = [batching.rows, batching.step_tokens, batching.picks].map(|count| count as u32);
        Self { spans, tokens, picks, ..Self::default() }
    }
}

pub const CONSTANTS: [(&str, usize); 5] = [
    ("NONE", NONE as usize),
    ("PAGE_TOKENS", PAGE_TOKENS),
    ("MAX_BIASES", MAX_BIASES),
    ("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS),
    ("LOOKUP_REACH", Lookup::REACH),
];
