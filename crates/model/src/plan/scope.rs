//! What a drain has found out about the host: who uses each volume, and what it leaves alone.

use std::collections::{BTreeMap, BTreeSet};

use facts::claim::Claim;
use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::{Role, VolumeId, VolumeReport};
use facts::workload::{Workload, WorkloadKind};

use crate::cluster::ClusterWorkload;
use crate::gates::node::Trouble;
use crate::gates::status::Reason;
use crate::provider::Provider;
use crate::storage::volume::Volume;
use crate::unit::Unit;
use crate::world::state::World;

#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// If set, the drain takes only these volumes out of a host that goes on running.
    pub only: Option<Choice>,
    pub survey: SurveyState,
    /// The units that may have to stop, with their triggers and their order.
    pub units: BTreeMap<Text, Unit>,
    pub providers: Vec<Provider>,
    /// The mount points that fstab or a mount unit defines.
    pub defined_mounts: BTreeSet<Text>,
    /// The namespaces whose mounts go only when their processes do.
    pub lasting_namespaces: BTreeSet<u64>,
    /// The units that each volume waits for.
    pub users: BTreeMap<VolumeId, BTreeSet<Text>>,
    pub holders: BTreeMap<VolumeId, Vec<Holder>>,
    /// Volumes that an essential service was found to live on.
    pub resident: BTreeSet<VolumeId>,
    /// Volumes that a drain in a cluster, under its present rules, leaves mounted.
    pub spared: BTreeSet<VolumeId>,
    /// Volumes that the drain has given up on, each with the reason that its gate goes on showing.
    pub left_in_use: BTreeMap<VolumeId, Reason>,
    /// Volumes whose stacks are being read.
    pub awaited_stacks: BTreeSet<VolumeId>,
    /// The allocation of each container that has been looked at, if it has one.
    pub containers: BTreeMap<Text, Option<Text>>,
    /// Private copies of the cluster's volumes, in the namespaces of other workloads.
    pub pins: Vec<Holder>,
    /// The allocations or pods that the drain stops, each as it was last seen.
    pub workloads: BTreeMap<Text, ClusterWorkload>,
    /// The cluster's workloads have been listed at least once.
    pub has_listed: bool,
    /// The claims that the drain waits for, each with whether its workloads stop late.
    pub claims: Vec<(Claim, bool)>,
    pub takeover: Option<Takeover>,
}

/// What `drain --volume` takes out.
#[derive(Clone, Debug)]
pub struct Choice {
    /// As the operator has named it.
    pub target: Text,
    /// Those that it means, those that cannot do without them, and their disks.
    pub volumes: BTreeSet<VolumeId>,
}

/// The search for the volumes' users.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SurveyState {
    #[default]
    Pending,
    Done,
    /// Something has come up that it does not explain, such as an unmount that fails.
    Stale,
}

/// The daemon stops a cluster's workloads itself.
#[derive(Clone, Debug)]
pub enum Takeover {
    /// Nothing was to be moved.
    Chosen,
    /// Nothing could be moved.
    Forced(Trouble),
}

impl Scope {
    pub fn is_surveyed(&self) -> bool {
        self.survey != SurveyState::Pending
    }

    pub fn survey_again(&mut self) {
        if self.is_surveyed() {
            self.survey = SurveyState::Stale;
        }
    }

    /// The role that a volume has in this drain.
    pub fn role(&self, volume: &Volume) -> Role {
        let id = &volume.storage.id;
        let stays = self.resident.contains(id)
            || self.spared.contains(id)
            || self.left_in_use.contains_key(id);
        match volume.role {
            Role::Managed if !self.is_chosen(id) => Role::Excluded,
            _ if stays => Role::Resident,
            role => role,
        }
    }

    pub fn is_chosen(&self, id: &VolumeId) -> bool {
        self.only.as_ref().is_none_or(|it| it.volumes.contains(id))
    }

    pub fn choose(&mut self, ids: impl IntoIterator<Item = VolumeId>) {
        if let Some(choice) = &mut self.only {
            choice.volumes.extend(ids);
        }
    }

    pub fn take_unit(&mut self, name: Text, unit: Unit) {
        self.units.entry(name).and_modify(|known| known.merge(unit.clone())).or_insert(unit);
    }

    /// The volumes that this drain has to free.
    pub fn volumes<'a>(&'a self, world: &'a World) -> impl Iterator<Item = &'a Volume> {
        world.volumes.iter().filter(|volume| self.role(volume) == Role::Managed)
    }

    pub fn report(&self, volume: &Volume) -> VolumeReport {
        VolumeReport { role: self.role(volume), ..volume.report() }
    }

    /// The volumes that the drain is to free, and the exceptions.
    pub fn reports(&self, world: &World) -> (Vec<VolumeReport>, Vec<VolumeReport>) {
        world.volumes.iter().map(|it| self.report(it)).partition(|it| it.role == Role::Managed)
    }

    /// The disks beneath a volume, if this drain is to prove them. Their proof covers the volume.
    pub fn disks_beneath<'a>(&self, volume: &Volume, world: &'a World) -> Option<&'a Volume> {
        let disks = world.disks_beneath(&volume.storage.id)?;
        Some(disks).filter(|it| !volume.is_disks && self.role(it) == Role::Managed)
    }

    /// The id of the allocation or pod that a process's workload is, or is a container of.
    pub fn cluster_id_of<'a>(&'a self, workload: &'a Workload) -> Option<&'a Text> {
        match workload.kind {
            WorkloadKind::Allocation | WorkloadKind::Pod => Some(&workload.name),
            WorkloadKind::Container => self.containers.get(&workload.name)?.as_ref(),
            _ => None,
        }
    }

    /// Whether one of these workloads stops after the ordinary ones.
    pub fn has_late<'a>(&self, mut workloads: impl Iterator<Item = &'a Text>) -> bool {
        workloads.any(|id| self.workloads.get(id).is_some_and(|it| it.stage.is_late()))
    }

    pub fn has_mounted_claims(&self, world: &World) -> bool {
        self.volumes(world).any(|it| it.orchestrated && it.is_mounted())
    }

    /// Whether the daemon has taken over because nothing was to be moved.
    pub fn stops_in_place(&self) -> bool {
        matches!(self.takeover, Some(Takeover::Chosen))
    }
}
