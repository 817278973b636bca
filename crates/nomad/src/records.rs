//! The parts of Nomad's answers that are read.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

/// Go writes an empty list, map or struct as null.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    pub id: String,
    pub status: String,
    pub scheduling_eligibility: String,
    pub drain_strategy: Option<IgnoredAny>,
    #[serde(deserialize_with = "nullable")]
    pub last_drain: LastDrain,
    #[serde(deserialize_with = "nullable")]
    pub drivers: BTreeMap<String, Driver>,
    #[serde(deserialize_with = "nullable")]
    pub events: Vec<NodeEvent>,
    pub modify_index: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct LastDrain {
    #[serde(rename = "AccessorID")]
    pub accessor: String,
    pub started_at: String,
    #[serde(deserialize_with = "nullable")]
    pub meta: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Driver {
    pub healthy: bool,
    pub update_time: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct NodeEvent {
    pub message: String,
    pub create_index: u64,
}

/// A node's list has each one's `job`; a job's list does not.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub namespace: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    pub node_name: String,
    #[serde(rename = "JobID")]
    pub job_id: String,
    #[serde(deserialize_with = "nullable")]
    pub job: Job,
    /// Only in a job's list.
    pub job_version: u64,
    pub task_group: String,
    pub desired_status: String,
    #[serde(deserialize_with = "nullable")]
    pub desired_transition: Transition,
    pub client_status: String,
    #[serde(deserialize_with = "nullable")]
    pub task_states: BTreeMap<String, TaskState>,
    #[serde(deserialize_with = "nullable")]
    pub deployment_status: Health,
    pub next_allocation: String,
    #[serde(rename = "FollowupEvalID")]
    pub followup: String,
    #[serde(deserialize_with = "nullable")]
    pub allocated_resources: Resources,
    pub create_index: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Resources {
    #[serde(deserialize_with = "nullable")]
    pub shared: Shared,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Shared {
    #[serde(deserialize_with = "nullable")]
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Port {
    pub value: u16,
    #[serde(rename = "HostIP")]
    pub host_ip: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Transition {
    #[serde(deserialize_with = "nullable")]
    pub migrate: bool,
    #[serde(deserialize_with = "nullable")]
    pub force_reschedule: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Health {
    pub healthy: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskState {
    pub state: String,
    pub restarts: u64,
    #[serde(deserialize_with = "nullable")]
    pub events: Vec<TaskEvent>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskEvent {
    #[serde(rename = "Type")]
    pub kind: String,
    /// Nanoseconds since 1970.
    pub time: i64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Job {
    #[serde(rename = "Type")]
    pub kind: String,
    pub region: String,
    pub stop: bool,
    pub version: u64,
    pub submit_time: i64,
    pub create_index: u64,
    pub job_modify_index: u64,
    #[serde(deserialize_with = "nullable")]
    pub meta: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub task_groups: Vec<Group>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Group {
    pub name: String,
    pub count: usize,
    #[serde(deserialize_with = "nullable")]
    pub meta: BTreeMap<String, String>,
    pub migrate: Option<Migrate>,
    pub scaling: Option<Scaling>,
    #[serde(deserialize_with = "nullable")]
    pub reschedule_policy: Reschedule,
    #[serde(deserialize_with = "nullable")]
    pub ephemeral_disk: Disk,
    #[serde(deserialize_with = "nullable")]
    pub shutdown_delay: u64,
    #[serde(deserialize_with = "nullable")]
    pub services: Vec<Service>,
    #[serde(deserialize_with = "nullable")]
    pub tasks: Vec<Task>,
    #[serde(deserialize_with = "nullable")]
    pub volumes: BTreeMap<String, VolumeRequest>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Migrate {
    pub max_parallel: usize,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Scaling {
    pub max: usize,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Reschedule {
    pub attempts: u64,
    pub unlimited: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Disk {
    pub sticky: bool,
    pub migrate: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Service {
    #[serde(deserialize_with = "nullable")]
    pub checks: Vec<IgnoredAny>,
}

/// Its times are nanoseconds.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Task {
    pub kill_timeout: u64,
    pub shutdown_delay: u64,
    #[serde(deserialize_with = "nullable")]
    pub services: Vec<Service>,
    #[serde(rename = "CSIPluginConfig")]
    pub plugin: Option<Plugin>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Plugin {
    #[serde(rename = "ID")]
    pub id: String,
    /// `node`, `controller` or `monolith`.
    #[serde(rename = "Type")]
    pub kind: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct VolumeRequest {
    #[serde(rename = "Type")]
    pub kind: String,
    pub source: String,
    pub per_alloc: bool,
    pub sticky: bool,
    pub read_only: bool,
    pub access_mode: String,
}

/// Its claims are the keys of the two maps.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Volume {
    #[serde(rename = "PluginID")]
    pub plugin: String,
    #[serde(rename = "ExternalID")]
    pub handle: String,
    pub controller_required: bool,
    #[serde(deserialize_with = "nullable")]
    pub read_allocs: BTreeMap<String, IgnoredAny>,
    #[serde(deserialize_with = "nullable")]
    pub write_allocs: BTreeMap<String, IgnoredAny>,
}

impl Node {
    pub fn is_eligible(&self) -> bool {
        self.scheduling_eligibility == "eligible"
    }
}

impl LastDrain {
    /// The key in the meta of a drain that stops batch work for us.
    pub const OURS: &str = "node-watcher";

    pub fn is_ours(&self) -> bool {
        self.meta.contains_key(Self::OURS)
    }
}

impl Job {
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.task_groups.iter().find(|group| group.name == name)
    }
}

impl Group {
    pub fn has_checks(&self) -> bool {
        let mut services =
            self.services.iter().chain(self.tasks.iter().flat_map(|it| &it.services));
        services.any(|service| !service.checks.is_empty())
    }

    /// Nanoseconds from the deregistration of its services to the last of the signals.
    pub fn delay(&self) -> u64 {
        let tasks = self.tasks.iter().map(|it| it.shutdown_delay).max().unwrap_or(0);
        tasks.saturating_add(self.shutdown_delay)
    }

    /// A task's own services stay registered through its group's delay.
    pub fn lacks_delay(&self) -> bool {
        !self.services.is_empty() && self.delay() == 0
            || self.tasks.iter().any(|it| !it.services.is_empty() && it.shutdown_delay == 0)
    }
}

impl Allocation {
    /// An allocation counts as failed as soon as one task has, while others may still be stopping.
    pub fn has_ended(&self) -> bool {
        match self.client_status.as_str() {
            "complete" | "lost" => true,
            "failed" => self.task_states.values().all(|task| task.state == "dead"),
            _ => false,
        }
    }

    /// Whether it is meant to go on running, and does.
    pub fn stays(&self) -> bool {
        self.desired_status == "run"
            && !self.desired_transition.migrate
            && matches!(self.client_status.as_str(), "pending" | "running")
    }

    pub fn has_failed_unreplaced(&self) -> bool {
        self.desired_status == "run"
            && self.client_status == "failed"
            && self.next_allocation.is_empty()
    }

    /// The number at the end of its name.
    pub fn index(&self) -> Option<u32> {
        self.name.rsplit_once('[')?.1.strip_suffix(']')?.parse().ok()
    }

    pub fn awaits_rescheduling(&self) -> bool {
        !self.followup.is_empty() && self.next_allocation.is_empty()
    }

    pub fn group(&self) -> Option<&Group> {
        self.job.group(&self.task_group)
    }

    /// As Nomad's command line shortens it.
    pub fn short_id(&self) -> &str {
        self.id.get(..8).unwrap_or(&self.id)
    }
}
