//! The node's side of a hold.

use std::time::SystemTime;

use anyhow::Result;
use kube::api::{Patch, PostParams};
use serde_json::{Value, json};

use super::state::{QUESTION, TRAFFIC_LEFT, WOULD_BE_HELD};
use crate::client::{Refusal, as_ours, ask};
use crate::node::Kubernetes;
use crate::pods::find;

/// Whether the controller answers just now, and would hold this pod's eviction.
pub async fn would_be_held(client: &kube::Client, name: &str) -> bool {
    let Ok((pods, name)) = find(client, name) else { return false };
    let eviction = json!({
        "apiVersion": "policy/v1", "kind": "Eviction",
        "metadata": { "name": name, "annotations": { QUESTION: "true" } },
    });
    let dry_run = PostParams { dry_run: true, field_manager: None };
    let answer =
        ask(pods.create_subresource::<Value, Value>("eviction", name, &dry_run, &eviction)).await;
    answer.is_err_and(|error| {
        error.downcast_ref::<Refusal>().is_some_and(|it| it.reason == WOULD_BE_HELD)
    })
}

impl Kubernetes {
    pub async fn report_traffic(&self, uid: &str, name: &str, has_left: bool) -> Result<()> {
        let (pods, name) = find(&self.session().await?.client, name)?;
        let (status, reason) = if has_left { ("True", "WaitOver") } else { ("False", "Watching") };
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let condition = json!({ "type": TRAFFIC_LEFT, "status": status, "reason": reason, "lastProbeTime": now });
        let patch = json!({ "metadata": { "uid": uid }, "status": { "conditions": [condition] } });
        ask(pods.patch_status(name, &as_ours(), &Patch::Strategic(patch))).await.map(drop)
    }
}
