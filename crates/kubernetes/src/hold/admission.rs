//! The webhook's decisions. Whatever goes wrong, the request is allowed.

use std::pin::pin;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use facts::text::one_line;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::{DeleteParams, ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use model::cluster::Eviction;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::budget;
use super::state::{self, HELD, Hold, QUESTION, TRAFFIC_LEFT};
use crate::annotation::now;
use crate::client::{as_ours, ask};
use crate::evict::{How, only, remove};
use crate::pods::{has_condition, is_mirror, title};
use crate::watch::{Mirror, follow};

/// The API server waits 30 seconds for a webhook.
const LONGEST_CALL: Duration = Duration::from_secs(25);
/// A hold outlasts a call by this many seconds, in which the caller comes back or the pod is deleted.
const LINGER: u64 = 10;
/// client-go asks again ten times when it is told to, so `kubectl delete` sees no error in this time.
const LONGEST_HOLD: u64 = 240;
/// A daemon that has not reported for this long is not running.
const SILENCE: Duration = Duration::from_secs(8);

/// The parts of an AdmissionRequest that are read.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    pub uid: String,
    operation: String,
    sub_resource: String,
    namespace: String,
    /// It is empty when a whole collection is deleted, which has one timeout for all its pods.
    name: String,
    dry_run: bool,
    object: Value,
    old_object: Option<Pod>,
    options: Value,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Allow,
    /// The caller is to ask again at once.
    StillHeld,
    BudgetRefuses(String),
    WouldBeHeld,
    /// kubelet is not to make a held pod Ready.
    StaysUnready,
}

pub async fn decide(client: &Client, request: &Request) -> Decision {
    let end = Instant::now() + LONGEST_CALL;
    let decided = match (request.operation.as_str(), request.sub_resource.as_str()) {
        ("UPDATE", "status") => return guard_readiness(request, now()),
        ("DELETE", "") | ("CREATE", "eviction") => {
            timeout_at(end + Duration::from_secs(3), hold(client, request, end)).await
        }
        _ => return Decision::Allow,
    };
    decided.unwrap_or_else(|late| Err(late.into())).unwrap_or_else(|error| {
        let name = one_line(format!("{}/{}", request.namespace, request.name));
        tracing::warn!("Pod {name} is not held, and may lose requests: {}", one_line(error));
        Decision::Allow
    })
}

pub fn guard_readiness(request: &Request, now: u64) -> Decision {
    let is_kept_out = |old: &Pod| {
        old.metadata.deletion_timestamp.is_none()
            && Hold::of(old, now).is_some()
            && !has_condition(old, "Ready")
    };
    let becomes_ready =
        Pod::deserialize(&request.object).is_ok_and(|new| has_condition(&new, "Ready"));
    match becomes_ready && request.old_object.as_ref().is_some_and(is_kept_out) {
        true => Decision::StaysUnready,
        false => Decision::Allow,
    }
}

impl Request {
    fn is_eviction(&self) -> bool {
        self.sub_resource == "eviction"
    }

    fn delete_options(&self) -> &Value {
        if self.is_eviction() { &self.object["deleteOptions"] } else { &self.options }
    }

    fn is_question(&self) -> bool {
        self.dry_run && self.object["metadata"]["annotations"].get(QUESTION).is_some()
    }

    /// Whether it would have this pod signalled, and gives it a grace period.
    pub fn stops_gracefully(&self, pod: &Pod) -> bool {
        let options = self.delete_options();
        let is_dry_run =
            self.dry_run || options["dryRun"].as_array().is_some_and(|it| !it.is_empty());
        let meant = self.old_object.as_ref().and_then(ResourceExt::uid);
        let meant = options["preconditions"]["uid"].as_str().or(meant.as_deref());
        (!is_dry_run || self.is_question())
            && options["gracePeriodSeconds"] != 0
            // Our own changes would make it fail.
            && options["preconditions"]["resourceVersion"].is_null()
            && meant.is_none_or(|uid| pod.uid().as_deref() == Some(uid))
            && pod.metadata.deletion_timestamp.is_none()
            && pod.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Running"))
            && !is_mirror(pod)
    }
}

async fn hold(client: &Client, request: &Request, end: Instant) -> Result<Decision> {
    if request.name.is_empty() || request.dry_run && !request.is_question() {
        return Ok(Decision::Allow);
    }
    let pods = Api::<Pod>::namespaced(client.clone(), &request.namespace);
    let pod = ask(pods.get_opt(&request.name)).await?;
    let Some(pod) = pod.filter(|it| request.stops_gracefully(it)) else {
        return Ok(Decision::Allow);
    };
    let before = Hold::of(&pod, now());
    if before.is_none() && !is_wanted(client, request, &pod).await? {
        return Ok(Decision::Allow);
    }
    if request.is_question() {
        return Ok(Decision::WouldBeHeld);
    }
    if before.is_none()
        && request.is_eviction()
        && let Some(decision) = take_from_budget(client, &pod).await?
    {
        return Ok(decision);
    }
    // Our changes to the pod have the API server ask once more.
    let is_over =
        before.as_ref().is_some_and(|it| it.is_given_up || has_condition(&pod, TRAFFIC_LEFT));
    if !is_over && !wait(&pods, &pod, before, end).await? {
        return Ok(Decision::StillHeld);
    }
    if request.is_eviction() {
        delete_if_never_evictable(client, &pods, &pod, request).await?;
    }
    Ok(Decision::Allow)
}

