//! `/v1/images/generations`.

use std::sync::Arc;

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Number, json};
use tokmill_media::PictureFormat;
use tokmill_stages::Painting;
use utoipa::ToSchema;

use super::Visit;
use crate::error::{ApiError, Result, require};
use crate::run::unix_time;
use crate::upload::Upload;
use crate::workers::off_thread;
use crate::{Server, json, limits, query};

const JPEG_QUALITY: usize = 95;

#[derive(Deserialize, ToSchema)]
pub struct ImagesRequest {
    model: Option<String>,
    prompt: String,
    /// It counts only if `guidance_scale` is above 0.
    negative_prompt: Option<String>,
    /// `WIDTHxHEIGHT`, or `auto` for 1024x1024.
    size: Option<String>,
    #[serde(default, deserialize_with = "json::number")]
    n: Option<usize>,
    /// Picture i uses `seed + i`.
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "json::number")]
    seed: Option<Number>,
    #[serde(default, deserialize_with = "json::number")]
    num_inference_steps: Option<usize>,
    #[serde(default, deserialize_with = "json::number")]
    guidance_scale: Option<f32>,
    output_format: Option<OutputFormat>,
    /// The quality of a JPEG.
    #[serde(default, deserialize_with = "json::number")]
    output_compression: Option<usize>,
    /// Only `b64_json`.
    response_format: Option<String>,
    /// Anything but `transparent`.
    background: Option<String>,
    /// Only false.
    stream: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum OutputFormat {
    Png,
    #[serde(alias = "jpg")]
    Jpeg,
    Webp,
}

pub async fn answer(server: Arc<Server>, upload: Upload) -> Result<Response> {
    server.painter(None)?;
    let request: ImagesRequest = server.workers.run(upload.body().len(), move || json::parse(upload.body())).await?;
    let painter = server.painter(request.model.as_deref())?;
    let (n, output_format) = (request.n.unwrap_or(1), request.output_format.unwrap_or(OutputFormat::Png));
    require!((1..=limits::PAINTINGS).contains(&n), "n", "n is {n}; it must be from 1 to {}", limits::PAINTINGS);
    let quality = request.output_compression.unwrap_or(JPEG_QUALITY);
    require!(quality <= 100, "output_compression", "output_compression is {quality}; it must be from 0 to 100");
    let painting = request.painting()?;
    let format = match output_format {
        OutputFormat::Png => PictureFormat::Png,
        OutputFormat::Jpeg => PictureFormat::Jpeg(quality.max(1) as u8),
        OutputFormat::Webp => PictureFormat::Webp,
    };

    let mut visit = Visit::new("pictures");
    let paint = async |index| {
        let picture = painter.paint(Painting { seed: painting.seed.wrapping_add(index), ..painting.clone() }).await?;
        off_thread(move || {
            Ok(json!({"b64_json": BASE64_STANDARD.encode(picture.encode(format).map_err(ApiError::internal)?)}))
        })
        .await
    };
    let data = try_join_all((0..n as u64).map(paint)).await?;
    visit.finish();
    let size = format!("{}x{}", painting.width, painting.height);
    off_thread(move || {
        Ok(json::respond(&json!({"created": unix_time(), "data": data, "output_format": output_format, "size": size})))
    })
    .await
}

impl ImagesRequest {
    /// The first of them. The painter checks its ranges.
    fn painting(self) -> Result<Painting> {
        let inline = self.response_format.is_none_or(|format| format == "b64_json");
        require!(inline, "response_format", "response_format must be b64_json, since the server stores nothing");
        require!(
            self.background.is_none_or(|kind| kind != "transparent"),
            "background",
            "background cannot be transparent"
        );
        require!(self.stream != Some(true), "stream", "pictures are not streamed; leave stream out");
        let usual = Painting::default();
        let size = self.size.filter(|size| size != "auto").map(|size| sides(&size)).transpose()?;
        let (width, height) = size.unwrap_or((usual.width, usual.height));
        Ok(Painting {
            prompt: self.prompt,
            negative_prompt: self.negative_prompt.unwrap_or_default(),
            width,
            height,
            steps: self.num_inference_steps.unwrap_or(usual.steps),
            guidance: self.guidance_scale.unwrap_or(usual.guidance),
            seed: query::seed_or_fresh(self.seed.as_ref())?,
        })
    }
}

fn sides(size: &str) -> Result<(usize, usize)> {
    let side = |text: &str| text.trim().parse().ok();
    size.split_once(['x', 'X', '×']).and_then(|(width, height)| side(width).zip(side(height))).ok_or_else(|| {
        ApiError::invalid(
            "size",
            format!("size is {:?}; give WIDTHxHEIGHT such as 1024x768, or auto", json::shorten(size)),
        )
    })
}
