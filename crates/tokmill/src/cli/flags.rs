//! The flags of every command that loads a model. Their names are vLLM's.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{ArgAction, Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokmill_engine::{Policy, Precision};
use tokmill_frontend::SamplingOverrides;
use tokmill_models::{ConfigOverrides, HubOptions};
use tokmill_stages::{Conversion, Kind};

use super::lora::LoraFlags;
use super::parallel::ParallelFlags;
use super::sparse::SparseFlags;
use super::speculative::Speculative;
use crate::load::{Repository, Setup};

#[derive(Args)]
pub struct ModelFlags {
    /// A Hugging Face hub name, a folder, a GGUF file, or REPO:QUANT. A LoRA adapter brings its base model
    #[arg(value_name = "MODEL", required_unless_present = "model")]
    name: Option<String>,
    /// The same as MODEL
    #[arg(long, conflicts_with = "name")]
    model: Option<String>,
    /// What requests may call the model; replies use the first [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1.., action = ArgAction::Set)]
    served_model_name: Vec<String>,
    /// A hub name or a folder whose tokenizer and chat template replace the model's
    #[arg(long, value_name = "NAME")]
    tokenizer: Option<String>,
    /// Keys that replace those of config.json, such as {"rope_parameters": {"rope_type": "yarn", "factor": 4}}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    hf_overrides: Option<Map<String, Value>>,
    /// Whether the model generates, or pools as embedders and rerankers do [default: what its files say]
    #[arg(long, value_name = "RUNNER", default_value = "auto", hide_default_value = true)]
    runner: RunnerFlag,
    /// Make a text model embed, or score pairs by its logits for "yes" and "no"
    #[arg(long, alias = "task", value_name = "TASK", default_value = "auto", hide_default_value = true)]
    convert: ConvertFlag,

