//! Finds and reads checkpoints, and turns each model family into a program.
//!
//! [`resolve`] turns a hub name into a folder or a GGUF file, and [`load`] turns that into a [`Model`]: its decoder.
//! [`parts`] has the rest, for the models that have more than text.
//!
//! Each folder imports only from those below it:
//!
//! | Folder | Job |
//! |---|---|
//! | `hub` | Turns a name into local files |
//! | `model` | Loads those, and checks new weights against the served ones |
//! | `adapter` | Reads a LoRA adapter, and fits it to a program |
//! | `gguf` | Turns a GGUF file's keys into a config |
//! | `heads` | Draft heads, as programs that fit a model |
//! | `families` | One file for each family: its forward pass, as a program |
//! | `layers` | Attention, MLPs and the like, which families compose |
//! | `config`, `tensors` | What a checkpoint's settings mean, and its tensors as weights |
//! | `files` | JSON, maps, and the files of one save |

mod adapter;
mod config;
mod families;
mod files;
mod gguf;
mod heads;
mod hub;
mod layers;
mod model;
mod tensors;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

pub use adapter::{AdapterConfig, BaseModel, is_adapter};
pub use config::ConfigOverrides;
pub use config::generation::Generation;
pub use files::map_file;
pub use heads::{HeadMethod, is_head};
pub use hub::{HubOptions, Usage, has_tokenizer, https_config, resolve, resolve_adapter, resolve_tokenizer};
pub use model::{Checkpoint, Model, check_unchanged, load, load_with, parts};
pub use tensors::{Dtype, LentTensor, WeightSource};
