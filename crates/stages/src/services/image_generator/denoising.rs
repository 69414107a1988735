//! One picture on its way from noise to latents. Each pass of the denoiser gives a velocity, and Euler's method follows it.

use std::f64::consts::TAU;

use tokmill_models::parts::ZImage;
use tokmill_program::Grid;
use tokmill_runtime::Tensor;
use tokmill_runtime::sampler::noise_key;

use super::model::Model;
use super::positions::padding;
use crate::execution::Work;

const PATCH: usize = ZImage::PATCH;

pub struct Denoising {
    /// `[patch][y][x][channel]`.
    patches: Tensor,
    /// The inputs between the patches and the time: for the prompt, and with guidance for the negative one.
    conditions: Vec<[Tensor; 4]>,
    /// The levels of noise: now, and after each step to come.
    sigmas: Vec<f32>,
    guidance: f32,
    time_scale: f32,
}

/// Standard normal noise, by the Box-Muller transform of one hash's halves.
fn normal(seed: u64, index: usize) -> f32 {
    let bits = noise_key(seed, index);
    let [radius, angle] = [bits >> 32, bits & 0xffff_ffff].map(|half| (half as f64 + 0.5) / 4_294_967_296.0);
    ((-2.0 * radius.ln()).sqrt() * (TAU * angle).cos()) as f32
}

impl Denoising {
    pub(super) fn new(
        model: &Model,
        grid: Grid,
        captions: Vec<Tensor>,
        steps: usize,
        guidance: f32,
        seed: u64,
    ) -> Self {
        let conditions = captions.into_iter().map(|caption| {
            let pads = padding(grid.rows());
            let caption_len = caption.grid.rows();
            let picture_cos_sin = model.axes.of_picture(grid, pads.grid.rows(), caption_len);
            let joint_cos_sin = Tensor::new(
                Grid::line(picture_cos_sin.grid.rows() + caption_len),
                [&picture_cos_sin.values[..], &model.axes.of_caption(caption_len).values].concat(),
            );
            [pads, picture_cos_sin, caption, joint_cos_sin]
        });
        let noise = (0..grid.rows() * PATCH * PATCH * model.latent_channels).map(|index| normal(seed, index));
        Self {
            patches: Tensor::new(grid, noise.collect()),
            conditions: conditions.collect(),
            sigmas: model.schedule.levels(steps, grid.rows()),
            guidance,
            time_scale: model.time_scale,
        }
    }

    /// The VAE's input.
    pub(super) fn latents(self, model: &Model) -> Tensor {
        let patch_columns = self.patches.grid.width;
        let grid = Grid { height: PATCH * self.patches.grid.height, width: PATCH * patch_columns };
        let mut latents = Vec::with_capacity(self.patches.values.len());
        for y in 0..grid.height {
            for x in 0..grid.width {
                let patch = y / PATCH * patch_columns + x / PATCH;
                let index = (patch * PATCH + y % PATCH) * PATCH + x % PATCH;
                let channels = &self.patches.values[index * model.latent_channels..][..model.latent_channels];
                latents.extend(channels.iter().map(|value| value / model.latent_scale + model.latent_shift));
            }
        }
        Tensor::new(grid, latents)
    }

    /// The sinusoidal embedding of the present time.
    fn timestep_embedding(&self) -> Tensor {
        let time = (1.0 - self.sigmas[0]) * self.time_scale;
        let half = ZImage::WAVES / 2;
        let angles = (0..half).map(|index| time * 1e4f32.powf(-(index as f32) / half as f32));
        Tensor::new(Grid::line(1), angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect())
    }
}

impl Work for Denoising {
    fn items(&self) -> Vec<Vec<Tensor>> {
        let time = self.timestep_embedding();
        let item =
            |condition: &[Tensor; 4]| [&self.patches].into_iter().chain(condition).chain([&time]).cloned().collect();
        self.conditions.iter().map(item).collect()
    }

    fn advance(&mut self, velocities: Vec<Vec<f32>>) -> bool {
        let sigma = self.sigmas.remove(0);
        let step = sigma - self.sigmas[0];
        // Classifier-free guidance. Without it there is one velocity, and the two are the same.
        let positive = &velocities[0];
        let negative = &velocities[velocities.len() - 1];
        let guided =
            positive.iter().zip(negative).map(|(positive, negative)| positive + self.guidance * (positive - negative));
        let moved = self.patches.values.iter().zip(guided).map(|(value, velocity)| value + step * velocity);
        self.patches = Tensor::new(self.patches.grid, moved.collect());
        self.sigmas.len() == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_has_the_moments_of_a_standard_normal() {
        let moment = |power| (0..100_000).map(|index| f64::from(normal(7, index)).powi(power)).sum::<f64>() / 1e5;
        for (power, wanted, spread) in [(1, 0.0, 1.0), (2, 1.0, 2.0), (4, 3.0, 96.0f64)] {
            assert!((moment(power) - wanted).abs() < 4.0 * (spread / 1e5).sqrt(), "{power}: {}", moment(power));
        }
    }
}
