//! Cuts a picture into the square patches that a vision encoder embeds.

use super::picture::Picture;

#[derive(Clone, Copy, Debug)]
pub struct Patcher {
    /// Of a patch, in pixels.
    pub side: usize,
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl Patcher {
    /// Normalised levels as `[patch][channel][y][x]`, so that a matmul with a convolution's weight embeds them.
    pub fn patches(&self, picture: &Picture) -> Vec<f32> {
        let patch = self.side;
        let normal = |channel: usize, level| ((level as f64 / 255.0) as f32 - self.mean[channel]) / self.std[channel];
        let tables = [0, 1, 2].map(|channel| std::array::from_fn::<_, 256, _>(|level| normal(channel, level)));
        let pixels = picture.rgb.as_chunks::<3>().0;
        let columns = picture.width / patch;
        let mut values = Vec::with_capacity(picture.rgb.len());
        for at in 0..picture.height / patch * columns {
            let corner = (at / columns * picture.width + at % columns) * patch;
            for (channel, table) in tables.iter().enumerate() {
                for row in pixels[corner..].chunks(picture.width).take(patch) {
                    values.extend(row[..patch].iter().map(|pixel| table[usize::from(pixel[channel])]));
                }
            }
        }
        values
    }
}
