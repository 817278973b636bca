//! What a drain asks of the cluster's watch and of the load balancers, and what it has the node say
//! of itself.

use std::collections::BTreeSet;

use facts::drain::Outcome;
use facts::text::{Text, listed};
use facts::volume::{Role, StorageKind};

use super::phase::Phase;
use super::state::Drain;
use crate::cluster::{ClusterWorkload, Life, NodeConditions, Unstaged, WatchScope};
use crate::steps::context::Execution;
use crate::steps::state::AgentState;
use crate::steps::surge::SurgeState;
use crate::storage::volume::Volume;
use crate::traffic::Exposure;
use crate::world::state::World;
use crate::world::terminations::DrainInterest;

impl Drain {
    pub(crate) fn watch_scope(&self) -> WatchScope {
        let scope = &self.execution.scope;
        // Only the fields that never change, since each change of scope has everything read again.
        let identity = |it: &ClusterWorkload| ClusterWorkload {
            id: it.id.clone(),
            name: it.name.clone(),
            stage: it.stage,
            lineage: it.lineage.clone(),
            pinned: it.pinned.clone(),
            exposure: Exposure {
                replica_group: it.exposure.replica_group.clone(),
                ..Exposure::default()
            },
            ..ClusterWorkload::default()
        };
        WatchScope {
            round: 0,
            draining: true,
            workloads: scope
                .workloads
                .values()
                .filter(|it| it.lineage.is_some())
                .map(identity)
                .collect(),
            claims: scope.claims.iter().map(|(claim, _)| claim.clone()).collect(),
        }
    }

    /// The workloads that are to get no traffic.
    pub(crate) fn withdrawn(&self) -> BTreeSet<Text> {
        let out =
            self.execution.states.traffic.iter().filter(|(_, it)| it.is_out && self.is_in_force());
        out.map(|(id, _)| id.clone()).collect()
    }

    /// The workloads whose new instances are wanted beside them.
    pub(crate) fn surging(&self) -> BTreeSet<Text> {
        let Execution { scope, states, .. } = &self.execution;
        let is_wanted = |it: &&ClusterWorkload| {
            it.surges
                && it.life == Life::Running
                && states.surges.get(&it.id).is_none_or(SurgeState::is_wanted)
        };
        let running =
            scope.workloads.values().filter(|_| self.is_draining() && scope.takeover.is_none());
        running.filter(is_wanted).map(|it| it.id.clone()).collect()
    }

    pub(crate) fn interest_in(&self, id: &Text) -> DrainInterest {
        let states = &self.execution.states;
        DrainInterest {
            stops_it: states.eviction(id).is_accepted(),
            has_waited: states.traffic.get(id).is_some_and(|it| {
                it.is_over() && it.withdrawn_at().is_some() && !it.from.is_empty()
            }),
            schedule: self.rules.must_finish().then_some(self.rules.schedule),
        }
    }

    /// Whether the node is to stay out of the load balancers that send to all its pods.
    pub(crate) fn keeps_node_out(&self) -> bool {
        let has_left_work =
            matches!(self.phase, Phase::Ended { outcome: Outcome::Aborted | Outcome::Deadline });
        self.is_in_force() && (self.rules.must_finish() || !has_left_work)
    }

    fn unstaged(&self, world: &World) -> Vec<Unstaged> {
        let view = &world.cluster.view;
        if !self.is_draining() || self.execution.scope.takeover.is_some() || view.schedulable {
            return Vec::new();
        }
        let is_proven =
            |it: &&Volume| it.verdict.is_gone() && it.judged_at >= self.rules.schedule.started;
        let unstaged = |volume: &Volume| {
            let staging_metadata = volume.staging_metadata.clone()?;
            let claim = view.attachments_of(&volume.claims).find(|it| it.in_use)?.claim.clone();
            Some(Unstaged { claim, staging_metadata })
        };
        // A disk that was attached before, under another name, has a second record.
        let is_all_proven = |it: &Unstaged| {
            let has_claim = |volume: &&Volume| volume.claims.iter().any(|own| own.is(&it.claim));
            world.volumes.iter().filter(has_claim).all(|volume| is_proven(&volume))
        };
        world.volumes.iter().filter(is_proven).filter_map(unstaged).filter(is_all_proven).collect()
    }

    pub(crate) fn node_conditions(&self, world: &World) -> NodeConditions {
        let (trigger, Execution { scope, states, .. }) = (self.rules.trigger, &self.execution);
        let outcome = match self.phase {
            Phase::Publishing { outcome } | Phase::Ended { outcome } => Some(outcome),
            _ => None,
        };
        // The drain has given up on it, because it was unmounted before its server was known.
        let is_old_fuse = |it: &Volume| {
            it.storage.kind == StorageKind::Fuse
                && it.storage.servers.is_empty()
                && scope.left_in_use.contains_key(&it.storage.id)
        };
        let counts = |it: &&Volume| {
            it.orchestrated
                || scope.role(it) == Role::Managed
                || it.role == Role::Managed && !it.is_mounted() && !it.is_disks && !is_old_fuse(it)
        };
        let left: Vec<&Volume> =
            world.volumes.iter().filter(counts).filter(|it| !it.verdict.is_gone()).collect();
        // Someone may uncordon the node without telling us.
        let takes_no_work = states.agent != AgentState::Running || !world.cluster.view.schedulable;
        let is_released =
            scope.takeover.is_some() || world.cluster.view.attachments.iter().all(|it| !it.in_use);
        let mounts_gone =
            matches!(outcome, Some(Outcome::Drained | Outcome::Incomplete | Outcome::Deadline))
                && takes_no_work
                && is_released
                && scope.is_surveyed()
                && world.volumes.in_sync
                && left.is_empty();
        let is_drained = outcome == Some(Outcome::Drained) && takes_no_work;
        NodeConditions {
            shutting_down: self.is_shutdown().then(|| format!("The node is in a {trigger}")),
            draining: outcome
                .is_none()
                .then(|| format!("node-watcher is draining the node, for a {trigger}")),
            drained: is_drained.then(|| match listed(&states.forced).as_str() {
                "" => format!("The {trigger} has passed every gate"),
                forced => format!("The {trigger} has passed every gate; forced: {forced}"),
            }),
            mounts_gone,
            unstaged: self.unstaged(world),
            mounts: match outcome {
                _ if mounts_gone => {
                    "Every volume is proven free. Only the signed fact authorises a detach"
                        .to_owned()
                }
                None => "The drain is under way".to_owned(),
                Some(_) if left.is_empty() => "Volumes may be mounted at any moment".to_owned(),
                Some(_) => listed(
                    left.iter().map(|it| format!("{} is {}", it.report(), it.verdict.kind())),
                ),
            },
        }
    }
}
