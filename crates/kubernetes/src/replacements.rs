//! Whether an evicted pod's owner is whole again, for a credential that may look.

use anyhow::Result;
use facts::text::{Text, one_line};
use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use model::cluster::{Lineage, Replacement};

use crate::client::{Session, ask, code_of};
use crate::pods::{controller, finalizer_problem, is_finished};

/// An owner's pods, and how many it wants.
#[derive(Default)]
pub struct OwnedPods {
    pub wanted: usize,
    pub pods: Vec<Pod>,
}

/// None if the owner is gone, or may not be seen.
pub async fn owned_pods(session: &Session, lineage: &Lineage) -> Result<Option<OwnedPods>> {
    let Lineage { namespace, kind, owner } = lineage;
    let client = || session.client.clone();
    let found = async {
        let (wanted, selector) = if kind == "StatefulSet" {
            let set: StatefulSet = ask(Api::namespaced(client(), namespace).get(owner)).await?;
            set.spec.map(|it| (it.replicas, it.selector)).unwrap_or_default()
        } else {
            let set: ReplicaSet = ask(Api::namespaced(client(), namespace).get(owner)).await?;
            set.spec.map(|it| (it.replicas, it.selector)).unwrap_or_default()
        };
        let params = ListParams::default().labels_from(&selector.try_into()?);
        let mut pods: Vec<Pod> =
            ask(Api::namespaced(client(), namespace).list(&params)).await?.items;
        pods.retain(|pod| controller(pod).is_some_and(|it| it.name == *owner));
        anyhow::Ok(OwnedPods { wanted: wanted.unwrap_or(1).try_into().unwrap_or(0), pods })
    };
    match found.await {
        Err(error) if matches!(code_of(&error), Some(403 | 404)) => Ok(None),
        other => other.map(Some),
    }
}

impl OwnedPods {
    /// The replacement of the pod `name`, which is the `nth` of its owner's to have left `node`.
    pub fn replacement(
        &self,
        lineage: &Lineage,
        name: &str,
        nth: usize,
        node: &str,
    ) -> Replacement {
        let is_live = |pod: &&Pod| pod.metadata.deletion_timestamp.is_none() && !is_finished(pod);
        let mut live: Vec<&Pod> = self.pods.iter().filter(is_live).collect();
        let is_whole = live.len() >= self.wanted;
        live.retain(|pod| pod.spec.as_ref().and_then(|it| it.node_name.as_deref()) != Some(node));
        live.sort_by_key(|pod| std::cmp::Reverse((pod.creation_timestamp(), pod.name_any())));
        // A ReplicaSet's pods have no link to those before them. Once it is whole, they are its newest.
        let new = match lineage.kind.as_str() {
            "StatefulSet" => live.iter().find(|pod| pod.name_any() == name),
            _ => live.get(nth).filter(|_| is_whole),
        };
        match new {
            Some(pod) => state(pod),
            None if is_whole => Replacement::None,
            None => {
                Replacement::Awaited(format!("{} has yet to make it", Text::new(&lineage.owner)))
            }
        }
    }
}

/// Why a pod of a workload that is not whole is not Ready, if that will not pass by itself.
pub fn problem(pod: &Pod) -> Option<String> {
    match state(pod) {
        _ if pod.metadata.deletion_timestamp.is_some() => {
            finalizer_problem(pod).filter(|_| is_finished(pod))
        }
        Replacement::Unplaceable(state)
        | Replacement::Failing(state)
        | Replacement::Unhealthy(state) => Some(state),
        _ => None,
    }
}

/// Why kubelet cannot start a container. It goes on trying.
fn start_failure(container: &ContainerStatus) -> Option<String> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    match waiting.reason.as_deref()? {
        "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
            Some(format!("cannot pull its image {}", Text::new(&container.image)))
        }
        "CreateContainerConfigError" | "CreateContainerError" => Some(format!(
            "cannot be started: {}",
            one_line(waiting.message.as_deref().unwrap_or_default())
        )),
        _ => None,
    }
}

pub fn state(pod: &Pod) -> Replacement {
    let status = pod.status.clone().unwrap_or_default();
    let condition = |kind: &str| status.conditions.iter().flatten().find(|it| it.type_ == kind);
    let is_unschedulable = |it: &&PodCondition| it.reason.as_deref() == Some("Unschedulable");
    let name = Text::new(pod.name_any());
    if let Some(condition) = condition("PodScheduled").filter(is_unschedulable) {
        let reason = one_line(condition.message.as_deref().unwrap_or_default());
        return Replacement::Unplaceable(format!("{name} is not scheduled: {reason}"));
    }
    let Some(node) = pod.spec.as_ref().and_then(|it| it.node_name.as_ref()).map(Text::new) else {
        return Replacement::Awaited(format!("{name} is not scheduled yet"));
    };
    let containers =
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    // One crash may be no more than a dependency that is still moving.
    if containers.clone().any(|it| it.restart_count >= 3 && !it.ready) {
        Replacement::Unhealthy(format!("{name} on {node} keeps failing"))
    } else if let Some(failure) = containers.clone().find_map(start_failure) {
        Replacement::Failing(format!("{name} on {node} {failure}"))
    } else if condition("Ready").is_some_and(|it| it.status == "True") {
        Replacement::Healthy(format!("{name} on {node} is Ready"))
    } else {
        Replacement::Starting(format!("{name} on {node} is not yet Ready"))
    }
}
