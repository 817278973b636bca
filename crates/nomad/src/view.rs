//! From Nomad's records to the model's view.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use facts::claim::Claim;
use facts::text::Text;
use model::cluster::{Attachment, ClusterWorkload, Life, StopStage};
use model::traffic::Exposure;

use crate::config::NomadConfig;
use crate::records::{Allocation, Node, Volume};
use crate::succession::JobAllocations;
use crate::surge;

/// A namespace, and a job or a volume in it.
pub type Name = (String, String);

#[derive(Default)]
pub struct Records {
    pub node: Node,
    pub allocations: Vec<Allocation>,
    pub allocations_by_job: BTreeMap<Name, JobAllocations>,
    /// None if it has been deregistered.
    pub volumes: BTreeMap<Name, Option<Volume>>,
    /// Each volume with an allocation of this node's that may have a claim on it.
    pub claimants: BTreeSet<(Name, String)>,
}

impl Allocation {
    pub fn job_name(&self) -> Name {
        (self.namespace.clone(), self.job_id.clone())
    }

    pub fn title(&self) -> Text {
        let namespace = Some(&self.namespace).filter(|it| *it != "default");
        let namespace = namespace.map(|it| format!("{it}/")).unwrap_or_default();
        Text::new(format!("{namespace}{}/{}", self.name, self.short_id()))
    }

    /// `stop_last` has job ids, each perhaps with its namespace and a slash in front.
    pub fn stage(&self, stop_last: &[String]) -> StopStage {
        let mut tasks = self.job.task_groups.iter().flat_map(|group| &group.tasks);
        let names = [self.job_id.clone(), format!("{}/{}", self.namespace, self.job_id)];
        match self.job.kind.as_str() {
            _ if tasks.any(|task| task.plugin.is_some()) => StopStage::Plugin,
            _ if names.iter().any(|name| stop_last.contains(name)) => StopStage::System,
            "system" => StopStage::System,
            "batch" | "sysbatch" => StopStage::Finish,
            _ => StopStage::Move,
        }
    }

    pub fn csi_volumes(&self) -> impl Iterator<Item = Name> {
        let index = self.name.rfind('[').map_or("", |at| &self.name[at..]);
        let requests = self.group().into_iter().flat_map(|group| group.volumes.values());
        requests.filter(|it| it.kind == "csi").map(move |it| {
            (
                self.namespace.clone(),
                format!("{}{}", it.source, if it.per_alloc { index } else { "" }),
            )
        })
    }

    /// With what is wrong with its meta. The group's wins over the job's.
    pub fn exposure(&self) -> (Exposure, Vec<String>) {
        let ports = self.allocated_resources.shared.ports.iter();
        let group = self.group().cloned().unwrap_or_default();
        let mut exposure = Exposure {
            replica_group: format!("{}/{}/{}", self.namespace, self.job_id, self.task_group),
            forwarded: ports
                .filter_map(|it| Some(SocketAddr::new(it.host_ip.parse().ok()?, it.value)))
                .collect(),
            delay: Duration::from_nanos(group.delay()),
            deregistered: self.desired_status != "run",
            ..Exposure::default()
        };
        let flaws =
            exposure.policy.read("node_watcher_traffic_", self.job.meta.iter().chain(&group.meta));
        (exposure, flaws.iter().map(|it| format!("{}: {it}", self.title())).collect())
    }

    fn grace(&self) -> Duration {
        let Some(group) = self.group() else { return Duration::ZERO };
        let longest =
            group.tasks.iter().map(|it| it.kill_timeout.saturating_add(it.shutdown_delay)).max();
        Duration::from_nanos(longest.unwrap_or(0).saturating_add(group.shutdown_delay))
    }
}

