//! The controller's side of a surge. Each pass compares the nodes' requests with the pods that are
//! out of their ReplicaSets, so a new leader needs nothing from the last.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::text::{Text, one_line};
use fleet::surge::Ending;
use futures_util::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod, PodCondition};
use kube::api::{DeleteParams, ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use model::cluster::{Eviction, Replacement};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::eligibility::{self, TEMPLATE_HASH};
use super::messages::{ANSWER, Answer, Request, Requests, SURGING, State, state_of};
use crate::annotation::now;
use crate::client::{as_ours, ask, code_of, pods_on};
use crate::evict::{How, only, remove};
use crate::pods::{controller, has_condition, is_finished, title};
use crate::{cordon, replacements};

/// The most seconds that a request stands.
const LONGEST: u64 = 24 * 3600;
const MOST_AT_ONCE: usize = 32;
/// An eviction that is held for longer is asked for again on the next pass.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(2);

/// The requests of each node that is up, by its name.
pub struct NodeRequests(BTreeMap<String, Requests>);

impl NodeRequests {
    pub fn of<'a>(nodes: impl Iterator<Item = &'a Node>) -> Self {
        Self(
            nodes
                .filter(|it| cordon::is_ready(it))
                .map(|it| (it.name_any(), Requests::of(it)))
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(|it| it.pods.is_empty())
    }

    /// Only the pod's own node can ask for it.
    pub(super) fn request_for(&self, pod: &Pod) -> Option<&Request> {
        self.of_its_node(pod)?.pods.get(&pod.uid()?)
    }

    fn of_its_node(&self, pod: &Pod) -> Option<&Requests> {
        self.0.get(pod.spec.as_ref()?.node_name.as_ref()?)
    }
}

/// Returns what there is to log, and whether any pod is out of its ReplicaSet.
pub async fn pass(client: &Client, requests: &NodeRequests) -> Result<(Vec<Ending>, bool)> {
    let mut pods =
        ask(Api::<Pod>::all(client.clone()).list(&ListParams::default().labels(SURGING)))
            .await?
            .items;
    for (node, _) in requests.0.iter().filter(|(_, it)| !it.pods.is_empty()) {
        let is_new =
            |it: &Pod| requests.request_for(it).is_some() && !it.labels().contains_key(SURGING);
        let asked: Vec<Pod> = pods_on(client, node).await?.into_iter().filter(is_new).collect();
        pods.extend(asked);
    }
    pods.retain(|it| it.metadata.deletion_timestamp.is_none());
    let tend = async |pod: &Pod| match tend(client, pod, requests).await {
        // The pod has changed since it was read.
        Err(error) if code_of(&error) == Some(409) => None,
        Err(error) => {
            Some(Ending::Pending(format!("The surge of {}: {}", title(pod), one_line(error))))
        }
        Ok(message) => message.map(|it| Ending::Over(format!("Pod {} {it}", title(pod)))),
    };
    let tended: Vec<_> =
        futures_util::stream::iter(&pods).map(tend).buffer_unordered(MOST_AT_ONCE).collect().await;
    Ok((tended.into_iter().flatten().collect(), !pods.is_empty()))
}

/// Returns what it has done to the pod, as the rest of a sentence.
async fn tend(client: &Client, pod: &Pod, requests: &NodeRequests) -> Result<Option<String>> {
    let (request, answer) = (requests.request_for(pod), Answer::of(pod));
    let is_answered =
        request.zip(answer.as_ref()).is_some_and(|(asked, it)| asked.id == it.request);
    match (pod.labels().contains_key(SURGING), request, answer) {
        (false, Some(request), _) if !is_answered => begin(client, pod, request).await,
        (false, ..) => Ok(None),
        (true, _, answer) if requests.of_its_node(pod).is_none() => {
            node_is_down(client, pod, answer).await
        }
        (true, Some(request), Some(before)) if !is_answered || now() <= before.until => {
            let until =
                if is_answered { before.until } else { now() + request.seconds.min(LONGEST) };
            let (state, detail) = new_instance(client, pod, before.wanted).await?;
            let answer =
                Answer { request: request.id.clone(), until, state, detail, ..before.clone() };
            if answer != before {
                patch(client, pod, Some(&answer), json!({})).await?;
            }
            Ok(None)
        }
        (true, request, answer) => end(client, pod, request, answer).await,
    }
}

async fn begin(client: &Client, pod: &Pod, request: &Request) -> Result<Option<String>> {
    let mut answer = Answer {
        request: request.id.clone(),
        until: now() + request.seconds.min(LONGEST),
        ..Answer::default()
    };
    let deployment = eligibility::deployment(client, pod).await?;
    let obstacle = eligibility::own_obstacle(client, pod)
        .await?
        .or(eligibility::owners_obstacle(deployment.as_ref()));
    let (None, Some(deployment)) = (&obstacle, deployment) else {
        (answer.state, answer.detail) = (State::Impossible, obstacle.unwrap_or_default());
        patch(client, pod, Some(&answer), json!({})).await?;
        return Ok(Some(format!("does not surge: {}", answer.detail)));
    };
    let serving =
        pods_of(client, &deployment).await?.iter().filter(|it| has_condition(it, "Ready")).count();
    (answer.wanted, answer.detail) =
        (serving.max(1), "its ReplicaSet has yet to make one more pod".to_owned());
    let labels = json!({ TEMPLATE_HASH: null, SURGING: pod.labels().get(TEMPLATE_HASH) });
    patch(
        client,
        pod,
        Some(&answer),
        json!({ "labels": labels, "ownerReferences": owners(pod, false) }),
    )
    .await?;
    Ok(Some("is out of its ReplicaSet, so that one more is made".to_owned()))
}

/// The node may be back in a moment, so the pod is deleted only once another serves.
async fn node_is_down(
    client: &Client,
    pod: &Pod,
    answer: Option<Answer>,
) -> Result<Option<String>> {
    let Answer { wanted, until, .. } = answer.unwrap_or(Answer { wanted: 1, ..Answer::default() });
    match new_instance(client, pod, wanted).await?.0 {
        State::Healthy => {
            let delete = DeleteParams { preconditions: Some(only(pod)), ..DeleteParams::default() };
            ask(pods_beside(client, pod).delete_opt(&pod.name_any(), &delete)).await?;
            Ok(Some("is deleted: its node is down, and its new instance has taken over".to_owned()))
        }
        // Of two pods that are not Ready, the ReplicaSet would delete the newer.
        State::Starting | State::Awaited if now() <= until => Ok(None),
        _ => put_back(client, pod, None).await,
    }
}

/// The drain has ended, or its time has, with the old pod still running.
async fn end(
    client: &Client,
    pod: &Pod,
    request: Option<&Request>,
    answer: Option<Answer>,
) -> Result<Option<String>> {
    // Both have traffic, and the ReplicaSet would delete either without warning.
    if new_instance(client, pod, answer.map_or(1, |it| it.wanted)).await?.0 == State::Healthy {
        let (uid, name) = (pod.uid().unwrap_or_default(), title(pod));
        match timeout(EVICTION_TIMEOUT, remove(client, &uid, name.as_str(), How::Evict)).await {
            Ok(Ok(Eviction::Accepted)) => {
                return Ok(Some("is evicted: its new instance has taken over".to_owned()));
            }
            Ok(Ok(_)) => {}
            Ok(Err(error)) => return Err(error),
            Err(_) => return Ok(None),
        }
    }
    put_back(client, pod, request).await
}

/// A `request` that still stands is answered, so that it does not begin another surge.
async fn put_back(client: &Client, pod: &Pod, request: Option<&Request>) -> Result<Option<String>> {
    let expired = request.map(|it| Answer {
        request: it.id.clone(),
        state: State::Impossible,
        detail: "its time has run out".to_owned(),
        ..Answer::default()
    });
    let labels = json!({ TEMPLATE_HASH: pod.labels().get(SURGING), SURGING: null });
    patch(
        client,
        pod,
        expired.as_ref(),
        json!({ "labels": labels, "ownerReferences": owners(pod, true) }),
    )
    .await?;
    Ok(Some("is back in its ReplicaSet".to_owned()))
}

/// The ReplicaSet stays an owner, so that the pod is collected with it and no GitOps tool prunes it.
fn owners(pod: &Pod, is_controller: bool) -> Value {
    let set = eligibility::replica_set(pod).map(|it| it.uid.clone());
    let mut owners = pod.owner_references().to_vec();
    owners
        .iter_mut()
        .filter(|it| Some(&it.uid) == set.as_ref())
        .for_each(|it| it.controller = Some(is_controller));
    json!(owners)
}

/// Fails if the pod has changed since it was read.
async fn patch(
    client: &Client,
    pod: &Pod,
    answer: Option<&Answer>,
    mut metadata: Value,
) -> Result<()> {
    metadata["resourceVersion"] = json!(pod.resource_version());
    metadata["annotations"] = json!({ ANSWER: answer.map(serde_json::to_string).transpose()? });
    let patch = Patch::Merge(json!({ "metadata": metadata }));
    ask(pods_beside(client, pod).patch(&pod.name_any(), &as_ours(), &patch)).await.map(drop)
}

fn pods_beside(client: &Client, pod: &Pod) -> Api<Pod> {
    Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default())
}

