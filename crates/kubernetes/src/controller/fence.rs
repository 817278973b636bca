//! Fencing on Kubernetes. A node's heartbeat is its Lease, which falls silent well before the Node
//! is called unready.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use facts::claim::Claim;
use fleet::fence::messages::{Answer, Request, encode};
use fleet::fence::platform::FencePlatform;
use fleet::fence::record::{Fence, Fences, Step, Volume};
use fleet::member::{Heartbeat, Level, Member};
use futures_util::future::try_join_all;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node, PersistentVolumeSpec, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::{KubernetesController, member, taints};
use crate::attachments::attachment_name;
use crate::client::{as_ours, ask, code_of, pods_on};
use crate::cordon;
use crate::events::{Reason, post};
use crate::fence_messages::{self, ANSWER, REQUEST, last_heartbeat, node_leases};
use crate::placement::{self, Volumes};
use crate::pods::{belongs_to_node, has_condition, is_finished};

const RECORD: &str = "node-watcher-fences";
/// kubelet's default, of which it renews a quarter at a time.
const LEASE_SECONDS: u32 = 40;

/// A node that has no Lease is heard for as long as it is Ready.
pub(super) fn heartbeat(node: &Node, lease: Option<&Lease>) -> Option<Heartbeat> {
    let seconds = lease.and_then(|it| it.spec.as_ref()?.lease_duration_seconds?.try_into().ok());
    (lease.is_some() || !cordon::is_ready(node)).then(|| Heartbeat {
        last: lease.map(last_heartbeat).unwrap_or_default(),
        period: Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).into()) / 4,
    })
}

/// Whether the out-of-service taint takes it off its node.
fn is_moved(pod: &Pod) -> bool {
    !belongs_to_node(pod) && !taints::is_tolerated_by(pod)
}

/// The names of its PersistentVolumeClaims.
fn claim_names(pod: &Pod) -> impl Iterator<Item = &String> {
    let volumes = pod.spec.iter().flat_map(|it| &it.volumes).flatten();
    volumes.filter_map(|it| Some(&it.persistent_volume_claim.as_ref()?.claim_name))
}

fn single_writer(name: &str, spec: &PersistentVolumeSpec) -> Option<Volume> {
    let modes = || spec.access_modes.iter().flatten().map(String::as_str);
    let is_single = modes().any(|it| matches!(it, "ReadWriteOnce" | "ReadWriteOncePod"))
        && modes().all(|it| it != "ReadWriteMany");
    let (claim, csi) = (spec.claim_ref.as_ref().filter(|_| is_single)?, spec.csi.as_ref());
    Some(Volume {
        namespace: claim.namespace.clone()?,
        name: claim.name.clone()?,
        claim: Claim {
            volume: Some(name.into()),
            namespace: None,
            plugin: csi.map(|it| it.driver.as_str().into()),
            handle: csi.map(|it| it.volume_handle.as_str().into()),
        },
    })
}

impl FencePlatform for KubernetesController {
    async fn fences(&self) -> Result<(Fences, String)> {
        let map = ask(self.maps().get_opt(RECORD)).await?.unwrap_or_default();
        let text = map.data.as_ref().and_then(|it| it.get("fences")).map(String::as_str);
        Ok((Fences::parse(text)?, map.resource_version().unwrap_or_default()))
    }

    async fn store_fences(&self, fences: &Fences, version: &str) -> Result<String> {
        let map: ConfigMap = serde_json::from_value(json!({
            "metadata": { "name": RECORD, "resourceVersion": version },
            "data": { "fences": serde_json::to_string(fences)? },
        }))?;
        let stored = match version {
            "" => ask(self.maps().create(&PostParams::default(), &map)).await,
            _ => ask(self.maps().replace(RECORD, &PostParams::default(), &map)).await,
        };
        Ok(stored?.resource_version().unwrap_or_default())
    }

    async fn read_again(&self, known: &Member) -> Result<Member> {
        let (nodes, leases) = (self.nodes(), node_leases(&self.client));
        let (node, lease) =
            tokio::try_join!(ask(nodes.get(&known.name)), ask(leases.get_opt(&known.name)))?;
        Ok(Member { heartbeat: heartbeat(&node, lease.as_ref()), ..member(&node, false) })
    }

