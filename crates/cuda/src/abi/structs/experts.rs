//! The kernels around the matmuls of a mixture of experts.

use super::*;

shared! {
    /// The most that `dispatch` takes. Each one more is routed once more for every other.
    const FEW_TOKENS = 16;
    ---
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
        /// Each is absent, or has a value for each expert.
        bias: Ptr<f32>,
        scales: Ptr<f32>,
        /// Otherwise a shared expert's share is 1.
        shared_is_gated: u32,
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
        /// If present, the adapter slots of those rows.
        from_adapters: Ptr<u32>,
        to_adapters: Ptr<u32>,
        width: u32,
        tile_rows: u32,
        tiles: Ptr<ExpertTile>,
        tile_count: Ptr<u32>,
        row_count: Ptr<u32>,
    }

    struct OrderArgs { stamp: Ptr<u64>, live: Ptr<u32>, queues: Queues }

    /// If there are `shared_bytes`, its last PREFETCH_BLOCKS bring that much of a shared expert to L2.
    struct DispatchArgs { route: RouteArgs, gather: GatherArgs, shared: Ptr<u8>, shared_bytes: u32 }

    struct ChooseTilesArgs {
        stamp: Ptr<u64>,
        from: Ptr<ExpertTile>,
        from_count: Ptr<u32>,
        /// For each expert, which copy of the matrix is its own, or -1 if none is.
        copies: Ptr<f32>,
        to: Ptr<ExpertTile>,
        to_count: Ptr<u32>,
    }
    struct ApplyGatesArgs { stamp: Ptr<u64>, gates: Planes, ups: Planes, width: u32, clamp: Clamp }

    struct CombineArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        queues: Queues,
        /// It sums `channels` of these, from the `first` on, and pads them to `width`.
        from: Planes,
        first: u32,
        channels: u32,
        /// If present, it has the shared expert's result for each token, and `from` has not.
        shared: Planes,
        width: u32,
        factor: f32,
        /// The sum is added to what `residual` holds.
        adds: u32,
        residual: Residual,
    }
}
