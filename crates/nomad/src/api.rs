//! One HTTP request to Nomad. Each has a connection of its own, which ends when it is dropped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use facts::text::one_line;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::header::HOST;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use model::time::spoken;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use crate::address::Address;
use crate::config::NomadConfig;
use crate::endpoint::Endpoint;

/// An agent holds a request for up to five seconds while the servers elect a leader.
const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_ANSWER: usize = 64 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

#[derive(Clone)]
pub struct Api {
    pub endpoint: Endpoint,
    pub tls: Option<TlsConnector>,
}

/// A path below /v1, and its query.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    path: String,
    query: String,
    wait: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{path} answered {status}: {text}")]
pub struct Rejection {
    path: String,
    status: StatusCode,
    pub text: String,
}

impl Rejection {
    /// Whether the request is sure to have had no effect.
    pub fn is_final(&self) -> bool {
        self.status.is_client_error()
    }
}

pub fn has_status(error: &anyhow::Error, status: StatusCode) -> bool {
    error.downcast_ref::<Rejection>().is_some_and(|it| it.status == status)
}

/// Takes "not found" for an answer.
pub fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if has_status(&error, StatusCode::NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

impl Route {
    pub fn to(parts: &[&str]) -> Self {
        let parts = parts.iter().map(|part| format!("/{}", utf8_percent_encode(part, ESCAPED)));
        let path = format!("/v1{}", parts.collect::<String>());
        Self { path, query: String::new(), wait: Duration::ZERO }
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.query += &format!("&{name}={}", utf8_percent_encode(&value.to_string(), ESCAPED));
        self
    }

    pub fn within(self, namespace: &str) -> Self {
        self.with("namespace", namespace)
    }

    /// Blocks until the answer is newer than `index`, or for `wait`.
    pub fn after(self, index: u64, wait: Duration) -> Self {
        let route = self.with("index", index).with("wait", format!("{}ms", wait.as_millis()));
        // Nomad adds up to a sixteenth, to spread its clients.
        Self { wait: wait + wait / 16, ..route }
    }
}

impl Api {
    pub async fn open(config: &NomadConfig) -> Result<Self> {
        let config = config.clone();
        let resolve =
            move || Self::at(Endpoint::resolve(&config, |name| std::env::var(name).ok())?);
        tokio::task::spawn_blocking(resolve).await?
    }

    pub fn at(endpoint: Endpoint) -> Result<Self> {
        let secure = matches!(endpoint.address, Address::Tcp { secure: true, .. });
        let tls = secure.then(|| endpoint.tls.load()).transpose()?;
        Ok(Self { endpoint, tls: tls.map(|config| Arc::new(config).into()) })
    }

    /// The route of a Variable, in our namespace.
    pub fn variable(&self, path: &str) -> Route {
        let parts: Vec<&str> = ["var"].into_iter().chain(path.split('/')).collect();
        Route::to(&parts).within(&self.endpoint.namespace)
    }

    /// A Variable, or null.
    pub async fn read(&self, path: &str) -> Result<Value> {
        Ok(optional(self.get(self.variable(path)).await)?.unwrap_or_default())
    }

    /// The index of each Variable below a path, by the rest of its own.
    pub async fn variables(&self, below: &str) -> Result<BTreeMap<String, Value>> {
        let route = Route::to(&["vars"]).within(&self.endpoint.namespace).with("prefix", below);
        let list: Option<Vec<Value>> = self.get(route).await?;
        let entry = |it: Value| {
            Some((it["Path"].as_str()?.strip_prefix(below)?.to_owned(), it["ModifyIndex"].clone()))
        };
        Ok(list.into_iter().flatten().filter_map(entry).collect())
    }

    pub async fn get<T: DeserializeOwned>(&self, route: Route) -> Result<T> {
        Ok(self.call(Method::GET, &route, Bytes::new()).await?.0)
    }

    /// The answer, with the index to block on for the next one.
    pub async fn watch<T: DeserializeOwned>(&self, route: Route) -> Result<(T, u64)> {
        self.call(Method::GET, &route, Bytes::new()).await
    }

    pub async fn put<T: DeserializeOwned>(&self, route: Route, body: Value) -> Result<T> {
        Ok(self.call(Method::PUT, &route, body.to_string().into()).await?.0)
    }

    pub async fn delete(&self, route: Route) -> Result<()> {
        self.call::<Value>(Method::DELETE, &route, Bytes::new()).await.map(drop)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &Route,
        body: Bytes,
    ) -> Result<(T, u64)> {
        let Endpoint { address, credentials, region, .. } = &self.endpoint;
        let Route { path, query, wait } =
            region.iter().fold(route.clone(), |route, it| route.with("region", it));
        let uri = format!("{path}?{}", query.trim_start_matches('&'));
        let request = Request::builder().method(method).uri(uri).header(HOST, address.authority());
        let mut request = request.body(Full::new(body))?;
        request.headers_mut().extend(credentials.clone());

        let answer = tokio::time::timeout(wait + TIMEOUT, self.send(request)).await;
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("no answer in {}", spoken(TIMEOUT))));
        let (head, body) = answer.with_context(|| address.to_string())?.into_parts();
        if !head.status.is_success() {
            let text = one_line(String::from_utf8_lossy(&body[..body.len().min(300)]));
            return Err(Rejection { path, status: head.status, text }.into());
        }
        let index = head.headers.get("x-nomad-index").and_then(|it| it.to_str().ok()?.parse().ok());
        let parsed = serde_json::from_slice(if body.is_empty() { b"null" } else { &body });
        Ok((parsed.with_context(|| format!("the answer of {path}"))?, index.unwrap_or(0)))
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Bytes>> {
        let (host, port) = match &self.endpoint.address {
            Address::Unix(path) => {
                return exchange(UnixStream::connect(path).await?, request).await;
            }
            Address::Tcp { host, port, .. } => (host, *port),
        };
        let stream = TcpStream::connect((host.as_str(), port)).await?;
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return exchange(stream, request).await };
        let name = self.endpoint.tls.server_name.as_ref().unwrap_or(host).clone();
        exchange(tls.connect(name.try_into()?, stream).await?, request).await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
) -> Result<Response<Bytes>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut answer = std::pin::pin!(async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, LARGEST_ANSWER).collect().await;
        let body =
            body.map_err(|error| anyhow!("reading up to {} MiB: {error}", LARGEST_ANSWER >> 20))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    });
    tokio::select! {
        answer = &mut answer => answer,
        // What has arrived is still to be read, or else the answer has the connection's error.
        _ = connection => answer.await,
    }
}
