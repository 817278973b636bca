//! The two taints. Ours carry our name as their value, so that nobody else's are removed.

use anyhow::{Result, ensure};
use fleet::member::{Level, Member};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::client::{MANAGER, ask};

/// Each with the level from which a node has it.
const TAINTS: [(Level, &str, &str); 2] = [
    (Level::ShutDown, "node.cloudprovider.kubernetes.io/shutdown", "NoSchedule"),
    (Level::Freed, "node.kubernetes.io/out-of-service", "NoExecute"),
];

fn of(node: &Node) -> Vec<Taint> {
    node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default()
}

fn is_ours(taint: &Taint) -> bool {
    taint.value.as_deref() == Some(MANAGER) && TAINTS.iter().any(|(_, key, _)| *key == taint.key)
}

pub fn has_ours(node: &Node) -> bool {
    of(node).iter().any(is_ours)
}

/// Someone else's taint counts too, since it cannot be set twice.
pub fn level(node: &Node) -> Level {
    let taints = of(node);
    let present = TAINTS.iter().filter(|(_, key, _)| taints.iter().any(|it| it.key == *key));
    present.map(|(level, ..)| *level).max().unwrap_or_default()
}

/// Whether a pod stays on a node that has our out-of-service taint, for some time or for ever.
pub fn is_tolerated_by(pod: &Pod) -> bool {
    let (_, key, effect) = TAINTS[1];
    let is_unset_or = |given: &Option<String>, ours: &str| {
        given.as_ref().is_none_or(|it| it.is_empty() || it == ours)
    };
    pod.spec.iter().flat_map(|it| &it.tolerations).flatten().any(|it| {
        is_unset_or(&it.key, key)
            && is_unset_or(&it.effect, effect)
            && (it.operator.as_deref() == Some("Exists") || it.value.as_deref() == Some(MANAGER))
    })
}

pub fn at(level: Level, mut taints: Vec<Taint>) -> Vec<Taint> {
    taints.retain(|taint| !is_ours(taint));
    for (_, key, effect) in TAINTS.into_iter().filter(|(from, ..)| *from <= level) {
        if taints.iter().all(|taint| taint.key != key) {
            taints.push(Taint {
                key: key.into(),
                value: Some(MANAGER.into()),
                effect: effect.into(),
                time_added: None,
            });
        }
    }
    taints
}

/// A node that boots changes its status before it mounts anything, and that makes this fail.
pub async fn set(nodes: &Api<Node>, member: &Member, level: Level) -> Result<()> {
    let node = ask(nodes.get(&member.name)).await?;
    let is_same = node.uid().as_ref() == Some(&member.id)
        && node.resource_version().as_ref() == Some(&member.version);
    ensure!(is_same, "it has changed since it was looked at");
    let taints = at(level, of(&node));
    if taints != of(&node) {
        let patch = json!({ "metadata": { "resourceVersion": member.version }, "spec": { "taints": taints } });
        let params = PatchParams {
            field_manager: Some(format!("{MANAGER}-controller")),
            ..PatchParams::default()
        };
        ask(nodes.patch(&member.name, &params, &Patch::Merge(patch))).await?;
    }
    Ok(())
}

pub const STAND_IN: &str = "node-watcher/stand-in";

/// A kubelet of that name may have taken it over, and has then given it that label.
pub fn is_stand_in(node: &Node) -> bool {
    node.labels().contains_key(STAND_IN) && !node.labels().contains_key("kubernetes.io/hostname")
}
