//! Answers the lines of a batch file, with no HTTP between.

use std::sync::Arc;

use tokmill_frontend::shorten;

use crate::dialects::generate::{self, DIALECTS};
use crate::http::error::{ApiError, Result};
use crate::http::upload::Upload;
use crate::pooling::{self, ROUTES};
use crate::state::Server;

impl Server {
    /// The JSON reply to one line.
    pub async fn answer(self: Arc<Self>, url: &str, body: Vec<u8>) -> Result<Vec<u8>> {
        let upload = Upload::from(body).without_lone_surrogates().await?;
        if let Some(&(_, translate)) = DIALECTS.iter().find(|(path, _)| *path == url) {
            return generate::batch_line(&self, translate, upload).await;
        }
        if let Some(route) = ROUTES.iter().find(|route| route.path == url) {
            return Ok(pooling::answer(self, route, upload).await?.0);
        }
        let paths =
            if self.text.is_some() { DIALECTS.map(|it| it.0).to_vec() } else { ROUTES.map(|it| it.path).to_vec() };
        Err(ApiError::invalid("url", format!("url is {:?}; it must be one of {}", shorten(url), paths.join(", "))))
    }
}
