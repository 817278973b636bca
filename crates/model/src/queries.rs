//! What the daemon may read of the model.

use std::collections::{BTreeMap, BTreeSet};

use facts::device::{BlockDevice, DeviceNumber};

use facts::process::ProcessId;
use facts::text::{Text, listed};
use facts::verdict::{Holder, Verdict};
use facts::volume::{VolumeId, VolumeReport};

use crate::cluster::{NodeConditions, View, WatchScope};
use crate::drain::state::Drain;
use crate::drain::{DryRun, DryRunRequest};
use crate::model::Model;
use crate::process::ProcessTree;
use crate::settings::Settings;
use crate::storage::history::History;
use crate::storage::inspection::Subject;
use crate::storage::mounts::{Mount, Storage};
use crate::storage::selection::selects;
use crate::storage::stack::Mapping;
use crate::storage::volume::Volume;
use crate::survey::Survey;
use crate::undo::Restoration;

impl Model {
    pub fn settings(&self) -> &Settings {
        &self.world.settings
    }

    pub fn processes(&self) -> &ProcessTree {
        &self.world.processes
    }

    pub fn drain(&self) -> Option<&Drain> {
        self.drain.as_ref()
    }

    /// Those of `drain --volume` that have not been undone, the oldest first.
    pub fn volume_drains(&self) -> &[Drain] {
        &self.volume_drains
    }

    /// The node's drain and those of single volumes.
    pub fn drains(&self) -> impl Iterator<Item = &Drain> {
        self.drain.iter().chain(&self.volume_drains)
    }

    pub fn is_draining(&self) -> bool {
        self.drains().any(Drain::is_draining)
    }

    /// The operator's reason for disarming the hold in this boot.
    pub fn bypass(&self) -> Option<&str> {
        self.bypass.as_deref()
    }

    pub fn has_stop_unit(&self) -> bool {
        self.has_stop_unit
    }

    /// Whether systemd is taking the machine down.
    pub fn has_shutdown_job(&self) -> bool {
        self.has_shutdown_job
    }

    pub fn dry_run(&self, request: DryRunRequest, survey: Survey) -> DryRun {
        DryRun::new(request, survey, &self.world)
    }

    /// What undoing the drain of `target` would put back, or without one, undoing every drain.
    pub fn restoration(&self, target: Option<&Text>) -> Restoration {
        let mut all = Restoration::default();
        for drain in self.drains().filter(|it| target.is_none() || it.target() == target) {
            let undo = &drain.execution.undo;
            let disks = undo.closed.iter().filter_map(|id| self.world.volumes.get(id));
            all.open.extend(disks.flat_map(|it| it.closed.iter().rev()).map(Mapping::name));
            all.mount.extend(undo.mounts.iter().rev().map(|it| it.mount.point.clone()));
            let running = undo.units.iter().filter(|(_, it)| it.active && it.restartable);
            all.start.extend(running.map(|(name, _)| name).chain(&undo.agent).cloned());
            all.not_restartable.extend(undo.lost_units());
        }
        all
    }

    /// Each in the role that the drain, if there is one, has found it to have.
    pub fn volumes(&self) -> Vec<VolumeReport> {
        let report = |it: &Volume| {
            self.drain().map_or_else(|| it.report(), |drain| drain.execution.scope.report(it))
        };
        self.world.volumes.iter().map(report).collect()
    }

    pub fn volume(&self, id: &VolumeId) -> Option<VolumeReport> {
        self.world.volumes.get(id).map(Volume::report)
    }

    /// The volumes as a survey needs them.
    pub fn subjects(&self) -> Vec<Subject> {
        self.world.subjects()
    }

    /// The volumes that a power cut now would leave without a clean unmount.
    pub fn volumes_in_use(&self) -> Vec<VolumeReport> {
        self.world.in_use()
    }

    /// Whether the volumes are mounted just as the host's table has them.
    pub fn is_mount_table_current(&self) -> bool {
        self.world.volumes.in_sync
    }

    pub fn mounted_storage(&self) -> impl Iterator<Item = &Storage> {
        self.world.volumes.iter().filter(|it| it.is_mounted()).map(|it| &it.storage)
    }

