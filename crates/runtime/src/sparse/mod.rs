//! Sparse attention: a policy scores pages, and a request's [`Sparse`] settings say how many of them a step reads.

mod selector;
mod settings;

pub use selector::{Selector, Store, Task};
pub use settings::{Budget, Kept, KeptByHead, Sparse, Sparsity, position_among};
