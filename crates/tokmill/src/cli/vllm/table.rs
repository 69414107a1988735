//! The flags of vLLM 0.36, and a few of earlier releases, that have no counterpart here.

use Takes::{List, Only, OnlyKeys, Refused, RefusedSwitch, Switch, Value};

#[derive(Clone, Copy)]
pub enum Takes {
    /// No value. `--no-NAME` is accepted too.
    Switch,
    Value,
    /// One value or more.
    List,
    /// Any other value is refused.
    Only(&'static [&'static str]),
    /// A JSON object. Any other key that is set is refused.
    OnlyKeys(&'static [&'static str]),
    /// The flag is refused, with or without values.
    Refused,
    /// The flag is refused, and `--no-NAME` is accepted.
    RefusedSwitch,
}

/// Each flag's name, what it takes, and why it has no effect or is refused.
pub fn flags() -> impl Iterator<Item = (&'static str, Takes, &'static str)> {
    GROUPS.iter().flat_map(|&(takes, why, names)| names.split_whitespace().map(move |name| (name, takes, why)))
}

const PARALLEL: &str = "a model is spread in one way, by --tensor-parallel-size, --data-parallel-size and --nnodes";
const KERNELS: &str = "the platform chooses its own kernels and graphs";
const LOGS: &str = "--log-level decides what is logged, and never with a request's text";
const ADAPTERS: &str = "give the adapter in --lora-modules, and name it in requests";
const NO_PYTHON: &str = "no Python code is run";
const SCHEDULER: &str = "the scheduler has its own rules; see --max-num-seqs and --max-num-batched-tokens";
const KV_CACHE: &str =
    "the KV cache has pages of 16 tokens; --gpu-memory-utilization and --kv-offloading-size set its size";
const WEIGHTS: &str = "weights are loaded, kept and put to sleep in one way";
const MEDIA: &str = "pictures and sounds are prepared and cached in one way";
const ADAPTER_TUNING: &str = "all of an adapter's tensors are applied, in bf16";
const METRICS: &str = "a server's statistics go to /metrics, which has a fixed list";
const NOT_SERVED: &str = "it is for models or routes that are not served";
const PROXY: &str = "put a reverse proxy in front";

