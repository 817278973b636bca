//! What a pod shows of its hold.

use k8s_openapi::api::core::v1::{Namespace, Pod, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::annotation::{self, Version};
use crate::pods::{exposure, has_condition};
use crate::surge::SURGING;

/// The label by which a pod or a namespace opts in.
pub const OPT_IN: &str = "node-watcher/drain-traffic";
/// A label of a held pod, and an annotation with its [`Hold`].
pub const HELD: &str = "node-watcher/held";
/// The daemon's condition. It is False, with a new probe time every few seconds, until it is True.
pub const TRAFFIC_LEFT: &str = "node-watcher/traffic-left";

/// The annotation of a dry-run eviction that only asks whether a real one would be held.
pub const QUESTION: &str = "node-watcher/would-be-held";
/// The reasons of the webhook's refusals.
pub const WOULD_BE_HELD: &str = "WouldBeHeld";
pub const STILL_HELD: &str = "StillHeld";

/// Its times are seconds since 1970, by the controller's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub version: Version,
    pub since: u64,
    /// Each request renews it. If the pod is still there then, whoever asked has given up.
    pub until: u64,
    /// The probe time of the daemon's last report, and when that was first seen.
    pub last_report: Option<Time>,
    pub heard_at: u64,
    /// The wait has ended without the daemon's word.
    pub is_given_up: bool,
}

impl Hold {
    /// None once it has run out.
    pub fn of(pod: &Pod, now: u64) -> Option<Self> {
        annotation::read::<Self>(pod, HELD)
            .filter(|it| pod.labels().contains_key(HELD) && now <= it.until)
    }
}

/// As a node can tell, whatever its clock says. Once the controller no longer prevents it, kubelet
/// makes the pod Ready again.
pub fn is_held(pod: &Pod) -> bool {
    pod.labels().contains_key(HELD) && !has_condition(pod, "Ready")
}

pub fn report(pod: &Pod) -> Option<&PodCondition> {
    pod.status.iter().flat_map(|it| &it.conditions).flatten().find(|it| it.type_ == TRAFFIC_LEFT)
}

/// The API server selects deletions by the label. An eviction has no labels, so it is judged here,
/// and is held too for a pod that has asked in any other way for its traffic to leave first.
pub fn holds_evictions(pod: &Pod, namespace: &Namespace) -> bool {
    let (exposure, _) = exposure(pod);
    match pod.labels().get(OPT_IN).map(String::as_str) {
        Some("true") => true,
        Some("false") => false,
        _ => {
            namespace.labels().get(OPT_IN).is_some_and(|it| it == "true")
                || pod.labels().contains_key(SURGING)
                || exposure.gate.is_some()
                || exposure.policy.is_set()
        }
    }
}
