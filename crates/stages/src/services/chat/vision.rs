//! Pictures in: each becomes crops, and what the tower makes of a crop stands in for a run of the prompt's tokens.
//!
//! A request opens its pictures, expands its prompt, checks its length, and only then has them encoded.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tokio::sync::{OnceCell, Semaphore};
use tokmill_engine::memory::Budget;
use tokmill_engine::{Engine, Error, Request, TokenId};
use tokmill_media::Picture;
use tokmill_models::parts::{Frame, Processing};
use tokmill_runtime::{Embedding, gib};
use tokmill_text::Tokenizer;

use super::cache::{Encoded, Entry};
use super::tower::Tower;

/// In one request.
pub const MAX_PICTURES: usize = 32;
/// Of host memory, for the embeddings of recent pictures.
const CACHE_BYTES: usize = 512 << 20;
/// The requests that may have their embeddings, beyond those that the engine runs.
const REQUESTS_AHEAD: usize = 8;

pub struct VisionEncoder {
    tower: Arc<Tower>,
    token: TokenId,
    spelling: Spelling,
    context: usize,
    embeddings: Budget,
    /// One for each request that has its embeddings. They keep the tower from running far ahead of the engine.
    places: Arc<Semaphore>,
}

/// How a prompt writes a picture.
struct Spelling {
    /// What the template prints for it.
    marker: String,
    /// The token that a vector stands in for.
    token: String,
    /// What goes around its crops.
    before: String,
    after: String,
}

impl Spelling {
    fn new(processing: &Processing, tokenizer: &Tokenizer) -> Result<Self> {
        let spell = |id: TokenId| {
            let text = tokenizer.decode(&[id], false);
            ensure!(!text.is_empty(), "the tokenizer has no token {id}, which config.json names for pictures");
            Ok(text)
        };
        let token = spell(processing.token)?;
        let Some(Frame { marker, open, close, margin }) = processing.frame else {
            return Ok(Self { marker: token.clone(), token, before: String::new(), after: String::new() });
        };
        Ok(Self {
            marker: spell(marker)?,
            token,
            before: margin.to_owned() + &spell(open)?,
            after: spell(close)? + margin,
        })
    }
}

/// A picture that has been read, and perhaps encoded before.
pub struct PreparedPicture {
    entry: Arc<Entry>,
    /// Empty if it has been.
    crops: Vec<Arc<Picture>>,
}

impl VisionEncoder {
    pub(super) fn new(tower: Arc<Tower>, engine: &Engine) -> Result<Self> {
        let processing = &tower.vision.processing;
        tower.cropper.check(engine.tokenizer())?;
        Ok(Self {
            token: processing.token,
            spelling: Spelling::new(processing, engine.tokenizer())?,
            context: engine.info().max_model_len,
            embeddings: Budget::for_embeddings(engine.info(), tower.token_bytes),
            places: Semaphore::new(engine.info().max_num_seqs + REQUESTS_AHEAD).into(),
            tower,
        })
    }

    /// The bytes that [`Self::open`] keeps of a picture of this width and height.
    pub fn pixel_bytes(&self, size: [usize; 2]) -> Result<usize> {
        let cropper = &self.tower.cropper;
        Ok(3 * cropper.layout(size)?.tokens() * cropper.token_side.pow(2))
    }

    /// Decodes and scales a picture, unless the cache has it for this salt. It may take a while.
    pub fn open(&self, file: &[u8], salt: Option<&str>) -> Result<PreparedPicture> {
        let Tower { cache, cropper, token_bytes, .. } = &*self.tower;
        let digest = blake3::keyed_hash(blake3::hash(format!("{salt:?}").as_bytes()).as_bytes(), file);
        if let Some(entry) = cache.get(digest).filter(|entry| entry.encoded.initialized()) {
            return Ok(PreparedPicture { entry, crops: Vec::new() });
        }
        let picture = Picture::decode(file)?;
        let Picture { width, height, .. } = picture;
        let layout = cropper.layout([width, height])?;
        let tokens = layout.tokens();
        ensure!(
            tokens < self.context,
            "a picture of {width}x{height} takes {tokens} tokens, and the context has {}",
            self.context
        );
        let new_entry = Entry { digest, layout, bytes: tokens * token_bytes, encoded: OnceCell::new() };
        let entry = cache.get_or_insert(new_entry, CACHE_BYTES.min(self.embeddings.most_bytes()));
        Ok(PreparedPicture { entry, crops: cropper.crops(&picture)?.into_iter().map(Arc::new).collect() })
    }

