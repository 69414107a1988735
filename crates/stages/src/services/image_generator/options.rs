//! What a request can choose about its picture, and the limits on that.

use tokmill_engine::Error;

const MAX_STEPS: usize = 200;
const MAX_GUIDANCE: f32 = 100.0;
const MAX_PROMPT_BYTES: usize = 64 << 10;
/// The rope was trained on 512 rows and columns.
pub const MAX_SIDE_PATCHES: usize = 512;

#[derive(Clone, Debug)]
pub struct ImageOptions {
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
impl Default for ImageOptions {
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

impl ImageOptions {
    /// `patch` is the pixels on the side of one patch.
    pub(super) fn check(&self, patch: usize, max_pixels: usize) -> Result<(), Error> {
        let Self { width, height, steps, guidance, .. } = *self;
        let refuse = |field, message: String| Err(Error::invalid(field, message));
        let longest = patch * MAX_SIDE_PATCHES;
        let is_legal_side = |side: usize| side.is_multiple_of(patch) && (1..=longest).contains(&side);
        if !is_legal_side(width) || !is_legal_side(height) {
            let message = format!("size is {width}x{height}; each side must be a multiple of {patch}, up to {longest}");
            return refuse("size", message);
        }
        let pixels = width * height;
        if pixels > max_pixels {
            let message = format!("size is {width}x{height}, which has {pixels} pixels; the limit is {max_pixels}");
            return refuse("size", message);
        }
        if !(1..=MAX_STEPS).contains(&steps) {
            let message = format!("num_inference_steps is {steps}; it must be from 1 to {MAX_STEPS}");
            return refuse("num_inference_steps", message);
        }
        if !(0.0..=MAX_GUIDANCE).contains(&guidance) {
            let message = format!("guidance_scale is {guidance}; it must be from 0 to {MAX_GUIDANCE}");
            return refuse("guidance_scale", message);
        }
        for (field, text) in [("prompt", &self.prompt), ("negative_prompt", &self.negative_prompt)] {
            if text.len() > MAX_PROMPT_BYTES {
                return refuse(field, format!("{field} has {} bytes; the limit is {MAX_PROMPT_BYTES}", text.len()));
            }
        }
        Ok(())
    }
}
