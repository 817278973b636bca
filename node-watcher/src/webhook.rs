//! A POST of JSON to an operator's URL, for the external orchestrator and for facts.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

#[derive(Clone, Debug)]
pub struct Webhook {
    pub url: Uri,
    pub timeout: Duration,
    /// The only authorities to trust. It is read for each call, so that it can be replaced.
    pub ca_file: Option<PathBuf>,
}

/// A URL without the parts that may be secret.
pub fn redacted(url: &Uri) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!(
        "{}://{}{port}/...",
        url.scheme_str().unwrap_or_default(),
        url.host().unwrap_or_default()
    )
}

impl Webhook {
    /// Succeeds only on a 2xx answer.
    pub async fn post(&self, body: String) -> Result<()> {
        let webhook = self.clone();
        let posted = tokio::task::spawn_blocking(move || webhook.send(&body)).await?;
        posted.with_context(|| format!("webhook {}", redacted(&self.url)))
    }

    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
    fn send(&self, body: &str) -> Result<()> {
        let tls = TlsConfig::builder()
            .root_certs(self.authorities()?)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(self.timeout))
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("node-watcher/", env!("CARGO_PKG_VERSION")));
        let request = agent.build().new_agent().post(&self.url).content_type("application/json");
        let status = request.send(body)?.status();
        ensure!(status.is_success(), "answered {status}");
        Ok(())
    }

    fn authorities(&self) -> Result<RootCerts> {
        let Some(file) = &self.ca_file else { return Ok(RootCerts::PlatformVerifier) };
        let pem = std::fs::read(file).with_context(|| format!("reading {}", file.display()))?;
        let mut certificates = Vec::new();
        for item in parse_pem(&pem) {
            if let PemItem::Certificate(certificate) = item? {
                certificates.push(certificate);
            }
        }
        ensure!(!certificates.is_empty(), "{} has no PEM certificate", file.display());
        Ok(RootCerts::new_with_certs(&certificates))
    }
}
