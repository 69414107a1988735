//! `/v1/images/generations`.

use std::sync::Arc;

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Number, json};
use tokmill_frontend::{number, seed_or_fresh, shorten, unix_time};
use tokmill_media::PictureFormat;
use tokmill_stages::ImageOptions;
use utoipa::ToSchema;

use super::unsupported::{self, Unsupported};
use super::{RequestLog, kept_prompt_tokens};
use crate::http::blocking::off_thread;
use crate::http::error::{ApiError, Result, require};
use crate::http::upload::Upload;
use crate::http::{blocking, json, respond};
use crate::limits;
use crate::state::Server;

const JPEG_QUALITY: usize = 95;

const UNSUPPORTED: [Unsupported; 20] = [
    ("response_format", &["b64_json"], "the server stores nothing"),
    ("background", &["auto", "opaque"], "the model makes no transparent pictures"),
    ("stream", &["false"], "pictures are not streamed"),
    ("quality", &["auto", "standard"], "set `num_inference_steps`"),
    ("complexity", &[], "set `num_inference_steps`"),
    ("style", &["vivid"], "describe the style in `prompt`"),
    ("system_prompt", &[], "put it in `prompt`"),
    ("use_system_prompt", &["None"], "leave it out"),
    ("bot_task", &[], "leave it out"),
    ("layers", &[], "a picture has one layer"),
    ("width", &[], "set `size`"),
    ("height", &[], "set `size`"),
    ("true_cfg_scale", &["1"], "set `guidance_scale`"),
    ("cfg_normalization", &["false"], "leave it out"),
    ("cfg_truncation", &["1"], "leave it out"),
    ("flow_shift", &[], "set `shift` in the model's scheduler_config.json"),
    ("sigmas", &[], "set `num_inference_steps`"),
    ("max_sequence_length", &["512"], "set `truncate_prompt_tokens`"),
    ("lora", &[], "merge the adapter into the checkpoint"),
    ("extra_params", &[], "leave it out"),
];

#[derive(Deserialize, ToSchema)]
pub struct ImagesRequest {
    model: Option<String>,
    prompt: String,
    /// It counts only if `guidance_scale` is above 0.
    negative_prompt: Option<String>,
    /// Keep at most this many first tokens of each prompt; -1 keeps what fits.
    #[serde(default, deserialize_with = "number")]
    truncate_prompt_tokens: Option<i64>,
    /// `WIDTHxHEIGHT`, or `auto` for 1024x1024.
    size: Option<String>,
    #[serde(default, deserialize_with = "number")]
    n: Option<usize>,
    /// Picture i uses `seed + i`.
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "number")]
    seed: Option<Number>,
    #[serde(default, deserialize_with = "number")]
    num_inference_steps: Option<usize>,
    #[serde(default, deserialize_with = "number")]
    guidance_scale: Option<f32>,
    output_format: Option<OutputFormat>,
    /// The quality of a JPEG.
    #[serde(default, deserialize_with = "number")]
    output_compression: Option<usize>,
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
    server.image_generator(None)?;
    let parsed = blocking::parse(upload.body().len(), move || {
        unsupported::check(upload.body(), &UNSUPPORTED)?;
        json::parse(upload.body())
    });
    let request: ImagesRequest = parsed.await?;
    let generator = server.image_generator(request.model.as_deref())?;
    let n = request.n.unwrap_or(1);
    let output_format = request.output_format.unwrap_or(OutputFormat::Png);
    require!(
        (1..=limits::IMAGES_PER_REQUEST).contains(&n),
        "n",
        "n is {n}; it must be from 1 to {}",
        limits::IMAGES_PER_REQUEST
    );
    let quality = request.output_compression.unwrap_or(JPEG_QUALITY);
    require!(quality <= 100, "output_compression", "output_compression is {quality}; it must be from 0 to 100");
    require!(
        !matches!(output_format, OutputFormat::Webp) || request.output_compression.is_none_or(|level| level == 100),
        "output_compression",
        "output_compression can only be 100 for webp, which is written without loss; use jpeg for a smaller file"
    );
    let options = request.options()?;
    let format = match output_format {
        OutputFormat::Png => PictureFormat::Png,
        OutputFormat::Jpeg => PictureFormat::Jpeg(quality.max(1) as u8),
        OutputFormat::Webp => PictureFormat::Webp,
    };

    let mut log = RequestLog::new("pictures");
    let generate = async |index| {
        let picture =
            generator.generate(ImageOptions { seed: options.seed.wrapping_add(index), ..options.clone() }).await?;
        off_thread(move || {
            Ok(json!({"b64_json": BASE64_STANDARD.encode(picture.encode(format).map_err(ApiError::internal)?)}))
        })
        .await
    };
    let data = try_join_all((0..n as u64).map(generate)).await?;
    log.finish();
    let size = format!("{}x{}", options.width, options.height);
    off_thread(move || {
        Ok(respond::json(&json!({"created": unix_time(), "data": data, "output_format": output_format, "size": size})))
    })
    .await
}

impl ImagesRequest {
    /// The first of them. The generator checks its ranges.
    fn options(self) -> Result<ImageOptions> {
        let usual = ImageOptions::default();
        let size = self.size.filter(|size| size != "auto").map(|size| sides(&size)).transpose()?;
        let (width, height) = size.unwrap_or((usual.width, usual.height));
        Ok(ImageOptions {
            prompt: self.prompt,
            negative_prompt: self.negative_prompt.unwrap_or_default(),
            truncate_prompt_tokens: kept_prompt_tokens(self.truncate_prompt_tokens)?,
            width,
            height,
            steps: self.num_inference_steps.unwrap_or(usual.steps),
            guidance: self.guidance_scale.unwrap_or(usual.guidance),
            seed: seed_or_fresh(self.seed.as_ref())?,
        })
    }
}

fn sides(size: &str) -> Result<(usize, usize)> {
    let side = |text: &str| text.trim().parse().ok();
    size.split_once(['x', 'X', '×']).and_then(|(width, height)| side(width).zip(side(height))).ok_or_else(|| {
        ApiError::invalid("size", format!("size is {:?}; give WIDTHxHEIGHT such as 1024x768, or auto", shorten(size)))
    })
}
