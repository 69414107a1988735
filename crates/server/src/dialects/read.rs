//! From a body to a query. A body is read twice: for the fields that all routes share, and for its dialect's own.

use std::sync::Arc;

use tokmill_frontend::workers::Worker;
use tokmill_frontend::{Fields, Frontend, Query};

use super::unsupported;
use crate::http::error::{Result, require};
use crate::http::json;
use crate::http::upload::Upload;
use crate::state::check_name_or_adapter;

/// The query, what else `translate` found, and the worker that is to go on with the query.
pub async fn query<T: Send + 'static>(
    frontend: &Arc<Frontend>,
    upload: Upload,
    translate: impl FnOnce(&[u8], Fields) -> Result<(Query, T)> + Send + 'static,
) -> Result<(Query, T, Worker)> {
    let frontend = frontend.clone();
    let worker = Worker::acquire(upload.body().len()).await;
    let (query, rest) = worker.run(move || translate(upload.body(), fields(&frontend, &upload)?)).await?;
    Ok((query, rest, worker))
}

/// The shared fields, once it is known that the body is for this model and can be honoured.
pub fn fields(frontend: &Frontend, upload: &Upload) -> Result<Fields> {
    let members = json::members(upload.body())?;
    let fields: Fields = json::parse(upload.body())?;
    check_name_or_adapter(frontend, fields.model.as_deref())?;
    unsupported::check(&members)?;
    Ok(Fields { tenant: upload.tenant, ..fields })
}

/// For the dialects whose replies have no place for a second choice.
pub fn require_one_choice(fields: &Fields) -> Result<()> {
    require!(fields.n.is_none_or(|n| n == 1), "n", "n must be 1 on this route; use /v1/chat/completions for more");
    Ok(())
}
