//! One picture on its way from noise to latents. Each pass of the denoiser gives a velocity, and Euler's method follows it.

use std::f64::consts::TAU;

use tokmill_models::parts::ZImage;
use tokmill_program::Grid;
use tokmill_runtime::Tensor;
use tokmill_runtime::sampler::noise_key;

use super::Model;
use crate::stage::Work;

const PATCH: usize = ZImage::PATCH;

pub struct Denoising {
    /// `[patch][y][x][channel]`.
    patches: Tensor,
    /// The inputs between the patches and the time: for the prompt, and with guidance for the negative one.
    conditions: Vec<[Tensor; 4]>,
    /// Of the noise: now, and after each step to come.
    levels: Vec<f32>,
    guidance: f32,
    time_scale: f32,
}

/// The frequencies of the rope's axes.
pub struct Axes(pub [Vec<f64>; 3]);

impl Axes {
    fn turns(&self, places: impl Iterator<Item = [usize; 3]>) -> Vec<f32> {
        let mut turns = Vec::new();
        for place in places {
            let angles =
                self.0.iter().zip(place).flat_map(|(axis, at)| axis.iter().map(move |each| (each * at as f64) as f32));
            turns.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
        turns
    }

    pub fn of_caption(&self, len: usize) -> Tensor {
        Tensor::new(Grid::line(len), self.turns((1..=len).map(|at| [at, 0, 0])))
    }

    /// A picture comes after its caption in the text. Its pads are at the origin.
    fn of_picture(&self, grid: Grid, pads: usize, caption: usize) -> Tensor {
        let patches = (0..grid.rows()).map(|at| [caption + 1, at / grid.width, at % grid.width]);
        Tensor::new(Grid::line(grid.rows() + pads), self.turns(patches.chain(vec![[0; 3]; pads])))
    }
}

/// The input that fills a sequence up.
pub fn padding(len: usize) -> Tensor {
    let pads = len.next_multiple_of(ZImage::MULTIPLE) - len;
    Tensor::new(Grid::line(pads), vec![1.0; pads])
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
            let (pads, len) = (padding(grid.rows()), caption.grid.rows());
            let own = model.axes.of_picture(grid, pads.grid.rows(), len);
            let both = Tensor::new(
                Grid::line(own.grid.rows() + len),
                [&own.values[..], &model.axes.of_caption(len).values].concat(),
            );
            [pads, own, caption, both]
        });
        let noise = (0..grid.rows() * PATCH * PATCH * model.channels).map(|index| normal(seed, index));
        Self {
            patches: Tensor::new(grid, noise.collect()),
            conditions: conditions.collect(),
            levels: model.schedule.levels(steps, grid.rows()),
            guidance,
            time_scale: model.time_scale,
        }
    }

    /// The VAE's input.
    pub(super) fn latents(self, model: &Model) -> Tensor {
        let across = self.patches.grid.width;
        let grid = Grid { height: PATCH * self.patches.grid.height, width: PATCH * across };
        let latent = |at: usize| {
            let (y, x) = (at / grid.width, at % grid.width);
            let stored = ((y / PATCH * across + x / PATCH) * PATCH + y % PATCH) * PATCH + x % PATCH;
            &self.patches.values[stored * model.channels..][..model.channels]
        };
        Tensor::new(grid, (0..grid.rows()).flat_map(latent).map(|value| value / model.scaling + model.shift).collect())
    }
}

impl Work for Denoising {
    fn items(&self) -> Vec<Vec<Tensor>> {
        let (time, half) = ((1.0 - self.levels[0]) * self.time_scale, ZImage::WAVES / 2);
        let angles = (0..half).map(|wave| time * 1e4f32.powf(-(wave as f32) / half as f32));
        let waves = Tensor::new(Grid::line(1), angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect());
        let item =
            |condition: &[Tensor; 4]| [&self.patches].into_iter().chain(condition).chain([&waves]).cloned().collect();
        self.conditions.iter().map(item).collect()
    }

    fn advance(&mut self, velocities: Vec<Vec<f32>>) -> bool {
        let step = self.levels.remove(0) - self.levels[0];
        let both = velocities[0].iter().zip(&velocities[velocities.len() - 1]);
        let moved = self
            .patches
            .values
            .iter()
            .zip(both)
            .map(|(x, (wanted, unwanted))| x + step * (wanted + self.guidance * (wanted - unwanted)));
        self.patches = Tensor::new(self.patches.grid, moved.collect());
        self.levels.len() == 1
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
