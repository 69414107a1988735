//! Downloads, from a stand-in for the hub on loopback.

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

use super::{HubOptions, Settings, from_hub, resolve};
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
        let place = [("HF_ENDPOINT", &*self.url), ("HF_HOME", self.home.path().to_str().unwrap())];
        from_hub(REPO, tag, revision, &settings(&HubOptions::default(), &[variables, &place].concat()))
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
fn a_broken_download_continues_where_it_stopped() {
    let hub = Hub::start();
    hub.change(|state| state.cut = Some(100_000));
    let weights = fs::read(hub.get("main", &[]).unwrap().join(WEIGHTS)).unwrap();
    assert!(weights == hub.state.lock().unwrap().files[WEIGHTS]);
    assert_eq!(hub.take("get /stored/c1/model.").len(), weights.len().div_ceil(100_000));
}

#[test]
fn what_an_earlier_run_left_is_kept_only_if_the_hash_of_the_whole_is_right() {
    for name in [WEIGHTS, "config.json"] {
        // The share of the file that is there, whether it is right, and the downloads that it then takes.
        for (share, is_right, downloads) in
            [(0.5, true, 1), (1.0, true, 0), (0.5, false, 2), (1.0, false, 1), (2.0, true, 1)]
        {
            let hub = Hub::start();
            let mut left = hub.file(name);
            left.resize((share * left.len() as f64) as usize, 0);
            left[7] ^= u8::from(!is_right);
            hub.leave(&format!("{}.incomplete", hash(name, &hub.file(name))), &left);
            hub.assert_gives(name);
            assert_eq!(hub.take(&format!("get /stored/c1/{name}")).len(), downloads, "{name} {share} {is_right}");
        }
    }
}

#[test]
fn a_blob_that_nothing_vouches_for_is_fetched_again() {
    let hub = Hub::start();
    hub.leave(&hash(WEIGHTS, &hub.file(WEIGHTS)), b"cut short");
    hub.assert_gives(WEIGHTS);

    let hub = Hub::start();
    hub.change(|state| state.has_opaque_etags = true);
    hub.leave(&format!("e{}.incomplete", hub.file(WEIGHTS).len()), b"wrong");
    hub.assert_gives(WEIGHTS);
}

