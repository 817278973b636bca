//! Who mounted a filesystem, and who lazily unmounted it.

use facts::process::Pid;
use facts::workload::Workload;
use serde::{Deserialize, Serialize};

use crate::process::{Process, ProcessTree};
use crate::time::BootTime;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub mounted: Option<MountEvent>,
    pub lazily_unmounted: Option<MountEvent>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountEvent {
    pub at: BootTime,
    /// The process and its ancestors, each as `name[pid]`.
    pub ancestry: Vec<String>,
    pub workload: Option<Workload>,
}

impl MountEvent {
    pub fn of(pid: Pid, at: BootTime, tree: &ProcessTree) -> Self {
        let process = tree.get(pid);
        let line = std::iter::successors(process, |it| tree.get(it.parent)).take(32);
        let mut ancestry: Vec<String> =
            line.map(|it: &Process| format!("{}[{}]", it.name, it.pid)).collect();
        if ancestry.is_empty() {
            ancestry.push(format!("?[{pid}]"));
        }
        Self { at, ancestry, workload: process.and_then(|it| it.workload.as_deref()).cloned() }
    }
}

impl History {
    pub fn add(&mut self, mount_event: MountEvent, lazy_unmount: bool) {
        if lazy_unmount {
            self.lazily_unmounted = Some(mount_event);
        } else {
            *self = Self { mounted: Some(mount_event), lazily_unmounted: None };
        }
    }
}
