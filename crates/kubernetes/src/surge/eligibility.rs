//! Which pods may run twice. The controller and a node's dry run go by the same rules.

use anyhow::Result;
use facts::text::Text;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{Api, Client, ResourceExt};

use super::messages::SURGING;
use crate::client::ask;
use crate::config::KubernetesConfig;
use crate::pods::{ignores_cordon, title};

pub const KEY: &str = "node-watcher/surge";
pub const TEMPLATE_HASH: &str = "pod-template-hash";

/// The pod's annotation, or else its label.
pub fn setting(pod: &Pod) -> Result<Option<bool>, String> {
    let given = pod.annotations().get(KEY).or(pod.labels().get(KEY));
    model::surge::setting(given).map_err(|it| format!("{}: {KEY} is ignored: {it}", title(pod)))
}

pub fn asks_for_surge(pod: &Pod, config: &KubernetesConfig) -> bool {
    setting(pod).ok().flatten().unwrap_or(config.surge)
}

pub fn template_hash(pod: &Pod) -> Option<&String> {
    pod.labels().get(TEMPLATE_HASH).or(pod.labels().get(SURGING))
}

/// It stays the pod's owner, though not its controller, while the pod is out of it.
pub fn replica_set(pod: &Pod) -> Option<&OwnerReference> {
    let is_surging = pod.labels().contains_key(SURGING);
    pod.owner_references().iter().find(|it| {
        it.api_version == "apps/v1"
            && it.kind == "ReplicaSet"
            && (is_surging || it.controller == Some(true))
    })
}

/// What the pod's own spec, and its claims, have against a second instance.
pub async fn own_obstacle(client: &Client, pod: &Pod) -> Result<Option<String>> {
    if let Some(obstacle) = evident_obstacle(pod) {
        return Ok(Some(obstacle));
    }
    let claims = Api::<PersistentVolumeClaim>::namespaced(
        client.clone(),
        &pod.namespace().unwrap_or_default(),
    );
    for claim in volumes(pod).filter_map(|it| it.persistent_volume_claim.as_ref()) {
        if !is_shared(&ask(claims.get(&claim.claim_name)).await?) {
            return Ok(Some(format!(
                "its claim {} has a single writer",
                Text::new(&claim.claim_name)
            )));
        }
    }
    Ok(None)
}

pub fn evident_obstacle(pod: &Pod) -> Option<String> {
    if replica_set(pod).is_none() || template_hash(pod).is_none() {
        return Some("it is no Deployment's pod".to_owned());
    }
    if setting(pod) == Ok(Some(false)) {
        return Some(format!("it has {KEY} set to false"));
    }
    if ignores_cordon(pod) {
        return Some("it ignores a cordon, so its new instance could come to this node".to_owned());
    }
    let volume = volumes(pod).find(|it| !is_harmless(it))?;
    Some(format!("its volume {} may have a single writer", Text::new(&volume.name)))
}

fn volumes(pod: &Pod) -> impl Iterator<Item = &Volume> {
    pod.spec.iter().flat_map(|it| &it.volumes).flatten()
}

/// The kinds that each pod has to itself, or that are made to be shared. Claims are looked at apart.
fn is_harmless(volume: &Volume) -> bool {
    volume.config_map.is_some()
        || volume.secret.is_some()
        || volume.projected.is_some()
        || volume.downward_api.is_some()
        || volume.empty_dir.is_some()
        || volume.ephemeral.is_some()
        || volume.host_path.is_some()
        || volume.image.is_some()
        || volume.nfs.is_some()
        || volume.csi.as_ref().is_some_and(|it| it.read_only == Some(true))
        || volume.persistent_volume_claim.is_some()
}

/// kubelet and CSI drivers go by the first mode alone, so every mode has to allow several nodes.
pub fn is_shared(claim: &PersistentVolumeClaim) -> bool {
    let modes = claim.spec.as_ref().and_then(|it| it.access_modes.as_deref()).unwrap_or_default();
    !modes.is_empty() && modes.iter().all(|it| it == "ReadWriteMany" || it == "ReadOnlyMany")
}

/// None if its ReplicaSet is gone, or is no Deployment's.
pub async fn deployment(client: &Client, pod: &Pod) -> Result<Option<Deployment>> {
    let (namespace, Some(owner)) = (pod.namespace().unwrap_or_default(), replica_set(pod)) else {
        return Ok(None);
    };
    let set =
        ask(Api::<ReplicaSet>::namespaced(client.clone(), &namespace).get_opt(&owner.name)).await?;
    let mut owners = set
        .iter()
        .filter(|it| it.uid().as_ref() == Some(&owner.uid))
        .flat_map(ResourceExt::owner_references);
    match owners.find(|it| {
        it.api_version == "apps/v1" && it.kind == "Deployment" && it.controller == Some(true)
    }) {
        Some(owner) => ask(Api::namespaced(client.clone(), &namespace).get_opt(&owner.name)).await,
        None => Ok(None),
    }
}

pub fn owners_obstacle(deployment: Option<&Deployment>) -> Option<String> {
    let Some(deployment) = deployment.filter(|it| it.metadata.deletion_timestamp.is_none()) else {
        return Some("it is no Deployment's pod".to_owned());
    };
    let strategy = deployment.spec.as_ref()?.strategy.as_ref()?;
    let most = strategy.rolling_update.as_ref().and_then(|it| it.max_surge.as_ref());
    if strategy.type_.as_deref() == Some("Recreate") {
        Some("its Deployment's strategy is Recreate".to_owned())
    } else if most.is_some_and(|it| {
        matches!(it, IntOrString::Int(0)) || *it == IntOrString::String("0%".into())
    }) {
        Some("its Deployment's maxSurge is 0".to_owned())
    } else {
        None
    }
}
