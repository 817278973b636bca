//! The cordon, and the annotation that is written with it to say that it is ours.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch};
use model::cluster::Mark;
use serde_json::{Value, json};

use crate::client::{MANAGER, Session, as_ours, ask};
use crate::node::Kubernetes;

/// Its value is the boot in which the node was cordoned.
const CORDONED: &str = "node-watcher/cordoned";

pub fn is_schedulable(node: &Node) -> bool {
    node.spec.as_ref().and_then(|spec| spec.unschedulable) != Some(true)
}

/// Whoever uncordons a node and cordons it again becomes the field's manager.
pub fn is_cordoned_by_others(node: &Node) -> bool {
    let others = node.managed_fields().iter().filter(|it| it.manager.as_deref() != Some(MANAGER));
    let mut fields = others.filter_map(|it| it.fields_v1.as_ref());
    fields.any(|it| it.0.pointer("/f:spec/f:unschedulable").is_some())
}

pub fn mark(node: &Node, boot_id: &str) -> Option<Mark> {
    let boot = node.annotations().get(CORDONED)?;
    Some(if is_schedulable(node) || is_cordoned_by_others(node) {
        Mark::Superseded
    } else if boot == boot_id {
        Mark::ThisBoot
    } else {
        Mark::EarlierBoot
    })
}

pub fn is_silent(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|it| it.type_ == "Ready" && it.status == "Unknown")
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

pub fn unready(node: &Node, boot_id: &str) -> Option<String> {
    let status = node.status.clone().unwrap_or_default();
    let boot = status.node_info.unwrap_or_default().boot_id.replace('-', "");
    (!is_ready(node) || boot != boot_id)
        .then(|| "kubelet has not reported it Ready in this boot".to_owned())
}

impl Kubernetes {
    pub async fn cordon(&self) -> Result<()> {
        let session = self.session().await?;
        let node = ask(session.nodes().get(&session.node)).await?;
        if is_schedulable(&node) || mark(&node, &self.boot_id) == Some(Mark::EarlierBoot) {
            patch(&session, &node, json!(self.boot_id), json!({ "unschedulable": true })).await?;
        }
        Ok(())
    }

    pub async fn uncordon(&self, only_forget: bool) -> Result<()> {
        let session = self.session().await?;
        let node = ask(session.nodes().get(&session.node)).await?;
        let is_ours = mark(&node, &self.boot_id).is_some_and(|mark| mark != Mark::Superseded);
        ensure!(is_ours != only_forget, "the node's cordon has just changed");
        let spec = if is_ours { json!({ "unschedulable": null }) } else { json!({}) };
        patch(&session, &node, Value::Null, spec).await
    }

    /// kubelet would register the node again, so it stops first.
    pub async fn leave(&self, stop_agent: impl Future<Output = Result<()>>) -> Result<()> {
        let session = self.session().await?;
        let may = session.may("delete", "", "nodes", &session.node).await?;
        ensure!(may, "this credential may not delete the Node, and kubelet's own never may");
        self.try_without_agent()
            .await
            .context("the API can be reached only through this node's agent")?;
        stop_agent.await?;
        self.end_session().await;
        ask(self.session().await?.nodes().delete_opt(&session.node, &DeleteParams::default()))
            .await
            .map(drop)
    }
}

/// Fails if the node has changed since it was read.
async fn patch(session: &Session, node: &Node, mark: Value, spec: Value) -> Result<()> {
    let metadata =
        json!({ "resourceVersion": node.resource_version(), "annotations": { CORDONED: mark } });
    let patch = Patch::Merge(json!({ "metadata": metadata, "spec": spec }));
    ask(session.nodes().patch(&session.node, &as_ours(), &patch)).await.map(drop)
}
