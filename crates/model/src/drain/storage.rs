//! When an orchestrator's volume has its turn, and the `claim` gates.

use std::collections::BTreeMap;

use facts::claim::Claim;
use facts::gate::Gate;
use facts::text::{Text, listed};
use facts::verdict::Verdict;
use facts::volume::{Role, VolumeId};

use super::Drain;
use super::gates::{failed, passed, waiting};
use super::takeover::Takeover;
use super::workloads::Census;
use crate::cluster::{ClusterWorkload, View};
use crate::storage::volume::Volume;
use crate::world::World;

impl Drain {
    pub(super) fn pinners(&self, volume: &Volume) -> Vec<Text> {
        let Verdict::Held { holders } = &volume.verdict else { return Vec::new() };
        let workloads = holders.iter().filter_map(|holder| holder.workload.as_ref());
        workloads.filter_map(|it| self.migration.workload_of(it)).cloned().collect()
    }

    /// The volumes and claims of the ordinary workloads, or of the `late` ones.
    pub(super) fn pass_storage(
        &mut self,
        late: bool,
        census: &Census,
        gates: &mut Vec<Gate>,
        world: &mut World,
    ) {
        let mut waits: BTreeMap<VolumeId, Option<String>> = BTreeMap::new();
        for volume in self.volumes(world).filter(|it| it.orchestrated) {
            if self.migration.goes_late(volume.workloads.iter()) == late {
                waits.insert(volume.storage.id.clone(), self.wait_of(volume, census, world));
            }
        }
        let early = |volume: &Volume, _: &World| waits.get(&volume.storage.id).cloned().flatten();
        gates.extend(self.volume_gates(|it| waits.contains_key(&it.storage.id), early, world));
        gates.extend(self.claim_gates(late, world));
    }

    fn wait_of(&self, volume: &Volume, census: &Census, world: &World) -> Option<String> {
        let workloads = volume.workloads.iter().filter_map(|id| self.migration.workloads.get(id));
        let uses = |it: &&ClusterWorkload| match self.is_last_resort(world) {
            true => census.has(&it.id) && volume.is_mounted(),
            false => !self.is_over(it, census, world),
        };
        let users: Vec<&Text> =
            workloads.map(|it| &it.workload).filter(uses).map(|it| &it.name).collect();
        if !users.is_empty() {
            return Some(format!("waits for {}", listed(users)));
        }
        if self.migration.takeover.is_some() {
            let stays = volume.is_mounted() && !self.is_agent_out_of_the_way(world);
            return stays.then(|| "waits for the agent to stop".to_owned());
        }
        // An exclusive open could make the plugin's own work on the device fail.
        let in_use = |view: &View| view.attachments_of(&volume.claims).any(|it| it.in_use);
        let busy = world.cluster.fresh().is_none_or(in_use) && !volume.verdict.is_gone();
        (busy && !self.is_last_resort(world)).then(|| match volume.is_mounted() {
            true => "waits for its plugin to unmount it".to_owned(),
            false => "waits for its plugin to finish with it".to_owned(),
        })
    }

    pub(super) fn unmounts_for_plugin(&self, volume: &Volume, world: &World) -> bool {
        self.migration.takeover.is_some()
            || self.is_last_resort(world)
            || self.goes_on() && volume.attachment_state.is_freed()
    }

    fn claim_gates(&mut self, late: bool, world: &World) -> Vec<Gate> {
        let (view, title) = (&world.cluster.view, world.settings.orchestrator.title());
        if self.migration.takeover == Some(Takeover::Chosen) {
            return Vec::new();
        }
        for attachment in view.attachments.iter().filter(|it| it.attached) {
            let is_it = |volume: &&Volume| volume.claims.iter().any(|it| it.is(&attachment.claim));
            let volume = world.volumes.iter().find(is_it);
            let keeps = |id: &Text| view.workloads.iter().any(|it| it.id == *id && it.stays);
            let stays = volume.is_some_and(|it| self.role(it) == Role::Resident)
                || attachment.workloads.iter().any(keeps);
            if !stays && !self.migration.claims.iter().any(|(it, _)| it.is(&attachment.claim)) {
                let workloads = attachment
                    .workloads
                    .iter()
                    .chain(volume.into_iter().flat_map(|it| &it.workloads));
                let claim =
                    volume.and_then(|it| it.claims.iter().find(|it| it.is(&attachment.claim)));
                let late = self.migration.goes_late(workloads);
                self.migration.claims.push((claim.unwrap_or(&attachment.claim).clone(), late));
            }
        }
        let gate = |(claim, _): &(Claim, bool)| {
            let attached = view.attachments_of(std::slice::from_ref(claim)).any(|it| it.attached);
            let state = match &self.migration.takeover {
                _ if !attached && view.incomplete_list.is_none() => {
                    passed(format!("{title} has let go of it"))
                }
                Some(_) => failed(format!("{title} was not seen to let go of it")),
                None => waiting(format!("{title} still has it on this node")),
            };
            Gate::new(format!("claim:{claim}"), state)
        };
        self.migration.claims.iter().filter(|(_, is_late)| *is_late == late).map(gate).collect()
    }
}
