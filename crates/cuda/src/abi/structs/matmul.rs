//! Matmuls, and the formats of their weights.

use super::*;

shared! {
    /// The ring of the plain matmul kernels. Three of their widest stages fit the smallest card's shared memory.
    const PLAIN_STAGES = 3;
    /// The threads of the plain kernel for packed weights that do nothing but load.
    const PACKED_LOADERS = 128;
    /// The inputs in a slab of packed weights.
    const SLAB_INPUTS = 128;
    /// The channels whose slabs lie together. More take fewer copies to fetch; no tile can be narrower.
    const STRIPE_CHANNELS = 32;

    // A lossless slab; see `lossless.cuh`.
    const LOSSLESS_STEPS_AT = 3072;
    const LOSSLESS_NOTES_AT = 3088;
    const LOSSLESS_SLAB_BYTES = 3104;
    const LISTED_ESCAPES = 3;
    const WIDE_SLAB = 16;

    // What a matmul does with its sums.
    const STORE_BF16 = 0;
    const STORE_F32 = 1;
    /// It activates each gate, and multiplies it by its up.
    const GATED = 2;
    const ADD_TO_RESIDUAL = 3;

    // Activations, where 0 is none. The last is only for a gate and its up.
    const SILU = 1;
    const GELU = 2;
    const GELU_TANH = 3;
    const SIGMOID = 4;
    const TANH = 5;
    const SQUARED_RELU = 6;
    const CLAMPED_SWIGLU = 7;

    // What it multiplies. FP8 has a scale for each channel, FP8_BLOCKS one for each plane of 16 channels.
    const BF16 = 0;
    const FP8 = 1;
    const FP8_BLOCKS = 2;

    // The codes of a low-bit weight, its zero points, and the types of its scales and factors. See `LowBitFormat`.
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
    ---
    /// The numbers of CLAMPED_SWIGLU.
    struct Clamp { alpha: f32, limit: f32 }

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

    struct ShrinkArgs {
        stamp: Ptr<u64>,
        /// As for the matmul.
        live: Ptr<u32>,
        expert_tiles: Ptr<ExpertTile>,
        x: Planes,
        /// Each part has inputs of its own.
        has_heads: u32,
        /// Each row's adapter, or NONE.
        slots: Ptr<u32>,
        sharers: u32,
        updates: Updates,
        to: Shrunk,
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
        /// `[expert][channel]`.
        bias: Ptr<f32>,
        factor: f32,

        out: Planes,
        logits: Ptr<f32>,
        logits_stride: u32,
        residual: Residual,
        /// With packed weights alone, the width of a tile.
        tile_channels: u32,
        /// Unless it is 0, each run of this many channels is a head, and has `planes` of `x` of its own.
        head_channels: u32,
        /// The kernel before it writes `expert_tiles`.
        awaits_tiles: u32,
        clamp: Clamp,
        updates: Updates,
        shrunk: Shrunk,
    }
}
