//! vLLM's `/classify`.

use serde::Serialize;
use tokmill_frontend::pooling::{PoolingFields, PoolingQuery, PoolingTask};
use tokmill_program::interpreter::best_first;

use super::embeddings::PoolingRequest;
use super::{Answer, Print};
use crate::http::error::Result;
use crate::http::json;

#[derive(Serialize)]
struct Item<'a> {
    index: usize,
    label: &'a str,
    probs: &'a [f32],
    num_classes: usize,
}

pub fn translate(body: &[u8], fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    let query = json::parse::<PoolingRequest>(body)?.query(Some(PoolingTask::Classify), fields)?;
    Ok((query, Box::new(print)))
}

fn print(answer: &Answer, out: &mut Vec<u8>) {
    let labels = answer.model.labels().unwrap_or_default();
    let item = |index, probs| Item { index, label: &labels[best_first(probs)[0]], probs, num_classes: labels.len() };
    answer.print_list("classify", item, out);
}
