//! Text to image with Z-Image. The text encoder turns a prompt into a caption, which is what the denoiser attends to.
//! The denoiser turns noise into latents step by step, and the VAE turns those into pixels.

mod denoising;
mod model;
mod options;
mod positions;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;
use tokmill_engine::Error;
use tokmill_media::Picture;
use tokmill_models::parts::ZImage;
use tokmill_program::{Extent, Grid, Program};
use tokmill_runtime::{Platform, Tensor};
use tokmill_text::{ChatRenderer, ChatTemplate, Formats, Tokenizer};

use self::denoising::Denoising;
use self::model::{MAX_PROMPT_TOKENS, Model};
pub use self::options::ImageOptions;
use self::options::MAX_SIDE_PATCHES;
use self::positions::RopeAxes;
use crate::execution::{SinglePass, Stage};
use crate::memory_plan::{Allocation, PlannedEncoder, Planner};
use crate::spec::ModelSpec;
use crate::threads::off_thread;

/// The most items in a pass. A picture with guidance is two.
const BATCH: usize = 8;
/// Pictures in the making, or waiting for that.
const MAX_OPEN_PICTURES: usize = 256;
/// The most rows of padding in a sequence.
const MAX_PADS: usize = ZImage::MULTIPLE - 1;

/// Without a flag, the largest picture is the first of these whose VAE is within the limits of the platform's buffers.
const DEFAULT_PIXELS: [usize; 3] = [4 << 20, 2 << 20, 1 << 20];

pub struct ImageGenerator {
    text_encoder: Stage<SinglePass>,
    denoiser: Stage<Denoising>,
    vae: Stage<SinglePass>,
    model: Arc<Model>,
    max_pixels: usize,
    open_pictures: Semaphore,
    /// Keeps the text encoder from running far ahead of the denoiser.
    started_pictures: Semaphore,
}

impl ImageGenerator {
    pub(crate) fn plan<'a>(
        spec: &ModelSpec<'a>,
        max_pixels: Option<usize>,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Self> + use<'a>> {
        let ZImage { captioner: text_encoder, table, text_rope, denoiser, axes, time_scale, schedule, vae } =
            tokmill_models::parts::z_image(&spec.path)?;
        let folder = spec.path.join("tokenizer");
        let template =
            ChatTemplate::load(&folder, None)?.with_context(|| format!("{} has no chat template", folder.display()))?;
        let tokenizer = Tokenizer::load(&folder)?;
        ensure!(tokenizer.vocab_size() <= table.rows, "the tokenizer has more tokens than the text encoder");
        let patch = vae.zoom * ZImage::PATCH;
        let (planned_vae, max_pixels) = plan_vae(&vae.program, patch, max_pixels, spec.platform, planner)?;
        let model = Model {
            renderer: ChatRenderer::new(template, &tokenizer, &Formats::default())?,
            tokenizer,
            token_embeddings: table,
            text_rope,
            axes: RopeAxes(axes),
            time_scale,
            schedule,
            latent_channels: vae.channels,
            latent_scale: vae.scaling,
            latent_shift: vae.shift,
            patch,
        };

