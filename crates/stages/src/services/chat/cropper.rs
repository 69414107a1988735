//! How a picture becomes the crops that a vision tower sees, and how a prompt writes those.

use anyhow::{Context, Result};
use tokmill_media::{Picture, Scaler, Scaling, Tiler};
use tokmill_models::parts::{Cropping, Processing};
use tokmill_program::Grid;
use tokmill_text::Tokenizer;

const TILE_DELIMITER: &str = "<fake_token_around_image>";

pub struct Cropper {
    method: Method,
    /// The side of a token, in pixels.
    pub token_side: usize,
}

enum Method {
    Tiles(Tiler),
    Whole(Scaler),
}

/// What a picture of some size becomes.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The rows and columns of crops, beside the one that has the whole picture.
    tiles: [usize; 2],
    /// The tokens of each crop.
    pub crop: Grid,
}

impl Layout {
    pub fn tokens(&self) -> usize {
        (self.tiles[0] * self.tiles[1] + 1) * self.crop.rows()
    }
}

impl Cropper {
    pub fn new(processing: &Processing) -> Self {
        let token_side = processing.patch * processing.merge;
        let whole = |scaling| Method::Whole(Scaler { step: token_side, scaling });
        let method = match processing.cropping {
            Cropping::Tiles { tile, longest_edge, splits } => Method::Tiles(Tiler { longest_edge, tile, splits }),
            Cropping::Whole { min_pixels, max_pixels } => whole(Scaling::Nearest { min_pixels, max_pixels }),
            Cropping::Stretched { side } => whole(Scaling::Stretched { side }),
            Cropping::Fitted { max_tokens } => whole(Scaling::Fitted { squares: max_tokens }),
        };
        Self { method, token_side }
    }

    /// Of one crop.
    pub fn most_tokens(&self) -> usize {
        match &self.method {
            Method::Tiles(tiler) => self.tokens_of([tiler.tile; 2]).rows(),
            Method::Whole(scaler) => scaler.most_squares(),
        }
    }

    /// The tokens of each crop in the largest batch. Tiles come `tiles` at a time. Whole pictures share the rows of the
    /// largest that fits the context, so only the first of them has any size.
    pub fn largest_batch(&self, tiles: usize, context: usize) -> Vec<Grid> {
        match &self.method {
            Method::Tiles(tiler) => vec![self.tokens_of([tiler.tile; 2]); tiles],
            Method::Whole(scaler) => {
                let mut batch = vec![Grid::line(1); tiles];
                batch[0] = Grid::line(scaler.most_squares().min(context));
                batch
            }
        }
    }

    fn tokens_of(&self, [width, height]: [usize; 2]) -> Grid {
        Grid { height: height / self.token_side, width: width / self.token_side }
    }

    pub fn layout(&self, [width, height]: [usize; 2]) -> Result<Layout> {
        Ok(match &self.method {
            Method::Tiles(tiler) => Layout { tiles: tiler.grid(width, height), crop: self.tokens_of([tiler.tile; 2]) },
            Method::Whole(scaler) => Layout { tiles: [0, 0], crop: self.tokens_of(scaler.size(width, height)?) },
        })
    }

    pub fn crops(&self, picture: &Picture) -> Result<Vec<Picture>> {
        Ok(match &self.method {
            Method::Tiles(tiler) => tiler.tiles(picture),
            Method::Whole(scaler) => vec![scaler.scale(picture)?],
        })
    }

    /// Refuses a tokenizer that cannot read what [`Self::write`] gives.
    pub fn check(&self, tokenizer: &Tokenizer) -> Result<()> {
        if let Method::Tiles(_) = self.method {
            tokenizer
                .token_id(TILE_DELIMITER)
                .with_context(|| format!("the tokenizer has no token {TILE_DELIMITER}"))?;
        }
        Ok(())
    }

    /// A picture's crops in a prompt. `token` is the one that a vector stands in for.
    pub fn write(&self, layout: &Layout, token: &str) -> String {
        let crop = token.repeat(layout.crop.rows());
        if let Method::Whole(_) = self.method {
            return crop;
        }
        let [rows, columns] = layout.tiles;
        let mut text = String::new();
        for row in 1..=rows {
            text.extend((1..=columns).map(|column| format!("{TILE_DELIMITER}<row_{row}_col_{column}>{crop}")));
            text += if row == rows { "\n\n" } else { "\n" };
        }
        text + &format!("{TILE_DELIMITER}<global-img>{crop}{TILE_DELIMITER}")
    }
}
