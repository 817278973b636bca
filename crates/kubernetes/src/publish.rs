//! The newest fact and the node's conditions, written together.

use std::time::SystemTime;

use anyhow::Result;
use facts::{Record, last_word, rotations};
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;
use kube::api::Patch;
use model::cluster::NodeConditions;
use serde_json::{Value, json};

use crate::client::{as_ours, ask};
use crate::node::Kubernetes;

pub const FACT: &str = "node-watcher/fact";
pub const ROTATIONS: &str = "node-watcher/key-rotations";
pub const SHUTTING_DOWN: &str = "GracefulNodeShutdownInProgress";
/// The reason on each of our conditions, by which they are told from other people's.
const REASON: &str = "NodeWatcher";
/// All of an object's annotations may have 256 KiB.
const LARGEST_FACT: usize = 192 * 1024;

impl Kubernetes {
    /// `facts` ends with the newest.
    pub async fn publish(&self, facts: &[Record], node_conditions: &NodeConditions) -> Result<()> {
        let published = self.write(facts, node_conditions).await;
        if published.is_err() {
            self.end_session().await;
        }
        published
    }

    async fn write(&self, facts: &[Record], node_conditions: &NodeConditions) -> Result<()> {
        let session = self.session().await?;
        let mut node = ask(session.nodes().get(&session.node)).await?;
        // An older fact must not stay in the place of one that does not fit.
        let fact = last_word(facts)
            .map(|it| it.to_line().trim_end().to_owned())
            .filter(|it| it.len() <= LARGEST_FACT);
        let rotations = Some(rotations(facts)).filter(|it| !it.is_empty());
        let conditions = conditions(&node, node_conditions);
        if !conditions.is_empty() || node.annotations().get(FACT) != fact.as_ref() {
            let patch = json!({
                "metadata": { "uid": node.uid(), "annotations": { FACT: fact, ROTATIONS: rotations } },
                "status": { "conditions": conditions },
            });
            node = ask(session.nodes().patch_status(
                &session.node,
                &as_ours(),
                &Patch::Strategic(patch),
            ))
            .await?;
        }
        if let Err(error) = self.report_unstaged(&session, &node, &node_conditions.unstaged).await {
            tracing::debug!("volumesInUse is left to kubelet's next report: {error:#}");
        }
        self.announce(&session, facts).await;
        Ok(())
    }
}

/// Those that have to change. One that someone else has set to True is left to them.
pub(crate) fn conditions(node: &Node, node_conditions: &NodeConditions) -> Vec<Value> {
    let said = |text: &Option<String>, otherwise: &str| {
        (text.is_some(), text.clone().unwrap_or(otherwise.into()))
    };
    let wanted = [
        (SHUTTING_DOWN, said(&node_conditions.shutting_down, "No shutdown is under way")),
        ("DrainInProgress", said(&node_conditions.draining, "No drain is under way")),
        ("Drained", said(&node_conditions.drained, "The node is not drained")),
        ("MountsGone", (node_conditions.mounts_gone, node_conditions.mounts.clone())),
    ];
    let present: Vec<&NodeCondition> =
        node.status.iter().flat_map(|it| &it.conditions).flatten().collect();
    let now = json!(humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
    let change = |(kind, (holds, message)): (&str, (bool, String))| {
        let status = if holds { "True" } else { "False" };
        let before = present.iter().find(|it| it.type_ == kind);
        let is_theirs =
            before.is_some_and(|it| it.status == "True" && it.reason.as_deref() != Some(REASON));
        let same = before.filter(|it| it.status == status);
        if is_theirs && kind != "MountsGone"
            || same.is_some_and(|it| it.message.as_ref() == Some(&message))
        {
            return None;
        }
        let since = same.map_or(now.clone(), |it| json!(it.last_transition_time));
        Some(json!({
            "type": kind, "status": status, "reason": REASON, "message": message,
            "lastHeartbeatTime": now, "lastTransitionTime": since,
        }))
    };
    wanted.into_iter().filter_map(change).collect()
}
