//! Pictures out: a prompt becomes a caption, noise becomes latents step by step, and the VAE turns those into pixels.

mod denoising;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;
use tokmill_engine::Error;
use tokmill_media::Picture;
use tokmill_models::parts::{Schedule, Vae, ZImage};
use tokmill_program::{Extent, Grid, Rope, Weight};
use tokmill_runtime::Tensor;
use tokmill_text::{Chat, ChatTemplate, Tokenizer};

use self::denoising::{Axes, Denoising, padding};
use crate::plan::{Planner, Site};
use crate::stage::{Once, Stage};
use crate::{Member, off_thread};

pub const MAX_STEPS: usize = 200;
/// The most that diffusers gives the model, with the chat template's own.
const PROMPT_TOKENS: usize = 512;
const PROMPT_BYTES: usize = 64 << 10;
/// The rope was trained on 512 rows and columns.
const SIDE_PATCHES: usize = 512;
/// The most items in a pass. A picture with guidance is two.
const BATCH: usize = 8;
/// Pictures in the making, or waiting for that.
const OPEN: usize = 256;

#[derive(Clone, Debug)]
pub struct Painting {
    pub prompt: String,
    /// It counts only with guidance.
    pub negative_prompt: String,
    /// Keep at most this many first tokens of each prompt, and no more than fit. Unset, a long prompt is refused.
    pub truncate_prompt_tokens: Option<usize>,
    pub width: usize,
    pub height: usize,
    pub steps: usize,
    /// How far to move from the negative prompt's picture, past the prompt's. 0 halves the work.
    pub guidance: f32,
    pub seed: u64,
}

/// As in diffusers.
impl Default for Painting {
    fn default() -> Self {
        Self {
            prompt: String::new(),
            negative_prompt: String::new(),
            truncate_prompt_tokens: None,
            width: 1024,
            height: 1024,
            steps: 50,
            guidance: 5.0,
            seed: 0,
        }
    }
}

pub struct Painter {
    captioner: Stage<Once>,
    denoiser: Stage<Denoising>,
    vae: Stage<Once>,
    model: Arc<Model>,
    max_pixels: usize,
    open: Semaphore,
    /// Keeps the captioner from running far ahead of the denoiser.
    begun: Semaphore,
}

/// All but the programs.
struct Model {
    tokenizer: Tokenizer,
    template: ChatTemplate,
    table: Weight,
    text_rope: Arc<Rope>,
    axes: Axes,
    time_scale: f32,
    schedule: Schedule,
    channels: usize,
    scaling: f32,
    shift: f32,
    /// Pixels to a patch, down and across.
    patch: usize,
}

fn text(folder: &Path) -> Result<(Tokenizer, ChatTemplate)> {
    let template =
        ChatTemplate::load(folder, None)?.with_context(|| format!("{} has no chat template", folder.display()))?;
    Ok((Tokenizer::load(folder)?, template))
}

