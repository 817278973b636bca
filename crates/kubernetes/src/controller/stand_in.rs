//! A deleted node cannot be tainted, and the detach controller waits six minutes for it. So a Node
//! of the same name stands in for it, out of service, until its attachments are gone.

use anyhow::Result;
use fleet::member::{Level, Member};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams, Preconditions};
use serde_json::json;

use super::KubernetesController;
use super::taints::{self, STAND_IN};
use crate::client::{ask, code_of};

impl KubernetesController {
    pub(super) async fn stand_in_for(&self, member: &Member) -> Result<()> {
        let node: Node = serde_json::from_value(json!({
            "metadata": {
                "name": member.name,
                "labels": { STAND_IN: "true" },
                "annotations": { "volumes.kubernetes.io/controller-managed-attach-detach": "true" },
            },
            "spec": { "taints": taints::at(Level::Freed, Vec::new()) },
        }))?;
        match ask(self.nodes().create(&PostParams::default(), &node)).await {
            Err(error) if code_of(&error) != Some(409) => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) async fn dismiss_if_done(&self, node: &Node) -> Result<()> {
        if !self.attachments_of(&node.name_any()).await.is_empty() {
            return Ok(());
        }
        let preconditions =
            Some(Preconditions { uid: node.uid(), resource_version: node.resource_version() });
        let params = DeleteParams { preconditions, ..DeleteParams::default() };
        match ask(self.nodes().delete_opt(&node.name_any(), &params)).await {
            Err(error) if code_of(&error) != Some(409) => Err(error),
            _ => Ok(()),
        }
    }
}
