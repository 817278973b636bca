//! Takes a pod from its disruption budget before it is made unready, as an eviction would before it
//! deletes one. Two evictions that both saw room for one cannot both get it.

use std::time::SystemTime;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ListParams, Patch};
use kube::core::{Selector, SelectorExt};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::client::{as_ours, ask, code_of};

const ATTEMPTS: usize = 20;

fn budgets(client: &Client, pod: &Pod) -> Api<PodDisruptionBudget> {
    Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default())
}

/// The API server refuses to evict a pod that has several, so there is at most one here.
pub async fn of(client: &Client, pod: &Pod) -> Result<Option<PodDisruptionBudget>> {
    let covers = |budget: &PodDisruptionBudget| {
        let selector = budget.spec.as_ref().and_then(|it| it.selector.clone());
        selector
            .and_then(|it| Selector::try_from(it).ok())
            .is_some_and(|it| it.matches(pod.labels()))
    };
    Ok(ask(budgets(client, pod).list(&ListParams::default())).await?.into_iter().find(covers))
}

/// Returns why it cannot be spared.
pub async fn reserve(client: &Client, pod: &Pod) -> Result<Option<String>> {
    for _ in 0..ATTEMPTS {
        let Some(budget) = of(client, pod).await? else { return Ok(None) };
        let (name, status) = (budget.name_any(), budget.status.clone().unwrap_or_default());
        if status.disrupted_pods.is_some_and(|it| it.contains_key(&pod.name_any())) {
            return Ok(None);
        }
        if status.disruptions_allowed <= 0
            || status.observed_generation < budget.metadata.generation
        {
            return Ok(Some(format!(
                "The disruption budget {name} has no room for another eviction"
            )));
        }
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let patch = json!({
            "metadata": { "resourceVersion": budget.resource_version() },
            "status": { "disruptionsAllowed": status.disruptions_allowed - 1, "disruptedPods": { pod.name_any(): now } },
        });
        match ask(budgets(client, pod).patch_status(&name, &as_ours(), &Patch::Merge(patch))).await
        {
            Err(error) if code_of(&error) == Some(409) => {}
            written => return written.map(|_| None),
        }
    }
    bail!("its disruption budget keeps changing")
}

/// Kubernetes would do it by itself, after two minutes.
pub async fn give_back(client: &Client, pod: &Pod) -> Result<()> {
    let has_it = |it: &PodDisruptionBudget| {
        it.status
            .as_ref()
            .and_then(|it| it.disrupted_pods.as_ref())
            .is_some_and(|it| it.contains_key(&pod.name_any()))
    };
    let Some(budget) = of(client, pod).await?.filter(has_it) else { return Ok(()) };
    let patch = Patch::Merge(json!({ "status": { "disruptedPods": { pod.name_any(): null } } }));
    ask(budgets(client, pod).patch_status(&budget.name_any(), &as_ours(), &patch)).await.map(drop)
}