/// Those of all its ReplicaSets that are meant to run, and those that are out of them.
async fn pods_of(client: &Client, deployment: &Deployment) -> Result<Vec<Pod>> {
    let selector = deployment.spec.as_ref().context("the Deployment has no spec")?.selector.clone();
    let pods = Api::<Pod>::namespaced(client.clone(), &deployment.namespace().unwrap_or_default());
    let mut pods =
        ask(pods.list(&ListParams::default().labels_from(&selector.try_into()?))).await?.items;
    pods.retain(|pod| {
        let hash = eligibility::template_hash(pod);
        let is_its =
            |(set, hash): (&String, &String)| *set == format!("{}-{hash}", deployment.name_any());
        eligibility::replica_set(pod).map(|it| &it.name).zip(hash).is_some_and(is_its)
            && pod.metadata.deletion_timestamp.is_none()
            && !is_finished(pod)
    });
    Ok(pods)
}

async fn new_instance(client: &Client, old: &Pod, wanted: usize) -> Result<(State, String)> {
    let Some(deployment) = eligibility::deployment(client, old).await? else {
        return Ok((State::Healthy, "its Deployment is gone, and needs no pod".to_owned()));
    };
    let new = judge(&deployment, &pods_of(client, &deployment).await?, wanted, now());
    Ok((state_of(&new), new.account().unwrap_or_default().to_owned()))
}

