//! From a pooling model's weights to its program.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_program::{Op, Program, Reduction, TokenId};

use super::{Body, Head, Output, Pooling, Token};
use crate::config::classes::Classes;
use crate::config::quantization;
use crate::families::{Architecture, EncoderFamily};
use crate::layers::pooling::{TOKEN_CHANNELS, as_encoder};
use crate::layers::{Builder, Emitter, Logits};
use crate::model::parts::loading;
use crate::model::{Checkpoint, Model};
use crate::tensors::Tensors;

/// Of PyTorch's `LayerNorm`, which is what sentence-transformers' module has.
const MODULE_EPS: f32 = 1e-5;

pub struct Network {
    /// An encoder with the inputs of [`TokenRows`], or a decoder whose logits are its vector for a text's last token.
    pub program: Program,
    /// The rest of such a decoder. An engine runs it, and so it has the prefix cache.
    checkpoint: Option<Checkpoint>,
    pub output: Output,
    /// The score is the program's first channel less its second.
    pub subtracts: bool,
    pub vocab: usize,
    /// The most tokens that it has positions for.
    pub context: usize,
    pub rows: TokenRows,
    /// A text is read at its last token that is not this one, as transformers reads a decoder's classifier.
    pub trailing_padding: Option<TokenId>,
}

/// Makes the two inputs of an encoder: a row for each token, and one for each vector.
#[derive(Clone, Copy, Default)]
pub struct TokenRows {
    /// See [`EncoderFamily::padding`].
    padding: Option<TokenId>,
}

impl TokenRows {
    /// `types` is as long as `ids`, or empty if they are all 0.
    pub fn of_tokens(self, ids: &[TokenId], types: &[u32]) -> Vec<f32> {
        let mut rows = Vec::with_capacity(TOKEN_CHANNELS * ids.len());
        let mut next = self.padding.map_or(0, |padding| padding + 1);
        for (index, &id) in ids.iter().enumerate() {
            let is_padding = self.padding == Some(id);
            rows.extend([id, types.get(index).copied().unwrap_or(0), if is_padding { id } else { next }]);
            next += u32::from(!is_padding);
        }
        rows.into_iter().map(|number| number as f32).collect()
    }

    pub fn of_ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<f32> {
        ranges.into_iter().flat_map(|range| [range.start as f32, range.end as f32]).collect()
    }
}

impl Network {
    /// What an engine needs to run it on up to `max_tokens`, unless it is an encoder.
    pub fn decoder(&self, max_tokens: usize) -> Option<Model> {
        Some(Model {
            checkpoint: self.checkpoint.clone()?,
            program: self.program.clone(),
            // An engine keeps a place for the token that it draws.
            context: max_tokens + 1,
            vocab: self.vocab,
            eos: Vec::new(),
            generation: Default::default(),
            takes_embeddings: false,
            placeholder: 0,
            is_pooled: true,
        })
    }
}

/// A program up to the layers of sentence-transformers.
struct Trunk {
    program: Program,
    vocab: usize,
    context: usize,
    rows: TokenRows,
    is_decoder: bool,
    trailing_padding: Option<TokenId>,
}

impl Pooling {
    /// Checks and maps its weights. `token_id` finds a token of the vocabulary by its text.
    pub fn load(self, token_id: impl Fn(&str) -> Option<TokenId>) -> Result<Network> {
        let folder = self.folder.clone();
        loading(&folder, self.network(&token_id))
    }

    fn network(self, token_id: &dyn Fn(&str) -> Option<TokenId>) -> Result<Network> {
        let tensors = Tensors::open(&self.folder, quantization::read(&self.config)?.as_ref())?;
        let Trunk { mut program, vocab, context, rows, is_decoder, trailing_padding } = match &self.body {
            Body::Encoder(family) => self.encoder_trunk(family, &tensors)?,
            Body::Decoder(architecture) => self.decoder_trunk(architecture, &tensors, token_id)?,
        };
        for layer in &self.modules.layers {
            let add = |program: Program| {
                let tensors = Tensors::open(&self.folder.join(&layer.folder), None)?;
                let mut b = Emitter::after(program, &tensors, MODULE_EPS);
                b.module(b.program.output(), &layer.kind)?;
                tensors.check(|_| false).map(|()| b.program)
            };
            program = add(program).with_context(|| format!("cannot use the module {}", layer.folder))?;
        }

        let subtracts = matches!(self.head, Head::TokenLogits { subtracts: true, .. });
        let width = program.width(program.output()) - usize::from(subtracts);
        let output = if self.embeds() {
            let dimensions = self.modules.dimensions.map(|dimensions| dimensions.min(width));
            Output::Embedding { normalizes: self.modules.normalizes, dimensions }
        } else {
            Output::Logits(Classes::new(&self.config, width, self.modules.activation.as_deref())?)
        };
        let checkpoint = match self.body {
            Body::Decoder(architecture) if is_decoder => {
                Some(Checkpoint::of_program(&self.folder, Arc::from(architecture), &program, tensors.files))
            }
            _ => None,
        };
        Ok(Network { program, checkpoint, output, subtracts, vocab, context, rows, trailing_padding })
    }

