//! The living processes of each allocation or pod.

use std::collections::{BTreeMap, BTreeSet};

use facts::process::{Pid, ProcessId};
use facts::text::Text;

use crate::gates::explain::ProcessName;
use crate::plan::scope::Scope;
use crate::process::Process;
use crate::world::state::World;

/// The process that keeps a pod's namespaces.
const SANDBOX: &str = "pause";

#[derive(Default)]
pub struct ProcessIndex(BTreeMap<Text, Vec<Process>>);

impl ProcessIndex {
    pub fn new(scope: &Scope, world: &World) -> Self {
        let mut index: BTreeMap<Text, Vec<Process>> = BTreeMap::new();
        for process in world.processes.iter() {
            if let Some(id) = process.workload.as_deref().and_then(|it| scope.cluster_id_of(it)) {
                index.entry(id.clone()).or_default().push(process.clone());
            }
        }
        Self(index)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Text, &Vec<Process>)> {
        self.0.iter()
    }

    pub fn has(&self, id: &Text) -> bool {
        self.0.contains_key(id)
    }

    pub fn has_only_sandbox(&self, id: &Text) -> bool {
        matches!(self.of(id), [only] if only.name.as_str() == SANDBOX)
    }

    pub fn all(&self, id: &Text) -> Vec<ProcessId> {
        self.of(id).iter().map(Process::id).collect()
    }

    /// The processes whose parents are outside the workload. A pod's sandbox counts only when it is
    /// alone, since it may be the init of the containers, which would all be killed with it.
    pub fn leaders(&self, id: &Text) -> Vec<&Process> {
        let all = self.of(id);
        leaders(all.iter().filter(|it| it.name.as_str() != SANDBOX || all.len() == 1).collect())
    }

    pub fn names(&self, id: &Text) -> Vec<ProcessName> {
        self.leaders(id).into_iter().map(ProcessName::from).collect()
    }

    fn of(&self, id: &Text) -> &[Process] {
        self.0.get(id).map_or(&[], Vec::as_slice)
    }
}

/// Those whose parents are not among them. Their children come and go, and naming those would fill
/// the journal.
pub fn leaders(mut processes: Vec<&Process>) -> Vec<&Process> {
    let pids: BTreeSet<Pid> = processes.iter().map(|it| it.pid).collect();
    processes.retain(|it| !pids.contains(&it.parent));
    processes
}
