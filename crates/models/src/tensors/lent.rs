//! Where new weights come from: files, or tensors in a trainer's memory.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use safetensors::Dtype;
use tokmill_program::Storage;

/// What messages say in place of a file's name.
pub const LENDER: &str = "the update";

/// A tensor in a trainer's memory, under the name that a checkpoint would give it.
pub struct LentTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Its values in row-major order, and nothing else. They must not change until the update has ended.
    pub storage: Arc<dyn Storage>,
}

#[derive(Clone)]
pub enum WeightSource {
    /// A folder, or a GGUF file.
    Path(PathBuf),
    Lent(Arc<[LentTensor]>),
}

impl fmt::Debug for WeightSource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for WeightSource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(path) => write!(f, "the weights in {}", path.display()),
            Self::Lent(tensors) => write!(f, "the {} tensors", tensors.len()),
        }
    }
}
