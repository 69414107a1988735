//! Pooling models: embedders, rerankers and classifiers. They read a text once, and yield a vector for it.
//!
//! [`Pooling`] is what a folder's settings say, and `network` builds its program.

mod network;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};
use tokmill_program::{Reduction, TokenId};

pub use self::network::{Network, TokenRows};
use super::parts::loading;
use crate::config::ConfigOverrides;
use crate::config::classes::Classes;
use crate::config::modules::{MODULES_FILE, Modules};
use crate::families::{self, Architecture, EncoderFamily};
use crate::files::{Json, folder};

const CLASSIFIER: &str = "ForSequenceClassification";
/// The classes whose body may be pooled, by the end of their names. Their own heads are left unread.
const OTHER_HEADS: [&str; 4] = ["ForCausalLM", "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining"];

/// The prompt that Qwen3-Reranker's model card puts around a pair. It ends where "yes" or "no" would come.
const YES_OR_NO_TEMPLATE: &str = "\
    {%- set texts = namespace(system='Given a web search query, retrieve relevant passages that answer the query') -%}\
    {%- for message in messages -%}\
    {%- if message.role == 'system' %}{% set texts.system = message.content %}{% endif -%}\
    {%- if message.role == 'query' %}{% set texts.query = message.content %}{% endif -%}\
    {%- if message.role == 'document' %}{% set texts.document = message.content %}{% endif -%}\
    {%- endfor -%}\
    <|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided. \
    Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: {{ texts.system }}\n<Query>: {{ texts.query }}\n<Document>: {{ texts.document }}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}";

/// What a model is to be served as: vLLM's `--runner` and `--convert`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Conversion {
    /// What its files say.
    #[default]
    Auto,
    Generate,
    /// What its files say, but a text model embeds.
    Pool,
    Embed,
    /// A text model scores by its logits for "yes" and "no".
    Classify,
}

/// What a model's vectors mean.
#[derive(Clone, Debug)]
pub enum Output {
    /// With the width that they are cut to, unless a request says otherwise.
    Embedding {
        normalizes: bool,
        dimensions: Option<usize>,
    },
    Logits(Classes),
}

/// How texts become a model's tokens.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// By name. One goes before a text.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// A prompt's tokens are left out of the pooling.
    pub skips_prompt: bool,
    pub lowercases: bool,
    /// If every input goes through the chat template: its variables.
    pub template_variables: Option<Map<String, Value>>,
    /// For a pair, if the model's own chat template is not made for one.
    pub pair_template: Option<&'static str>,
    /// The limit that sentence-transformers would keep to, if the files state one.
    pub max_tokens: Option<usize>,
}

enum Body {
    Encoder(&'static EncoderFamily),
    Decoder(Box<Architecture>),
}

/// What follows the body.
enum Head {
    /// A pooling, and any layers of `modules`.
    Modules,
    /// The family's own.
    Classifier,
    /// A text model's logits for some tokens. With `subtracts` there are two, and the score is the first less the second.
    TokenLogits { tokens: Vec<Token>, subtracts: bool },
}

enum Token {
    Id(TokenId),
    Text(String),
}

/// A pooling model without its weights.
pub struct Pooling {
    pub inputs: Inputs,
    folder: PathBuf,
    config: Json,
    modules: Modules,
    body: Body,
    head: Head,
}

impl Pooling {
    /// Whether a folder with this config is to be served as one.
    pub(crate) fn is_in(folder: &Path, config: &Json, conversion: Conversion) -> bool {
        // Whoever loads the model reports a bad config.
        let name: String = config.get("model_type").ok().flatten().unwrap_or_default();
        let class = class_of(config).unwrap_or_default();
        match conversion {
            Conversion::Auto => {
                let has_no_text_head = class.ends_with(CLASSIFIER) || is_bare(&class);
                has_no_text_head || families::encoder(&name).is_some() || folder.join(MODULES_FILE).exists()
            }
            other => other != Conversion::Generate,
        }
    }

    /// Refuses whatever tokmill cannot run faithfully. It needs no weights, so it can precede their download.
    pub fn read(folder: &Path, overrides: &ConfigOverrides, conversion: Conversion) -> Result<Self> {
        loading(folder, Self::new(folder, overrides, conversion))
    }

