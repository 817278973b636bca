//! What a drain does with each kind of pod, after `kubectl drain --ignore-daemonsets`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::text::{Text, listed};
use fleet::selector::Selector;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, OwnerReference};
use kube::{Api, Client, ResourceExt};
use model::cluster::{ClusterWorkload, Life, Lineage, StopStage};
use model::traffic::Exposure;

use crate::config::KubernetesConfig;
use crate::{hold, surge};

/// Its value is the uid by which kubelet, and so the cgroup, knows the static pod.
const MIRROR: &str = "kubernetes.io/config.mirror";

pub const GATE: &str = "node-watcher/serving";

/// The labels of the pods that serve volumes for Longhorn and for Rook. Their sockets do not always
/// show it: a Ceph client talks to every OSD. `kubernetes.storage_engines` adds to these.
const STORAGE_ENGINES: [(&str, &[&str]); 2] = [
    ("longhorn.io/component", &["instance-manager", "share-manager"]),
    ("app", &["rook-ceph-osd", "rook-ceph-mon", "rook-ceph-mds", "rook-ceph-nfs"]),
];

pub fn controller(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true))
}

/// Its controller, or the ReplicaSet that it has left for a surge.
pub fn owner(pod: &Pod) -> Option<&OwnerReference> {
    controller(pod).or_else(|| surge::replica_set(pod))
}

/// The pods of a namespace, and the name of one, from its [`title`].
pub fn find<'a>(client: &Client, title: &'a str) -> Result<(Api<Pod>, &'a str)> {
    let (namespace, name) = title.split_once('/').context("it is no pod that the API lists")?;
    Ok((Api::namespaced(client.clone(), namespace), name))
}

pub fn is_mirror(pod: &Pod) -> bool {
    pod.annotations().contains_key(MIRROR)
}

/// It would only come back, or cannot be evicted at all.
pub fn belongs_to_node(pod: &Pod) -> bool {
    is_mirror(pod) || controller(pod).is_some_and(|it| it.kind == "DaemonSet")
}

pub fn is_finished(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Succeeded" | "Failed"))
}

pub fn has_condition(pod: &Pod, kind: &str) -> bool {
    let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
    conditions.any(|it| it.type_ == kind && it.status == "True")
}

/// None unless its owner replaces it, and says how many it wants.
pub fn lineage(pod: &Pod) -> Option<Lineage> {
    let owner = controller(pod).filter(|it| {
        it.api_version == "apps/v1" && matches!(it.kind.as_str(), "ReplicaSet" | "StatefulSet")
    })?;
    Some(Lineage {
        namespace: pod.namespace()?,
        kind: owner.kind.clone(),
        owner: owner.name.clone(),
    })
}

pub fn has_empty_dir(pod: &Pod) -> bool {
    pod.spec.iter().flat_map(|spec| &spec.volumes).flatten().any(|it| it.empty_dir.is_some())
}

fn is_known_engine(pod: &Pod) -> bool {
    STORAGE_ENGINES
        .iter()
        .any(|(key, values)| pod.labels().get(*key).is_some_and(|it| values.contains(&it.as_str())))
}

/// Why a StatefulSet cannot make the next pod of this one's name, once this one is deleted.
pub fn finalizer_problem(pod: &Pod) -> Option<String> {
    let is_numbered = controller(pod).is_some_and(|it| it.kind == "StatefulSet");
    (is_numbered && !pod.finalizers().is_empty()).then(|| {
        let finalizers = listed(pod.finalizers().iter().map(Text::new));
        format!("{} cannot be replaced until its finalizer {finalizers} is removed", title(pod))
    })
}

pub fn title(pod: &Pod) -> Text {
    Text::new(format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any()))
}

fn has_claim(pod: &Pod) -> bool {
    let mut volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    volumes.any(|it| it.persistent_volume_claim.is_some() || it.ephemeral.is_some())
}

pub fn ignores_cordon(pod: &Pod) -> bool {
    let mut tolerations = pod.spec.iter().flat_map(|spec| &spec.tolerations).flatten();
    let tolerates = tolerations.any(|it| {
        matches!(it.key.as_deref(), None | Some("" | "node.kubernetes.io/unschedulable"))
            && matches!(it.effect.as_deref(), None | Some("" | "NoSchedule"))
    });
    // One that was made with its node's name has been past no scheduler.
    let names_node = |it: &ManagedFieldsEntry| {
        it.fields_v1.as_ref().is_some_and(|it| it.0.pointer("/f:spec/f:nodeName").is_some())
    };
    tolerates || pod.managed_fields().iter().any(names_node)
}