    /// How many of the prompt's tokens a picture takes, at least.
    pub fn tokens(&self, picture: &PreparedPicture) -> usize {
        picture.entry.layout.tokens()
    }

    /// Replaces each marker that the chat template wrote with the tokens of that picture's crops.
    pub fn expand(&self, prompt: &str, pictures: &[PreparedPicture]) -> Result<String, Error> {
        let Spelling { marker, token, before, after } = &self.spelling;
        let count = prompt.matches(marker).count();
        if count != pictures.len() {
            let message = format!("the prompt has {marker} {count} times for {} pictures", pictures.len());
            return Err(Error::invalid("messages", message));
        }
        if token != marker && prompt.contains(token) {
            return Err(Error::invalid("messages", format!("the prompt has {token} outside a picture; remove it")));
        }
        let mut pieces = prompt.split(marker);
        let mut expanded = String::from(pieces.next().unwrap_or_default());
        for (picture, text) in pictures.iter().zip(pieces) {
            expanded.extend([before, &self.tower.cropper.write(&picture.entry.layout, token), after, text]);
        }
        Ok(expanded)
    }

    /// Gives a request the embeddings for the tokens of its expanded prompt.
    pub async fn embed(&self, request: &mut Request, pictures: &[PreparedPicture]) -> Result<(), Error> {
        let Request { prompt, embeddings, hold, .. } = request;
        let positions: Vec<_> = (0..prompt.len()).filter(|&at| prompt[at] == self.token).collect();
        let lacks_its_end = !self.spelling.after.is_empty() && prompt.last() == Some(&self.token);
        if lacks_its_end || positions.len() != pictures.iter().map(|picture| self.tokens(picture)).sum::<usize>() {
            return Err(Error::invalid(
                "truncate_prompt_tokens",
                "truncating the prompt would cut a picture; send fewer",
            ));
        }
        let memory = self.embeddings.reservation(0);
        memory.grow_to(self.bytes(positions.len())?).await;
        *hold = Some(Arc::new((memory, self.places.clone().acquire_owned().await)));
        let encoded = try_join_all(pictures.iter().map(|picture| self.encode(picture))).await?;
        let weights_version = self.tower.weights_version().await;
        if encoded.iter().any(|encoded| encoded.weights_version != weights_version) {
            return Err(Error::Conflict(
                "the weights changed while the pictures were encoded; send the request again".into(),
            ));
        }

        let mut next = 0;
        for (PreparedPicture { entry, .. }, Encoded { crops, .. }) in pictures.iter().zip(encoded) {
            let grid = entry.layout.crop;
            for (index, values) in crops.iter().enumerate() {
                let which = [index, weights_version].map(usize::to_le_bytes);
                embeddings.push(Embedding {
                    positions: positions[next]..positions[next] + grid.rows(),
                    grid,
                    parts: self.tower.parts,
                    values: values.clone(),
                    digest: blake3::keyed_hash(entry.digest.as_bytes(), which.as_flattened()).into(),
                });
                next += grid.rows();
            }
        }
        Ok(())
    }

    /// What a request whose pictures have this many tokens takes of the budget.
    fn bytes(&self, tokens: usize) -> Result<usize, Error> {
        let most = self.embeddings.most_bytes() / self.tower.token_bytes;
        if tokens > most {
            let memory = gib(self.embeddings.most_bytes() as u64);
            let message =
                format!("the pictures take {tokens} tokens, and {most} fit in {memory}; send fewer or smaller ones");
            return Err(Error::invalid("messages", message));
        }
        Ok(tokens * self.tower.token_bytes)
    }

    /// Of the requests that want one picture at once, one encodes it.
    async fn encode<'a>(&self, picture: &'a PreparedPicture) -> Result<&'a Encoded, Error> {
        picture.entry.encoded.get_or_try_init(|| self.tower.encode(&picture.crops)).await
    }
}
