//! What a drain asks of the cluster's watch, and what it has the node say of itself.

use facts::drain::Outcome;
use facts::text::listed;
use facts::volume::Role;

use super::{Drain, Phase};
use crate::cluster::{ClusterWorkload, NodeConditions, WatchScope};
use crate::storage::volume::Volume;
use crate::world::World;

impl Drain {
    pub fn watch_scope(&self) -> WatchScope {
        let followed = self
            .migration
            .workloads
            .values()
            .map(|it| &it.workload)
            .filter(|it| it.lineage.is_some());
        // Only what never changes, since each change of focus has everything read again.
        let bare = |it: &ClusterWorkload| ClusterWorkload {
            id: it.id.clone(),
            name: it.name.clone(),
            stage: it.stage,
            lineage: it.lineage.clone(),
            ..ClusterWorkload::default()
        };
        WatchScope {
            round: 0,
            draining: true,
            workloads: followed.map(bare).collect(),
            claims: self.migration.claims.iter().map(|(claim, _)| claim.clone()).collect(),
        }
    }

    pub fn node_conditions(&self, world: &World) -> NodeConditions {
        let trigger = self.trigger;
        let outcome = match self.phase {
            Phase::Publishing { outcome } | Phase::Ended { outcome } => Some(outcome),
            _ => None,
        };
        let counts = |it: &&Volume| {
            it.orchestrated
                || self.role(it) == Role::Managed
                || it.role == Role::Managed && !it.is_mounted() && !it.is_disks
        };
        let left = world.volumes.iter().filter(counts).filter(|it| !it.verdict.is_gone());
        let left = listed(left.map(|it| format!("{} is {}", it.report(), it.verdict.word())));
        // Someone may uncordon the node without telling us.
        let is_closed = self.migration.agent_stopped.is_some() || !world.cluster.view.schedulable;
        let is_drained = outcome == Some(Outcome::Drained) && is_closed;
        let looked =
            matches!(outcome, Some(Outcome::Drained | Outcome::Incomplete | Outcome::Deadline));
        let is_let_go = self.migration.takeover.is_some()
            || world.cluster.view.attachments.iter().all(|it| !it.in_use);
        let mounts_gone = looked
            && is_closed
            && is_let_go
            && self.surveyed
            && world.volumes.in_sync
            && left.is_empty();
        NodeConditions {
            shutting_down: self.is_shutdown().then(|| format!("The node is in a {trigger}")),
            draining: outcome
                .is_none()
                .then(|| format!("node-watcher is draining the node, for a {trigger}")),
            drained: is_drained.then(|| format!("The {trigger} has passed every gate")),
            mounts_gone,
            mounts: match outcome {
                _ if mounts_gone => {
                    "Every volume is proven free. Only the signed fact authorises a detach"
                        .to_owned()
                }
                None => "The drain is under way".to_owned(),
                Some(_) if !left.is_empty() => left,
                Some(_) => "Volumes may be mounted at any moment".to_owned(),
            },
        }
    }
}