pub fn workload(pod: &Pod, config: &KubernetesConfig) -> ClusterWorkload {
    let spec = pod.spec.as_ref();
    let name = title(pod);
    let selected = |selectors: &[Selector]| selectors.iter().any(|it| it.matches(pod.labels()));
    let host_paths =
        spec.iter().flat_map(|spec| &spec.volumes).flatten().filter_map(|it| it.host_path.as_ref());
    let is_plugin = host_paths.into_iter().any(|it| it.path.contains("/plugins_registry"))
        || is_known_engine(pod)
        || selected(&config.storage_engines);
    let stays = belongs_to_node(pod) || selected(&config.skip);
    let is_deleted = pod.metadata.deletion_timestamp.is_some();
    let is_work = !stays && !is_finished(pod) && !is_deleted;
    let objection = match owner(pod) {
        None => Some("has no controller, so nothing would replace it"),
        Some(_) if has_empty_dir(pod) && config.delete_emptydir_data != Some(true) => {
            Some("would lose its emptyDir data (see kubernetes.delete_emptydir_data)")
        }
        Some(_) => None,
    };
    let grace = spec.and_then(|it| it.termination_grace_period_seconds).unwrap_or(30);
    ClusterWorkload {
        id: Text::new(pod.annotations().get(MIRROR).cloned().or(pod.uid()).unwrap_or_default()),
        stage: match stays || selected(&config.stop_last) {
            _ if is_plugin => StopStage::Plugin,
            true => StopStage::System,
            false => StopStage::Move,
        },
        // A finished pod still has to be deleted.
        life: match is_deleted {
            // kubelet is done with it, and only a finalizer keeps it listed.
            true if is_finished(pod) && pod.metadata.deletion_grace_period_seconds == Some(0) => {
                Life::Ended
            }
            true => Life::Stopping,
            false => Life::Running,
        },
        returns: ignores_cordon(pod) && !has_claim(pod),
        stays,
        rank: spec.and_then(|it| it.priority).unwrap_or(0),
        objection: objection.filter(|_| is_work).map(|it| format!("{name} {it}")),
        surges: !stays
            && !is_plugin
            && !selected(&config.stop_last)
            && !is_finished(pod)
            && surge::asks_for_surge(pod, config),
        roll_accepts: owner(pod).is_some() && config.delete_emptydir_data.is_none(),
        has_stop_hook: spec
            .iter()
            .flat_map(|it| &it.containers)
            .any(|it| it.lifecycle.as_ref().is_some_and(|it| it.pre_stop.is_some())),
        lineage: lineage(pod).filter(|_| !stays && config.wait_for_replacements),
        exposure: exposure(pod).0,
        grace: Duration::from_secs(grace.try_into().unwrap_or(0)),
        name,
        ..ClusterWorkload::default()
    }
}

/// With what is wrong with its annotations.
pub fn exposure(pod: &Pod) -> (Exposure, Vec<String>) {
    let (spec, namespace) = (pod.spec.as_ref(), pod.namespace().unwrap_or_default());
    let has_gate = spec
        .iter()
        .flat_map(|it| &it.readiness_gates)
        .flatten()
        .any(|it| it.condition_type == GATE);
    let host = pod.status.as_ref().and_then(|it| it.host_ip.as_deref());
    let ports = spec.iter().flat_map(|it| &it.containers).flat_map(|it| &it.ports).flatten();
    let forwarded = ports.filter_map(|port| {
        let ip = port.host_ip.as_deref().filter(|it| *it != "0.0.0.0").or(host)?;
        Some(SocketAddr::new(ip.parse().ok()?, port.host_port?.try_into().ok()?))
    });
    // The ReplicaSets of one Deployment differ only in this.
    let hash = surge::template_hash(pod).map_or("", String::as_str);
    let owner = owner(pod).map(|it| it.name.strip_suffix(hash).unwrap_or(&it.name));
    let mut exposure = Exposure {
        replica_group: owner.map(|it| format!("{namespace}/{it}")).unwrap_or_default(),
        budget_group: namespace.clone(),
        forwarded: forwarded.collect(),
        gate: has_gate.then(|| has_condition(pod, GATE)),
        held: hold::is_held(pod),
        ..Exposure::default()
    };
    let flaws = exposure.policy.read("node-watcher/traffic-", pod.annotations());
    let name = title(pod);
    (exposure, flaws.iter().map(|it| format!("{name}: {it}")).collect())
}