        let capacity = text_encoder_capacity(&text_encoder);
        let text_encoder = planner.encoder("text encoder", spec.platform, text_encoder, capacity)?;
        let capacity = denoiser_capacity(&denoiser, max_pixels / patch.pow(2));
        let denoiser = planner.encoder("denoiser", spec.platform, denoiser, capacity)?;
        Ok(move |allocation: &Allocation| {
            Ok(Self {
                text_encoder: text_encoder.start(allocation)?,
                denoiser: denoiser.start(allocation)?,
                vae: planned_vae.start(allocation)?,
                model: model.into(),
                max_pixels,
                open_pictures: Semaphore::new(MAX_OPEN_PICTURES),
                started_pictures: Semaphore::new(2 * BATCH),
            })
        })
    }

    pub async fn generate(&self, options: ImageOptions) -> Result<Picture, Error> {
        options.check(self.model.patch, self.max_pixels)?;
        let _open = self.open_pictures.try_acquire().map_err(|_| Error::Overloaded)?;
        let _started = self.started_pictures.acquire().await;
        let ImageOptions { prompt, negative_prompt, truncate_prompt_tokens, width, height, steps, guidance, seed } =
            options;

        let mut captions = vec![self.caption("prompt", prompt, truncate_prompt_tokens)];
        if guidance > 0.0 {
            captions.push(self.caption("negative_prompt", negative_prompt, truncate_prompt_tokens));
        }
        let captions = try_join_all(captions).await?;

        let model = self.model.clone();
        let grid = Grid { height: height / model.patch, width: width / model.patch };
        let denoising = off_thread(move || Denoising::new(&model, grid, captions, steps, guidance, seed)).await;
        let latents = self.denoiser.run(denoising).await?.latents(&self.model);

        // The VAE's values are from -1 to 1.
        let pixels = self.vae.encode(vec![latents]).await?;
        let to_byte = |value: f32| ((value / 2.0 + 0.5) * 255.0 + 0.5) as u8;
        Ok(off_thread(move || Picture { width, height, rgb: pixels.into_iter().map(to_byte).collect() }).await)
    }

    /// The text encoder's output for the prompt in this field of the request.
    async fn caption(&self, field: &'static str, prompt: String, truncate: Option<usize>) -> Result<Tensor, Error> {
        let model = self.model.clone();
        let inputs = off_thread(move || model.text_encoder_inputs(prompt, truncate)).await;
        let inputs = inputs.map_err(|error| Error::invalid(field, format!("{field}: {error:#}")))?;
        let padded = inputs[inputs.len() - 1].grid;
        Ok(Tensor::new(padded, self.text_encoder.encode(inputs).await?))
    }
}

/// With the pixels of the largest picture. A patch is so many pixels down and across.
fn plan_vae<'a>(
    program: &Program,
    patch: usize,
    max_pixels: Option<usize>,
    platform: &'a dyn Platform,
    planner: &mut Planner<'a>,
) -> Result<(PlannedEncoder<'a>, usize)> {
    let mut plan = |pixels: usize| {
        let patches = pixels / patch.pow(2);
        ensure!(
            (1..=MAX_SIDE_PATCHES.pow(2)).contains(&patches),
            "--max-generated-image-size is {pixels}; it must be from {} to {} pixels",
            patch.pow(2),
            (patch * MAX_SIDE_PATCHES).pow(2)
        );
        let capacity = Extent::new(program, [vec![Grid { height: ZImage::PATCH, width: ZImage::PATCH * patches }]]);
        Ok((planner.encoder("VAE", platform, program.clone(), capacity)?, pixels))
    };
    let [large, medium, small] = DEFAULT_PIXELS;
    match max_pixels {
        Some(pixels) => plan(pixels),
        None => plan(large).or_else(|_| plan(medium)).or_else(|_| plan(small)),
    }
}

/// A batch of the longest prompts. The rows are those of [`Model::text_encoder_inputs`].
fn text_encoder_capacity(program: &Program) -> Extent {
    let rows = [MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS, MAX_PADS, MAX_PROMPT_TOKENS + MAX_PADS];
    Extent::new(program, vec![rows.map(Grid::line).to_vec(); BATCH])
}

/// The largest picture with guidance, and the captions of smaller ones. The rows are those of a [`Denoising`]'s items.
fn denoiser_capacity(program: &Program, max_patches: usize) -> Extent {
    let item = |index| {
        let patches = if index < 2 { max_patches } else { 0 };
        let padded = patches + MAX_PADS;
        [patches, MAX_PADS, padded, MAX_PROMPT_TOKENS, padded + MAX_PROMPT_TOKENS, 1].map(Grid::line).to_vec()
    };
    Extent::new(program, (0..BATCH).map(item))
}
