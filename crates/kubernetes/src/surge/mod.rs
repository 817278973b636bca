//! Start before stop for a Deployment's pod.
//!
//! The node asks, in an annotation of its own Node. The controller then takes the pod out of its
//! ReplicaSet, which makes another, while the old one keeps its other labels and so its traffic.
//! `replicas` is never written, so there is nothing for an autoscaler, a GitOps tool or a second
//! drain to disagree with. That one patch is also the record of what has to be undone.

pub mod controller;
mod eligibility;
mod messages;
mod node;
#[cfg(test)]
mod tests;

pub use eligibility::{asks_for_surge, replica_set, setting, template_hash};
pub use messages::{SURGING, is_settled};
