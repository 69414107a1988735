//! Runs a model on several devices, with a process for each: a *rank*.
//!
//! [`Ranks`] is a platform around another. The engine compiles a program for it as for any, and gets a runner that passes
//! each call on to the ranks of one *replica*. A rank has a runner of its own for its [shard](tokmill_program::shard), and
//! no scheduler, tokenizer or settings.
//!
//! Each module imports only from those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `server` | The platform, its runner, and the watch over the ranks |
//! | `rank` | What a rank's process does, and its links to the other ranks |
//! | `greeter` | Lets in the callers that have the secret |
//! | `processes` | Starts a host's ranks, each on its device |
//! | `pulse` | How a rank tells the process that started it that it lives |
//! | `weights` | Tells a rank where its weights lie |
//! | `messages` | What the server and a rank say to each other |
//! | `layout` | How many ranks there are, and where |

mod greeter;
mod layout;
mod messages;
mod processes;
mod pulse;
mod rank;
mod server;
mod weights;

pub use layout::{Assignment, Layout, Nodes};
pub use processes::{Launch, launch_copies, read_assignment, run_node};
pub use pulse::with_pulse;
pub use rank::run_rank;
pub use server::Ranks;
