//! Runs a model for many requests at once.
//!
//! [`Engine::submit`] validates a [`Request`] and returns its [`Generation`], a stream of [`Delta`]s. One thread runs
//! the step loop and handles token ids alone. Hashing, grammars and text are the work of other threads.
//!
//! Each module imports only from those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `engine` | What front ends hold: starting, submitting, and reading a reply |
//! | `step_loop` | The thread that plans steps, runs them and hands out their tokens |
//! | `guided` | Grammars and token masks, on threads of their own |
//! | `request` | A request, and its checks |
//! | `adapters` | The LoRA adapters that requests may name |
//! | `settings` | What can be set, and what that comes to for one model on one device |
//! | `transfer` | Handles on the pages that go to and come from other workers |
//! | `identity` | All that decides the bytes of a page |
//! | `state` | What the threads share: open requests, their mailboxes, the status and the statistics |
//! | [`memory`] | The host memory that requests share |

mod adapters;
mod engine;
mod error;
mod guided;
mod identity;
pub mod memory;
mod request;
mod settings;
mod state;
mod step_loop;
mod transfer;

pub use adapters::Adapters;
pub use engine::{Delta, Engine, Finish, Generation, Prepared, Record, Usage};
pub use error::{Error, catch_panic};
pub use identity::Identity;
pub use request::{MAX_BAD_WORDS, MAX_CHOICES, MAX_STOP_BYTES, MAX_STOPS, Prompt, Request, Rule, Tenant};
pub use settings::{
    AdapterSource, Attend, Config, Info, LoraConfig, Method, Policy, SamplingDefaults, SparseConfig, SparseSettings,
    SpeculativeConfig,
};
pub use state::{Control, Histogram, InFlight, Stats, Status, Weights};
pub use step_loop::{Companion, LoadWeights, Trace};
pub use tokmill_models::WeightSource;
pub use tokmill_program::{PAGE_TOKENS, TokenId};
pub use tokmill_runtime::{Logprobs, MAX_BIASES, MAX_TOP_LOGPROBS, Parts, Precision, Routing};
pub use tokmill_scheduler::{CacheChange, NamedAdapter, Traffic};
pub use transfer::{Fetch, Lease, Loan, Prefill};