    pub(crate) fn new(folder: &Path, overrides: &ConfigOverrides, conversion: Conversion) -> Result<Self> {
        ensure!(
            !folder.is_file(),
            "embedders, rerankers and classifiers load from safetensors, and not from GGUF files"
        );
        folder::refuse_adapters(&folder::list(folder)?)?;
        let mut config = Architecture::config_in(folder, overrides)?;
        let class = class_of(&config)?;
        let body = match families::encoder(&config.require::<String>("model_type")?) {
            Some(family) => {
                config = config.with_defaults(&(family.defaults)());
                Body::Encoder(family)
            }
            None => {
                let mut of_body = config.clone();
                of_body.set("architectures", ());
                Body::Decoder(Architecture::new(of_body)?.into())
            }
        };
        check_class(&config, &class)?;

        let saved = Modules::read(folder)?;
        let was_saved = saved.is_some();
        let mut modules = saved.unwrap_or_default();
        let head = head(&config, &class, &modules, conversion)?;
        if let (Head::TokenLogits { .. }, Body::Encoder(family)) = (&head, &body) {
            bail!("it has no classifier: a {} model that scores is a `...{CLASSIFIER}`", family.name);
        }
        if matches!(head, Head::Modules) && modules.reductions.is_empty() {
            ensure!(!was_saved || conversion == Conversion::Embed, "{MODULES_FILE} has no Pooling module");
            modules = Modules { normalizes: true, ..Modules::default() };
        }
        let asks_yes_or_no =
            matches!(head, Head::TokenLogits { subtracts: true, .. }) || config.flag("is_original_qwen3_reranker")?;
        let inputs = Inputs {
            prompts: modules.prompts.clone(),
            default_prompt: modules.default_prompt.clone(),
            skips_prompt: modules.skips_prompt,
            lowercases: modules.lowercases,
            template_variables: modules.template_variables.clone(),
            pair_template: asks_yes_or_no.then_some(YES_OR_NO_TEMPLATE),
            max_tokens: modules.max_tokens,
        };
        Ok(Self { inputs, folder: folder.into(), config, modules, body, head })
    }

    /// Whether its vectors are embeddings.
    pub fn embeds(&self) -> bool {
        matches!(self.head, Head::Modules) && !self.modules.is_cross_encoder
    }

    /// Without a `Pooling` module, it is the last token of a text that is read one way, and otherwise the mean.
    fn reductions(&self, attends_both_ways: bool) -> Vec<Reduction> {
        match &self.head {
            Head::Modules if !self.modules.reductions.is_empty() => self.modules.reductions.clone(),
            Head::Modules if attends_both_ways => vec![Reduction::Mean],
            _ => vec![Reduction::Last],
        }
    }
}

/// Empty if the config names none.
fn class_of(config: &Json) -> Result<String> {
    Ok(config.get::<Vec<String>>("architectures")?.into_iter().flatten().next().unwrap_or_default())
}

/// Such as `Qwen3Model`, which has no head.
fn is_bare(class: &str) -> bool {
    class.ends_with("Model") && !class.contains("For") && !class.contains("Head")
}

fn check_class(config: &Json, class: &str) -> Result<()> {
    ensure!(
        class.is_empty() || is_bare(class) || OTHER_HEADS.iter().chain([&CLASSIFIER]).any(|end| class.ends_with(end)),
        "{} is `{class}`, whose head is not supported; those of `...{CLASSIFIER}` and of sentence-transformers are",
        config.name("architectures")
    );
    let code = config.object("auto_map")?.unwrap_or_default();
    let own = code.keys().find(|key| ["AutoModel", "AutoModelForSequenceClassification"].contains(key));
    own.map_or(Ok(()), |key| {
        bail!("{} names code in the repository, which is never run; remove it if the model is plain", code.name(key))
    })
}

fn head(config: &Json, class: &str, modules: &Modules, conversion: Conversion) -> Result<Head> {
    let is_pooled = !modules.reductions.is_empty();
    if conversion == Conversion::Embed || is_pooled {
        ensure!(
            conversion != Conversion::Classify || modules.is_cross_encoder,
            "it is an embedder, by its {MODULES_FILE}, so it cannot classify; leave out --convert and --task"
        );
        return Ok(Head::Modules);
    }
    if !modules.score_tokens.is_empty() {
        let tokens = modules.score_tokens.iter().copied().map(Token::Id).collect();
        return Ok(Head::TokenLogits { tokens, subtracts: modules.score_tokens.len() == 2 });
    }
    // These two keys are vLLM's, for a text model that is served as a reranker.
    if let Some(mut texts) = config.get::<Vec<String>>("classifier_from_token")? {
        let subtracts = config.get::<String>("method")?.as_deref() != Some("no_post_processing");
        if subtracts {
            config.expect("method", "from_2_way_softmax")?;
            texts.reverse();
        }
        ensure!(
            if subtracts { texts.len() == 2 } else { !texts.is_empty() },
            r#"{} must list the token for no and that for yes, as ["no", "yes"] does"#,
            config.name("classifier_from_token")
        );
        return Ok(Head::TokenLogits { tokens: texts.into_iter().map(Token::Text).collect(), subtracts });
    }
    Ok(match conversion {
        _ if class.ends_with(CLASSIFIER) => Head::Classifier,
        Conversion::Classify => {
            Head::TokenLogits { tokens: ["yes", "no"].map(|text| Token::Text(text.into())).into(), subtracts: true }
        }
        _ => Head::Modules,
    })
}
