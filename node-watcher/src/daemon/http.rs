//! Read-only HTTP: /metrics, /healthz, /v1/status, /v1/facts and /v1/may-detach.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use facts::detach::{Answer, Subject};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::{Registry, TextEncoder};
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::handle::Handle;
use crate::agent::Agent;
use crate::report::metrics;

const MOST_CONNECTIONS: usize = 64;
/// A connection carries one request, and has this long for all of it, besides a long poll.
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_POLL: Duration = Duration::from_secs(60);
const FACTS_PER_PAGE: usize = 1000;

type Page = Response<Full<Bytes>>;

#[derive(Clone)]
pub enum Site {
    Daemon(Handle),
    /// It has only /metrics and /healthz.
    Controller(Registry),
    /// Likewise. Its /healthz says whether the node is protected.
    Agent(Arc<Agent>),
}

pub async fn serve(listener: TcpListener, site: Site) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely. Trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let site = site.clone();
        tokio::spawn(async move {
            let waited = AtomicBool::new(false);
            let service = hyper::service::service_fn(|request| route(request, &site, &waited));
            let mut http = http1::Builder::new();
            http.keep_alive(false).max_buf_size(16 * 1024);
            let connection = http.serve_connection(TokioIo::new(stream), service);
            let mut connection = std::pin::pin!(connection);
            if timeout(TIMEOUT, &mut connection).await.is_err() && waited.load(Relaxed) {
                let _ = timeout(LONGEST_POLL, connection).await;
            }
            drop(place);
        });
    }
}

async fn route(
    request: Request<Incoming>,
    site: &Site,
    waited: &AtomicBool,
) -> Result<Page, Infallible> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut page = text(StatusCode::METHOD_NOT_ALLOWED, "this interface is read-only");
        page.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Ok(page);
    }
    let daemon = match (site, request.uri().path()) {
        (Site::Daemon(daemon), _) => daemon,
        (Site::Controller(_), "/healthz") => return Ok(text(StatusCode::OK, "ok")),
        (Site::Controller(registry), "/metrics") => {
            let metrics =
                TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default();
            return Ok(page(StatusCode::OK, prometheus::TEXT_FORMAT, metrics));
        }
        (Site::Agent(agent), "/healthz") => {
            return Ok(agent.unready().map_or(text(StatusCode::OK, "ok"), |why| {
                text(StatusCode::SERVICE_UNAVAILABLE, &why)
            }));
        }
        (Site::Agent(agent), "/metrics") => {
            let agent = agent.clone();
            let metrics = tokio::task::spawn_blocking(move || agent.metrics()).await;
            return Ok(match metrics.unwrap_or_else(|it| Err(it.into())) {
                Ok(metrics) => page(StatusCode::OK, prometheus::TEXT_FORMAT, metrics),
                Err(error) => text(StatusCode::SERVICE_UNAVAILABLE, &error.to_string()),
            });
        }
        (Site::Controller(_) | Site::Agent(_), _) => {
            return Ok(text(StatusCode::NOT_FOUND, "try /metrics or /healthz"));
        }
    };
    let page = match request.uri().path() {
        "/healthz" => daemon.status().await.map(|_| text(StatusCode::OK, "ok")),
        "/v1/status" => daemon.status().await.and_then(|status| json(&status)),
        "/metrics" => daemon.status().await.and_then(|status| {
            Ok(page(StatusCode::OK, prometheus::TEXT_FORMAT, metrics::render(&status)?))
        }),
        "/v1/facts" => facts(request.uri().query().unwrap_or_default(), daemon, waited).await,
        "/v1/may-detach" => may_detach(request.uri().query().unwrap_or_default(), daemon).await,
        _ => Ok(text(
            StatusCode::NOT_FOUND,
            "try /metrics, /healthz, /v1/status, /v1/facts or /v1/may-detach",
        )),
    };
    Ok(page.unwrap_or_else(|error| text(StatusCode::SERVICE_UNAVAILABLE, &error.to_string())))
}

/// `since` and `wait`.
fn cursor(query: &str) -> Option<(u64, Duration)> {
    let (mut since, mut wait) = (0, Duration::ZERO);
    for parameter in query.split('&').filter(|it| !it.is_empty()) {
        match parameter.split_once('=')? {
            ("since", seq) => since = seq.parse().ok()?,
            ("wait", span) => {
                wait = span
                    .parse()
                    .map(Duration::from_secs)
                    .or(humantime::parse_duration(span))
                    .ok()?
            }
            _ => return None,
        }
    }
    Some((since, wait.min(LONGEST_POLL)))
}

async fn facts(query: &str, daemon: &Handle, waited: &AtomicBool) -> anyhow::Result<Page> {
    let Some((since, wait)) = cursor(query) else {
        return Ok(text(
            StatusCode::BAD_REQUEST,
            "the parameters are since=NUMBER and wait=SECONDS",
        ));
    };
    if since > daemon.facts.borrow().last_seq() {
        return Ok(text(
            StatusCode::CONFLICT,
            "the log ends before that; it has begun anew under another key",
        ));
    }
    // Long polls may take only half the connections, so that a scrape always gets one.
    static POLLS: Semaphore = Semaphore::const_new(MOST_CONNECTIONS / 2);
    if let Some(_poll) = POLLS.try_acquire().ok().filter(|_| !wait.is_zero()) {
        waited.store(true, Relaxed);
        let _ =
            timeout(wait, daemon.facts.clone().wait_for(|cache| cache.last_seq() > since)).await;
    }
    let facts = facts::log::FactCache::after(&daemon.facts, since, FACTS_PER_PAGE).await?;
    let next = facts.last().map_or(since, |fact| fact.seq);
    json(&serde_json::json!({ "facts": facts, "next": next }))
}

/// Only a yes has a status of success, so that `curl --fail` can be acted on.
async fn may_detach(query: &str, daemon: &Handle) -> anyhow::Result<Page> {
    let subject =
        query.split_once('=').filter(|_| !query.contains('&')).and_then(|(kind, name)| {
            let name: Vec<u8> =
                percent_encoding::percent_decode_str(&name.replace('+', " ")).collect();
            Subject::parse(kind, &name)
        });
    let Some(subject) = subject else {
        return Ok(text(
            StatusCode::BAD_REQUEST,
            "give one of serial=, wwid=, uuid= and handle=, with a value",
        ));
    };
    let decision = daemon.may_detach(&subject).await;
    let mut page = json(&decision)?;
    *page.status_mut() = match decision.answer {
        Answer::Yes => StatusCode::OK,
        Answer::No => StatusCode::CONFLICT,
        Answer::Unknown => StatusCode::NOT_FOUND,
    };
    page.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(page)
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
