//! Tries the credential with dry runs, which pass through authorisation and admission.

use anyhow::{Context, Result};
use kube::api::Patch;
use serde_json::json;

use super::client::{as_ours, ask};
use super::{FACT, Kubernetes};
use crate::doctor::{Check, Finding};
use crate::text::one_line;

impl Kubernetes {
    pub async fn examine(&self) -> Vec<Finding> {
        vec![match self.try_rights().await {
            Ok(()) => Check::Credentials.ok("the credential may cordon, evict and publish"),
            Err(error) => Check::Credentials.failure(
                one_line(error),
                "see that the API server answers, and that kubernetes.kubeconfig is kubelet's own",
            ),
        }]
    }

    async fn try_rights(&self) -> Result<()> {
        let session = self.session().await.context("Kubernetes cannot be asked")?;
        let (nodes, trial) = (session.nodes(), as_ours().dry_run());
        let cordon = Patch::Merge(json!({ "spec": { "unschedulable": true } }));
        ask(nodes.patch(&session.node, &trial, &cordon)).await.context("trying a cordon")?;
        let fact = Patch::Strategic(json!({ "metadata": { "annotations": { FACT: "trial" } } }));
        ask(nodes.patch_status(&session.node, &trial, &fact))
            .await
            .context("trying to publish a fact")?;
        self.forecast().await.context("trying the evictions").map(drop)
    }
}