/// An autoscaler may have lowered `replicas` since the surge began, and a rollout may be adding pods.
pub(super) fn judge(deployment: &Deployment, pods: &[Pod], wanted: usize, now: u64) -> Replacement {
    let spec = deployment.spec.clone().unwrap_or_default();
    let wanted = wanted.min(spec.replicas.unwrap_or(1).try_into().unwrap_or(0));
    let least = i64::from(spec.min_ready_seconds.unwrap_or(0));
    let is_available = |pod: &&Pod| {
        let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
        let ready = conditions.find(|it| it.type_ == "Ready" && it.status == "True");
        let since =
            |it: &PodCondition| it.last_transition_time.as_ref().map_or(0, |at| at.0.as_second());
        ready.is_some_and(|it| least == 0 || since(it) + least <= now as i64)
    };
    let (available, others): (Vec<&Pod>, Vec<&Pod>) =
        pods.iter().filter(|it| controller(it).is_some()).partition(is_available);
    let name = Text::new(deployment.name_any());
    if available.len() >= wanted {
        let newest = available.into_iter().max_by_key(|it| it.creation_timestamp());
        return newest
            .map_or(Replacement::Healthy(format!("{name} needs no pod")), replacements::state);
    }
    let state = |pod: &Pod| match replacements::state(pod) {
        Replacement::Healthy(how) => {
            Replacement::Starting(format!("{how}, but not yet for minReadySeconds"))
        }
        other => other,
    };
    let best = others.into_iter().map(state).min_by_key(state_of);
    best.unwrap_or(Replacement::Awaited(format!("{name} has yet to make one more pod")))
}