impl Records {
    /// The jobs that have something here to move, or just moved.
    pub fn moving_jobs(&self) -> BTreeSet<Name> {
        let moving = |it: &&Allocation| {
            let has_disk = it.group().is_some_and(|group| group.ephemeral_disk.migrate);
            let is_followed = it.desired_transition.migrate
                || !it.followup.is_empty()
                || !it.next_allocation.is_empty();
            (it.job.kind == "service" || it.job.kind == "batch" && has_disk)
                && (!it.has_ended() || is_followed)
        };
        self.allocations.iter().filter(moving).map(Allocation::job_name).collect()
    }

    /// A claim can outlast its allocation, so an id is kept for as long as its volume has it.
    pub fn note_claimants(&mut self) {
        let Self { allocations, volumes, claimants, .. } = self;
        for allocation in allocations.iter() {
            claimants.extend(allocation.csi_volumes().map(|name| (name, allocation.id.clone())));
        }
        let is_live = |id: &String| allocations.iter().any(|it| it.id == *id && !it.has_ended());
        let may_claim = |volume: &Option<Volume>, id: &String| {
            volume.as_ref().is_some_and(|it| it.is_claimed_by(id))
        };
        claimants.retain(|(name, id)| {
            is_live(id) || volumes.get(name).is_none_or(|it| may_claim(it, id))
        });
        let used: BTreeSet<Name> = allocations.iter().flat_map(Allocation::csi_volumes).collect();
        volumes.retain(|name, _| used.contains(name) || claimants.iter().any(|(it, _)| it == name));
    }

    /// Whether the allocation has a claim on the volume, and a plugin's controller has attached it.
    pub fn needs_detach(&self, volume: &Name, allocation: &str) -> bool {
        let volume = self.volumes.get(volume).and_then(Option::as_ref);
        volume.is_some_and(|it| it.controller_required && it.is_claimed_by(allocation))
    }

    /// The volumes that may have a claim from this node.
    pub fn claimable_volumes(&self) -> BTreeSet<Name> {
        self.claimants.iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn workloads(&self, config: &NomadConfig) -> Vec<ClusterWorkload> {
        let workload = |allocation: &Allocation| {
            let mut workload = ClusterWorkload {
                id: Text::new(&allocation.id),
                name: allocation.title(),
                stage: allocation.stage(&config.stop_last),
                surges: surge::asks_for_surge(allocation, config),
                life: match allocation.stays()
                    || allocation.client_status == "unknown" && allocation.desired_status == "run"
                {
                    _ if allocation.has_ended() => Life::Ended,
                    true => Life::Running,
                    false => Life::Stopping,
                },
                grace: allocation.grace(),
                exposure: allocation.exposure().0,
                ..ClusterWorkload::default()
            };
            if let Some(job_allocations) = self.allocations_by_job.get(&allocation.job_name()) {
                workload.blocked =
                    job_allocations.blocks(allocation).filter(|_| workload.life == Life::Running);
                workload.stranded =
                    workload.blocked.is_some() && job_allocations.is_stranded(allocation);
                workload.data = job_allocations.data(allocation);
                workload.replacement = job_allocations.replacement(allocation);
            }
            workload
        };
        self.allocations.iter().map(workload).collect()
    }

    pub fn attachments(&self) -> Vec<Attachment> {
        let attachment = |((namespace, id), volume): (&Name, &Option<Volume>)| {
            let volume = volume.as_ref()?;
            let claimants = self.claimants.iter().filter(|(_, id)| volume.is_claimed_by(id));
            let workloads: Vec<Text> = claimants.map(|(_, id)| Text::new(id)).collect();
            let some = |name: &String| Some(Text::new(name)).filter(|_| !name.is_empty());
            let claim = Claim {
                volume: some(id),
                namespace: some(namespace),
                plugin: some(&volume.plugin),
                handle: some(&volume.handle),
            };
            Some(Attachment {
                claim,
                in_use: !workloads.is_empty(),
                attached: !workloads.is_empty(),
                workloads,
            })
        };
        self.volumes.iter().filter_map(attachment).collect()
    }
}

impl Volume {
    fn is_claimed_by(&self, allocation: &str) -> bool {
        self.read_allocs.contains_key(allocation) || self.write_allocs.contains_key(allocation)
    }
}
