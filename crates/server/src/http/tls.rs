//! HTTPS: the server's certificate, and the clients' that it accepts.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};
use tokio_rustls::server::TlsStream;
use tokmill_text::read_text;

/// A connection that has not finished its handshake by then is closed.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Tls(TlsAcceptor);

/// Which certificates clients must show.
pub struct ClientAuth<'a> {
    /// A PEM file of the authorities that sign them.
    pub authorities: &'a Path,
    /// Otherwise a client may show none, though not a bad one.
    pub is_required: bool,
}

impl Tls {
    /// Both are PEM files, and may be the same one. The server's own certificate comes first in its chain.
    pub fn load(chain: &Path, key: &Path, clients: Option<ClientAuth>) -> Result<Self> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is a far smaller build than aws-lc")]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier = match clients {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ClientAuth { authorities, is_required }) => {
                let mut roots = RootCertStore::empty();
                for certificate in read_certificates(authorities)? {
                    roots.add(certificate).with_context(|| format!("cannot use {}", authorities.display()))?;
                }
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                if is_required { builder.build()? } else { builder.allow_unauthenticated().build()? }
            }
        };
        let certificates = read_certificates(chain)?;
        let private_key = PrivateKeyDer::from_pem_slice(read_text(key)?.as_bytes())
            .with_context(|| format!("{} holds no private key in PEM format without a password", key.display()))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates, private_key)
            .with_context(|| {
                format!("cannot use the certificate {} with the key {}", chain.display(), key.display())
            })?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }

    pub(crate) async fn accept<S: AsyncRead + AsyncWrite + Unpin>(&self, stream: S) -> io::Result<TlsStream<S>> {
        tokio::time::timeout(HANDSHAKE_DEADLINE, self.0.accept(stream)).await?
    }
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let not_pem = || format!("{} holds no certificate in PEM format", path.display());
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect::<Result<_, _>>().with_context(not_pem)?;
    ensure!(!certificates.is_empty(), not_pem());
    Ok(certificates)
}
