//! The part of the configuration that the model acts on.

use std::time::Duration;

use facts::process::Pid;
use facts::text::Text;
use facts::words;
use facts::workload::{Workload, WorkloadKind};

use crate::storage::selection::Selection;
use crate::system_units::{AGENTS, is_essential_workload};
use crate::traffic::TrafficSettings;

words! {
    Mode {
        Enforce = "enforce",
        /// Hold nothing, change nothing, report what would have been done.
        Observe = "observe",
    }
}

words! {
    OrchestratorKind {
        Standalone = "standalone",
        External = "external",
        Nomad = "nomad",
        Kubernetes = "kubernetes",
    }
}

impl OrchestratorKind {
    pub fn is_cluster(self) -> bool {
        !matches!(self, Self::Standalone | Self::External)
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Standalone => "systemd",
            Self::External => "the orchestrator",
            Self::Nomad => "Nomad",
            Self::Kubernetes => "Kubernetes",
        }
    }

    pub fn noun(self) -> &'static str {
        if self == Self::Nomad { "allocation" } else { "pod" }
    }

    pub fn usual_unit(self) -> &'static str {
        if self == Self::Nomad { "nomad.service" } else { "kubelet.service" }
    }

    /// Whether a commanded drain stops what is left at its deadline, as `nomad node drain` does.
    pub fn forces_at_deadline(self) -> bool {
        self == Self::Nomad
    }

    /// Whether a volume that it has mounted always shows as claimed.
    pub fn claims_every_volume(self) -> bool {
        self == Self::Nomad
    }
}

words! {
    OnReboot {
        Drain = "drain",
        /// Stop and unmount here, and expect to be back before anything is moved.
        Keep = "keep",
    }
}

words! {
    /// What a shutdown does to processes that still hold a volume.
    Leftovers {
        Kill = "kill",
        Terminate = "terminate",
        Wait = "wait",
    }
}

/// Storage plugins, by parts of their usual process names.
const PLUGINS: [&str; 8] =
    ["csi", "rbd-nbd", "nbd-client", "iscsid", "multipathd", "longhorn", "mount.", "nw-fence"];

#[derive(Clone, Debug)]
pub struct Settings {
    pub mode: Mode,
    pub orchestrator: OrchestratorKind,
    pub deadline: Duration,
    pub selection: Selection,
    /// The units to stop. None means "those that use the volumes".
    pub units: Option<Vec<Text>>,
    pub leftovers: Leftovers,
    pub leftover_grace: Duration,
    /// Further processes and units that are never signalled.
    pub protect: Vec<Text>,
    /// The end of a drain, which is kept for stopping what is left and freeing the volumes.
    pub reserve: Duration,
    /// How long a replacement may go unplaced.
    pub placement_timeout: Duration,
    /// The agent's unit. None means that of its process.
    pub agent_unit: Option<Text>,
    pub on_reboot: OnReboot,
    pub leave_on_poweroff: bool,
    pub has_on_drained: bool,
    pub traffic: TrafficSettings,
}

impl Settings {
    pub fn protects(&self, pid: Pid, name: &Text, workload: Option<&Workload>) -> bool {
        protects(&self.protect, pid, name, workload)
    }
}

/// Whether a process may never be signalled, whatever it holds.
pub fn protects(configured: &[Text], pid: Pid, name: &Text, workload: Option<&Workload>) -> bool {
    // The kernel keeps only 15 bytes of a name.
    let is_named =
        |entry: &Text| entry.as_bytes().get(..15).unwrap_or(entry.as_bytes()) == name.as_bytes();
    let shielded = |it: &Workload| {
        is_essential_workload(it)
            || it.kind == WorkloadKind::Kernel
            || configured.contains(&it.name)
    };
    pid == Pid(1)
        || AGENTS.contains(&name.as_str())
        || PLUGINS.iter().any(|part| name.as_str().contains(part))
        || configured.iter().any(is_named)
        || workload.is_some_and(shielded)
}
