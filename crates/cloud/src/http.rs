//! One request to a metadata service or to an API. It uses no proxy, and follows no redirect.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use facts::text::one_line;
use ureq::Agent;
use ureq::http::{HeaderMap, Method, Request, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};

pub const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: u64 = 1 << 20;

pub struct Server {
    base: String,
    agent: Agent,
}

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    path: String,
    body: String,
}

impl Server {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
    pub fn new(base: String) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder().tls_config(tls.build()).proxy(None).max_redirects(0);
        Self {
            base,
            agent: config.http_status_as_error(false).max_idle_connections(0).build().into(),
        }
    }

    pub fn authority(&self) -> &str {
        self.base.split_once("://").map_or(&self.base, |(_, rest)| rest)
    }

    pub fn send(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
        timeout: Duration,
    ) -> Result<Answer> {
        let exchange = || {
            let request = Request::builder().method(&method).uri(format!("{}{path}", self.base));
            let request = headers
                .iter()
                .fold(request, |request, (name, value)| request.header(*name, *value));
            let (head, mut body) = match method {
                Method::GET => self.run(request.body(())?, timeout)?,
                _ => self.run(request.body(body)?, timeout)?,
            }
            .into_parts();
            let body = body.with_config().limit(LARGEST_ANSWER).read_to_string()?;
            anyhow::Ok(Answer {
                status: head.status,
                headers: head.headers,
                path: path.to_owned(),
                body,
            })
        };
        exchange().with_context(|| format!("{}{}", self.base, one_line(path)))
    }

    fn run(
        &self,
        request: Request<impl ureq::AsSendBody>,
        timeout: Duration,
    ) -> Result<ureq::http::Response<ureq::Body>> {
        Ok(self
            .agent
            .run(self.agent.configure_request(request).timeout_global(Some(timeout)).build())?)
    }
}

impl Answer {
    /// The body of a success.
    pub fn text(&self) -> Result<&str> {
        let (path, status) = (one_line(&self.path), self.status);
        ensure!(
            status.is_success(),
            "{path} answered {status}: {:.300}",
            one_line(self.body.trim())
        );
        Ok(self.body.trim())
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.text()?)
            .with_context(|| format!("the answer of {}", one_line(&self.path)))
    }

    pub fn unless_not_found(self) -> Option<Self> {
        (self.status != StatusCode::NOT_FOUND).then_some(self)
    }
}
