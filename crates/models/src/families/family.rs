//! What a family's file declares.

use anyhow::Result;
use tokmill_program::{Program, Rope, TokenId, Value, Weight};

use crate::config::{Config, TensorNames};
use crate::files::Json;
use crate::layers::{Builder, Emitter, MtpNames};
use crate::tensors::Tensors;

pub struct Family {
    /// The `model_type` in `config.json`.
    pub name: &'static str,
    /// An object of what transformers assumes in this family for the keys that a config leaves out. A key that other
    /// families refuse, such as `logits_scaling`, is allowed by being here.
    pub defaults: fn() -> serde_json::Value,
    /// Writes under the usual keys what this family's configs say in another way. It sees the defaults too.
    pub respell: fn(&mut Json) -> Result<()>,
    pub tensors: TensorNames,
    /// The token whose row a second table gives where a vector stands in for a token.
    pub placeholder: fn(&Config) -> Result<TokenId>,
    /// If its checkpoints may have an MTP layer. `build` then obeys [`Builder::mtp_shares`].
    pub mtp: Option<MtpNames>,
    /// Emits the whole forward pass, and returns the logits.
    pub build: fn(&Config, &mut Builder) -> Result<Value>,
}

impl Family {
    pub const fn new(
        name: &'static str,
        defaults: fn() -> serde_json::Value,
        build: fn(&Config, &mut Builder) -> Result<Value>,
    ) -> Self {
        Self {
            name,
            defaults,
            respell: |_| Ok(()),
            tensors: TensorNames::USUAL,
            placeholder: |_| Ok(0),
            mtp: None,
            build,
        }
    }
}

/// A family that only encodes text. Its functions get the config, and what the names of its body's tensors start with.
pub struct EncoderFamily {
    /// The `model_type` in `config.json`.
    pub name: &'static str,
    /// An object of what transformers assumes for the keys that a config leaves out.
    pub defaults: fn() -> serde_json::Value,
    /// What the body's names start with in a checkpoint that has a head too.
    pub root: &'static str,
    /// What the names of its heads start with, after any root. Those that are not asked for are left unread.
    pub heads: &'static [&'static str],
    /// Positions count on from this token's id, and do not count that token.
    pub padding: fn(&Json) -> Result<Option<TokenId>>,
    /// From the input of tokens to a vector for each.
    pub body: fn(&Json, &mut Emitter, &str, Value) -> Result<Value>,
    /// From those vectors to the logits of `...ForSequenceClassification`.
    pub classifier: fn(&Json, &mut Emitter, &str, Value) -> Result<Value>,
}

/// A model that holds a family's decoder beside other parts.
pub struct Multimodal {
    /// The `model_type` in `config.json`.
    pub name: &'static str,
    /// From the whole config to that of the decoder alone.
    pub text_config: fn(Json) -> Result<Json>,
    pub tensors: TensorNames,
    /// If it is served with pictures.
    pub vision: Option<VisionFamily>,
}

#[derive(Clone, Copy)]
pub struct VisionFamily {
    /// From the whole config and the image processor's.
    pub processing: fn(&Json, &Json) -> Result<Processing>,
    /// From the whole config.
    pub tower: fn(&Json, &Tensors) -> Result<Tower>,
}

/// How a picture becomes crops, and a crop patches and tokens.
#[derive(Clone, Debug)]
pub struct Processing {
    pub cropping: Cropping,
    /// The side of a patch in pixels, and that of a token in patches.
    pub patch: usize,
    pub merge: usize,
    pub mean: [f32; 3],
    pub std: [f32; 3],
    /// What a crop's vectors stand in for.
    pub token: TokenId,
    /// Without one, the chat template prints `token`, and whatever goes around it.
    pub frame: Option<Frame>,
}

/// What a processor writes around a crop's tokens.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// What the chat template prints for a picture. The frame and the crop's tokens replace it.
    pub marker: TokenId,
    pub open: TokenId,
    pub close: TokenId,
    /// The text before `open`, and after `close`.
    pub margin: &'static str,
}

#[derive(Clone, Debug)]
pub enum Cropping {
    /// Squares of `tile` pixels, and then the whole picture as one more. It is first scaled to any `longest_edge`.
    Tiles { tile: usize, longest_edge: Option<usize>, splits: bool },
    /// One crop, as near to the picture's own size as these allow.
    Whole { min_pixels: usize, max_pixels: usize },
    /// One square of `side` pixels, whatever the picture's shape.
    Stretched { side: usize },
    /// One crop of about the picture's shape, as large as `max_tokens` allow.
    Fitted { max_tokens: usize },
}

pub struct Tower {
    /// From a crop's patches, each as `[channel][y][x]`, to the vectors of its tokens: one part after another.
    pub program: Program,
    pub parts: usize,
    /// For crops of any size. The program then has two more inputs: each patch's position embedding, and its rope.
    pub positions: Option<PatchPositions>,
}

#[derive(Clone)]
pub struct PatchPositions {
    pub learned: LearnedPositions,
    /// The first half of a head's pairs turn by a patch's row, and the second by its column.
    pub rope: Rope,
}

#[derive(Clone)]
pub enum LearnedPositions {
    /// A square of embeddings, row after row, which is stretched over a crop.
    Stretched(Weight),
    /// A patch gets the sum of its row's embedding and its column's.
    Summed { rows: Weight, columns: Weight },
}

/// A `text_config`, with the keys that the whole model's config decides for it.
pub fn nested_text_config(whole: &Json, is_tied_by_default: bool) -> Result<Json> {
    let mut text = whole.require_object("text_config")?;
    text.set("tie_word_embeddings", whole.get("tie_word_embeddings")?.unwrap_or(is_tied_by_default));
    if let Some(scheme) = whole.get::<serde_json::Value>("quantization_config")? {
        text.set("quantization_config", scheme);
    }
    // These describe the text model that it was trained from.
    text.set("architectures", ());
    text.set("eos_token_id", whole.ids("eos_token_id")?);
    Ok(text)
}