impl Painter {
    pub(crate) fn plan<'a>(
        member: &Member<'a>,
        max_pixels: usize,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Site) -> Result<Self> + use<'a>> {
        let ZImage { captioner, table, text_rope, denoiser, axes, time_scale, schedule, vae } =
            tokmill_models::parts::z_image(&member.path)?;
        let (Vae { program: vae, channels, scaling, shift, zoom }, platform) = (vae, member.platform);
        let ((tokenizer, template), patch) = (text(&member.path.join("tokenizer"))?, zoom * ZImage::PATCH);
        ensure!(tokenizer.vocab_size() <= table.rows, "the tokenizer has more tokens than the text encoder");
        let (patches, pads) = (max_pixels / patch.pow(2), ZImage::MULTIPLE - 1);
        ensure!(
            (1..=SIDE_PATCHES.pow(2)).contains(&patches),
            "--max-generated-image-size is {max_pixels}; it must be from {} to {} pixels",
            patch.pow(2),
            (patch * SIDE_PATCHES).pow(2)
        );

        let prompt = [PROMPT_TOKENS, PROMPT_TOKENS, pads, PROMPT_TOKENS + pads].map(Grid::line).to_vec();
        let largest = Extent::new(&captioner, vec![prompt; BATCH]);
        let captioner = planner.encoder("text encoder", platform, captioner, largest)?;
        // Room for the largest picture with guidance, and for the captions of smaller ones.
        let item = |index| {
            let patches = if index < 2 { patches } else { 0 };
            [patches, pads, patches + pads, PROMPT_TOKENS, patches + pads + PROMPT_TOKENS, 1].map(Grid::line).to_vec()
        };
        let largest = Extent::new(&denoiser, (0..BATCH).map(item));
        let denoiser = planner.encoder("denoiser", platform, denoiser, largest)?;
        let largest = Extent::new(&vae, [vec![Grid { height: ZImage::PATCH, width: ZImage::PATCH * patches }]]);
        let vae = planner.encoder("VAE", platform, vae, largest)?;

        let model = Model {
            tokenizer,
            template,
            table,
            text_rope,
            axes: Axes(axes),
            time_scale,
            schedule,
            channels,
            scaling,
            shift,
            patch,
        };
        Ok(move |site: &Site| {
            let (captioner, denoiser, vae) = (captioner.start(site)?, denoiser.start(site)?, vae.start(site)?);
            let (open, begun) = (Semaphore::new(OPEN), Semaphore::new(2 * BATCH));
            Ok(Self { captioner, denoiser, vae, model: model.into(), max_pixels, open, begun })
        })
    }

    fn check(&self, painting: &Painting) -> Result<(), Error> {
        let (&Painting { width, height, steps, guidance, .. }, patch) = (painting, self.model.patch);
        let require =
            |holds: bool, field, message: String| if holds { Ok(()) } else { Err(Error::invalid(field, message)) };
        let (longest, most) = (patch * SIDE_PATCHES, self.max_pixels);
        require(
            [width, height].iter().all(|side| side.is_multiple_of(patch) && (1..=longest).contains(side)),
            "size",
            format!("size is {width}x{height}; each side must be a multiple of {patch}, up to {longest}"),
        )?;
        let pixels = width * height;
        require(
            pixels <= most,
            "size",
            format!("size is {width}x{height}, which has {pixels} pixels; the limit is {most}"),
        )?;
        let message = format!("num_inference_steps is {steps}; it must be from 1 to {MAX_STEPS}");
        require((1..=MAX_STEPS).contains(&steps), "num_inference_steps", message)?;
        require(
            (0.0..=100.0).contains(&guidance),
            "guidance_scale",
            format!("guidance_scale is {guidance}; it must be from 0 to 100"),
        )?;
        [("prompt", &painting.prompt), ("negative_prompt", &painting.negative_prompt)].into_iter().try_for_each(
            |(field, text)| {
                require(
                    text.len() <= PROMPT_BYTES,
                    field,
                    format!("{field} has {} bytes; the limit is {PROMPT_BYTES}", text.len()),
                )
            },
        )
    }

    pub async fn paint(&self, painting: Painting) -> Result<Picture, Error> {
        self.check(&painting)?;
        let _open = self.open.try_acquire().map_err(|_| Error::Overloaded)?;
        let _begun = self.begun.acquire().await;
        let Painting { prompt, negative_prompt, truncate_prompt_tokens, width, height, steps, guidance, seed } =
            painting;
        let prompts =
            [("prompt", prompt)].into_iter().chain((guidance > 0.0).then_some(("negative_prompt", negative_prompt)));
        let captions =
            try_join_all(prompts.map(|(field, prompt)| self.caption(field, prompt, truncate_prompt_tokens))).await?;

        let (model, grid) =
            (self.model.clone(), Grid { height: height / self.model.patch, width: width / self.model.patch });
        let denoising = off_thread(move || Denoising::new(&model, grid, captions, steps, guidance, seed)).await;
        let latents = self.denoiser.run(denoising).await?.latents(&self.model);
        let pixels = self.vae.encode(vec![latents]).await?;
        let level = |value: f32| ((value / 2.0 + 0.5) * 255.0 + 0.5) as u8;
        Ok(off_thread(move || Picture { width, height, rgb: pixels.into_iter().map(level).collect() }).await)
    }

    async fn caption(&self, field: &'static str, prompt: String, truncate: Option<usize>) -> Result<Tensor, Error> {
        let model = self.model.clone();
        let inputs = off_thread(move || model.prompt(prompt, truncate))
            .await
            .map_err(|error| Error::invalid(field, format!("{field}: {error:#}")))?;
        let grid = inputs[inputs.len() - 1].grid;
        Ok(Tensor::new(grid, self.captioner.encode(inputs).await?))
    }
}

impl Model {
    /// The captioner's inputs.
    fn prompt(&self, prompt: String, truncate: Option<usize>) -> Result<Vec<Tensor>> {
        let (messages, kwargs) = (
            vec![[("role", "user".into()), ("content", prompt)].into_iter().collect()],
            [("enable_thinking".into(), true.into())],
        );
        let text = self.template.render(&Chat { messages, kwargs: kwargs.into_iter().collect(), ..Chat::default() })?;
        let mut tokens = self.tokenizer.encode(&text, true)?;
        if let Some(kept) = truncate {
            tokens.truncate(kept.min(PROMPT_TOKENS));
        }
        ensure!(
            tokens.len() <= PROMPT_TOKENS,
            "it has {} tokens with the model's template, and the limit is {PROMPT_TOKENS}; shorten it, or set \
             truncate_prompt_tokens to -1 to keep its start",
            tokens.len()
        );
        ensure!(!tokens.is_empty(), "it has no tokens");
        let (line, pads, rope) = (Grid::line(tokens.len()), padding(tokens.len()), &self.text_rope);
        let turns = |position| {
            let (cosines, sines): (Vec<_>, Vec<_>) =
                (0..rope.frequencies.len()).map(|pair| rope.turn(position, pair)).unzip();
            [cosines, sines].concat()
        };
        let rows = Tensor::new(line, tokens.iter().flat_map(|&token| self.table.row(token as usize)).collect());
        let caption_turns = self.axes.of_caption(tokens.len() + pads.grid.rows());
        Ok(vec![rows, Tensor::new(line, (0..tokens.len()).flat_map(turns).collect()), pads, caption_turns])
    }
}
