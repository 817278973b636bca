//! A client with kubelet's credential, and the name of the node that it is for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use facts::text::Text;
use http_body_util::Limited;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, PatchParams, PostParams};
use kube::client::ClientBuilder;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use model::time::spoken;
use serde_json::json;
use tokio::time::Instant;
use tower_http::map_response_body::MapResponseBodyLayer;

/// Our name in a Node's managed fields and in Events.
pub const MANAGER: &str = "node-watcher";

const TIMEOUT: Duration = Duration::from_secs(10);
/// A watch counts as one answer until it is renewed, a minute later at most.
const LARGEST_ANSWER: usize = 256 << 20;

#[derive(Clone)]
pub struct Session {
    pub client: Client,
    pub node: String,
    pub(crate) opened: Instant,
}

/// The API server's refusal, without the rest of its answer.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: u16,
    /// One of Kubernetes's own words, such as `InternalError`.
    pub reason: String,
    pub message: String,
}

pub fn code_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Refusal>().map(|it| it.code)
}

pub fn as_ours() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() }
}

/// Waits for a request, but not for long.
pub async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    ask_within(TIMEOUT, request).await
}

pub async fn ask_within<T>(
    timeout: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    let answer = tokio::time::timeout(timeout, request).await;
    answer
        .map_err(|_| anyhow!("the API server gave no answer in {}", spoken(timeout)))?
        .map_err(plain)
}

pub fn plain(error: kube::Error) -> anyhow::Error {
    let kube::Error::Api(status) = error else {
        // Each layer repeats the one below it.
        return anyhow!("{}", anyhow::Error::from(error).root_cause());
    };
    let causes = status.details.iter().flat_map(|it| &it.causes);
    let budget =
        causes.filter(|it| it.reason == "DisruptionBudget").map(|it| it.message.clone()).next();
    Refusal { code: status.code, reason: status.reason, message: budget.unwrap_or(status.message) }
        .into()
}

/// Without a file, as kubectl or a pod would find one.
pub async fn connect(kubeconfig: Option<PathBuf>) -> Result<Client> {
    client(read_config(kubeconfig).await?).await
}

pub async fn read_config(kubeconfig: Option<PathBuf>) -> Result<Config> {
    let runtime = tokio::runtime::Handle::current();
    read_credential(move || {
        let Some(file) = kubeconfig else { return Ok(runtime.block_on(Config::infer())?) };
        // The parser's own message would quote the file, keys and all.
        let name = Text::from(file.as_path());
        std::fs::File::open(&file).with_context(|| format!("reading {name}"))?;
        let read = Kubeconfig::read_from(&file)
            .ok()
            .with_context(|| format!("{name} is no kubeconfig"))?;
        Ok(runtime.block_on(Config::from_custom_kubeconfig(read, &KubeConfigOptions::default()))?)
    })
    .await
}

pub async fn client(mut config: Config) -> Result<Client> {
    config.connect_timeout = Some(TIMEOUT / 2);
    // A budget's refusal would be repeated out of our sight.
    config.default_retry = false;
    read_credential(move || {
        let limit = MapResponseBodyLayer::new(|body| Limited::new(body, LARGEST_ANSWER));
        Ok(ClientBuilder::try_from(config).map_err(plain)?.with_layer(&limit).build())
    })
    .await
}

/// Files are read, and a credential plugin may be run.
async fn read_credential<T: Send + 'static>(
    read: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let read = tokio::time::timeout(3 * TIMEOUT, tokio::task::spawn_blocking(read)).await;
    read.context("reading the credential takes too long")??
}

pub async fn pods_on(client: &Client, node: &str) -> Result<Vec<Pod>> {
    let here = ListParams::default().fields(&format!("spec.nodeName={node}"));
    Ok(ask(Api::all(client.clone()).list(&here)).await?.items)
}

impl Session {
    pub fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>> {
        pods_on(&self.client, node).await
    }

    pub async fn may(&self, verb: &str, group: &str, resource: &str, name: &str) -> Result<bool> {
        let attributes =
            json!({ "verb": verb, "group": group, "resource": resource, "name": name });
        let review: SelfSubjectAccessReview =
            serde_json::from_value(json!({ "spec": { "resourceAttributes": attributes } }))?;
        let review =
            ask(Api::all(self.client.clone()).create(&PostParams::default(), &review)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}
