//! The webhook's HTTPS server. Every replica of the controller runs one.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use facts::text::one_line;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::{Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use kube::Client;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::admission::{self, Decision, Request};
use super::registration::{self, Registration};
use super::state::{STILL_HELD, WOULD_BE_HELD};
use super::wait;
use crate::client::connect;
use crate::config::KubernetesConfig;

/// Each pod that is held has one of its own.
const MOST_CONNECTIONS: usize = 480;
/// Of one address, that have not shown the secret path yet. Any pod can connect.
const MOST_UNPROVEN: usize = 48;
/// Two of the largest objects that etcd takes.
const LARGEST_REQUEST: usize = 4 << 20;
/// For a new connection to show the path, and for a request's body.
const HANDSHAKE: Duration = Duration::from_secs(5);
/// The API server closes its idle connections sooner.
const IDLE: Duration = Duration::from_secs(120);
const RENEW: Duration = Duration::from_secs(5);
/// Lapsed holds are cleared on every so many renewals.
const CLEAR_EVERY: u32 = 3;

type Registered = Option<(Client, Registration)>;

pub async fn serve(listener: TcpListener, config: KubernetesConfig) -> Infallible {
    let (registered, current) = watch::channel(None);
    let accept = async {
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        let mut unproven: BTreeMap<IpAddr, Arc<Semaphore>> = BTreeMap::new();
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            unproven.retain(|_, it| Arc::strong_count(it) > 1);
            let of_peer =
                unproven.entry(peer.ip()).or_insert_with(|| Semaphore::new(MOST_UNPROVEN).into());
            // A connection that is dropped has its request allowed at once.
            if let Ok(trial) = of_peer.clone().try_acquire_owned()
                && let Ok(place) = places.clone().try_acquire_owned()
                && let Some(now) = current.borrow().clone()
            {
                tokio::spawn(async move { drop((converse(stream, now, trial).await, place)) });
            }
        }
    };
    tokio::select! {
        never = accept => never,
        never = keep_registered(&config, &registered) => never,
    }
}

async fn keep_registered(
    config: &KubernetesConfig,
    registered: &watch::Sender<Registered>,
) -> Infallible {
    let (mut own, mut said, mut round) = (None, String::new(), 0_u32);
    let mut known: Option<Client> = None;
    loop {
        let renewed = async {
            let client = match known.take() {
                Some(client) => client,
                None => connect(config.kubeconfig.clone()).await?,
            };
            let is_installed = registration::renew(&client, &mut own).await?;
            registered.send_replace(own.clone().map(|it| (client.clone(), it)));
            if is_installed && round % CLEAR_EVERY == 0 {
                wait::clear_lapsed(&client).await?;
            }
            known = Some(client);
            anyhow::Ok(is_installed)
        };
        let news = match renewed.await {
            Ok(true) => "The webhook is registered".to_owned(),
            Ok(false) => "No deletion is held: deploy/kubernetes/zero-downtime.yaml is not applied"
                .to_owned(),
            Err(error) => format!("The webhook's registration: {}", one_line(error)),
        };
        if said != news {
            tracing::info!("{news}");
        }
        (said, round) = (news, round.wrapping_add(1));
        sleep(RENEW).await;
    }
}

async fn converse(
    stream: TcpStream,
    (client, own): (Client, Registration),
    trial: OwnedSemaphorePermit,
) -> Result<()> {
    let proven = Notify::new();
    let serve = async {
        let stream = own.acceptor.accept(stream).await?;
        let service =
            hyper::service::service_fn(|request| answer(request, &client, &own.path, &proven));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE);
        Ok(http.serve_connection(TokioIo::new(stream), service).await?)
    };
    let stays_unproven = async {
        let is_late = timeout(HANDSHAKE, proven.notified()).await.is_err();
        drop(trial);
        is_late
    };
    tokio::select! {
        served = serve => served,
        true = stays_unproven => Ok(()),
    }
}

async fn answer(
    request: hyper::Request<Incoming>,
    client: &Client,
    path: &str,
    proven: &Notify,
) -> Result<Response<Full<Bytes>>> {
    // Digests are compared, so that the time taken tells nothing of the path.
    let [given, secret] = [request.uri().path(), path].map(|it| digest(&SHA256, it.as_bytes()));
    if given.as_ref() != secret.as_ref() {
        return Ok(Response::builder().status(StatusCode::NOT_FOUND).body(Full::default())?);
    }
    proven.notify_one();
    let allowed = request
        .uri()
        .query()
        .and_then(|it| humantime::parse_duration(it.strip_prefix("timeout=")?).ok());
    let body =
        timeout(HANDSHAKE, Limited::new(request.into_body(), LARGEST_REQUEST).collect()).await?;
    let mut review: Value = serde_json::from_slice(&body.map_err(|it| anyhow!(it))?.to_bytes())?;
    let mut request: Request =
        serde_json::from_value(review.get_mut("request").map(Value::take).unwrap_or_default())?;
    request.timeout = allowed;
    let status = refusal(admission::decide(client, &request).await);
    let response = json!({ "uid": request.uid, "allowed": status.is_none(), "status": status });
    let review = json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response });
    Ok(Response::builder()
        .header(CONTENT_TYPE, "application/json")
        .body(review.to_string().into())?)
}

fn refusal(decision: Decision) -> Option<Value> {
    Some(match decision {
        Decision::Allow => return None,
        Decision::StillHeld { retry } => json!({
            "code": 429, "reason": STILL_HELD, "details": { "retryAfterSeconds": u8::from(retry) },
            "message": "the pod's requests have not ended yet; ask again",
        }),
        Decision::BudgetRefuses(why) => json!({
            "code": 429, "reason": "TooManyRequests", "message": why,
            "details": { "causes": [{ "reason": "DisruptionBudget", "message": why }] },
        }),
        Decision::WouldBeHeld => {
            json!({ "code": 409, "reason": WOULD_BE_HELD, "message": "its eviction would be held" })
        }
        Decision::StaysUnready => {
            json!({ "code": 403, "message": "the pod stays unready until its traffic has left" })
        }
    })
}
