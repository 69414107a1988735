//! What sentence-transformers saves beside a model: the modules that follow it, its prompts and its length limit.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokmill_program::{Activation, Reduction, TokenId};

use crate::files::{Json, json_list};

pub const MODULES_FILE: &str = "modules.json";
pub const MODEL_FILE: &str = "config_sentence_transformers.json";
/// The settings of the first module, under each name that they have had.
pub const TRANSFORMER_FILES: [&str; 4] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_camembert_config.json",
    "sentence_xlm-roberta_config.json",
];

/// Each mode's name, and the flag that older files have for it. Their results are joined in this order.
const POOLING_MODES: [(&str, &str, Reduction); 6] = [
    ("cls", "pooling_mode_cls_token", Reduction::First),
    ("max", "pooling_mode_max_tokens", Reduction::Max),
    ("mean", "pooling_mode_mean_tokens", Reduction::Mean),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Reduction::RootMean),
    ("weightedmean", "pooling_mode_weightedmean_tokens", Reduction::WeightedMean),
    ("lasttoken", "pooling_mode_lasttoken", Reduction::Last),
];

#[derive(Default)]
pub struct Modules {
    /// It scores pairs, and makes no embeddings.
    pub is_cross_encoder: bool,
    /// Empty if there is no `Pooling` module.
    pub reductions: Vec<Reduction>,
    /// A prompt's tokens are left out of the pooling.
    pub skips_prompt: bool,
    pub layers: Vec<Layer>,
    pub normalizes: bool,
    /// Of `LogitScore`: the token whose logit is the score, and then any whose logit is taken from that.
    pub score_tokens: Vec<TokenId>,
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// `truncate_dim`.
    pub dimensions: Option<usize>,
    /// The path of the class that a cross-encoder applies to its scores.
    pub activation: Option<String>,
    pub max_tokens: Option<usize>,
    pub lowercases: bool,
    /// If inputs go through the chat template: its variables.
    pub template_variables: Option<Map<String, Value>>,
}

/// A module that has weights, in a folder of its own.
pub struct Layer {
    pub folder: String,
    pub kind: LayerKind,
}

pub enum LayerKind {
    Dense { width: usize, bias: bool, activation: Option<Activation>, has_residual: bool },
    LayerNorm,
}

#[derive(Deserialize)]
struct Entry {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// The folders of a model's modules, relative to its own.
pub fn module_folders(folder: &Path) -> Result<Vec<String>> {
    Ok(entries(folder)?.into_iter().map(|entry| entry.path).filter(|path| !path.is_empty()).collect())
}

fn entries(folder: &Path) -> Result<Vec<Entry>> {
    let path = folder.join(MODULES_FILE);
    let entries: Vec<Entry> = if path.exists() { json_list(&path)? } else { Vec::new() };
    for Entry { path, .. } in &entries {
        ensure!(
            !path.contains(['/', '\\', ':']) && !path.starts_with('.'),
            "{MODULES_FILE} has the path {path:?}, but a module must lie in a folder directly inside the model's"
        );
    }
    Ok(entries)
}

impl Modules {
    /// `None` if the folder has no `modules.json`. Without that, sentence-transformers reads none of its other files.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        if !folder.join(MODULES_FILE).exists() {
            return Ok(None);
        }
        let entries = entries(folder)?;
        ensure!(
            entries.first().is_some_and(|first| first.path.is_empty() && first.name() == Some("Transformer")),
            "{MODULES_FILE} must start with a Transformer whose files are in the model's own folder; save the model \
             again with sentence-transformers, if it has one"
        );
        let mut modules = Self::default();
        for entry in &entries[1..] {
            let in_module = || format!("cannot use the module {} of {MODULES_FILE}", entry.path);
            modules.add(folder, entry).with_context(in_module)?;
        }
        modules.read_model_file(&optional(&folder.join(MODEL_FILE))?)?;
        let file = TRANSFORMER_FILES.iter().map(|name| folder.join(name)).find(|path| path.exists());
        modules.read_transformer_file(&file.as_deref().map(Json::read).transpose()?.unwrap_or_default())?;
        Ok(Some(modules))
    }

    fn add(&mut self, folder: &Path, entry: &Entry) -> Result<()> {
        let config = folder.join(&entry.path).join("config.json");
        let name = entry.name().unwrap_or_default();
        let is_pooled = !self.reductions.is_empty();
        ensure!(!self.normalizes && self.score_tokens.is_empty(), "no module may follow Normalize or LogitScore");
        let mut add_layer = |kind| self.layers.push(Layer { folder: entry.path.clone(), kind });
        match name {
            "Dropout" => {}
            "Pooling" if !is_pooled => {
                let json = Json::read(&config)?;
                self.reductions = reductions(&json)?;
                self.skips_prompt = json.get("include_prompt")? == Some(false);
            }
            "LogitScore" if !is_pooled => {
                let json = Json::read(&config)?;
                self.score_tokens.push(json.require("true_token_id")?);
                self.score_tokens.extend(json.get::<TokenId>("false_token_id")?);
            }
            "Dense" if is_pooled => add_layer(dense(&Json::read(&config)?)?),
            "LayerNorm" if is_pooled => add_layer(LayerKind::LayerNorm),
            "Normalize" if is_pooled => {
                if !entry.path.is_empty() {
                    optional(&config)?.expect("module_input_name", "sentence_embedding")?;
                }
                self.normalizes = true;
            }
            _ => bail!(
                "it is a {}, but what may follow the Transformer is a LogitScore, or a Pooling and then any of Dense, \
                 LayerNorm, Dropout and Normalize",
                entry.class
            ),
        }
        Ok(())
    }

    fn read_model_file(&mut self, json: &Json) -> Result<()> {
        self.is_cross_encoder = json.get::<String>("model_type")?.as_deref() == Some("CrossEncoder");
        if !self.is_cross_encoder {
            json.expect("model_type", "SentenceTransformer")?;
        }
        let prompts: BTreeMap<String, Option<String>> = json.get("prompts")?.unwrap_or_default();
        self.prompts = prompts.into_iter().map(|(name, text)| (name, text.unwrap_or_default())).collect();
        if let Some(name) = json.get::<String>("default_prompt_name")? {
            let unknown =
                || format!("{} is {name:?}, which is not among its prompts", json.name("default_prompt_name"));
            self.default_prompt = Some(self.prompts.get(&name).with_context(unknown)?.clone());
        }
        self.dimensions = json.optional_size("truncate_dim")?;
        self.activation = json.get("activation_fn")?;
        Ok(())
    }

    fn read_transformer_file(&mut self, json: &Json) -> Result<()> {
        let neutral = json!({
            "query_length": null, "document_length": null, "query_expansion": null, "tokenizer_name_or_path": null,
            "config_args": {}, "config_kwargs": {}, "tokenizer_args": {}, "processor_kwargs": {},
        });
        let unsupported = json.departures(&neutral);
        ensure!(unsupported.is_empty(), "{}, which is not supported", unsupported.join(", and "));
        self.max_tokens = json.optional_size("max_seq_length")?;
        self.lowercases = json.flag("do_lower_case")?;

        let processing = json.object("processing_kwargs")?.unwrap_or_default();
        for key in ["common", "text"] {
            processing.expect(key, json!({}))?;
        }
        let modalities = json.object("modality_config")?.unwrap_or_default();
        for modality in ["text", "message"] {
            let settings = modalities.object(modality)?.unwrap_or_default();
            let output: Option<String> = settings.get("method_output_name")?;
            ensure!(
                output.as_deref().is_none_or(|output| ["last_hidden_state", "logits"].contains(&output)),
                "{} must be last_hidden_state or logits",
                settings.name("method_output_name")
            );
        }
        if modalities.keys().any(|key| key == "message") {
            self.template_variables = Some(processing.get("chat_template")?.unwrap_or_default());
        }
        Ok(())
    }
}

