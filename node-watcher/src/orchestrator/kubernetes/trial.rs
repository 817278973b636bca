//! Tries the credential with dry runs, which pass through authorisation and admission.

use anyhow::{Context, Result};
use kube::api::Patch;
use serde_json::json;

use super::client::{as_ours, ask};
use super::{FACT, Kubernetes};
use crate::doctor::{Check, Finding};
use crate::model::cluster::Forecast;
use crate::text::{listed, one_line};

impl Kubernetes {
    pub async fn examine(&self) -> Vec<Finding> {
        let forecast = match self.try_rights().await {
            Ok(forecast) => forecast,
            Err(error) => {
                let fix = "see that the API server answers, and that kubernetes.kubeconfig is kubelet's own";
                return vec![Check::Credentials.failure(one_line(error), fix)];
            }
        };
        let moving = || forecast.workloads.iter().filter(|it| !it.stays);
        let blocked =
            moving().filter_map(|it| Some(format!("{}: {}", it.name, it.blocked.as_ref()?)));
        vec![match listed(blocked).as_str() {
            "" if moving().count() == 0 => Check::Credentials.ok("the credential may cordon and publish; there is no pod to try an eviction on"),
            "" => Check::Credentials.ok("the credential may cordon, evict and publish"),
            blocked => Check::Credentials.warning(
                format!("the credential may cordon and publish, but these evictions are refused just now: {blocked}"),
                "give their budgets room, or mend the policy that denies them",
            ),
        }]
    }

    async fn try_rights(&self) -> Result<Forecast> {
        let session = self.session().await.context("Kubernetes cannot be asked")?;
        let (nodes, trial) = (session.nodes(), as_ours().dry_run());
        let cordon = Patch::Merge(json!({ "spec": { "unschedulable": true } }));
        ask(nodes.patch(&session.node, &trial, &cordon)).await.context("trying a cordon")?;
        let fact = Patch::Strategic(json!({ "metadata": { "annotations": { FACT: "trial" } } }));
        ask(nodes.patch_status(&session.node, &trial, &fact))
            .await
            .context("trying to publish a fact")?;
        self.forecast().await.context("trying the evictions")
    }
}
