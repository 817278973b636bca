//! The controller's request to a silent node's daemon, and its answer, each an annotation.

use anyhow::Result;
use fleet::fence::messages::{Answer, Request, decode, encode};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::Patch;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::client::{as_ours, ask};
use crate::node::Kubernetes;

pub const REQUEST: &str = "node-watcher/fence-request";
pub const ANSWER: &str = "node-watcher/fence-answer";

pub fn answer(node: &Node) -> Option<Answer> {
    decode(node.annotations().get(ANSWER)?)
}

pub fn unanswered(node: &Node) -> Option<Request> {
    let request: Request = decode(node.annotations().get(REQUEST)?)?;
    answer(node).is_none_or(|it| it.id != request.id).then_some(request)
}

pub fn node_leases(client: &Client) -> Api<Lease> {
    Api::namespaced(client.clone(), "kube-node-lease")
}

/// What changes whenever kubelet renews its Lease.
pub fn last_heartbeat(lease: &Lease) -> String {
    let renewed = lease.spec.as_ref().and_then(|it| it.renew_time.as_ref());
    renewed.map(|it| it.0.to_string()).unwrap_or_default()
}

impl Kubernetes {
    /// The watch of this node passes each request on.
    pub async fn next_fence_request(&self, answered: &str) -> Result<Request> {
        let mut requests = self.fence_request.subscribe();
        loop {
            let request = requests.borrow_and_update().clone();
            if let Some(request) = request.filter(|it| it.id != answered && it.boot == self.boot_id)
            {
                let session = self.session().await?;
                let lease = ask(node_leases(&session.client).get(&session.node)).await?;
                if last_heartbeat(&lease) == request.heartbeat {
                    return Ok(request);
                }
            }
            requests.changed().await?;
        }
    }

    pub async fn answer_fence_request(&self, answer: &Answer) -> Result<()> {
        let session = self.session().await?;
        let patch = json!({ "metadata": { "annotations": { ANSWER: encode(answer)? } } });
        ask(session.nodes().patch(&session.node, &as_ours(), &Patch::Merge(patch))).await.map(drop)
    }
}
