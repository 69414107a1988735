//! From a plan to lists of launches, which are plain data. None of this needs a device.

mod clusters;
mod decoder;
mod encoder;
mod exchanges;
mod experts;
mod head;
mod layout;
mod matmul;
mod pass;
mod recurrent;
mod scratch;
mod sparse;
mod tiling;

pub use decoder::{Decoder, Size};
pub use encoder::EncoderLayout;
pub use head::DraftHead;
pub use layout::{Addresses, Layout};
pub use recurrent::{CLEARED_PAGES, States};
pub use scratch::{Scratch, bucket};
pub use sparse::Summarize;
