//! Pictures in: each is cut into tiles, and what the encoder makes of a tile stands in for a run of the prompt's tokens.
//!
//! A request opens its pictures, expands its prompt, checks its length, and only then has them encoded.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{OnceCell, Semaphore};
use tokmill_engine::{Engine, Error, Request, TokenId};
use tokmill_media::{Picture, Tiler};
use tokmill_program::{Extent, Grid};
use tokmill_runtime::{Embedding, Tensor};

use crate::plan::{Planner, Site};
use crate::stage::{Once, Stage};
use crate::{Member, lock};

/// In one request.
pub const MAX_PICTURES: usize = 32;
/// Host memory for what the encoder made of recent pictures.
const CACHE_BYTES: usize = 512 << 20;
/// The tiles in a pass on a CPU, where more is no faster, and on a GPU.
const BATCH: [usize; 2] = [2, 17];

/// The requests that may have their vectors, beyond those that the engine runs.
const AHEAD: usize = 8;

const AROUND: &str = "<fake_token_around_image>";

pub struct Vision {
    stage: Stage<Once>,
    batch: usize,
    tiler: Tiler,
    patch: usize,
    token: TokenId,
    /// How the template and the prompt write that token.
    marker: String,
    tile_tokens: usize,
    tile_bytes: usize,
    context: usize,
    /// Keeps the encoder from running far ahead of the engine.
    places: Arc<Semaphore>,
    /// The least recently used first.
    cache: Mutex<VecDeque<Arc<Sight>>>,
}

struct Sight {
    /// Of the file, and the request's salt.
    digest: blake3::Hash,
    /// The rows and columns of tiles, beside the one that has the whole picture.
    grid: [usize; 2],
    vectors: OnceCell<Vec<Arc<Vec<f32>>>>,
}

impl Sight {
    fn tiles(&self) -> usize {
        self.grid[0] * self.grid[1] + 1
    }
}

/// A picture that has been read, and perhaps encoded before.
pub struct Glimpse {
    sight: Arc<Sight>,
    /// Empty if it has been.
    tiles: Vec<Picture>,
}

impl Vision {
    pub(crate) fn plan<'a>(
        member: &Member<'a>,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Site, &Engine) -> Result<Self> + use<'a>> {
        let tokmill_models::parts::Vision { program, patch, tile, longest_edge, splits, mean, std, token, tile_tokens } =
            tokmill_models::parts::vision(&member.path)?;
        let (batch, grid) = (
            BATCH[usize::from(!member.platform.uses_host_memory())],
            Grid { height: tile / patch, width: tile / patch },
        );
        let (tile_bytes, largest) =
            (4 * tile_tokens * program.width(program.output()), Extent::new(&program, vec![vec![grid]; batch]));
        let encoder = planner.encoder("picture encoder", member.platform, program, largest)?;
        Ok(move |site: &Site, engine: &Engine| {
            engine.tokenizer().token_id(AROUND).with_context(|| format!("the tokenizer has no token {AROUND}"))?;
            let (marker, tiler) =
                (engine.tokenizer().decode(&[token], false), Tiler { longest_edge, tile, splits, mean, std });
            ensure!(!marker.is_empty(), "the tokenizer has no token {token}, the model's image_token_id");
            let (stage, context) = (encoder.start(site)?, engine.info().max_model_len);
            Ok(Self {
                stage,
                context,
                batch,
                tiler,
                patch,
                token,
                marker,
                tile_tokens,
                tile_bytes,
                places: Semaphore::new(engine.info().max_num_seqs + AHEAD).into(),
                cache: Mutex::default(),
            })
        })
    }

    /// Decodes and scales a picture, unless the cache has it for this salt. It may take a while.
    pub fn open(&self, file: &[u8], salt: Option<&str>) -> Result<Glimpse> {
        let digest = blake3::keyed_hash(blake3::hash(format!("{salt:?}").as_bytes()).as_bytes(), file);
        if let Some(sight) = self.recall(digest, None).filter(|sight| sight.vectors.initialized()) {
            return Ok(Glimpse { sight, tiles: Vec::new() });
        }
        let picture = Picture::decode(file)?;
        let (grid, Picture { width, height, .. }) = (self.tiler.grid(picture.width, picture.height), &picture);
        let tokens = (grid[0] * grid[1] + 1) * self.tile_tokens;
        ensure!(
            tokens < self.context,
            "a picture of {width}x{height} takes {tokens} tokens, and the context has {}",
            self.context
        );
        let sight = self.recall(digest, Some(grid)).expect("it has a grid");
        Ok(Glimpse { sight, tiles: self.tiler.tiles(&picture) })
    }

