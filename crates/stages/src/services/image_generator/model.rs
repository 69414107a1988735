//! The parts of Z-Image that stay on the host, and the text encoder's inputs.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_models::parts::Schedule;
use tokmill_program::{Grid, Rope, Weight};
use tokmill_runtime::Tensor;
use tokmill_text::{Chat, ChatRenderer, Tokenizer};

use super::positions::{RopeAxes, padding};

/// The most that diffusers gives the model, with the chat template's own.
pub const MAX_PROMPT_TOKENS: usize = 512;

pub struct Model {
    pub tokenizer: Tokenizer,
    pub renderer: ChatRenderer,
    pub token_embeddings: Weight,
    pub text_rope: Arc<Rope>,
    pub axes: RopeAxes,
    pub time_scale: f32,
    pub schedule: Schedule,
    pub latent_channels: usize,
    /// The VAE takes `latent / latent_scale + latent_shift`.
    pub latent_scale: f32,
    pub latent_shift: f32,
    /// Pixels to a patch, down and across.
    pub patch: usize,
}

impl Model {
    /// See [`ImageOptions::truncate_prompt_tokens`](super::ImageOptions::truncate_prompt_tokens).
    pub fn text_encoder_inputs(&self, prompt: String, truncate: Option<usize>) -> Result<Vec<Tensor>> {
        let message = [("role", "user".into()), ("content", prompt)].into_iter().collect();
        let kwargs = [("enable_thinking".into(), true.into())].into_iter().collect();
        let prompt = self.renderer.render(&Chat { messages: vec![message], kwargs, ..Chat::default() })?;
        let mut tokens = self.tokenizer.encode_prompt(&prompt, true)?;
        if let Some(kept) = truncate {
            tokens.truncate(kept.min(MAX_PROMPT_TOKENS));
        }
        ensure!(
            tokens.len() <= MAX_PROMPT_TOKENS,
            "it has {} tokens with the model's template, and the limit is {MAX_PROMPT_TOKENS}; shorten it, or set \
             truncate_prompt_tokens to -1 to keep its start",
            tokens.len()
        );
        ensure!(!tokens.is_empty(), "it has no tokens");

        let grid = Grid::line(tokens.len());
        let embeddings = tokens.iter().flat_map(|&token| self.token_embeddings.row(token as usize)).collect();
        let mut cos_sin = Vec::new();
        for position in 0..tokens.len() {
            let pairs = 0..self.text_rope.frequencies.len();
            let (cosines, sines): (Vec<f32>, Vec<f32>) = pairs.map(|pair| self.text_rope.turn(position, pair)).unzip();
            cos_sin.extend(cosines);
            cos_sin.extend(sines);
        }
        let pads = padding(tokens.len());
        let caption_cos_sin = self.axes.of_caption(tokens.len() + pads.grid.rows());
        Ok(vec![Tensor::new(grid, embeddings), Tensor::new(grid, cos_sin), pads, caption_cos_sin])
    }
}