    async fn movable_volumes(&self, member: &Member) -> Result<Vec<Volume>> {
        let node = ask(self.nodes().get(&member.name)).await?;
        let mut pods = pods_on(&self.client, &member.name).await?;
        pods.retain(|pod| is_moved(pod) && !is_finished(pod));
        let used: Vec<Volumes> =
            try_join_all(pods.iter().map(|pod| placement::volumes(&self.client, pod))).await?;
        let mut found = BTreeMap::new();
        for (pod, volumes) in pods.iter().zip(&used) {
            if placement::pinned(pod, volumes, &node).is_none() {
                found.extend(volumes.iter().map(|(name, spec)| (name, single_writer(name, spec))));
            }
        }
        Ok(found.into_values().flatten().collect())
    }

    async fn ask_daemon(&self, member: &Member, request: Option<&Request>) -> Result<()> {
        let annotations = match request {
            Some(request) => json!({ REQUEST: encode(request)? }),
            None => json!({ REQUEST: null, ANSWER: null }),
        };
        let patch = json!({ "metadata": { "uid": member.id, "annotations": annotations } });
        ask(self.nodes().patch(&member.name, &as_ours(), &Patch::Merge(patch))).await.map(drop)
    }

    async fn daemons_answer(&self, member: &Member) -> Result<Option<Answer>> {
        Ok(fence_messages::answer(&ask(self.nodes().get(&member.name)).await?))
    }

    /// The pods are listed before the Node is read, so none of a later boot's can be among them.
    async fn remove_workloads(&self, fence: &Fence) -> Result<()> {
        let mut pods = pods_on(&self.client, &fence.machine.name).await?;
        // One that has no grace left is kept only by a finalizer.
        pods.retain(|pod| is_moved(pod) && pod.metadata.deletion_grace_period_seconds != Some(0));
        let Some(node) = ask(self.nodes().get_opt(&fence.machine.name)).await? else {
            return Ok(());
        };
        let now = member(&node, false);
        if now.id != fence.machine.id || now.boot != fence.boot || now.level != Level::Freed {
            return Ok(());
        }
        let delete = async |pod: &Pod| {
            let api =
                Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
            let params = DeleteParams { preconditions, ..DeleteParams::default() }.grace_period(0);
            match ask(api.delete(&pod.name_any(), &params)).await {
                Err(error) if !matches!(code_of(&error), Some(404 | 409)) => Err(error),
                _ => Ok(()),
            }
        };
        futures_util::future::join_all(pods.iter().map(delete)).await.into_iter().collect()
    }

    async fn is_detached(&self, fence: &Fence) -> Result<bool> {
        let node = &fence.machine.name;
        let names: Vec<String> =
            fence.volumes.iter().filter_map(|it| attachment_name(&it.claim, node)).collect();
        Ok(self.attachments_of(node).await.iter().all(|it| !names.contains(&it.name_any())))
    }

    async fn running_elsewhere(&self, fence: &Fence) -> Result<Option<Vec<String>>> {
        let running = ListParams::default().fields("status.phase=Running").match_any();
        let (mut pods, mut nodes) = (BTreeMap::<&str, Vec<Pod>>::new(), BTreeSet::new());
        for Volume { namespace, name, .. } in &fence.volumes {
            if !pods.contains_key(namespace.as_str()) {
                let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
                pods.insert(namespace, ask(api.list(&running)).await?.items);
            }
            let uses_it =
                |pod: &&Pod| has_condition(pod, "Ready") && claim_names(pod).any(|it| it == name);
            let users = pods[namespace.as_str()].iter().filter(uses_it);
            let mut places = users.filter_map(|pod| pod.spec.as_ref()?.node_name.clone());
            let Some(node) = places.find(|it| *it != fence.machine.name) else { return Ok(None) };
            nodes.insert(node);
        }
        Ok(Some(nodes.into_iter().collect()))
    }

    async fn announce(&self, node: &str, step: Step, message: &str) {
        let reason = match step {
            Step::Silent | Step::Fenced | Step::Abandoned => Reason::Warning(step.reason()),
            _ => Reason::Normal(step.reason()),
        };
        post(&self.client, node, reason, message).await;
    }
}
