//! Seeded randomness, the same on every machine.

use std::ops::Range;

use tokmill_program::TokenId;
use tokmill_runtime::sampler::noise_key;

pub struct Random {
    seed: u64,
    draws: usize,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, draws: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.draws += 1;
        noise_key(self.seed, self.draws)
    }

    pub fn within(&mut self, range: Range<usize>) -> usize {
        range.start + self.bits() as usize % range.len()
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.within(0..odds) == 0
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * ((self.bits() >> 40) as f32 / (1 << 24) as f32)
    }

    /// Uniform around zero, with this root mean square.
    pub fn centred(&mut self, rms: f32) -> f32 {
        self.between(-rms, rms) * 3f32.sqrt()
    }

    pub fn choose<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.within(0..items.len())]
    }

    pub fn shuffled<T>(&mut self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut items: Vec<T> = items.into_iter().collect();
        for last in 1..items.len() {
            items.swap(last, self.within(0..last + 1));
        }
        items
    }

    pub fn tokens(&mut self, count: usize, below: TokenId) -> Vec<TokenId> {
        (0..count).map(|_| self.within(0..below as usize) as TokenId).collect()
    }
}
