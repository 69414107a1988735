//! The statistics of engines and stages in Prometheus's text format, under vLLM's names.

use std::fmt::{Display, Write};

use tokmill_engine::{Engine, Histogram, PAGE_TOKENS, Weights};
use tokmill_frontend::{ModelConfig, unix_time};

use crate::state::{Server, Task};

pub fn render(server: &Server) -> String {
    let mut page = Page::default();
    let configs = [Task::Text, Task::Transcribe].into_iter().filter_map(|task| server.config_of(task));
    let pooling = server.pooling.iter().filter(|model| model.pooler().engine().is_some()).map(|model| model.config());
    for (config, engine) in configs.chain(pooling).zip(server.stages.engines()) {
        page.labels = format!(r#"model_name="{}""#, escape(config.name()));
        add_engine(&mut page, engine, config);
    }
    for stage in server.stages.stats() {
        page.labels = format!(r#"stage="{}""#, stage.name);
        let figures = [
            ("stage_running", "gauge", "Pieces of work in the pass that is running.", stage.running as u64),
            ("stage_open", "gauge", "Pieces of work that are running or waiting.", stage.open as u64),
            ("stage_passes_total", "counter", "Passes over a batch.", stage.passes),
            ("stage_items_total", "counter", "Items in all passes.", stage.items),
        ];
        for (name, kind, help, value) in figures {
            page.family(name, kind, help);
            page.sample(name, "", value);
        }
    }
    page.families.concat()
}

fn add_engine(page: &mut Page, engine: &Engine, config: &ModelConfig) {
    let (stats, status) = (engine.stats(), engine.status());

    let gauges = [
        ("num_requests_running", "Choices that hold a row.", stats.running as f64),
        ("num_requests_waiting", "Choices that are queued or preempted.", stats.waiting as f64),
        ("kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", stats.kv_usage),
        ("kv_leases", "Prompts whose pages are held for another worker.", stats.leases as f64),
    ];
    for (name, help, value) in gauges {
        page.family(name, "gauge", help);
        page.sample(name, "", value);
    }
    page.family("cache_config_info", "gauge", "The shape of the KV pool.");
    let pool = format!(r#",block_size="{PAGE_TOKENS}",num_gpu_blocks="{}""#, engine.info().pages);
    page.sample("cache_config_info", &pool, 1);

    page.family("engine_state", "gauge", "1 for the state that the engine is in.");
    for state in ["running", "paused", "asleep"] {
        page.sample("engine_state", &format!(r#",state="{state}""#), u8::from(state == status.name()));
    }
    page.family("engine_sleep_state", "gauge", "1 for how deeply it sleeps.");
    let is_lost = matches!(status.weights, Weights::Dropped | Weights::Blank);
    let depths = [
        ("awake", !status.is_asleep()),
        ("weights_offloaded", status.is_asleep() && !is_lost),
        ("discard_all", is_lost),
    ];
    for (depth, holds) in depths {
        page.sample("engine_sleep_state", &format!(r#",sleep_state="{depth}""#), u8::from(holds));
    }
    page.family("weight_version_info", "gauge", "The version of the weights.");
    page.sample("weight_version_info", &format!(r#",version="{}""#, escape(&status.weight_version)), 1);

    if let Some(adapters) = engine.adapters() {
        // Routers take the sample with the highest value for the newest.
        page.family("lora_requests_info", "gauge", "The adapters of running and waiting choices, at this Unix time.");
        let [running, waiting] = [&stats.adapters.running, &stats.adapters.waiting]
            .map(|names| escape(&names.iter().map(|name| &**name).collect::<Vec<_>>().join(",")));
        let slots = adapters.limits().slots;
        let labels =
            format!(r#",max_lora="{slots}",running_lora_adapters="{running}",waiting_lora_adapters="{waiting}""#);
        page.sample("lora_requests_info", &labels, unix_time());
    }

    let failures = config.peers.as_ref().map_or(0, |peers| peers.failures());
    let counters = [
        ("kv_pages_saved_total", "Pages copied to host memory.", stats.traffic.saved),
        ("kv_pages_loaded_total", "Pages copied from host memory.", stats.traffic.loaded),
        ("kv_pages_fetched_total", "Pages that came from another worker.", stats.traffic.fetched),
        ("kv_pages_lent_total", "Pages offered to another worker.", stats.traffic.lent),
        ("kv_transfer_failures_total", "Prompts computed here because their pages did not come.", failures),
        ("weight_updates_total", "Times that the weights were replaced.", status.updates),
        ("prompt_tokens_total", "Prompt tokens, cached ones included.", stats.prompt_tokens),
        ("generation_tokens_total", "Generated tokens.", stats.generation_tokens),
        ("prefix_cache_queries_total", "Tokens looked up in the prefix cache.", stats.prefix_queries),
        ("prefix_cache_hits_total", "Tokens found in the prefix cache.", stats.prefix_hits),
        ("num_preemptions_total", "Choices that gave up their pages to be recomputed.", stats.preemptions),
        ("spec_decode_num_drafts_total", "Times that a choice's drafts were checked.", stats.drafts),
        ("spec_decode_num_draft_tokens_total", "Draft tokens that were checked.", stats.draft_tokens),
        ("spec_decode_num_accepted_tokens_total", "Draft tokens that were accepted.", stats.accepted_tokens),
    ];
    for (name, help, value) in counters {
        page.family(name, "counter", help);
        page.sample(name, "", value);
    }
    page.family("request_success_total", "counter", "Finished choices, by reason.");
    let finished = [
        ("stop", stats.finished_stop),
        ("length", stats.finished_length),
        ("abort", stats.finished_abort),
        ("error", stats.finished_error),
    ];
    for (reason, count) in finished {
        page.sample("request_success_total", &format!(r#",finished_reason="{reason}""#), count);
    }

    page.histogram("time_to_first_token_seconds", "From arrival to the first token.", &stats.time_to_first_token);
    page.histogram("inter_token_latency_seconds", "From one token to the next.", &stats.inter_token_latency);
    page.histogram("e2e_request_latency_seconds", "From arrival to the last token.", &stats.e2e_latency);
    page.histogram("request_queue_time_seconds", "From arrival to the first step.", &stats.queue_time);
    page.histogram("request_prefill_time_seconds", "From the first step to the first token.", &stats.prefill_time);
    page.histogram("request_decode_time_seconds", "From the first token to the last.", &stats.decode_time);
    page.histogram("request_prompt_tokens", "The length of a prompt.", &stats.request_prompt_tokens);
    page.histogram("request_generation_tokens", "The length of a reply.", &stats.request_generation_tokens);
}

/// As a label's value.
fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

#[derive(Default)]
struct Page {
    /// The format wants each family's samples together, under one heading.
    families: Vec<String>,
    open: usize,
    /// Of the model or stage that is being added.
    labels: String,
}

impl Page {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let heading = format!("# HELP vllm:{name} {help}\n# TYPE vllm:{name} {kind}\n");
        self.open = self.families.iter().position(|family| family.starts_with(&heading)).unwrap_or_else(|| {
            self.families.push(heading);
            self.families.len() - 1
        });
    }

    /// Each of `labels` starts with a comma.
    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        writeln!(self.families[self.open], "vllm:{name}{{{}{labels}}} {value}", self.labels).ok();
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.family(name, "histogram", help);
        let mut below = 0;
        for (bound, count) in histogram.buckets() {
            below += count;
            let bound = if bound.is_finite() { format!("{bound:?}") } else { "+Inf".into() };
            self.sample(&format!("{name}_bucket"), &format!(r#",le="{bound}""#), below);
        }
        self.sample(&format!("{name}_sum"), "", histogram.sum);
        self.sample(&format!("{name}_count"), "", below);
    }
}