    /// A branch, tag or commit [default: main]
    #[arg(long, help_heading = "Download")]
    revision: Option<String>,
    /// The same for --tokenizer [default: main]
    #[arg(long, value_name = "REVISION", help_heading = "Download")]
    tokenizer_revision: Option<String>,
    /// The download cache [default: the Hugging Face cache]
    #[arg(long, value_name = "FOLDER", help_heading = "Download")]
    download_dir: Option<PathBuf>,
    /// In place of HF_TOKEN. Without a value it has no effect, as the stored token is used anyway
    #[arg(long, value_name = "TOKEN", help_heading = "Download")]
    hf_token: Option<Option<String>>,

    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    parallel: ParallelFlags,
    #[command(flatten)]
    sparse: SparseFlags,
    #[command(flatten)]
    lora: LoraFlags,
    #[command(flatten)]
    chat: ChatFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Engine")]
struct EngineFlags {
    /// cuda, wgpu, cpu, or another that `doctor` lists [default: the best that works]
    #[arg(long, alias = "device", value_name = "NAME")]
    platform: Option<String>,
    /// The most tokens in a prompt and its reply; 32k is 32,000 and 32K is 32,768
    #[arg(long, value_name = "N", default_value = "auto", value_parser = context, allow_negative_numbers = true)]
    max_model_len: Limit,
    /// The most choices that run at once [default: by device]
    #[arg(long, value_name = "N")]
    max_num_seqs: Option<usize>,
    /// The most tokens in one step [default: by device]
    #[arg(long, value_name = "N", value_parser = count)]
    max_num_batched_tokens: Option<usize>,
    /// The share of the device's memory for weights, scratch and KV [default: 0.9]
    #[arg(long, value_name = "SHARE")]
    gpu_memory_utilization: Option<f64>,
    /// Keep this much of the weights in host memory, experts first, in GiB
    #[arg(long, value_name = "GIB", default_value = "0", value_parser = gibibytes)]
    cpu_offload_gb: usize,
    /// Keep bf16 weights in about 12 bits on CUDA. No reply changes
    #[arg(long)]
    lossless_weights: bool,
    /// The size of the KV pool, in pages of 16 tokens [default: what the memory holds]
    #[arg(long, value_name = "N")]
    num_gpu_blocks_override: Option<usize>,
    /// Quantize the weights at load [default: as the checkpoint stores them]
    #[arg(long, short, value_name = "TYPE")]
    quantization: Option<Quantization>,
    /// The type of cached keys and values
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    kv_cache_dtype: KvType,
    /// Reuse the KV of prompts that start alike (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Compute every prompt from its start
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// Host memory for pages that leave the prefix cache, in GiB
    #[arg(long, value_name = "GIB", default_value = "0", value_parser = gibibytes)]
    kv_offloading_size: usize,
    /// Where drafts come from: {"method": "ngram"}, {"method": "mtp"} or {"model": NAME}; {"num_speculative_tokens": 0} makes none
    #[arg(long, value_name = "JSON", value_parser = Speculative::parse)]
    speculative_config: Option<Speculative>,
    /// The order in which waiting requests run
    #[arg(long, value_name = "POLICY", default_value = "fcfs")]
    scheduling_policy: Order,
    /// Makes the seeds of requests without one repeat from run to run
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Report logprobs from before or after temperature, penalties and truncation
    #[arg(long, value_name = "MODE", default_value = "raw_logprobs")]
    logprobs_mode: LogprobsMode,
    /// The most alternatives that a request may ask for in logprobs, up to 20; -1 is 20 too
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    max_logprobs: Option<i64>,
    /// Add the experts that each token went to, to every reply that does not ask otherwise
    #[arg(long)]
    enable_return_routed_experts: bool,
    /// Where unset sampling fields come from: the model's generation_config.json, or neutral values
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: GenerationConfig,
    /// Defaults that come before those, such as {"temperature": 0.6}. Its max_new_tokens is a limit for all requests
    #[arg(long, value_name = "JSON", value_parser = sampling_overrides)]
    override_generation_config: Option<GenerationOverrides>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(expecting = r#"a JSON object such as {"temperature": 0.6}"#)]
struct GenerationOverrides {
    #[serde(flatten)]
    sampling: SamplingOverrides,
    /// vLLM takes none of these either.
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Args)]
#[command(next_help_heading = "Chat")]
struct ChatFlags {
    /// A Jinja template or its file [default: the model's]
    #[arg(long, value_name = "TEMPLATE")]
    chat_template: Option<String>,
    /// Variables for the template, such as {"enable_thinking": false}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    default_chat_template_kwargs: Option<Map<String, Value>>,
    /// The format of tool calls [default: detected from the template]
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<String>,
    /// The format of reasoning [default: detected from the template]
    #[arg(long, value_name = "NAME")]
    reasoning_parser: Option<String>,
    /// The most pictures and sounds in a conversation, up to 32 of each: {"image": 4, "audio": 0}
    #[arg(long, value_name = "JSON", value_parser = media_limits)]
    limit_mm_per_prompt: Option<MediaLimits>,
    /// Changes to the image processor's settings, such as {"max_pixels": 1048576}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    mm_processor_kwargs: Option<Map<String, Value>>,
    /// Take no pictures or sounds in a conversation, and load no vision tower
    #[arg(long)]
    language_model_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct MediaLimits {
    images: Option<usize>,
    sounds: Option<usize>,
}

/// `None` leaves it to the engine.
#[derive(Clone)]
struct Limit(Option<usize>);

const STORED_SCHEMES: [&str; 12] = [
    "auto_awq",
    "auto_gptq",
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "gpt_oss_mxfp4",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "moe_wna16",
    "mxfp4",
];

#[derive(Clone, ValueEnum)]
enum Quantization {
    Fp8,
    /// On the CPU alone
    Int8,
    /// vLLM's names for what a quantised checkpoint gets anyway
    #[value(hide = true, name = "gguf", aliases = STORED_SCHEMES)]
    Stored,
}

#[derive(Clone, ValueEnum)]
enum RunnerFlag {
    Auto,
    Generate,
    Pooling,
}

/// It also takes the values of vLLM's earlier `--task`.
#[derive(Clone, ValueEnum)]
enum ConvertFlag {
    #[value(alias = "none")]
    Auto,
    #[value(alias = "embedding")]
    Embed,
    Classify,
    #[value(hide = true)]
    Generate,
    #[value(hide = true, alias = "reward")]
    Score,
}

#[derive(Clone, PartialEq, ValueEnum)]
enum KvType {
    #[value(aliases = ["bfloat16", "float16"])]
    Auto,
    #[value(alias = "fp8_e4m3")]
    Fp8,
}

#[derive(Clone, PartialEq, ValueEnum)]
enum Order {
    Fcfs,
    Priority,
}

#[derive(Clone, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum LogprobsMode {
    RawLogprobs,
    ProcessedLogprobs,
}

#[derive(Clone, PartialEq, ValueEnum)]
enum GenerationConfig {
    Auto,
    #[value(alias = "vllm")]
    Neutral,
}

impl ModelFlags {
    pub fn setup(self) -> Setup {
        let Self { engine: flags, chat, .. } = self;
        let (speculative, draft_model) = flags.speculative_config.unwrap_or_default().split();
        let defaults = tokmill_engine::Config::default();
        let engine = tokmill_engine::Config {
            hf_overrides: ConfigOverrides(self.hf_overrides.unwrap_or_default()),
            max_model_len: flags.max_model_len.0,
            max_num_seqs: flags.max_num_seqs,
            max_num_batched_tokens: flags.max_num_batched_tokens,
            pages: flags.num_gpu_blocks_override,
            memory_share: flags.gpu_memory_utilization.unwrap_or(defaults.memory_share),
            offloaded_weight_bytes: flags.cpu_offload_gb,
            lossless_weights: flags.lossless_weights,
            prefix_caching: !flags.no_enable_prefix_caching,
            policy: if flags.scheduling_policy == Order::Priority { Policy::Priority } else { Policy::Fcfs },
            seed: flags.seed,
            weights: match flags.quantization {
                None | Some(Quantization::Stored) => Precision::Auto,
                Some(Quantization::Fp8) => Precision::Fp8,
                Some(Quantization::Int8) => Precision::Int8,
            },
            kv: if flags.kv_cache_dtype == KvType::Fp8 { Precision::Fp8 } else { Precision::Auto },
            sparse: self.sparse.config(),
            speculative,
            offload_bytes: flags.kv_offloading_size,
            routed_experts: flags.enable_return_routed_experts,
            processed_logprobs: flags.logprobs_mode == LogprobsMode::ProcessedLogprobs,
            ..defaults
        };
        let media_limits = if chat.language_model_only {
            MediaLimits { images: Some(0), sounds: Some(0) }
        } else {
            chat.limit_mm_per_prompt.unwrap_or_default()
        };
        let overrides = flags.override_generation_config.unwrap_or_default();
        for key in overrides.others.keys() {
            tracing::warn!("{key:?} in --override-generation-config has no effect");
        }
        let served = tokmill_frontend::ModelConfig {
            routed_experts: flags.enable_return_routed_experts,
            max_logprobs: flags.max_logprobs.and_then(|limit| limit.try_into().ok()),
            max_images: media_limits.images,
            max_sounds: media_limits.sounds,
            sampling_overrides: overrides.sampling,
            names: self.served_model_name,
            chat_template: chat.chat_template,
            chat_template_kwargs: chat.default_chat_template_kwargs.unwrap_or_default(),
            tool_call_parser: chat.tool_call_parser,
            reasoning_parser: chat.reasoning_parser,
            sampling: (flags.generation_config == GenerationConfig::Neutral).then(Default::default),
            ..tokmill_frontend::ModelConfig::new(&self.name.or(self.model).unwrap_or_default())
        };
        // As in vLLM, a revision alone is of the model's own repository.
        let tokenizer = self.tokenizer.or_else(|| self.tokenizer_revision.as_ref().map(|_| served.model.clone()));
        let tokenizer = tokenizer.map(|name| Repository { name, revision: self.tokenizer_revision });
        let hub =
            HubOptions { revision: self.revision, download_dir: self.download_dir, token: self.hf_token.flatten() };
        let platform = flags.platform.filter(|name| name != "auto");
        let processor_overrides = chat.mm_processor_kwargs.unwrap_or_default();
        let conversion = match (self.convert, self.runner) {
            (ConvertFlag::Embed, _) => Conversion::Embed,
            (ConvertFlag::Classify, _) => Conversion::Classify,
            (ConvertFlag::Score, _) | (_, RunnerFlag::Pooling) => Conversion::Pool,
            (ConvertFlag::Generate, _) | (_, RunnerFlag::Generate) => Conversion::Generate,
            (ConvertFlag::Auto, RunnerFlag::Auto) => Conversion::Auto,
        };
        let lora = self.lora.setup();
        let parallel = self.parallel.setup();
        Setup { platform, parallel, hub, tokenizer, draft_model, lora, conversion, processor_overrides, engine, served }
    }
}

/// Whether one of these flags, by its name, has any effect on a model of this kind.
pub fn applies(flag: &str, kind: Kind) -> bool {
    match flag {
        "model" | "served-model-name" | "revision" | "download-dir" | "hf-token" => true,
        "runner" | "convert" => true,
        "tokenizer"
        | "tokenizer-revision"
        | "hf-overrides"
        | "max-model-len"
        | "chat-template"
        | "default-chat-template-kwargs"
        | "enable-prefix-caching"
        | "no-enable-prefix-caching"
        | "cpu-offload-gb"
        | "kv-offloading-size"
        | "scheduling-policy" => matches!(kind, Kind::Text | Kind::Vision | Kind::Pooling),
        "platform" | "gpu-memory-utilization" => kind != Kind::Voice,
        "max-num-seqs"
        | "max-num-batched-tokens"
        | "num-gpu-blocks-override"
        | "quantization"
        | "kv-cache-dtype"
        | "seed" => !matches!(kind, Kind::Voice | Kind::ZImage),
        _ => matches!(kind, Kind::Text | Kind::Vision),
    }
}

fn context(text: &str) -> Result<Limit> {
    Ok(Limit(if ["auto", "-1"].contains(&text) { None } else { Some(count(text)?) }))
}

/// vLLM takes a count, or an object with the `count` beside sizes that only guide its memory profile. Its recipes also
/// write `image=4,audio=1`.
fn media_limits(text: &str) -> Result<MediaLimits> {
    let pair = |pair: &str| pair.split_once('=').and_then(|(kind, count)| Some((kind.into(), count.parse().ok()?)));
    let given: Option<Map<String, Value>> =
        serde_json::from_str(text).ok().or_else(|| text.split(',').map(pair).collect());
    let given = given.context(r#"give an object such as {"image": 4}"#)?;
    let mut limits = MediaLimits::default();
    for (kind, value) in given {
        let count = if value.is_object() { value["count"].clone() } else { value };
        let count = serde_json::from_value(count).with_context(|| format!("{kind} needs a count"))?;
        match kind.as_str() {
            "image" => limits.images = count,
            "audio" => limits.sounds = count,
            // No model here takes any.
            "video" => {}
            _ => bail!("{kind:?} is not one of image, audio and video"),
        }
    }
    Ok(limits)
}

fn sampling_overrides(text: &str) -> Result<GenerationOverrides> {
    let overrides: GenerationOverrides = serde_json::from_str(text)?;
    overrides.sampling.check()?;
    Ok(overrides)
}

fn gibibytes(text: &str) -> Result<usize> {
    let size = text.parse().ok().filter(|size| (0.0..=1e6).contains(size));
    size.map(|size: f64| (size * f64::from(1 << 30)).ceil() as usize).context("give a number of GiB, such as 32 or 0.5")
}

/// A lower-case suffix is decimal and an upper-case one binary, as in vLLM.
pub fn count(text: &str) -> Result<usize> {
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
    let scaled = |(suffix, unit): (char, f64)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit);
    let scaled = units.into_iter().find_map(scaled).filter(|count| count.is_finite() && *count >= 0.0);
    scaled.map(|count| count.round() as usize).or(text.parse().ok()).context("give a count such as 4096, 32k or 32K")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn setup(flags: &str) -> Setup {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            flags: ModelFlags,
        }
        Line::parse_from(["tokmill", "model"].into_iter().chain(flags.split_whitespace())).flags.setup()
    }

