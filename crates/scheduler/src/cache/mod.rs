//! KV pages: what names them, who holds them, which of them a sequence needs, their copies on the host, and their scores.

mod groups;
mod host_tier;
mod key;
mod pool;
mod scores;

pub use groups::CacheGroups;
pub(crate) use groups::{Hit, Place, ResumePoints};
pub(crate) use host_tier::{HostTier, MissingPage, Parking, Supply};
pub use host_tier::{Traffic, TransferTask};
pub(crate) use key::PageKey;
pub use pool::CacheChange;
pub(crate) use pool::Pool;
pub use scores::PageScores;
pub(crate) use scores::{ScoreCache, ScoreKey};