#[test]
fn wrong_bytes_from_the_network_never_enter_the_cache() {
    let hub = Hub::start();
    hub.change(|state| state.corruptions = 3);
    assert_mentions(&hub.error(&[]), &[WEIGHTS, &hash(WEIGHTS, &hub.file(WEIGHTS)), "mirror or proxy"]);
    hub.assert_gives(WEIGHTS);
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks() {
    for asking in ["retry-after: 1\r\n", "ratelimit: \"api\";r=0;t=1\r\nretry-after: 0\r\n"] {
        let (hub, began) = (Hub::start(), Instant::now());
        let unrelated = "ratelimit: \"api\";r=7;t=9999\r\n";
        hub.change(|state| state.interruptions = vec![(503, ""), (429, unrelated), (429, asking)]);
        hub.assert_gives(WEIGHTS);
        assert!(began.elapsed() >= Duration::from_secs(1));
    }
}

#[test]
fn a_busy_hub_is_not_waited_for_without_end_or_beside_a_cached_copy() {
    let hub = Hub::start();
    hub.change(|state| state.interruptions = vec![(429, "retry-after: 86400\r\n")]);
    assert_mentions(&hub.error(&[]), &["429", "in 86400 s", "HF_TOKEN"]);
    hub.change(|state| state.interruptions = vec![(429, ""); 6]);
    assert_mentions(&hub.error(&[]), &["429", "later"]);
    hub.assert_gives(WEIGHTS);
    hub.take("");
    hub.change(|state| state.failure = Some(429));
    hub.assert_gives(WEIGHTS);
    assert_eq!(hub.take("").len(), 1);
}

#[test]
fn a_gated_model_says_how_to_get_access_and_its_cached_copy_serves() {
    let hub = Hub::start();
    let page = format!("{}/{REPO}", hub.url);
    hub.change(|state| state.gate = Some(401));
    assert_mentions(&hub.error(&[]), &["401", "gated", &page, "set HF_TOKEN"]);
    hub.change(|state| state.gate = Some(403));
    assert_mentions(&hub.error(&[("HF_TOKEN", "t")]), &["403", "gated", &page, "your token has no access"]);
    hub.change(|state| state.gate = None);
    let folder = hub.get("main", &[]).unwrap();
    hub.change(|state| (state.gate, state.commit) = (Some(401), "c2"));
    assert_eq!(hub.get("main", &[]).unwrap(), folder);
}

#[test]
fn every_form_of_redirect_is_followed_and_another_port_gets_no_token() {
    let other = Hub::start();
    let elsewhere = format!("{}/stored", other.url).leak();
    for storage in ["../stored", &elsewhere["http:".len()..], elsewhere] {
        let hub = Hub::start();
        hub.change(|state| (state.storage, _) = (storage, state.files.retain(|name, _| !name.contains('/'))));
        let folder = hub.get("main", &[("HF_TOKEN", "secret")]).unwrap();
        assert_eq!(fs::read(folder.join("config.json")).unwrap(), hub.file("config.json"));
        assert_eq!(
            hub.take("get /maker/tiny/resolve/stored/c1/config.json").len(),
            usize::from(storage == "../stored")
        );
    }
    let requests = other.take("");
    assert!(!requests.is_empty() && requests.iter().all(|request| !request.contains("secret")));
}

#[test]
fn requests_go_through_the_proxy_of_their_scheme() {
    let hub = Hub::start();
    hub.get("main", &[("HTTPS_PROXY", &hub.url)]).unwrap();
    assert!(hub.take("connect").is_empty());
    let hub = Hub::start();
    hub.get("main", &[("http_proxy", &hub.url), ("NO_PROXY", "localhost")]).unwrap();
    let tunnels = hub.take("connect");
    assert!(!tunnels.is_empty() && tunnels.iter().all(|request| request.starts_with("connect 127.0.0.1:")));
}

#[test]
fn the_proxy_variables_mean_what_they_do_to_huggingface_hub() {
    let proxy = |variables: &[(&str, &str)]| {
        let url = "https://cdn.hub.example/file".parse().unwrap();
        let proxy = settings(&HubOptions::default(), variables).proxies.of(&url);
        proxy.map(|proxy| proxy.map_or(String::new(), |proxy| proxy.host().into()))
    };
    let variables = [("https_proxy", "a:1"), ("HTTPS_PROXY", "http://b"), ("ALL_PROXY", "c"), ("HTTP_PROXY", "d")];
    assert_eq!([0, 1, 2, 3].map(|skipped| proxy(&variables[skipped..]).unwrap()), ["a", "b", "c", ""]);
    let is_direct = |entries| proxy(&[variables[0], ("no_proxy", entries)]).unwrap().is_empty();
    assert!(["*", "x, Hub.example", ".hub.example", "*.example", "cdn.hub.example:443"].into_iter().all(is_direct));
    assert!(!["", "x,", "ub.example", ".cdn.hub.example", "hub.example:80"].into_iter().any(is_direct));
    let refusal = proxy(&[("ALL_PROXY", "socks5://me:secret@a")]).unwrap_err().to_string();
    assert!(refusal.contains("ALL_PROXY must be an HTTP proxy") && !refusal.contains("secret"));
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
fn a_repository_with_an_adapter_is_refused_before_anything_is_fetched() {
    let merged = Hub::start();
    merged.change(|state| _ = state.files.insert("adapter_config.json".into(), "{}".into()));
    for hub in [merged, hub_of(&["adapter_config.json", "adapter_model.safetensors"])] {
        assert_mentions(&hub.error(&[]), &["adapter_config.json", "merge"]);
        assert_eq!(hub.take("").len(), 1);
    }
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let hub = Hub::start();
    fs::write(hub.home.path().join("token"), "secret\r\n").unwrap();
    hub.get("main", &[]).unwrap();
    let (cdn, site): (Vec<_>, Vec<_>) = hub.take("").into_iter().partition(|head| head.contains("host: localhost"));
    assert!(!cdn.is_empty() && cdn.iter().all(|request| !request.contains("secret")));
    assert!(site.iter().all(|request| request.lines().any(|line| line == "authorization: bearer secret")));
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let hub = Hub::start();
    hub.change(|state| *state.files.get_mut("config.json").unwrap() = br#"{"model_type": "bert"}"#.into());
    assert_mentions(&hub.error(&[]), &[REPO, "bert"]);
    assert!(hub.take("").iter().all(|request| !request.contains(WEIGHTS)));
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
    let resolve = |path: &Path| resolve(path.to_str().unwrap(), &HubOptions::default());
    assert_eq!(resolve(folder.path()).unwrap(), folder.path());
    for missing in [&folder.path().join("gone"), Path::new("./gone"), Path::new("a/b/c"), Path::new("")] {
        assert_mentions(&resolve(missing).unwrap_err().to_string(), &["there is no folder"]);
    }
    assert_mentions(&resolve(Path::new("Cargo.toml")).unwrap_err().to_string(), &["is a file"]);
}

const QUANTS: [&str; 10] = [
    "m-q4_k_m.gguf",
    "m-q4_k_m-00001-of-00009.gguf",
    "m-q4_k_s.gguf",
    "m.bf16.gguf",
    "mmproj-m-f16.gguf",
    "q8_0/m-q8_0-00001-of-00002.gguf",
    "q8_0/m-q8_0-00002-of-00002.gguf",
    "m-q6_k-00001-of-00002.gguf",
    "m-q4_0.gguf",
    "m-imat-q4_0.gguf",
];

#[test]
fn a_tag_chooses_one_gguf_model() {
    let hub = Hub::of_gguf(&QUANTS);
    let tags = [None, Some("Q4_K_M"), Some("BF16"), Some("Q8_0"), Some("m-Q4_0"), Some("m-q4_0.gguf")];
    for (tag, index) in tags.into_iter().zip([0, 0, 3, 5, 8, 8]) {
        assert!(hub.get_tagged(tag, "main", &[]).unwrap().ends_with(QUANTS[index]), "{tag:?}");
    }
    let folder = hub.home.path().join("hub/models--maker--tiny/snapshots/c1");
    let fetched: Vec<_> = (0..QUANTS.len()).filter(|&index| folder.join(QUANTS[index]).exists()).collect();
    assert_eq!(fetched, [0, 3, 5, 6, 8]);
}

#[test]
fn a_wrong_or_ambiguous_tag_lists_the_choices() {
    let error = |hub: &Hub, tag| format!("{:#}", hub.get_tagged(tag, "main", &[]).unwrap_err());
    let hub = Hub::of_gguf(&QUANTS);
    let all = "from m-imat-q4_0, m-q4_0, m-q4_k_m, m-q4_k_s, m-q6_k, m.bf16, q8_0/m-q8_0";
    for tag in ["Q4_K", "F16"] {
        assert_mentions(&error(&hub, Some(tag)), &[&format!("no file is `{tag}`"), all]);
    }
    assert!(error(&hub, Some("Q4_0")).ends_with("m-imat-q4_0, m-q4_0"));
    assert_mentions(&error(&hub, Some("Q6_K")), &["m-q6_k-00002-of-00002.gguf is missing"]);
    assert!(hub.take("").iter().all(|request| !request.contains(".gguf")));
    assert_mentions(&error(&Hub::of_gguf(&QUANTS[2..4]), None), &["add `:`", "m-q4_k_s, m.bf16"]);
    assert_mentions(&error(&Hub::start(), Some("Q8_0")), &["no GGUF files"]);
    assert_mentions(&error(&Hub::of_gguf(&["../m.gguf"]), None), &["not a plain name"]);
}

#[test]
fn without_a_tag_safetensors_win_and_then_the_only_gguf_model() {
    assert!(Hub::of_gguf(&QUANTS[3..5]).get("main", &[]).unwrap().ends_with(QUANTS[3]));
    let hub = Hub::start();
    hub.change(|state| _ = state.files.insert(QUANTS[0].into(), gguf("llama", 0)));
    assert!(hub.get_tagged(Some("Q4_K_M"), "main", &[]).unwrap().is_file());
    assert!(hub.get("main", &[]).unwrap().join(WEIGHTS).exists());
}

#[test]
fn the_cache_serves_the_gguf_files_that_it_has() {
    let (hub, offline) = (Hub::of_gguf(&QUANTS), [("HF_HUB_OFFLINE", "1")]);
    let path = hub.get_tagged(Some("Q8_0"), "main", &[]).unwrap();
    hub.change(|state| state.failure = Some(503));
    for variables in [&offline[..], &[]] {
        assert_eq!(hub.get_tagged(Some("Q8_0"), "main", variables).unwrap(), path);
        let error = hub.get_tagged(Some("BF16"), "main", variables).unwrap_err();
        assert_mentions(&error.to_string(), &["maker/tiny:BF16", "in the cache"]);
    }
}

#[test]
fn an_unsupported_gguf_file_is_refused_by_its_header() {
    let hub = Hub::of_gguf(&[]);
    hub.change(|state| _ = state.files.insert("m.gguf".into(), gguf("falcon", 1 << 20)));
    assert_mentions(&hub.error(&[]), &["m.gguf", "falcon"]);
    assert!(!hub.home.path().join("hub").exists());
}

#[test]
fn a_gguf_file_is_known_by_its_name_or_its_start() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let resolve = |name: &str| resolve(&format!("{}{name}", folder.path().display()), &HubOptions::default());
    for name in ["sha256-0a", "a:b-Q8_0.GGUF", "a-F16.gguf"] {
        fs::write(path(name), "GGUF").unwrap();
        assert_eq!(resolve(&format!("/{name}")).unwrap(), path(name));
    }
    assert_eq!(resolve(":q8_0").unwrap(), path("a:b-Q8_0.GGUF"));
    assert_mentions(&format!("{:#}", resolve("").unwrap_err()), &["a-F16, a:b-Q8_0"]);
    assert_mentions(&resolve("/gone.gguf").unwrap_err().to_string(), &["there is no file"]);
}

/// With these files alone, each of which holds its name.
fn hub_of(names: &[&str]) -> Hub {
    let hub = Hub::start();
    hub.change(|state| state.files = names.iter().map(|name| (name.to_string(), name.as_bytes().into())).collect());
    hub
}

#[test]
fn a_voice_comes_with_its_settings_and_no_other_voice() {
    let hub = hub_of(&["en/us/a/low/a-low.onnx", "en/us/a/low/a-low.onnx.json", "b.onnx", "b.onnx.json"]);
    let path = hub.get_tagged(Some("a-low"), "main", &[]).unwrap();
    assert!(
        path.with_extension("onnx.json").is_file() && !path.ancestors().any(|folder| folder.join("b.onnx").exists())
    );
    assert_eq!(hub.get_tagged(Some("a-low"), "main", &[("HF_HUB_OFFLINE", "1")]).unwrap(), path);
    assert_mentions(&hub.error(&[]), &["a-low", "name of a voice"]);
}

#[test]
fn a_diffusers_repository_brings_the_files_that_are_read_if_its_kind_is_known() {
    let names = [
        "vae/config.json",
        "vae/d.safetensors",
        "tokenizer/t.jinja",
        "vae/d.fp16.safetensors",
        "vae/d.bin",
        "assets/a.json",
    ];
    let hub = hub_of(&names);
    let set_kind = |kind: &str, commit| {
        let index = json!({"_class_name": kind}).to_string().into();
        hub.change(|state| (_, state.commit) = (state.files.insert("model_index.json".into(), index), commit));
    };
    set_kind("FluxPipeline", "c1");
    assert_mentions(&hub.error(&[]), &["FluxPipeline", "ZImagePipeline"]);
    assert!(hub.take("").iter().all(|request| !request.contains("vae/")));
    set_kind("ZImagePipeline", "c2");
    let folder = hub.get("main", &[]).unwrap();
    assert_eq!(names.map(|name| folder.join(name).exists()), [true, true, true, false, false, false]);
    assert_eq!(hub.get("main", &[("HF_HUB_OFFLINE", "1")]).unwrap(), folder);
}
