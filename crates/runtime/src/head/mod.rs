//! Drafting with a [`Head`](tokmill_program::Head): its passes, and the states that pages keep for it.

mod drafter;
mod pass;
mod record;
mod states;

pub(crate) use drafter::HeadDrafter;
pub use pass::{HeadCompute, HeadPass, Keys};
pub use record::Record;
pub use states::HeadStates;