async fn is_wanted(client: &Client, request: &Request, pod: &Pod) -> Result<bool> {
    if request.is_eviction() {
        let namespace: Namespace = ask(Api::all(client.clone()).get(&request.namespace)).await?;
        if !state::holds_evictions(pod, &namespace) {
            return Ok(false);
        }
    }
    let Some(name) = pod.spec.as_ref().and_then(|it| it.node_name.as_ref()) else {
        return Ok(false);
    };
    let node = ask(Api::<Node>::all(client.clone()).get_opt(name)).await?;
    Ok(node.is_some_and(|it| crate::cordon::is_ready(&it)))
}

/// The API server asks the budget only after its webhooks. Returns the answer, if it cannot go now.
async fn take_from_budget(client: &Client, pod: &Pod) -> Result<Option<Decision>> {
    let refusal =
        match remove(client, &pod.uid().unwrap_or_default(), title(pod).as_str(), How::DryRun)
            .await?
        {
            Eviction::Refused(reason) => Some(reason),
            // The real one fails in the same way, and says why.
            Eviction::Failed(_) => return Ok(Some(Decision::Allow)),
            _ if has_condition(pod, "Ready") => budget::reserve(client, pod).await?,
            _ => None,
        };
    Ok(refusal.map(Decision::BudgetRefuses))
}

/// A budget that needs no healthy pod lets a Ready one go, and never the last one once it is unready.
/// The eviction then finds the pod deleted, and succeeds.
async fn delete_if_never_evictable(
    client: &Client,
    pods: &Api<Pod>,
    pod: &Pod,
    request: &Request,
) -> Result<()> {
    let status = budget::of(client, pod).await?.and_then(|it| it.status);
    if status.is_some_and(|it| {
        it.desired_healthy == 0 && it.disruptions_allowed == 0 && it.expected_pods > 0
    }) {
        let grace_period_seconds = request.delete_options()["gracePeriodSeconds"]
            .as_u64()
            .and_then(|it| it.try_into().ok());
        let delete = DeleteParams {
            preconditions: Some(only(pod)),
            grace_period_seconds,
            ..DeleteParams::default()
        };
        ask(pods.delete_opt(&pod.name_any(), &delete)).await?;
    }
    Ok(())
}

/// Begins or renews the hold. Returns whether the pod may now be signalled.
async fn wait(pods: &Api<Pod>, pod: &Pod, before: Option<Hold>, end: Instant) -> Result<bool> {
    let since = before.as_ref().map_or(now(), |it| it.since);
    let mut hold =
        Hold { since, until: now() + LONGEST_CALL.as_secs() + LINGER, ..Hold::default() };
    if before.is_none() && state::report(pod).is_some() {
        set_condition(pods, pod, json!({ "type": TRAFFIC_LEFT, "$patch": "delete" })).await?;
    }
    store(pods, pod, Some(&hold)).await?;
    if has_condition(pod, "Ready") {
        let at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let message = "node-watcher holds its deletion until its traffic has left";
        set_condition(pods, pod, json!({ "type": "Ready", "status": "False", "reason": "TrafficLeaving", "message": message, "lastTransitionTime": at })).await?;
    }
    let age = Duration::from_secs(now().saturating_sub(since));
    let give_up = Instant::now() + Duration::from_secs(LONGEST_HOLD).saturating_sub(age);
    let mut heard = state::report(pod).filter(|_| before.is_some()).cloned();
    let mut silent_at =
        Instant::now() + if heard.is_some() { SILENCE } else { SILENCE.saturating_sub(age) };
    let mut events = pin!(follow(pods.clone(), &format!("metadata.name={}", pod.name_any()), 30));
    let mut mirror = Mirror::<Pod>::default();
    let why = loop {
        tokio::select! {
            Some(event) = events.next() => drop(mirror.take(event?)),
            () = sleep_until(silent_at) => break "the daemon on its node does not report",
            () = sleep_until(give_up) => break "the longest hold is over",
            () = sleep_until(end) => return Ok(false),
        }
        let Some(seen) = &mirror.objects else { continue };
        let now = pod
            .uid()
            .and_then(|uid| seen.get(&uid))
            .filter(|it| it.metadata.deletion_timestamp.is_none());
        let Some(now) = now.filter(|it| !has_condition(it, TRAFFIC_LEFT)) else { return Ok(true) };
        if state::report(now) != heard.as_ref() {
            (heard, silent_at) = (state::report(now).cloned(), Instant::now() + SILENCE);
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

/// Takes our marks off the pods whose holds have run out. They have no effect by then.
pub async fn clear_lapsed(client: &Client) -> Result<()> {
    for pod in
        ask(Api::<Pod>::all(client.clone()).list(&ListParams::default().labels(HELD))).await?
    {
        if Hold::of(&pod, now()).is_none() && pod.metadata.deletion_timestamp.is_none() {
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
