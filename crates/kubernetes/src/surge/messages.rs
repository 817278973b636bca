//! What a node asks of the controller, and what the controller answers on the pod.

use std::collections::BTreeMap;

use facts::text::one_line;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use model::cluster::Replacement;
use model::surge::Surge;
use serde::{Deserialize, Serialize};

use crate::annotation::{self, Version};

pub const REQUESTS: &str = "node-watcher/surge-requests";
pub const ANSWER: &str = "node-watcher/surge-answer";
/// A label of a pod that has been taken out of its ReplicaSet. Its value is the `pod-template-hash`
/// that it had. A node cannot write a pod's labels.
pub const SURGING: &str = "node-watcher/surging";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Requests {
    pub version: Version,
    /// By the pod's uid.
    pub pods: BTreeMap<String, Request>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// It tells the answer to this request from that to an earlier one.
    pub id: String,
    /// How long it stands. No time of day is given, since clocks differ.
    pub seconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub version: Version,
    pub request: String,
    /// Seconds since 1970, by the controller's clock.
    pub until: u64,
    /// How many of the Deployment's pods have to be available before this one may go.
    pub wanted: usize,
    pub state: State,
    pub detail: String,
}

/// Of several pods that are not available, the first in this order stands for the new instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Healthy,
    Starting,
    #[default]
    Awaited,
    Unplaceable,
    Failing,
    Unhealthy,
    Impossible,
}

impl Requests {
    pub fn of(node: &Node) -> Self {
        annotation::read(node, REQUESTS).unwrap_or_default()
    }
}

impl Answer {
    pub fn of(pod: &Pod) -> Option<Self> {
        annotation::read(pod, ANSWER)
    }

    pub fn to_surge(&self) -> Surge {
        let detail = one_line(&self.detail);
        Surge::UnderWay(match self.state {
            State::Impossible => return Surge::Impossible(detail),
            State::Healthy => Replacement::Healthy(detail),
            State::Starting => Replacement::Starting(detail),
            State::Awaited => Replacement::Awaited(detail),
            State::Unplaceable => Replacement::Unplaceable(detail),
            State::Failing => Replacement::Failing(detail),
            State::Unhealthy => Replacement::Unhealthy(detail),
        })
    }
}

pub fn state_of(replacement: &Replacement) -> State {
    match replacement {
        Replacement::Healthy(_) => State::Healthy,
        Replacement::Starting(_) => State::Starting,
        Replacement::None | Replacement::Awaited(_) => State::Awaited,
        Replacement::Unplaceable(_) => State::Unplaceable,
        Replacement::Failing(_) => State::Failing,
        Replacement::Unhealthy(_) => State::Unhealthy,
    }
}

/// Whether the pod's new instance is available.
pub fn is_settled(pod: &Pod) -> bool {
    pod.labels().contains_key(SURGING)
        && Answer::of(pod).is_some_and(|it| it.state == State::Healthy)
}
