//! The kernels that only encoders have.

use super::*;

shared! {
    /// The partial sums of a group norm. More read faster, and take longer to add up. Changes the bits.
    const SLICES = 4096;
    ---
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
