//! The controller's request to a silent node's daemon, and its answer, each a Variable. A node that
//! is asked has no working agent, so its daemon goes to the servers.

use std::time::Duration;

use anyhow::{Context, Result};
use fleet::fence::messages::{Answer, Request, decode, encode};
use fleet::member::Heartbeat;
use futures_util::FutureExt;
use futures_util::future::select_ok;
use serde_json::{Value, json};

use crate::api::{Api, Route};
use crate::node::Nomad;

/// Each is followed by a node's id. The nodes' policy may only read the first.
pub const REQUESTS: &str = "node-watcher-controller/fence-requests/";
pub const ANSWERS: &str = "node-watcher/fence-answers/";

const POLL: Duration = Duration::from_secs(1);

/// The servers keep each heartbeat to themselves, and only show when they have missed one.
pub fn heartbeat(node: &Value) -> Option<Heartbeat> {
    matches!(node["Status"].as_str(), Some("down" | "disconnected"))
        .then(|| Heartbeat { last: node["StatusUpdatedAt"].to_string(), period: Duration::ZERO })
}

pub async fn read<T: serde::de::DeserializeOwned>(
    api: &Api,
    below: &str,
    node: &str,
) -> Result<Option<T>> {
    Ok(api.read(&format!("{below}{node}")).await?["Items"]["message"].as_str().and_then(decode))
}

pub async fn write(
    api: &Api,
    below: &str,
    node: &str,
    message: &impl serde::Serialize,
) -> Result<()> {
    let items = json!({ "Items": { "message": encode(message)? } });
    api.put::<Value>(api.variable(&format!("{below}{node}")), items).await.map(drop)
}

impl Nomad {
    /// It polls only from a failure of the watch until the servers hear from the agent again.
    pub async fn next_fence_request(&self, answered: &str) -> Result<Request> {
        loop {
            self.watch_has_failed.subscribe().wait_for(|has_failed| *has_failed).await?;
            if tokio::time::timeout(POLL, self.is_heard()).await.is_ok_and(|it| it.unwrap_or(false))
            {
                self.watch_has_failed.send_replace(false);
                continue;
            }
            let (api, id, node) = self.first_server().await?;
            let request = read::<Request>(&api, REQUESTS, &id).await?.filter(|it| {
                it.id != answered
                    && it.boot == self.boot_id
                    && heartbeat(&node).is_some_and(|own| own.last == it.heartbeat)
            });
            if let Some(request) = request
                && read::<Answer>(&api, ANSWERS, &id).await?.is_none_or(|it| it.id != request.id)
            {
                return Ok(request);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Whether the agent answers, and the servers hear from it.
    async fn is_heard(&self) -> Result<bool> {
        let (local, identity) = self.open().await?;
        Ok(heartbeat(&local.get::<Value>(Route::to(&["node", &identity.node])).await?).is_none())
    }

    pub async fn answer_fence_request(&self, answer: &Answer) -> Result<()> {
        let (api, id, _) = self.first_server().await?;
        write(&api, ANSWERS, &id, answer).await
    }

    /// The first server to answer, with this node's id and record.
    async fn first_server(&self) -> Result<(Api, String, Value)> {
        let (local, identity) = self.open().await?;
        let attempt = |endpoint| {
            let id = identity.node.clone();
            async move {
                let api = tokio::task::spawn_blocking(|| Api::at(endpoint)).await??;
                let node = api.get::<Value>(Route::to(&["node", &id])).await?;
                anyhow::Ok((api, id, node))
            }
            .boxed()
        };
        let servers = self.servers(&local.endpoint, &identity);
        servers.first().context("the servers' addresses are not known")?;
        Ok(select_ok(servers.into_iter().map(attempt)).await?.0)
    }
}