/// What the flags take, why, and their names.
#[rustfmt::skip]
const GROUPS: &[(Takes, &str, &str)] = &[
    (Switch, PARALLEL,
     "disable-custom-all-reduce dcp-q-replicate enable-hc-sp enable-batch-sharded-sampling
      enable-ep-weight-filter enable-dbo enable-shm-tensor-arena enable-elastic-ep
      disable-nccl-for-dp-synchronization enable-eplb ray-workers-use-nsight enable-fault-tolerance
      enable-nccl-comm-suspend aggregate-engine-logging enable-prefill-hold"),
    (Value, PARALLEL,
     "distributed-executor-backend
      cpu-distributed-timeout-seconds dcp-comm-backend dcp-kv-cache-interleave-size cp-kv-cache-interleave-size
      data-parallel-address data-parallel-rpc-port data-parallel-backend
      data-parallel-coordinator-startup-timeout-seconds data-parallel-supervisor-port dp-supervisor-probe-interval-s
      dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold all2all-backend all2all-timeout-seconds
      ubatch-size elastic-ep-max-dp-size dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule
      dp-sync-interval eplb-config expert-placement-strategy max-parallel-loading-workers fault-tolerance-config
      pp-microbatch-min-tokens prefill-hold-ttft-weight prefill-hold-max-wait mm-encoder-tp-mode"),
    (Switch, KERNELS,
     "enforce-eager disable-cascade-attn use-fp64-gumbel enable-flashinfer-autotune monokernel
      enable-mamba-cache-stochastic-rounding use-replayssm kv-sharing-fast-prefill allow-deprecated-quantization
      calculate-kv-scales"),
    (Value, KERNELS,
     "compilation-config optimization-level performance-mode attention-backend attention-config kernel-config
      ir-op-priority max-cudagraph-capture-size max-seq-len-to-capture moe-backend linear-backend
      sparse-indexer-topk-backend gdn-prefill-backend kda-prefill-backend kda-decode-backend mamba-backend
      mamba-ssu-algorithm mamba-prefill-backend mamba-cache-philox-rounds mamba-cache-dtype mamba-ssm-cache-dtype
      replayssm-buffer-len engram-config additional-config model-impl mm-encoder-attn-backend mm-encoder-attn-dtype
      mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path mm-encoder-fp8-scale-save-margin"),
    (List, KERNELS, "cudagraph-capture-sizes cuda-graph-sizes"),
    (Switch, KERNELS, "mm-encoder-fp8-scale-save-every-wrap"),
    (Switch, SCHEDULER,
     "async-scheduling enable-chunked-prefill long-prefill-token-threshold-adaptive disable-chunked-mm-input
      scheduler-reserve-full-isl"),
    (Value, SCHEDULER,
     "async-scheduling-depth max-num-scheduled-tokens max-num-active-seqs max-num-inflight-kv-loads
      max-async-kv-loads-per-step max-num-queued-reqs max-num-queued-tokens long-prefill-token-threshold
      max-num-partial-prefills max-long-partial-prefills watermark prefill-schedule-interval
      cache-aware-admission-window cache-aware-admission-threshold stream-interval num-scheduler-steps max-inflight"),
    (Switch, KV_CACHE,
     "enable-extensible-kv-cache disable-hybrid-kv-cache-manager swa-bounded-replay
      enable-mamba-shared-prefix-checkpoint"),
    (Value, KV_CACHE,
     "block-size swap-space kv-cache-memory-bytes kv-offloading-backend prefix-caching-hash-algo
      prefix-cache-retention-interval prefix-match-unit mamba-block-size mamba-cache-mode"),
    (Switch, WEIGHTS,
     "use-tqdm-on-load release-weight-page-cache shuffle-safetensors-files sleep-mode-offload-cudagraph
      enable-cumem-allocator"),
    (Value, WEIGHTS,
     "safetensors-load-strategy safetensors-prefetch-num-threads safetensors-prefetch-block-size
      model-loader-extra-config pt-load-map-location sleep-mode-backend offload-backend offload-num-in-group
      offload-prefetch-step model-share-config"),
    (List, WEIGHTS, "ignore-patterns sleep-preserve-parameter-names cpu-offload-params offload-params"),
    (Switch, MEDIA, "skip-mm-profiling interleave-mm-strings mm-device-do-normalize disable-mm-preprocessor-cache"),
    (Value, MEDIA,
     "mm-processor-cache-gb mm-processor-cache-type mm-hasher-algorithm mm-shm-cache-max-object-size-mb
      mm-shm-cache-buffer-name mm-tensor-ipc mm-processor-device mm-ipc-gpu-memory-gb encoder-cache-size"),
    (Value, "no model here takes video", "video-pruning-rate video-pruning-method"),
    (Switch, "run the server under numactl", "numa-bind"),
    (List, "run the server under numactl", "numa-bind-nodes numa-bind-cpus"),
    (Switch, ADAPTER_TUNING,
     "enable-tower-connector-lora fully-sharded-loras enable-lora-embedding-modules specialize-active-lora
      enable-mixed-moe-lora-format enable-moe-shared-loras"),
    (Value, ADAPTER_TUNING,
     "max-expert-lora-rank lora-split-k-reduction lora-dtype max-lora-cls-labels"),
    (List, ADAPTER_TUNING, "lora-target-modules"),
    (Switch, LOGS,
     "disable-log-requests enable-log-requests disable-uvicorn-access-log enable-log-outputs enable-log-deltas
      log-error-stack enable-logging-iteration-details jit-monitor-verbose"),
    (Value, LOGS,
     "uvicorn-log-level logging-config log-config-file max-log-len disable-access-log-for-endpoints jit-monitor-mode
      watchdog-config"),
    (Switch, METRICS,
     "disable-log-stats kv-cache-metrics cudagraph-metrics enable-layerwise-nvtx-tracing enable-mfu-metrics
      enable-per-request-metrics enable-metrics"),
    (Value, METRICS,
     "show-hidden-metrics-for-version kv-cache-metrics-sample custom-histogram-buckets
      per-request-spec-decode-metrics"),
    (Value, "no traces are sent", "otlp-traces-endpoint"),
    (List, "no traces are sent", "collect-detailed-traces"),
    (Value, "one process serves all connections, with fixed limits",
     "api-server-count renderer-num-workers h11-max-incomplete-event-size h11-max-header-count
      endpoint-plugin-stop-timeout sse-keep-alive-interval max-tokenize-tokens"),
    (Switch, "one process serves all connections", "disable-frontend-multiprocessing"),
    (Switch, "it is always so",
     "enable-auto-tool-choice enable-reasoning enable-prompt-tokens-details enable-server-load-tracking"),
    (Switch, "there is no page of docs, only /openapi.json", "disable-fastapi-docs enable-offline-docs"),
    (Switch, "a reply's id is in its body", "enable-request-id-headers"),
    (Value, "replies have no fingerprint of the server's settings", "fingerprint-mode fingerprint-value"),
    (Switch, NO_PYTHON, "trust-remote-code fail-on-environ-validation"),
    (Value, NO_PYTHON, "code-revision"),
    (Switch, NOT_SERVED, "cohere-is-reasoning-model enable-flash-late-interaction"),
    (Value, NOT_SERVED, "cohere-format"),
    (Value, "a batch reads and writes local files, and listens on no port", "host port url output-tmp-dir"),
    (Only(&["1"]), PARALLEL,
     "pipeline-parallel-size data-parallel-size-local decode-context-parallel-size prefill-context-parallel-size"),
    (Only(&["0"]), PARALLEL, "data-parallel-rank data-parallel-start-rank"),
    (Only(&["auto", "bfloat16", "half", "float16"]), "each platform has its own fixed arithmetic", "dtype"),
    (Only(&["auto", "hf", "mistral", "safetensors", "gguf", "fastsafetensors", "runai_streamer", "instanttensor"]),
     "the format is told from the files", "load-format"),
    (Only(&["auto", "hf", "mistral", "slow"]), "the model's folder is read as transformers reads it",
     "tokenizer-mode config-format"),
    (Only(&["0"]), "use --cpu-offload-gb to keep weights in host memory", "offload-group-size"),
    (Only(&["auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer"]), "structured output always uses llguidance",
     "guided-decoding-backend"),
    (OnlyKeys(&["backend"]), "structured output always uses llguidance, with fixed options",
     "structured-outputs-config"),
    (OnlyKeys(&["video"]), "pictures and sounds are read as the checkpoint's processor says", "media-io-kwargs"),
    (Only(&["auto"]), "the chat template decides that",
     "chat-template-content-format anthropic-disabled-thinking-effort"),
    (Only(&["auto"]), "set `strict` on each tool of a request", "tool-strict-level"),
    (Only(&["assistant"]), "a reply's role is always assistant", "response-role"),
    (Only(&["auto"]), NO_PYTHON, "worker-cls"),
    (Only(&["[\"*\"]"]), "an allowed origin may use any method and header", "allowed-methods allowed-headers"),
    (Refused, ADAPTERS, "default-mm-loras"),
    (RefusedSwitch, PARALLEL,
     "headless data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb"),
    (Refused, PARALLEL, "headless-client-handshake-address"),
    (Refused, "choose the device with CUDA_VISIBLE_DEVICES", "device-ids"),
    (Refused, NO_PYTHON,
     "logits-processors io-processor-plugin reasoning-parser-plugin tool-parser-plugin middleware scheduler-cls
      worker-extension-cls model-class-overrides"),
    (Refused, "pooling is read from the sentence-transformers files in the model's folder; edit those",
     "pooler-config override-pooler-config"),
    (Refused, NOT_SERVED,
     "diffusion-config ec-events-config ec-transfer-config ec-manager-config
      mm-tensor-refs-config aux-output-config"),
    (RefusedSwitch, NOT_SERVED, "mm-encoder-only tokens-only enable-scale-out enable-tokenizer-info-endpoint"),
    (Refused, "use --hf-overrides", "hf-config-path"),
    (RefusedSwitch, "use --hf-overrides '{\"sliding_window\": null}'", "disable-sliding-window"),
    (Refused, "--quantization and --kv-cache-dtype apply to every layer", "quantization-config"),
    (Refused, "--quantization and --kv-cache-dtype apply to every layer", "kv-cache-dtype-skip-layers"),
    (RefusedSwitch, "a model needs its tokenizer; name one with --tokenizer", "skip-tokenizer-init"),
    (RefusedSwitch, "requests cannot bring or ask for that",
     "enable-prompt-embeds enable-mm-embeds enable-prompt-token-ids enable-trace-replay return-sampling-mask
      trust-request-chat-template trust-request-mm-kwargs"),
    (Refused, "local files are never read; send a data URL", "allowed-local-media-path"),
    (RefusedSwitch, "set the field of that name in each request", "return-tokens-as-token-ids"),
    (RefusedSwitch, "set stream_options.include_usage in each request", "enable-force-include-usage"),
    (RefusedSwitch, "leave the tools out of such a request", "exclude-tools-when-tool-choice-none"),
    (Refused, "set logit_bias in each request", "masked-token-ids"),
    (Refused, "the chat template and --reasoning-parser decide that", "reasoning-config reasoning-effort-map"),
    (Refused, "the client runs the tools", "tool-server"),
    (Refused, "text is not watermarked", "watermark-config"),
    (Refused, "use --profile-dir", "profiler-config"),
    (Refused, "new weights come from a folder, with --enable-sleep-mode", "weight-transfer-config"),
    (RefusedSwitch, "the process cannot be checkpointed", "checkpoint-prepare-on-startup"),
    (RefusedSwitch, "the server speaks HTTP alone", "grpc"),
    (Refused, "the server speaks HTTP alone", "grpc-port"),
    (Refused, PROXY, "uds root-path ssl-ciphers"),
    (RefusedSwitch, PROXY, "enable-ssl-refresh allow-credentials"),
];
