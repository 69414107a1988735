//! Attention, and the kernels that prepare its heads and its work.

use tokmill_runtime::head::Keys;

use super::*;

shared! {
    /// The most that Hopper's attention kernel has for its stages of keys and values.
    const ATTENTION_RING_BYTES = 128 << 10;
    /// The queries, and the keys, in a tile of Hopper's kernel for wide heads. Changes the bits.
    const WIDE_TILE = 64;
    /// What its first warpgroup hands to the next two: a tile of weights, and four floats from each thread.
    const HANDOVER_BYTES = WIDE_TILE * WIDE_TILE * 2 + 128 * 16;
    /// The most channels of its queries that fit that warpgroup's registers.
    const HELD_QUERY_DIM = 384;
    /// The most queries in an item of Hopper's kernel for few tokens.
    const CLUSTER_QUERIES = 8;
    /// Attention items start at multiples of this.
    const BLOCK_KEYS = 128;
    /// Shorter spans spread a long context over more multiprocessors; longer ones fold less often. Changes the bits.
    const SPAN_KEYS = 1024;
    /// Cutting a tile spares it at most all but one span, which must outweigh the merge.
    const NEVER_CUT_KEYS = SPAN_KEYS + 2 * BLOCK_KEYS;
    /// A window that no context reaches.
    const NO_WINDOW = 1 << 31;
    /// The most channels of a value whose totals Hopper's attention kernel keeps in shared memory.
    const SHARED_TOTAL_DIM = 128;
    /// Floats after a partial result's values.
    const PARTIAL_EXTRA = 8;

    // The keys that the queries of a draft head see, if not the usual ones.
    const AFTER_FIRST = Keys::AfterFirst as u32;
    const WHOLE_SPAN = Keys::WholeSpan as u32;
    const EARLIER = Keys::Earlier as u32;
    ---
    /// One part of the pool's pages: `[page][kv head]`, each as `pages.cuh` lays it out.
    struct Kv { data: Ptr<u8>, heads: u32 }

    /// Where attention's results go. `sinks` is absent, or has one more score for each head, as a power of 2.
    struct Heads { count: u32, width: u32, out: Planes, partials: Ptr<f32>, sinks: Ptr<f32> }

    /// The last `blocks` of `rotate` bring to L2 the first pages that attention will read.
    struct KvPrefetch { blocks: u32, window: u32, page_tables: Ptr<u32>, table_stride: u32, page_bytes: u32, data: Ptr<u8> }

    struct RotateArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        tokens: Ptr<Token>,
        q: Planes,
        k: Planes,
        v: Planes,
        /// The LEAD channels with which each head starts, if it has any. Attention may read those of queries for itself.
        q_lead: Planes,
        k_lead: Planes,
        heads: u32,
        /// Without those.
        key_width: u32,
        value_width: u32,
        q_gain: Ptr<f32>,
        k_gain: Ptr<f32>,
        v_gain: Ptr<f32>,
        eps: f32,
        /// Of the rope. Even without one, they decide the order in which channels are stored.
        pairs: u32,
        cos: Ptr<f32>,
        sin: Ptr<f32>,
        cos_sin_stride: u32,
        queries: Ptr<u8>,
        kv: Kv,
        /// Attention's result, whose padding is cleared.
        attended: Planes,
        prefetch: KvPrefetch,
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
        /// If the members have more queries than a tile holds, the first of this item's.
        first_query: u32,
    }

    /// A token of the step, as attention sees it.
    struct Member {
        /// That of the last key that it sees, and how many it sees.
        position: u32,
        window: u32,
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
        /// If present, tokens see the later ones of their embeddings.
        given: Ptr<GivenToken>,
        keys: u32,
        tile_tokens: u32,
        /// The queries that a token has for each KV head, and the most in an item.
        group: u32,
        tile_queries: u32,
        kv_heads: u32,
        multiprocessors: u32,
        /// The pass has a `merge`, and room for this many partial results.
        may_cut: u32,
        slots: u32,
        /// No item may have more keys than a span.
        is_clustered: u32,
    }

    struct AttentionArgs {
        stamp: Ptr<u64>,
        item_count: Ptr<u32>,
        items: Ptr<Item>,
        members: Ptr<Member>,
        page_tables: Ptr<u32>,
        table_stride: u32,
        q: Ptr<u8>,
        /// If present, the first channels of each query, which `q` then lacks.
        q_lead: Planes,
        kv: Kv,
        heads: Heads,
        scale_log2: f32,
        window: u32,
    }

    struct MergeArgs { stamp: Ptr<u64>, lists: ItemLists, heads: Heads }
}