    #[test]
    fn counts_take_decimal_and_binary_suffixes() {
        let counts = ["4096", "32k", "32K", "25.6k", "1M"].map(|text| count(text).unwrap());
        assert_eq!(counts, [4096, 32_000, 32_768, 25_600, 1 << 20]);
        assert!(["", "k", "-1k", "1.5", "32x"].iter().all(|text| count(text).is_err()));
        assert_eq!(setup("--max-model-len -1").engine.max_model_len, None);
    }

    #[test]
    fn a_stored_schemes_name_and_a_bare_hf_token_change_nothing() {
        for scheme in ["auto_awq", "auto_gptq", "moe_wna16"] {
            let given = setup(&format!("--hf-token --quantization {scheme}"));
            assert_eq!((given.engine.weights, given.hub.token), (setup("").engine.weights, None));
        }
        assert_eq!(setup("--hf-token abc").hub.token.as_deref(), Some("abc"));
    }

    #[test]
    fn each_fp8_flag_sets_its_own_precision() {
        let precisions = |flags| [setup(flags).engine.weights, setup(flags).engine.kv];
        assert_eq!(precisions(""), [Precision::Auto; 2]);
        assert_eq!(precisions("--quantization fp8"), [Precision::Fp8, Precision::Auto]);
        assert_eq!(precisions("--quantization awq_marlin"), [Precision::Auto; 2]);
        assert_eq!(precisions("-q int8"), [Precision::Int8, Precision::Auto]);
        assert_eq!(precisions("--kv-cache-dtype fp8_e4m3"), [Precision::Auto, Precision::Fp8]);
    }

    #[test]
    fn vllms_limits_on_a_request_are_kept() {
        let served =
            setup(r#"--max-logprobs 0 --limit-mm-per-prompt {"image":{"count":2},"audio":0,"video":1}"#).served;
        assert_eq!([served.max_logprobs, served.max_images, served.max_sounds], [Some(0), Some(2), Some(0)]);
        assert_eq!(media_limits("image=4,audio=0").unwrap(), MediaLimits { images: Some(4), sounds: Some(0) });
        assert_eq!(setup("--max-logprobs -1").served.max_logprobs, None);
        assert!([r#"{"images":1}"#, r#"{"image":-1}"#, "2"].iter().all(|text| media_limits(text).is_err()));
    }

    #[test]
    fn the_last_prefix_caching_flag_wins() {
        assert!(setup("").engine.prefix_caching);
        assert!(setup("--no-enable-prefix-caching --enable-prefix-caching").engine.prefix_caching);
        assert!(!setup("--enable-prefix-caching --no-enable-prefix-caching").engine.prefix_caching);
    }
}
