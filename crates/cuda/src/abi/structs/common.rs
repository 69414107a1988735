//! What most kernels use: the layouts of activations, and a step's tokens.

use super::*;

shared! {
    const NONE = u32::MAX;
    const PAGE_TOKENS = tokmill_program::PAGE_TOKENS as u32;
    /// Bytes of a row in one plane: the width of the tensor cores' swizzle.
    const LINE = 128;
    /// The start of shared memory that holds a kernel's barriers, and keeps its tiles aligned.
    const BARRIER_BYTES = 1024;
    /// The most blocks in a cluster on Hopper.
    const CLUSTER_BLOCKS = 8;
    /// The blocks that a small kernel gains to prefetch for a later one, the bytes of one request, and those of all.
    /// One multiprocessor would take too long over them, and more bytes would push each other out of L2.
    const PREFETCH_BLOCKS = 64;
    const PREFETCH_PIECE = 8 << 10;
    const PREFETCH_BYTES = 12 << 20;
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

    struct Token {
        row: u32,
        position: u32,
        /// Page times page size, plus the place in the page.
        slot: u32,
        /// What it embeds.
        id: u32,
    }

    /// The tokens that a table has rows for.
    struct TokenRange { first: u32, count: u32 }

    /// Whether vectors stand in for a token, and how far each of its coordinates in an M-RoPE is behind its position.
    /// `ahead` counts the later tokens of its embedding.
    struct GivenToken { has_vectors: u32, ahead: u32, lags: [u32; 3] }
    /// For each token of a pass, that and its vectors: `[part][token][channel]`, with room for `capacity` tokens.
    /// Where a table does not take the vectors, it has the row of the `placeholder` token.
    struct Given { tokens: Ptr<GivenToken>, values: Ptr<f32>, width: u32, capacity: u32, placeholder: u32 }
}
