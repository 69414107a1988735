//! Which files of a repository are fetched: one GGUF model, one voice, or the parts of a pipeline.

use super::*;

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
    let resolve =
        |name: &str| resolve(&format!("{}{name}", folder.path().display()), &HubOptions::default(), &Usage::default());
    for name in ["sha256-0a", "a:b-Q8_0.GGUF", "a-F16.gguf"] {
        fs::write(path(name), "GGUF").unwrap();
        assert_eq!(resolve(&format!("/{name}")).unwrap(), path(name));
    }
    assert_eq!(resolve(":q8_0").unwrap(), path("a:b-Q8_0.GGUF"));
    assert_mentions(&format!("{:#}", resolve("").unwrap_err()), &["a-F16, a:b-Q8_0"]);
    assert_mentions(&resolve("/gone.gguf").unwrap_err().to_string(), &["there is no file"]);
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
