//! A roll's order and the node's report, each an annotation. NodeRestriction keeps a node from
//! writing another's.

use std::convert::Infallible;
use std::pin::pin;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::Patch;
use model::roll::{Report, RollMessages, encode};
use serde_json::json;

use crate::client::{as_ours, ask};
use crate::node::Kubernetes;
use crate::watch::{Mirror, follow};

pub const ORDER: &str = "node-watcher/roll-order";
const REPORT: &str = "node-watcher/roll-report";
/// A label, so that the nodes that have it can be listed.
pub const REBOOT_REQUEST: &str = "node-watcher/wants-reboot";

pub fn messages(node: &Node) -> RollMessages {
    let text = |name: &str| node.annotations().get(name).cloned();
    RollMessages { order: text(ORDER), report: text(REPORT) }
}

impl Kubernetes {
    pub async fn follow_roll_messages(&self, deliver: impl Fn(RollMessages)) -> Result<Infallible> {
        let session = self.session().await?;
        let mut events =
            pin!(follow(session.nodes(), &format!("metadata.name={}", session.node), 60));
        let mut nodes = Mirror::<Node>::default();
        loop {
            nodes.take(events.next().await.context("the watch has ended")??);
            nodes.objects.iter().flat_map(|it| it.values()).map(messages).for_each(&deliver);
        }
    }

    pub async fn report(&self, report: &Report) -> Result<()> {
        let session = self.session().await?;
        let patch = json!({ "metadata": {
            "annotations": { REPORT: encode(report) },
            "labels": { REBOOT_REQUEST: report.wants_reboot.then_some("true") },
        } });
        ask(session.nodes().patch(&session.node, &as_ours(), &Patch::Merge(patch))).await.map(drop)
    }
}