impl Entry {
    /// That of its class, unless that is another library's.
    fn name(&self) -> Option<&str> {
        self.class.strip_prefix("sentence_transformers.")?.rsplit('.').next()
    }
}

fn optional(path: &Path) -> Result<Json> {
    if path.exists() { Json::read(path) } else { Ok(Json::default()) }
}

fn reductions(json: &Json) -> Result<Vec<Reduction>> {
    let names: Vec<String> = match json.get("pooling_mode")? {
        Some(Value::String(name)) => vec![name],
        Some(_) => json.require("pooling_mode")?,
        None => Vec::new(),
    };
    let named = |name: &String| {
        POOLING_MODES.iter().find(|mode| mode.0 == name).map(|mode| mode.2).with_context(|| {
            let known = POOLING_MODES.map(|mode| mode.0).join(", ");
            format!("{} has `{name}`, but the supported modes are {known}", json.name("pooling_mode"))
        })
    };
    let mut reductions = names.iter().map(named).collect::<Result<Vec<_>>>()?;
    for (_, flag, reduction) in POOLING_MODES {
        if names.is_empty() && json.flag(flag)? {
            reductions.push(reduction);
        }
    }
    Ok(if reductions.is_empty() { vec![Reduction::Mean] } else { reductions })
}

fn dense(json: &Json) -> Result<LayerKind> {
    json.expect("module_input_name", "sentence_embedding")?;
    let output: Option<String> = json.get("module_output_name")?;
    ensure!(
        output.as_deref().is_none_or(|output| ["sentence_embedding", "scores"].contains(&output)),
        "{} must be sentence_embedding or scores",
        json.name("module_output_name")
    );
    let class: Option<String> = json.get("activation_function")?;
    let activation = class.map_or(Ok(Some(Activation::Tanh)), |class| torch_activation(&class));
    Ok(LayerKind::Dense {
        width: json.size("out_features")?,
        bias: json.get("bias")?.unwrap_or(true),
        activation: activation.with_context(|| json.name("activation_function"))?,
        has_residual: json.flag("use_residual")?,
    })
}

/// By the path of its class. `None` is the identity.
pub fn torch_activation(class: &str) -> Result<Option<Activation>> {
    Ok(match class.strip_prefix("torch.").and_then(|path| path.rsplit('.').next()) {
        Some("Identity") => None,
        Some("GELU") => Some(Activation::Gelu),
        Some("Sigmoid") => Some(Activation::Sigmoid),
        Some("SiLU") => Some(Activation::Silu),
        Some("Tanh") => Some(Activation::Tanh),
        _ => bail!("it is {class}, but the supported ones are PyTorch's Identity, GELU, Sigmoid, SiLU and Tanh"),
    })
}