    /// With a grid, a picture that the cache lacks enters it.
    fn recall(&self, digest: blake3::Hash, grid: Option<[usize; 2]>) -> Option<Arc<Sight>> {
        let mut cache = lock(&self.cache);
        let known = cache.iter().rposition(|sight| sight.digest == digest).and_then(|place| cache.remove(place));
        let sight = known.or_else(|| Some(Arc::new(Sight { digest, grid: grid?, vectors: OnceCell::new() })))?;
        cache.push_back(sight.clone());
        while cache.iter().map(|sight| sight.tiles() * self.tile_bytes).sum::<usize>() > CACHE_BYTES {
            cache.pop_front();
        }
        Some(sight)
    }

    /// How many of the prompt's tokens a picture takes, at least.
    pub fn tokens(&self, picture: &Glimpse) -> usize {
        picture.sight.tiles() * self.tile_tokens
    }

    /// Replaces each marker that the chat template wrote with the tokens of that picture's tiles.
    pub fn expand(&self, prompt: &str, pictures: &[Glimpse]) -> Result<String, Error> {
        let (marker, count) = (&self.marker, prompt.matches(&self.marker).count());
        if count != pictures.len() {
            let message = format!(
                "the prompt has {marker} {count} times for {} pictures; take it out of the text",
                pictures.len()
            );
            return Err(Error::invalid("messages", message));
        }
        let (tile, mut pieces) = (marker.repeat(self.tile_tokens), prompt.split(marker));
        let mut expanded = String::from(pieces.next().unwrap_or_default());
        for (Glimpse { sight, .. }, after) in pictures.iter().zip(pieces) {
            let [rows, columns] = sight.grid;
            for row in 1..=rows {
                expanded.extend((1..=columns).map(|column| format!("{AROUND}<row_{row}_col_{column}>{tile}")));
                expanded += if row == rows { "\n\n" } else { "\n" };
            }
            expanded += &format!("{AROUND}<global-img>{tile}{AROUND}{after}");
        }
        Ok(expanded)
    }

    /// Gives a request the vectors for the tokens of its expanded prompt.
    pub async fn embed(&self, request: &mut Request, pictures: &[Glimpse]) -> Result<(), Error> {
        let Request { prompt, embeddings, hold, .. } = request;
        let positions: Vec<_> = (0..prompt.len()).filter(|&at| prompt[at] == self.token).collect();
        if positions.len() != pictures.iter().map(|picture| self.tokens(picture)).sum::<usize>() {
            return Err(Error::invalid(
                "truncate_prompt_tokens",
                "truncating the prompt would cut a picture; send fewer",
            ));
        }
        *hold = Some(Arc::new(self.places.clone().acquire_owned().await));
        let mut runs = positions.chunks(self.tile_tokens);
        for (picture, vectors) in
            pictures.iter().zip(try_join_all(pictures.iter().map(|picture| self.encode(picture))).await?)
        {
            for (index, (values, run)) in vectors.iter().zip(&mut runs).enumerate() {
                let digest = blake3::keyed_hash(picture.sight.digest.as_bytes(), &index.to_le_bytes()).into();
                embeddings.push(Embedding { positions: run[0]..run[0] + run.len(), values: values.clone(), digest });
            }
        }
        Ok(())
    }

    /// Of the requests that want one picture at once, one encodes it.
    async fn encode<'a>(&self, picture: &'a Glimpse) -> Result<&'a Vec<Arc<Vec<f32>>>, Error> {
        let side = self.tiler.tile / self.patch;
        let tile = async |index: usize| {
            let patches =
                Tensor::new(Grid { height: side, width: side }, self.tiler.patches(&picture.tiles[index], self.patch));
            self.stage.encode(vec![patches]).await.map(Arc::new)
        };
        let all = || stream::iter(0..picture.tiles.len()).map(&tile).buffered(2 * self.batch).try_collect();
        picture.sight.vectors.get_or_try_init(all).await
    }
}
