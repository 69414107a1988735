//! For `#[serde(with)]`: a long vector of numbers as its bytes, which is far faster than a number at a time.

use std::sync::Arc;

use bytemuck::Pod;
use serde::{Deserialize, Deserializer, Serializer};
use serde_bytes::ByteBuf;

pub fn serialize<T: Pod, S: Serializer>(values: &Arc<Vec<T>>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytemuck::cast_slice(values))
}

pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<Vec<T>>, D::Error> {
    let bytes = ByteBuf::deserialize(deserializer)?;
    Ok(Arc::new(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()))
}
