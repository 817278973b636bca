//! Read-only HTTP: /metrics, /healthz, /v1/status and /v1/facts.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::metrics;
use crate::daemon::Handle;

const MOST_CONNECTIONS: usize = 64;
/// A connection carries one request, and has this long for all of it.
const PATIENCE: Duration = Duration::from_secs(10);
const FACTS_PER_PAGE: usize = 1000;

type Page = Response<Full<Bytes>>;

pub async fn serve(listener: TcpListener, daemon: Handle) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely. Trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let daemon = daemon.clone();
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| route(request, &daemon));
            let mut http = http1::Builder::new();
            http.keep_alive(false).max_buf_size(16 * 1024);
            let connection = http.serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(PATIENCE, connection).await;
            drop(place);
        });
    }
}

async fn route(request: Request<Incoming>, daemon: &Handle) -> Result<Page, Infallible> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut page = text(StatusCode::METHOD_NOT_ALLOWED, "this interface is read-only");
        page.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Ok(page);
    }
    let page = match request.uri().path() {
        "/healthz" => daemon.status().await.map(|_| text(StatusCode::OK, "ok")),
        "/v1/status" => daemon.status().await.and_then(|status| json(&status)),
        "/metrics" => daemon.status().await.and_then(|status| {
            Ok(page(StatusCode::OK, prometheus::TEXT_FORMAT, metrics::render(&status)?))
        }),
        "/v1/facts" => facts(request.uri().query().unwrap_or_default(), daemon),
        _ => Ok(text(StatusCode::NOT_FOUND, "try /metrics, /healthz, /v1/status or /v1/facts")),
    };
    Ok(page.unwrap_or_else(|error| text(StatusCode::SERVICE_UNAVAILABLE, &error.to_string())))
}

fn facts(query: &str, daemon: &Handle) -> anyhow::Result<Page> {
    let since: Option<u64> = match query {
        "" => Some(0),
        query => query.strip_prefix("since=").and_then(|seq| seq.parse().ok()),
    };
    let Some(since) = since else {
        return Ok(text(StatusCode::BAD_REQUEST, "the only parameter is since=NUMBER"));
    };
    let shelf = daemon.facts.borrow();
    let facts: Vec<_> = shelf.after(since).iter().take(FACTS_PER_PAGE).collect();
    let next = facts.last().map_or(since, |fact| fact.seq);
    json(&serde_json::json!({ "facts": facts, "next": next }))
}

fn json(value: &impl Serialize) -> anyhow::Result<Page> {
    Ok(page(StatusCode::OK, "application/json", serde_json::to_string(value)? + "\n"))
}

fn text(status: StatusCode, line: &str) -> Page {
    page(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn page(status: StatusCode, content_type: &'static str, body: String) -> Page {
    let mut page = Response::new(Full::from(body));
    *page.status_mut() = status;
    page.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    page
}
