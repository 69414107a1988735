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

use crate::execution::{SinglePass, Stage};
use crate::memory_plan::{Allocation, Planner};
use crate::spec::ModelSpec;
use crate::threads::lock;

/// In one request.
pub const MAX_PICTURES: usize = 32;
/// Host memory for what the encoder made of recent pictures.
const CACHE_BYTES: usize = 512 << 20;
/// The tiles in one pass. On a CPU, more is no faster.
const CPU_BATCH: usize = 2;
const GPU_BATCH: usize = 17;

/// The requests that may have their embeddings, beyond those that the engine runs.
const REQUESTS_AHEAD: usize = 8;

const TILE_DELIMITER: &str = "<fake_token_around_image>";

pub struct VisionEncoder {
    stage: Stage<SinglePass>,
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
    encoded_requests: Arc<Semaphore>,
    /// The least recently used first.
    cache: Mutex<VecDeque<Arc<CacheEntry>>>,
}

struct CacheEntry {
    /// Of the file, and the request's salt.
    digest: blake3::Hash,
    /// The rows and columns of tiles, beside the one that has the whole picture.
    grid: [usize; 2],
    embeddings: OnceCell<Vec<Arc<Vec<f32>>>>,
}

impl CacheEntry {
    fn tiles(&self) -> usize {
        self.grid[0] * self.grid[1] + 1
    }
}

/// A picture that has been read, and perhaps encoded before.
pub struct PreparedPicture {
    entry: Arc<CacheEntry>,
    /// Empty if it has been.
    tiles: Vec<Picture>,
}

impl VisionEncoder {
    pub(crate) fn plan<'a>(
        spec: &ModelSpec<'a>,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation, &Engine) -> Result<Self> + use<'a>> {
        let tokmill_models::parts::Vision { program, patch, tile, longest_edge, splits, mean, std, token, tile_tokens } =
            tokmill_models::parts::vision(&spec.path)?;
        let batch = if spec.platform.uses_host_memory() { CPU_BATCH } else { GPU_BATCH };
        let grid = Grid { height: tile / patch, width: tile / patch };
        let tile_bytes = size_of::<f32>() * tile_tokens * program.width(program.output());
        let capacity = Extent::new(&program, vec![vec![grid]; batch]);
        let encoder = planner.encoder("picture encoder", spec.platform, program, capacity)?;
        Ok(move |allocation: &Allocation, engine: &Engine| {
            engine
                .tokenizer()
                .token_id(TILE_DELIMITER)
                .with_context(|| format!("the tokenizer has no token {TILE_DELIMITER}"))?;
            let marker = engine.tokenizer().decode(&[token], false);
            ensure!(!marker.is_empty(), "the tokenizer has no token {token}, the model's image_token_id");
            Ok(Self {
                stage: encoder.start(allocation)?,
                context: engine.info().max_model_len,
                batch,
                tiler: Tiler { longest_edge, tile, splits, mean, std },
                patch,
                token,
                marker,
                tile_tokens,
                tile_bytes,
                encoded_requests: Semaphore::new(engine.info().max_num_seqs + REQUESTS_AHEAD).into(),
                cache: Mutex::default(),
            })
        })
    }

    /// Decodes and scales a picture, unless the cache has it for this salt. It may take a while.
    pub fn open(&self, file: &[u8], salt: Option<&str>) -> Result<PreparedPicture> {
        let digest = blake3::keyed_hash(blake3::hash(format!("{salt:?}").as_bytes()).as_bytes(), file);
        if let Some(entry) = self.cached(digest, None).filter(|entry| entry.embeddings.initialized()) {
            return Ok(PreparedPicture { entry, tiles: Vec::new() });
        }
        let picture = Picture::decode(file)?;
        let Picture { width, height, .. } = picture;
        let new_entry = CacheEntry { digest, grid: self.tiler.grid(width, height), embeddings: OnceCell::new() };
        let tokens = new_entry.tiles() * self.tile_tokens;
        ensure!(
            tokens < self.context,
            "a picture of {width}x{height} takes {tokens} tokens, and the context has {}",
            self.context
        );
        let entry = self.cached(digest, Some(new_entry)).expect("there is an entry to insert");
        Ok(PreparedPicture { entry, tiles: self.tiler.tiles(&picture) })
    }

