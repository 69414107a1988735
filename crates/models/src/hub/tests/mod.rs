//! Downloads, from a stand-in for the hub on loopback.

mod choice;
mod network;

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use super::{Conversion, HubOptions, Settings, Usage, Wanted, from_hub, resolve};
use crate::files::folder::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::testing::Tiny;
use crate::tests::assert_mentions;

const REPO: &str = "maker/tiny";
const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
struct State {
    files: BTreeMap<String, Vec<u8>>,
    commit: &'static str,
    /// The answer to every request.
    failure: Option<u16>,
    /// The status and headers of the next answers, last first.
    interruptions: Vec<(u16, &'static str)>,
    /// Files are refused with this status, as a gated repository's are.
    gate: Option<u16>,
    /// So many more downloads of the weights have a wrong byte.
    corruptions: usize,
    /// Small files are redirected to this, followed by their commit and name.
    storage: &'static str,
    /// Files have ETags that are no hashes, as a mirror's may.
    has_opaque_etags: bool,
    /// The connection breaks after this many bytes of a body.
    cut: Option<usize>,
    /// The head of each request, in lower case.
    requests: Vec<String>,
}

struct Hub {
    url: String,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn start() -> Self {
        let (home, source) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        Tiny::default().write(source.path()).unwrap();
        let read = |name: &str| (name.to_string(), fs::read(source.path().join(name)).unwrap());
        let mut files = BTreeMap::from(["config.json", WEIGHTS].map(read));
        for name in ["tokenizer.json", "additional_chat_templates/tool_use.jinja", "consolidated.safetensors", "a.bin"]
        {
            files.insert(name.into(), name.into());
        }
        let state = Arc::new(Mutex::new(State { files, commit: "c1", storage: "/stored", ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let shared = state.clone();
        thread::spawn(move || listener.incoming().for_each(|stream| answer(&stream.unwrap(), &shared)));
        Self { url, home, state }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
    }

    /// With these GGUF files, and no other weights.
    fn of_gguf(names: &[&str]) -> Self {
        let hub = Self::start();
        hub.change(|state| {
            state.files.retain(|name, _| name == "config.json");
            state.files.extend((1..).zip(names).map(|(index, name)| (name.to_string(), gguf("llama", index))));
        });
        hub
    }

    fn get(&self, revision: &str, variables: &[(&str, &str)]) -> Result<PathBuf> {
        self.get_tagged(None, revision, variables)
    }

    fn get_tagged(&self, tag: Option<&str>, revision: &str, variables: &[(&str, &str)]) -> Result<PathBuf> {
        self.get_for(&Usage::default(), tag, revision, variables)
    }

    fn get_for(&self, usage: &Usage, tag: Option<&str>, revision: &str, variables: &[(&str, &str)]) -> Result<PathBuf> {
        let place = [("HF_ENDPOINT", &*self.url), ("HF_HOME", self.home.path().to_str().unwrap())];
        from_hub(
            REPO,
            Wanted::Model(tag, usage),
            revision,
            &settings(&HubOptions::default(), &[variables, &place].concat()),
        )
    }

    fn error(&self, variables: &[(&str, &str)]) -> String {
        format!("{:#}", self.get("main", variables).unwrap_err())
    }

    fn file(&self, name: &str) -> Vec<u8> {
        self.state.lock().unwrap().files[name].clone()
    }

    /// Puts a blob in the cache.
    fn leave(&self, blob: &str, content: &[u8]) {
        let blobs = self.home.path().join("hub/models--maker--tiny/blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(blob), content).unwrap();
    }

    #[track_caller]
    fn assert_gives(&self, name: &str) {
        assert!(fs::read(self.get("main", &[]).unwrap().join(name)).unwrap() == self.file(name), "{name} is wrong");
    }

    /// The requests since the last call that start with `start`.
    fn take(&self, start: &str) -> Vec<String> {
        self.state.lock().unwrap().requests.drain(..).filter(|request| request.starts_with(start)).collect()
    }
}

/// Like the hub, redirects a small file within the site, and the weights to another host.
fn answer(mut stream: &TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    state.lock().unwrap().requests.push(request.clone());
    // It is a proxy too, whose tunnels all lead to itself.
    if request.starts_with("connect") {
        stream.write_all(b"HTTP/1.1 200 X\r\n\r\n").unwrap();
        return answer(stream, state);
    }
    let state = &mut *state.lock().unwrap();
    let path = request.split(' ').nth(1).unwrap();
    let name = path.split_once(&format!("/{}/", state.commit)).map_or("", |(_, name)| name);
    let etag = |file: &[u8]| if state.has_opaque_etags { format!("e{}", file.len()) } else { hash(name, file) };
    let failure = state.interruptions.pop().or(state.failure.map(|status| (status, "")));
    let gate = state.gate.filter(|_| !name.is_empty()).map(|status| (status, "x-error-code: GatedRepo\r\n"));
    let (status, headers, body) = match (failure.or(gate), state.files.get(name)) {
        (Some((status, headers)), _) => (status, headers.into(), Vec::new()),
        (None, None) => {
            let siblings: Vec<_> = state.files.keys().map(|name| json!({"rfilename": name})).collect();
            (200, String::new(), json!({"sha": state.commit, "siblings": siblings}).to_string().into())
        }
        (None, Some(file)) if path.contains("/stored/") => {
            let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
            let (status, start) = range.map_or((200, 0), |start| (206, start.parse().unwrap()));
            let mut body = file[start..].to_vec();
            if name == WEIGHTS && state.corruptions > 0 {
                state.corruptions -= 1;
                body[1000] ^= 1;
            }
            (status, format!("etag: W/\"{}\"\r\n", etag(file)), body)
        }
        (None, Some(file)) if name == WEIGHTS => {
            let (port, len) = (stream.local_addr().unwrap().port(), file.len());
            let location = format!("location: http://localhost:{port}/stored/{}/{name}", state.commit);
            (302, format!("{location}\r\nx-linked-etag: \"{}\"\r\nx-linked-size: {len}\r\n", etag(file)), Vec::new())
        }
        (None, Some(_)) => (307, format!("location: {}/{}/{name}\r\n", state.storage, state.commit), Vec::new()),
    };
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    let sent = if request.starts_with("head") { 0 } else { body.len().min(state.cut.unwrap_or(usize::MAX)) };
    // A client that wants only a header hangs up early.
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
}

/// The hub's ETag: the weights are in large file storage, and the rest in git.
fn hash(name: &str, file: &[u8]) -> String {
    let in_git = [format!("blob {}\0", file.len()).as_bytes(), file].concat();
    let hash = if name == WEIGHTS { digest(&SHA256, file) } else { digest(&SHA1, &in_git) };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A header with no tensors. `padding` gives it an ETag of its own.
fn gguf(architecture: &str, padding: usize) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let key = |name: &str, kind: u8, value: &[u8]| [&text(name), &[kind, 0, 0, 0][..], value].concat();
    let sizes = ["block_count", "context_length", "embedding_length", "feed_forward_length", "attention.head_count"];
    let mut keys = Vec::from(sizes.map(|size| key(&format!("llama.{size}"), 0, &[2])));
    keys.extend([
        key("general.architecture", 8, &text(architecture)),
        key("llama.attention.key_length", 0, &[2]),
        key("llama.attention.layer_norm_rms_epsilon", 0, &[1]),
        key("tokenizer.ggml.tokens", 9, &[&[8, 0, 0, 0][..], &1u64.to_le_bytes(), &text("a")].concat()),
    ]);
    let counts = [0, keys.len() as u64].map(u64::to_le_bytes);
    [b"GGUF\x03\0\0\0", counts.as_flattened(), &keys.concat(), &vec![0; padding]].concat()
}

fn settings(options: &HubOptions, variables: &[(&str, &str)]) -> Settings {
    let settings = Settings::new(options, |name| Some(variables.iter().find(|pair| pair.0 == name)?.1.into()));
    Settings { first_pause: Duration::from_millis(1), ..settings.unwrap() }
}

/// With these files alone, each of which holds its name.
fn hub_of(names: &[&str]) -> Hub {
    let hub = Hub::start();
    hub.change(|state| state.files = names.iter().map(|name| (name.to_string(), name.as_bytes().into())).collect());
    hub
}

#[test]
fn the_needed_files_go_into_the_shared_layout_once() {
    let hub = Hub::start();
    let folder = hub.get("main", &[]).unwrap();
    let root = hub.home.path().join("hub/models--maker--tiny");
    assert_eq!(folder, root.join("snapshots/c1"));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), "c1");
    for (name, content) in &hub.state.lock().unwrap().files {
        let needed = !["consolidated.safetensors", "a.bin"].contains(&name.as_str());
        assert_eq!(fs::read(folder.join(name)).ok().as_ref(), needed.then_some(content), "{name}");
    }
    hub.take("");
    assert_eq!(hub.get("main", &[]).unwrap(), folder);
    assert_eq!(hub.take("").len(), 1);
}

#[test]
fn a_new_commit_reuses_unchanged_content() {
    let hub = Hub::start();
    hub.get("main", &[]).unwrap();
    hub.take("");
    hub.change(|state| state.commit = "c2");
    assert!(hub.get("refs/pr/1", &[]).unwrap().join(WEIGHTS).exists());
    let requests = hub.take("get");
    assert!(requests.len() == 1 && requests[0].contains("/revision/refs%2fpr%2f1 "), "{requests:?}");
    for (revision, commit) in [("main", "c1"), ("refs/pr/1", "c2"), ("c1", "c1")] {
        assert!(hub.get(revision, &[("HF_HUB_OFFLINE", "1")]).unwrap().ends_with(commit));
    }
}

#[test]
fn offline_mode_sends_nothing() {
    let hub = Hub::start();
    assert_mentions(&hub.error(&[("HF_HUB_OFFLINE", "True")]), &[REPO, "HF_HUB_OFFLINE"]);
    assert!(hub.take("").is_empty());
}

#[test]
fn the_cache_serves_when_the_hub_fails() {
    let hub = Hub::start();
    hub.change(|state| state.failure = Some(401));
    assert_mentions(&hub.error(&[]), &[REPO, "401", "HF_TOKEN"]);
    hub.change(|state| state.failure = None);
    let folder = hub.get("main", &[]).unwrap();
    hub.change(|state| state.failure = Some(503));
    assert_eq!(hub.get("main", &[]).unwrap(), folder);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    assert_eq!(hub.get("main", &[("HF_ENDPOINT", &url), ("HF_HUB_ETAG_TIMEOUT", "1")]).unwrap(), folder);
}

#[test]
fn the_sources_of_a_tokenizer_are_fetched_only_in_place_of_its_json() {
    let sources = ["tokenizer.model", "tekken.json", "vocab.json", "merges.txt", "added_tokens.json"];
    let hub = Hub::start();
    hub.change(|state| state.files.extend(sources.map(|name| (name.into(), name.into()))));
    let folder = hub.get("main", &[]).unwrap();
    assert!(!sources.iter().any(|name| folder.join(name).exists()));
    hub.change(|state| (state.commit, _) = ("c2", state.files.remove("tokenizer.json")));
    sources.into_iter().for_each(|name| hub.assert_gives(name));
}

#[test]
fn a_repository_with_an_adapter_beside_its_weights_is_refused_before_anything_is_fetched() {
    let hub = Hub::start();
    hub.change(|state| _ = state.files.insert(ADAPTER_CONFIG.into(), "{}".into()));
    assert_mentions(&hub.error(&[]), &[ADAPTER_CONFIG, "merge"]);
    assert_eq!(hub.take("").len(), 1);
}

#[test]
fn an_adapter_is_fetched_unless_it_cannot_be_applied_and_a_model_is_not_taken_for_one() {
    let as_adapter = |hub: &Hub| {
        let place = [("HF_ENDPOINT", &*hub.url), ("HF_HOME", hub.home.path().to_str().unwrap())];
        from_hub(REPO, Wanted::Adapter, "main", &settings(&HubOptions::default(), &place))
    };
    let with_config = |config: &str| {
        let hub = hub_of(&[ADAPTER_WEIGHTS, "tokenizer.json", "optimizer.pt"]);
        hub.change(|state| _ = state.files.insert(ADAPTER_CONFIG.into(), config.into()));
        hub
    };
    let hub = with_config(r#"{"peft_type": "LORA"}"#);
    let fetched = as_adapter(&hub).unwrap();
    assert_eq!(folder::list(&fetched).unwrap(), [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "tokenizer.json"]);
    assert_eq!(hub.get("main", &[("HF_HUB_OFFLINE", "1")]).unwrap(), fetched);
    hub.assert_gives("tokenizer.json");

    let dora = with_config(r#"{"peft_type": "LORA", "use_dora": true}"#);
    assert_mentions(&dora.error(&[]), &["use_dora"]);
    assert!(dora.take("").iter().all(|request| !request.contains(ADAPTER_WEIGHTS)));

    let model = Hub::start();
    assert_mentions(&format!("{:#}", as_adapter(&model).unwrap_err()), &["no adapter_config.json"]);
    assert_eq!(model.take("").len(), 1);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let hub = Hub::start();
    hub.change(|state| *state.files.get_mut("config.json").unwrap() = br#"{"model_type": "mpnet"}"#.into());
    assert_mentions(&hub.error(&[]), &[REPO, "mpnet"]);
    assert!(hub.take("").iter().all(|request| !request.contains(WEIGHTS)));
}

#[test]
fn a_draft_head_is_fetched_only_to_draft() {
    let hub = Hub::start();
    let config = br#"{"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}"#;
    hub.change(|state| *state.files.get_mut("config.json").unwrap() = config.into());
    let mut usage = Usage { conversion: Conversion::Generate, ..Usage::default() };
    assert_mentions(&format!("{:#}", hub.get_for(&usage, None, "main", &[]).unwrap_err()), &["DFlashDraftModel"]);
    usage.drafts = true;
    assert!(hub.get_for(&usage, None, "main", &[]).unwrap().join(WEIGHTS).exists());
}

#[test]
fn a_model_is_judged_as_it_will_be_read() {
    let hub = Hub::start();
    let unknown_module = br#"[{"path": "", "type": "sentence_transformers.models.CNN"}]"#;
    hub.change(|state| drop(state.files.insert("modules.json".into(), unknown_module.into())));
    assert_mentions(&hub.error(&[]), &["modules.json"]);
    let mut usage = Usage { conversion: Conversion::Generate, ..Usage::default() };
    hub.get_for(&usage, None, "main", &[]).unwrap();
    usage.overrides.0.insert("hidden_act".into(), "unheard_of".into());
    assert_mentions(&format!("{:#}", hub.get_for(&usage, None, "main", &[]).unwrap_err()), &["unheard_of"]);
}

#[test]
fn the_modules_that_a_repository_lists_are_fetched_and_no_others() {
    let module = |path, class| serde_json::json!({"path": path, "type": format!("sentence_transformers.{class}")});
    let modules = [module("", "Transformer"), module("pooling", "Pooling"), module("dense", "Dense")];
    let files = [
        ("modules.json", &*serde_json::to_string(&modules).unwrap()),
        ("pooling/config.json", "{}"),
        ("dense/config.json", r#"{"out_features": 8}"#),
        ("dense/model.safetensors", "dense"),
        ("onnx/config.json", "unused"),
    ]
    .map(|(name, text)| (name.to_owned(), text.into()));
    let hub = Hub::start();
    hub.change(|state| state.files.extend(files.clone()));
    let folder = hub.get("main", &[]).unwrap();
    assert_eq!(files.map(|(name, _)| folder.join(name).exists()), [true, true, true, true, false]);
}

#[test]
fn an_unsupported_scheme_in_modelopts_own_file_is_refused_before_the_weights_are_fetched() {
    let hub = Hub::start();
    let scheme = br#"{"quantization": {"quant_algo": "W4A8_AWQ"}}"#;
    hub.change(|state| _ = state.files.insert("hf_quant_config.json".into(), scheme.into()));
    assert_mentions(&hub.error(&[]), &["hf_quant_config.json", "W4A8_AWQ"]);
    assert!(hub.take("").iter().all(|request| !request.contains(WEIGHTS)));
}

#[test]
fn a_scale_that_the_index_lacks_is_named_before_the_weights_are_fetched() {
    for (codes, scales) in
        [("qweight", "scales"), ("weight_packed", "weight_scale"), ("up_proj_blocks", "up_proj_scales")]
    {
        let hub = Hub::start();
        let index = serde_json::json!({"weight_map": {format!("mlp.{codes}"): WEIGHTS}}).to_string();
        hub.change(|state| _ = state.files.insert(crate::files::folder::INDEX.into(), index.into()));
        assert_mentions(&hub.error(&[]), &[&format!("mlp.{scales} is missing")]);
        assert!(hub.take("").iter().all(|request| !request.ends_with(WEIGHTS)));
    }
}

#[test]
fn the_hub_cannot_name_a_place_outside_the_cache() {
    let hub = Hub::start();
    hub.change(|state| state.commit = "../up");
    assert_mentions(&hub.error(&[]), &["../up"]);
    assert!(!hub.home.path().join("hub").exists());
}

#[test]
fn the_most_specific_setting_chooses_the_cache() {
    let variables = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
    let options = HubOptions { token: Some("given".into()), ..HubOptions::default() };
    let caches = [0, 1, 2].map(|skipped| settings(&options, &variables[skipped..]).cache);
    assert_eq!(caches, ["/a", "/b/hub", "/c/huggingface/hub"].map(Path::new));
    let chosen =
        settings(&HubOptions { download_dir: Some("/d".into()), ..options }, &[variables[0], ("HF_TOKEN", "t")]);
    assert_eq!((chosen.cache, chosen.token), ("/d".into(), Some("given".into())));
}

#[test]
fn a_path_is_never_taken_for_a_hub_name() {
    let folder = TempDir::new().unwrap();
    let resolve = |path: &Path| resolve(path.to_str().unwrap(), &HubOptions::default(), &Usage::default());
    assert_eq!(resolve(folder.path()).unwrap(), folder.path());
    for missing in [&folder.path().join("gone"), Path::new("./gone"), Path::new("a/b/c"), Path::new("")] {
        assert_mentions(&resolve(missing).unwrap_err().to_string(), &["there is no folder"]);
    }
    assert_mentions(&resolve(Path::new("Cargo.toml")).unwrap_err().to_string(), &["is a file"]);
}