    fn encoder_trunk(&self, family: &EncoderFamily, tensors: &Tensors) -> Result<Trunk> {
        let config = &self.config;
        let root = if tensors.has_any(|name| name.starts_with(family.root)) { family.root } else { "" };
        let mut b = Emitter::new(tensors, 0.0);
        let tokens = b.push(Op::Input { width: TOKEN_CHANNELS });
        let x = (family.body)(config, &mut b, root, tokens)?;
        match self.head {
            Head::Classifier => (family.classifier)(config, &mut b, root, x)?,
            _ => b.pool(x, &self.reductions(true)),
        };
        let is_of_head = |name: &str| family.heads.iter().any(|head| name.trim_start_matches(root).starts_with(head));
        tensors.check(is_of_head)?;

        let padding = (family.padding)(config)?;
        let first_position = padding.map_or(0, |padding| padding as usize + 1);
        let context = config.size("max_position_embeddings")?.checked_sub(first_position).filter(|&count| count > 0);
        Ok(Trunk {
            program: b.program,
            vocab: config.size("vocab_size")?,
            context: context
                .with_context(|| format!("{} leaves no position for a token", config.name("pad_token_id")))?,
            rows: TokenRows { padding },
            is_decoder: false,
            trailing_padding: None,
        })
    }

    fn decoder_trunk(
        &self,
        Architecture { family, config, .. }: &Architecture,
        tensors: &Tensors,
        token_id: &dyn Fn(&str) -> Option<TokenId>,
    ) -> Result<Trunk> {
        let names = config.tensors;
        let mut b = Builder::new(config, tensors);
        // A model that was saved without a head lacks the outermost part of each name.
        let mut bare_roots = names.roots.iter().filter_map(|root| Some(root.split_once('.')?.1));
        b.root = bare_roots.find(|root| tensors.has(&format!("{root}{}.weight", names.norm))).unwrap_or(b.root);
        let id = |token: &Token| match token {
            Token::Id(id) => Ok(*id),
            Token::Text(text) => token_id(text)
                .with_context(|| format!("it is to score by the token {text:?}, which its tokenizer lacks")),
        };
        b.wanted_logits = match &self.head {
            Head::TokenLogits { tokens, .. } => Logits::Of(tokens.iter().map(id).collect::<Result<_>>()?),
            _ => Logits::None,
        };
        (family.build)(config, &mut b)?;
        let (attends_both_ways, hidden_states) = (b.attends_both_ways, b.hidden_states);
        let hidden_states = hidden_states.with_context(|| format!("a {} model cannot be pooled", family.name))?;
        let mut program = b.finish();
        if !matches!(self.head, Head::TokenLogits { .. }) {
            program.end_at(hidden_states);
        }

        let reductions = self.reductions(attends_both_ways);
        let is_decoder = !attends_both_ways && reductions == [Reduction::Last];
        let program = if is_decoder { program } else { as_encoder(&program, attends_both_ways)? };
        let mut b = Emitter::after(program, tensors, config.eps);
        if !is_decoder {
            b.pool(b.program.output(), &reductions);
        }
        let mut trailing_padding = None;
        if matches!(self.head, Head::Classifier) {
            b.linear(b.program.output(), "score", Classes::count(&self.config)?, b.has("score.bias"))?;
            let padding = config.json.get::<i64>("pad_token_id")?.and_then(|id| id.try_into().ok());
            trailing_padding = padding.filter(|_| is_decoder);
        }
        let is_unserved =
            |name: &str| names.is_outside_decoder(name) || names.is_outside_decoder(&format!("model.{name}"));
        tensors.check(|name| is_unserved(name) || names.heads.contains(&name) || name.starts_with("score."))?;
        let (vocab, context) = (config.vocab, config.context);
        Ok(Trunk { program: b.program, vocab, context, rows: TokenRows::default(), is_decoder, trailing_padding })
    }
}