    pub fn has_volume_on(&self, filesystem: DeviceNumber) -> bool {
        self.world.volumes.on(filesystem).next().is_some()
    }

    /// Whether this is a further mount of a filesystem that the system lives on, whose coming or
    /// going changes no verdict and no role.
    pub fn can_overlook(&self, mount: &Mount) -> bool {
        let is_other_and_vital =
            |point: &Text| *point != mount.point && self.settings().selection.is_vital(point);
        self.world
            .volumes
            .on(mount.filesystem)
            .any(|it| it.is_mounted() && is_other_and_vital(it.name()))
    }

    /// The entries of `volumes.include` that match no volume.
    pub fn unused_includes(&self) -> impl Iterator<Item = &Text> {
        let is_used = |entry: &Text| {
            self.world.volumes.iter().any(|it| selects(entry, &it.storage, &it.points))
        };
        self.settings().selection.include.iter().filter(move |entry| !is_used(entry))
    }

    /// Who mounted a volume's filesystem, or else the one on `device`.
    pub fn history(&self, volume: Option<&VolumeId>, device: Option<DeviceNumber>) -> History {
        let volumes = &self.world.volumes;
        let filesystem = volume.and_then(|id| volumes.get(id)?.storage.filesystem).or(device);
        filesystem.and_then(|it| volumes.history.get(&it)).cloned().unwrap_or_default()
    }

    pub fn has_fence(&self) -> bool {
        self.world.volumes.iter().any(|volume| volume.fence.is_some())
    }

    /// The devices that the fact log calls fenced. The daemon listens for writes to them.
    pub fn fenced_devices(&self) -> impl Iterator<Item = &BlockDevice> {
        self.world.fenced_devices()
    }

    /// For each held volume of a drain, the processes whose exit may free it.
    pub fn awaited_holders(&self) -> BTreeMap<&VolumeId, Vec<ProcessId>> {
        let volumes = self.world.volumes.iter().take_while(|_| self.is_draining());
        let held = volumes.filter_map(|volume| match &volume.verdict {
            Verdict::Held { holders } => {
                Some((&volume.storage.id, holders.iter().filter_map(Holder::process).collect()))
            }
            _ => None,
        });
        held.collect()
    }

    /// The orchestrator's last view of this node, however old.
    pub fn cluster_view(&self) -> &View {
        &self.world.cluster.view
    }

    /// The directory beneath which the cluster's agent mounts its volumes.
    pub fn cluster_root(&self) -> Option<&Text> {
        self.world.cluster.root.as_ref()
    }

    /// What people call the volume of a gate: its claims, or else where it was mounted.
    pub fn volume_title(&self, id: &VolumeId) -> Option<String> {
        let volume = self.world.volumes.get(id)?;
        Some(if volume.claims.is_empty() {
            volume.name().to_string()
        } else {
            listed(&volume.claims)
        })
    }

    /// What `status` lists about the cluster.
    pub fn cluster_problem(&self) -> Option<String> {
        self.world.cluster_problem()
    }

    pub fn watch_scope(&self) -> WatchScope {
        let scope = self.drain().filter(|drain| drain.is_draining()).map(Drain::watch_scope);
        WatchScope { round: self.world.cluster.round, ..scope.unwrap_or_default() }
    }

    /// The workloads that are to get no traffic. Any other gets back what was taken from it.
    pub fn withdrawn(&self) -> BTreeSet<Text> {
        // The view is stored, so a new daemon puts nothing back before it has heard from the cluster.
        let listed = self.world.cluster.view.workloads.iter().filter(|it| it.is_terminating());
        let terminating = listed.map(|it| &it.id).chain(self.world.terminations.keys());
        self.drains().flat_map(Drain::withdrawn).chain(terminating.cloned()).collect()
    }

    /// The workloads that are to have one more instance. Any other surge of this node's is ended.
    pub fn surging(&self) -> BTreeSet<Text> {
        self.drain().map(Drain::surging).unwrap_or_default()
    }

    pub fn node_conditions(&self) -> NodeConditions {
        match self.drain().filter(|drain| drain.is_in_force()) {
            Some(drain) => drain.node_conditions(&self.world),
            None => NodeConditions {
                mounts: "The node is in service".to_owned(),
                ..NodeConditions::default()
            },
        }
    }
}
