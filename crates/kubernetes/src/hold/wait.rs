//! Holds one pod: makes it unready, and waits for its node's word.

use std::pin::pin;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::budget;
use super::state::{self, HELD, Hold, TRAFFIC_LEFT};
use crate::annotation::now;
use crate::client::{as_ours, ask};
use crate::pods::{has_condition, title};
use crate::watch::{Mirror, follow};

/// A hold outlasts a call by this many seconds, in which the caller comes back or the pod is deleted.
const LINGER: u64 = 15;
/// client-go asks again ten times when it is told to, so `kubectl delete` sees no error in this time.
const LONGEST_HOLD: u64 = 240;
/// A daemon that has not reported for this many seconds is not running.
const SILENCE: u64 = 8;

impl Hold {
    fn hear(&mut self, pod: &Pod) {
        let report = state::report(pod).and_then(|it| it.last_probe_time.clone());
        if report != self.last_report {
            (self.last_report, self.heard_at) = (report, now());
        }
    }
}

/// Begins or renews the hold, and waits until `end` at most. Returns whether the pod may be signalled.
pub async fn wait(pods: &Api<Pod>, pod: &Pod, before: Option<Hold>, end: Instant) -> Result<bool> {
    let is_new = before.is_none();
    let mut hold = before.unwrap_or(Hold { since: now(), heard_at: now(), ..Hold::default() });
    hold.until = now() + end.saturating_duration_since(Instant::now()).as_secs() + LINGER;
    if !is_new {
        hold.hear(pod);
    } else if state::report(pod).is_some() {
        set_condition(pods, pod, json!({ "type": TRAFFIC_LEFT, "$patch": "delete" })).await?;
    }
    store(pods, pod, Some(&hold)).await?;
    if has_condition(pod, "Ready") {
        let unready = json!({
            "type": "Ready", "status": "False", "reason": "TrafficLeaving",
            "message": "node-watcher holds its deletion until its traffic has left",
            "lastTransitionTime": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        });
        set_condition(pods, pod, unready).await?;
    }
    let mut events = pin!(follow(pods.clone(), &format!("metadata.name={}", pod.name_any()), 30));
    let mut mirror = Mirror::<Pod>::default();
    let until = |moment: u64| sleep(Duration::from_secs(moment.saturating_sub(now())));
    let why = loop {
        tokio::select! {
            Some(event) = events.next() => drop(mirror.take(event?)),
            () = until(hold.heard_at + SILENCE) => break "the daemon on its node does not report",
            () = until(hold.since + LONGEST_HOLD) => break "the longest hold is over",
            () = sleep_until(end) => return Ok(false),
        }
        let Some(seen) = &mirror.objects else { continue };
        match pod.uid().and_then(|uid| seen.get(&uid)) {
            Some(it)
                if it.metadata.deletion_timestamp.is_none() && !has_condition(it, TRAFFIC_LEFT) =>
            {
                hold.hear(it)
            }
            _ => return Ok(true),
        }
    };
    tracing::warn!("Pod {} is held no longer, and may lose requests: {why}", title(pod));
    hold.is_given_up = true;
    store(pods, pod, Some(&hold)).await.map(|()| true)
}

async fn set_condition(pods: &Api<Pod>, pod: &Pod, condition: Value) -> Result<()> {
    let patch =
        json!({ "metadata": { "uid": pod.uid() }, "status": { "conditions": [condition] } });
    ask(pods.patch_status(&pod.name_any(), &as_ours(), &Patch::Strategic(patch))).await.map(drop)
}

async fn store(pods: &Api<Pod>, pod: &Pod, hold: Option<&Hold>) -> Result<()> {
    let metadata = json!({
        "uid": pod.uid(),
        // A hold that has just been renewed is not to be cleared.
        "resourceVersion": pod.resource_version().filter(|_| hold.is_none()),
        "labels": { HELD: hold.map(|_| "true") },
        "annotations": { HELD: hold.map(serde_json::to_string).transpose()? },
    });
    ask(pods.patch(&pod.name_any(), &as_ours(), &Patch::Merge(json!({ "metadata": metadata }))))
        .await
        .map(drop)
}

/// Takes our marks off the pods whose holds have run out, and gives them back to their budgets.
pub async fn clear_lapsed(client: &Client) -> Result<()> {
    for pod in
        ask(Api::<Pod>::all(client.clone()).list(&ListParams::default().labels(HELD))).await?
    {
        if Hold::of(&pod, now()).is_none() && pod.metadata.deletion_timestamp.is_none() {
            budget::give_back(client, &pod).await?;
            store(
                &Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default()),
                &pod,
                None,
            )
            .await?;
        }
    }
    Ok(())
}
