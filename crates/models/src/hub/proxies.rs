//! The proxy variables, read as `huggingface_hub` reads them. ureq's own reading takes no notice of a URL's scheme,
//! prefers `ALL_PROXY`, and matches `NO_PROXY` against whole names alone.

use anyhow::{Context, Result};
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

/// A variable's name and its value.
type Variable = (String, String);

pub struct Proxies {
    http: Option<Variable>,
    https: Option<Variable>,
    /// The entries of `NO_PROXY`, in lower case.
    direct: Vec<String>,
}

impl Proxies {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        // The name in lower case wins, even if it is empty.
        let read = |kind: &str| {
            let names = [format!("{kind}_proxy"), format!("{kind}_proxy").to_uppercase()];
            let found = names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)));
            found.filter(|(_, value)| !value.trim().is_empty())
        };
        let (_, direct) = read("no").unwrap_or_default();
        Self {
            http: read("http").or(read("all")),
            https: read("https").or(read("all")),
            direct: direct.split(',').map(|entry| entry.trim().to_lowercase()).collect(),
        }
    }

    pub fn of(&self, url: &Uri) -> Result<Option<Proxy>> {
        let variable = if url.scheme_str() == Some("https") { &self.https } else { &self.http };
        let Some((name, value)) = variable else { return Ok(None) };
        if self.direct.iter().any(|entry| covers(entry, url)) {
            return Ok(None);
        }
        let is_http = |proxy: &Proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
        // The value may hold a password, so the message leaves it out.
        let proxy = Proxy::new(value.trim()).ok().filter(is_http);
        proxy.map(Some).with_context(|| format!("{name} must be an HTTP proxy, such as http://proxy.example:3128"))
    }
}

/// `example.com` covers that host and those below it, and `.example.com` only those below. A port narrows either.
fn covers(entry: &str, url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().to_lowercase();
    let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
    let scheme = format!("{}://", url.scheme_str().unwrap_or_default());
    let entry = entry.strip_prefix(&scheme).unwrap_or(entry);
    let name = entry.strip_suffix(&format!(":{port}")).unwrap_or(entry).trim_start_matches('*');
    let is_below = !name.is_empty() && host.ends_with(&format!(".{}", name.trim_start_matches('.')));
    entry == "*" || name == host || entry == host.trim_matches(['[', ']']) || is_below
}
