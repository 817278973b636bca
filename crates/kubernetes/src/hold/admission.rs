//! The webhook's decisions. Whatever goes wrong, the request is allowed.

use std::time::Duration;

use anyhow::Result;
use facts::text::one_line;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::DeleteParams;
use kube::{Api, Client, ResourceExt};
use model::cluster::Eviction;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::budget;
use super::state::{self, Hold, QUESTION, TRAFFIC_LEFT};
use super::wait::wait;
use crate::annotation::now;
use crate::client::ask;
use crate::cordon;
use crate::evict::{How, only, remove};
use crate::pods::{has_condition, is_mirror, title};

/// How long one call waits. The manifest gives a deletion 30 seconds and an eviction 10, since every
/// eviction in the cluster would wait that long for a controller that has hung.
const DELETION: Duration = Duration::from_secs(25);
const EVICTION: Duration = Duration::from_secs(7);
/// kube-controller-manager has five workers for all ReplicaSets, and one of them waits with us. Its
/// first call is long enough for an ordinary hold. After that it comes back whenever the pod changes.
const CONTROLLER_MANAGER: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(1));
/// For the requests that follow the wait.
const SLACK: Duration = Duration::from_secs(2);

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
    user_info: Value,
    /// How long the API server will wait. It asks again within one deletion if the pod has changed,
    /// even after a refusal, and then has only what is left of its 34 seconds.
    #[serde(skip)]
    pub timeout: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Allow,
    /// With whether the caller's client library is to ask again by itself.
    StillHeld {
        retry: bool,
    },
    BudgetRefuses(String),
    WouldBeHeld,
    /// kubelet is not to make a held pod Ready.
    StaysUnready,
}

pub async fn decide(client: &Client, request: &Request) -> Decision {
    let decided = match (request.operation.as_str(), request.sub_resource.as_str()) {
        ("UPDATE", "status") => return guard_readiness(request, now()),
        ("DELETE", "") | ("CREATE", "eviction") => {
            timeout(request.longest_wait(false) + SLACK, hold(client, request)).await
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

    fn is_from_controller_manager(&self) -> bool {
        let user = self.user_info["username"].as_str().unwrap_or_default();
        let account = user.strip_prefix("system:serviceaccount:kube-system:").unwrap_or_default();
        user == "system:kube-controller-manager"
            || matches!(
                account,
                "replicaset-controller"
                    | "statefulset-controller"
                    | "daemon-set-controller"
                    | "replication-controller"
            )
    }

    fn longest_wait(&self, is_held: bool) -> Duration {
        let usual = match self.is_from_controller_manager() {
            _ if self.is_eviction() => EVICTION,
            false => DELETION,
            true if is_held => CONTROLLER_MANAGER.1,
            true => CONTROLLER_MANAGER.0,
        };
        self.timeout
            .map_or(usual, |it| usual.min(it.saturating_sub(SLACK + Duration::from_secs(1))))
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

async fn hold(client: &Client, request: &Request) -> Result<Decision> {
    let began = Instant::now();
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
        && let Some(decision) = rehearse(client, request, &pod).await?
    {
        return Ok(decision);
    }
    // Our changes to the pod have the API server ask once more.
    let is_over =
        before.as_ref().is_some_and(|it| it.is_given_up || has_condition(&pod, TRAFFIC_LEFT));
    let end = began + request.longest_wait(before.is_some());
    if !is_over && !wait(&pods, &pod, before, end).await? {
        return Ok(Decision::StillHeld { retry: !request.is_from_controller_manager() });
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
    Ok(node.is_some_and(|it| cordon::is_ready(&it)))
}

/// Other webhooks are asked beside us, and the budget after us. Returns the answer, if the pod would
/// not be deleted anyway.
async fn rehearse(client: &Client, request: &Request, pod: &Pod) -> Result<Option<Decision>> {
    let how = if request.is_eviction() { How::DryRun } else { How::DryRunDelete };
    let refusal =
        match remove(client, &pod.uid().unwrap_or_default(), title(pod).as_str(), how).await? {
            Eviction::Refused(reason) if request.is_eviction() => Some(reason),
            // The real one fails in the same way, and says why.
            Eviction::Refused(_) | Eviction::Failed(_) => return Ok(Some(Decision::Allow)),
            _ if request.is_eviction() && has_condition(pod, "Ready") => {
                budget::reserve(client, pod).await?
            }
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
