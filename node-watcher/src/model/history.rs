//! Who mounted a filesystem, and who lazily unmounted it.

use serde::{Deserialize, Serialize};

use super::process::{Pid, Process, ProcessTree};
use super::time::BootTime;
use super::workload::Workload;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub mounted: Option<Deed>,
    pub lazily_unmounted: Option<Deed>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deed {
    pub at: BootTime,
    /// The process and its ancestors, each as `name[pid]`.
    pub ancestry: Vec<String>,
    pub workload: Option<Workload>,
}

impl Deed {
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
    pub fn add(&mut self, deed: Deed, lazy_unmount: bool) {
        if lazy_unmount {
            self.lazily_unmounted = Some(deed);
        } else {
            *self = Self { mounted: Some(deed), lazily_unmounted: None };
        }
    }
}