    /// The picture's entry, which becomes the most recently used. If there is none, `if_missing` is inserted.
    fn cached(&self, digest: blake3::Hash, if_missing: Option<CacheEntry>) -> Option<Arc<CacheEntry>> {
        let mut cache = lock(&self.cache);
        let known = cache.iter().rposition(|entry| entry.digest == digest).and_then(|index| cache.remove(index));
        let entry = known.or_else(|| if_missing.map(Arc::new))?;
        cache.push_back(entry.clone());
        while cache.iter().map(|entry| entry.tiles() * self.tile_bytes).sum::<usize>() > CACHE_BYTES {
            cache.pop_front();
        }
        Some(entry)
    }

    /// How many of the prompt's tokens a picture takes, at least.
    pub fn tokens(&self, picture: &PreparedPicture) -> usize {
        picture.entry.tiles() * self.tile_tokens
    }

    /// Replaces each marker that the chat template wrote with the tokens of that picture's tiles.
    pub fn expand(&self, prompt: &str, pictures: &[PreparedPicture]) -> Result<String, Error> {
        let marker = &self.marker;
        let count = prompt.matches(&self.marker).count();
        if count != pictures.len() {
            let message = format!("the chat template printed {marker} {count} times for {} pictures", pictures.len());
            return Err(Error::invalid("messages", message));
        }
        let tile = marker.repeat(self.tile_tokens);
        let mut pieces = prompt.split(marker);
        let mut expanded = String::from(pieces.next().unwrap_or_default());
        for (PreparedPicture { entry, .. }, after) in pictures.iter().zip(pieces) {
            let [rows, columns] = entry.grid;
            for row in 1..=rows {
                expanded.extend((1..=columns).map(|column| format!("{TILE_DELIMITER}<row_{row}_col_{column}>{tile}")));
                expanded += if row == rows { "\n\n" } else { "\n" };
            }
            expanded += &format!("{TILE_DELIMITER}<global-img>{tile}{TILE_DELIMITER}{after}");
        }
        Ok(expanded)
    }

    /// Gives a request the embeddings for the tokens of its expanded prompt.
    pub async fn embed(&self, request: &mut Request, pictures: &[PreparedPicture]) -> Result<(), Error> {
        let Request { prompt, embeddings, hold, .. } = request;
        let positions: Vec<_> = (0..prompt.len()).filter(|&at| prompt[at] == self.token).collect();
        if positions.len() != pictures.iter().map(|picture| self.tokens(picture)).sum::<usize>() {
            return Err(Error::invalid(
                "truncate_prompt_tokens",
                "truncating the prompt would cut a picture; send fewer",
            ));
        }
        *hold = Some(Arc::new(self.encoded_requests.clone().acquire_owned().await));
        let encoded = try_join_all(pictures.iter().map(|picture| self.encode(picture))).await?;
        let mut runs = positions.chunks(self.tile_tokens);
        for (picture, tiles) in pictures.iter().zip(encoded) {
            for (index, (values, run)) in tiles.iter().zip(&mut runs).enumerate() {
                let digest = blake3::keyed_hash(picture.entry.digest.as_bytes(), &index.to_le_bytes()).into();
                embeddings.push(Embedding { positions: run[0]..run[0] + run.len(), values: values.clone(), digest });
            }
        }
        Ok(())
    }

    /// Of the requests that want one picture at once, one encodes it.
    async fn encode<'a>(&self, picture: &'a PreparedPicture) -> Result<&'a Vec<Arc<Vec<f32>>>, Error> {
        let side = self.tiler.tile / self.patch;
        let tile = async |index: usize| {
            let patches =
                Tensor::new(Grid { height: side, width: side }, self.tiler.patches(&picture.tiles[index], self.patch));
            self.stage.encode(vec![patches]).await.map(Arc::new)
        };
        let all = || stream::iter(0..picture.tiles.len()).map(&tile).buffered(2 * self.batch).try_collect();
        picture.entry.embeddings.get_or_try_init(all).await
    }
}
