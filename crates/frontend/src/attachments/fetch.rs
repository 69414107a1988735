//! Fetches pictures, from the hosts that the server's owner has allowed and from no others.

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokmill_media::MAX_PICTURE_BYTES;
use ureq::Agent;
use ureq::http::Uri;

use crate::error::shorten;
use crate::limits;

pub struct Fetcher {
    hosts: Vec<String>,
    agent: Agent,
}

impl Fetcher {
    pub fn new(hosts: &[String]) -> Result<Self> {
        for host in hosts {
            let is_bare = format!("http://{host}/").parse::<Uri>().is_ok_and(|uri| uri.host() == Some(host));
            ensure!(
                is_bare && !host.contains(['*', ',']),
                "--allowed-media-domains has {host:?}; give whole host names such as example.com, with spaces between them"
            );
        }
        // A redirect could lead to any host.
        let config = tokmill_models::https_config().max_redirects(0).timeout_global(Some(limits::FETCH));
        Ok(Self { hosts: hosts.into(), agent: config.build().new_agent() })
    }

    /// It blocks.
    pub fn get(&self, url: &str) -> Result<Vec<u8>> {
        let explain = |error| match error {
            ureq::Error::Timeout(_) => anyhow!("the picture did not arrive within {} seconds", limits::FETCH.as_secs()),
            ureq::Error::BodyExceedsLimit(_) => anyhow!("the picture is past the limit of {MAX_PICTURE_BYTES} bytes"),
            error => anyhow!("the picture could not be fetched: {error}"),
        };
        let mut reply = self.agent.get(self.allow(url)?).call().map_err(explain)?;
        let status = reply.status();
        ensure!(!status.is_redirection(), "the picture's host answered {status}, and redirects are not followed");
        ensure!(status.is_success(), "the picture's host answered {status}");
        reply.body_mut().with_config().limit(MAX_PICTURE_BYTES as u64 + 1).read_to_vec().map_err(explain)
    }

    /// The value that is checked is the one that is fetched, so no second parser can read another host in it.
    fn allow(&self, url: &str) -> Result<Uri> {
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.context("a picture's URL must be a valid data, http or https URL")?;
        let authority = uri.authority().context("the picture's URL has no host")?;
        ensure!(!authority.as_str().contains('@'), "a picture's URL may not hold a user or a password");
        if !self.hosts.iter().any(|host| host.eq_ignore_ascii_case(authority.host())) {
            bail!("{} is not among the server's --allowed-media-domains; send a data URL", shorten(authority.host()));
        }
        Ok(uri)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_http_on_exactly_an_allowed_host_passes() {
        let fetcher = Fetcher::new(&["pictures.test".into()]).unwrap();
        for url in ["https://pictures.test/a.png", "http://PICTURES.test:8080/a?b=c@d"] {
            assert!(fetcher.allow(url).is_ok(), "{url}");
        }
        let refused = [
            ("https://a.pictures.test/", "--allowed-media-domains"),
            ("https://pictures.test.other.test/", "--allowed-media-domains"),
            ("https://other.test/pictures.test", "--allowed-media-domains"),
            ("https://other.test#@pictures.test/", "--allowed-media-domains"),
            ("https://pictures.test@other.test/", "password"),
            ("https://me:secret@pictures.test/", "password"),
            ("ftp://pictures.test/a.png", "http or https"),
            ("file:///a.png", "http or https"),
            ("pictures.test", "http or https"),
        ];
        for (url, cause) in refused {
            assert!(fetcher.allow(url).unwrap_err().to_string().contains(cause), "{url}");
        }
        assert!(Fetcher::new(&[]).unwrap().allow("https://pictures.test/").is_err());
    }

    #[test]
    fn a_domain_that_could_never_match_is_refused_at_the_start() {
        for host in ["https://a.test", "a.test/", "a.test:80", "*.a.test", "a.test,b.test", ""] {
            assert!(Fetcher::new(&[host.into()]).is_err(), "{host}");
        }
    }
}
