//! KV pages: what names them, who holds them, which of them a sequence needs, and their copies on the host.

mod groups;
mod host_tier;
mod key;
mod pool;

pub use groups::CacheGroups;
pub(crate) use groups::{Hit, Place, ResumePoints};
pub(crate) use host_tier::{HostTier, MissingPage, Parking, Supply};
pub use host_tier::{Traffic, TransferTask};
pub(crate) use key::PageKey;
pub use pool::CacheChange;
pub(crate) use pool::Pool;
