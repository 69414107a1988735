//! Broken and wrong downloads, busy and gated hubs, redirects, tokens and proxies.

use super::*;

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
fn the_token_goes_to_the_hub_alone() {
    let hub = Hub::start();
    fs::write(hub.home.path().join("token"), "secret\r\n").unwrap();
    hub.get("main", &[]).unwrap();
    let (cdn, site): (Vec<_>, Vec<_>) = hub.take("").into_iter().partition(|head| head.contains("host: localhost"));
    assert!(!cdn.is_empty() && cdn.iter().all(|request| !request.contains("secret")));
    assert!(site.iter().all(|request| request.lines().any(|line| line == "authorization: bearer secret")));
}
