//! Loading an embedder, a reranker or a classifier, and asking it for vectors and scores.

use std::fmt;
use std::sync::Arc;

use tokmill_engine::memory::SHARED;
use tokmill_frontend::Prompt;
use tokmill_frontend::pooling::{PoolingFields, PoolingFrontend, PoolingInput, PoolingQuery, PoolingTask, Vectors};
use tokmill_program::interpreter::best_first;

use crate::{Error, ErrorKind, Options};

/// A loaded embedder, reranker or classifier. Clones share it, and calls from several threads share its batches.
///
/// ```no_run
/// use tokmill::{Options, PoolingModel, PoolingParams};
///
/// let model = PoolingModel::load("sentence-transformers/all-MiniLM-L6-v2", &Options::default())?;
/// let vectors = model.embed(&["A cat sleeps.", "Prices rose."], &PoolingParams::default())?;
/// assert_eq!(vectors[0].len(), 384);
/// # Ok::<(), tokmill::Error>(())
/// ```
#[derive(Clone)]
pub struct PoolingModel {
    frontend: Arc<PoolingFrontend>,
}

/// What a text model is to be used as, in [`Options::convert`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Convert {
    /// An embedder that is read at its last token.
    Embed,
    /// A reranker that scores by its logits for "yes" and "no", as Qwen3-Reranker does.
    Classify,
}

/// How a [`PoolingModel`] reads texts. A field that is unset has the model's own default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PoolingParams {
    /// Cut a text that is too long for the model, in place of refusing it.
    pub truncate: bool,
    /// One of the model's prompts, such as `query`.
    pub prompt_name: Option<String>,
    /// The text of a prompt, in place of any of the model's own.
    pub instruction: Option<String>,
    /// Keep this many of an embedding's first values, before it is normalised.
    pub dimensions: Option<usize>,
    /// Whether an embedding is normalised, or logits go through their sigmoid or softmax.
    pub use_activation: Option<bool>,
}

impl PoolingModel {
    /// Loads a folder, or a model from the Hugging Face hub. Of the options, those about generating have no effect.
    pub fn load(model: &str, options: &Options) -> Result<Self, Error> {
        let mut setup = options.setup(model);
        setup.engine.sleep_mode = false;
        setup.draft_model = None;
        let frontend = setup.load_pooling().map_err(|error| Error::new(ErrorKind::Load, error))?;
        Ok(Self { frontend: frontend.into() })
    }

    /// A classifier's labels, in the order of [`Self::classify`]. An embedder has none.
    pub fn labels(&self) -> &[String] {
        self.frontend.labels().unwrap_or_default()
    }

    /// The most tokens in a text or a pair, special tokens included.
    pub fn max_tokens(&self) -> usize {
        self.frontend.pooler().max_tokens
    }

    /// Each text's embedding.
    pub fn embed(&self, texts: &[impl AsRef<str>], params: &PoolingParams) -> Result<Vec<Vec<f32>>, Error> {
        Ok(self.run(prompts(texts), Some(PoolingTask::Embed), params)?.rows)
    }

    /// The same for token ids, which get no prompt and no special tokens.
    pub fn embed_tokens(&self, texts: &[impl AsRef<[u32]>], params: &PoolingParams) -> Result<Vec<Vec<f32>>, Error> {
        let input = PoolingInput::Prompts(texts.iter().map(|ids| Prompt::Tokens(ids.as_ref().into())).collect());
        Ok(self.run(input, Some(PoolingTask::Embed), params)?.rows)
    }

    /// Each text's probability for each of [`Self::labels`].
    pub fn classify(&self, texts: &[impl AsRef<str>], params: &PoolingParams) -> Result<Vec<Vec<f32>>, Error> {
        Ok(self.run(prompts(texts), Some(PoolingTask::Classify), params)?.rows)
    }

    /// An embedding, or the probabilities of the labels, for each token of a text. A model that is read at its last
    /// token refuses this.
    pub fn pool_each_token(&self, text: &str, params: &PoolingParams) -> Result<Vec<Vec<f32>>, Error> {
        let task = if self.labels().is_empty() { PoolingTask::TokenEmbed } else { PoolingTask::TokenClassify };
        let Vectors { rows, width, .. } = self.run(prompts(&[text]), Some(task), params)?;
        Ok(rows[0].chunks(width).map(Vec::from).collect())
    }

    /// How well each document suits the query: a reranker's score, or the cosine of an embedder's two vectors.
    pub fn score(&self, query: &str, documents: &[impl AsRef<str>], params: &PoolingParams) -> Result<Vec<f32>, Error> {
        let documents = documents.iter().map(|document| document.as_ref().into()).collect();
        Ok(self.run(PoolingInput::Pairs { queries: vec![query.into()], documents }, None, params)?.rows.concat())
    }

    /// Each document's index and [score](Self::score), the best first.
    pub fn rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        params: &PoolingParams,
    ) -> Result<Vec<(usize, f32)>, Error> {
        let scores = self.score(query, documents, params)?;
        Ok(best_first(&scores).into_iter().map(|index| (index, scores[index])).collect())
    }

    fn run(&self, input: PoolingInput, task: Option<PoolingTask>, params: &PoolingParams) -> Result<Vectors, Error> {
        let fields = PoolingFields {
            truncate_prompt_tokens: params.truncate.then_some(-1),
            prompt_name: params.prompt_name.clone(),
            instruction: params.instruction.clone(),
            dimensions: params.dimensions,
            use_activation: params.use_activation,
            ..PoolingFields::default()
        };
        // The memory is the calling program's own.
        let prepared = self.frontend.prepare(PoolingQuery { input, task, fields }, &SHARED.reservation(usize::MAX));
        let outcome = prepared.and_then(|prepared| pollster::block_on(self.frontend.run(prepared)));
        outcome.map(|outcome| outcome.vectors()).map_err(Error::from_engine)
    }
}

fn prompts(texts: &[impl AsRef<str>]) -> PoolingInput {
    PoolingInput::Prompts(texts.iter().map(|text| Prompt::Text(text.as_ref().into())).collect())
}

impl fmt::Debug for PoolingModel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("PoolingModel").field("model", &self.frontend.config().model).finish_non_exhaustive()
    }
}
