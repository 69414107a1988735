//! The flags that turn HTTPS on.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use tokmill_server::{ClientAuth, Tls};

#[derive(Args)]
#[command(next_help_heading = "HTTPS")]
pub struct TlsFlags {
    /// Serve HTTPS with this PEM certificate, which its chain may follow
    #[arg(long, value_name = "FILE")]
    ssl_certfile: Option<PathBuf>,
    /// Its private key [default: the one in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_keyfile: Option<PathBuf>,
    /// A client's own certificate is not asked for (0), optional (1) or required (2)
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=2))]
    ssl_cert_reqs: u8,
    /// The authorities that sign the clients' certificates
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_ca_certs: Option<PathBuf>,
}

impl TlsFlags {
    pub fn load(&self) -> Result<Option<Tls>> {
        let clients = if self.ssl_cert_reqs > 0 {
            let authorities = self.ssl_ca_certs.as_deref().context("--ssl-cert-reqs needs --ssl-ca-certs")?;
            Some(ClientAuth { authorities, is_required: self.ssl_cert_reqs == 2 })
        } else {
            if self.ssl_ca_certs.is_some() {
                tracing::warn!("--ssl-ca-certs has no effect without --ssl-cert-reqs 1 or 2");
            }
            None
        };
        let Some(chain) = &self.ssl_certfile else { return Ok(None) };
        Tls::load(chain, self.ssl_keyfile.as_ref().unwrap_or(chain), clients).map(Some)
    }
}
