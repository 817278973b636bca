//! The process tree: seeded from a listing, then kept by events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use facts::process::{Pid, ProcessId};
use facts::text::Text;
use facts::workload::{Workload, WorkloadKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub enum Change {
    Forked { parent: Pid, creator: Pid, name: Text, into_cgroup: bool },
    Executed { name: Text },
    Renamed { name: Text },
    Moved,
    Exited,
}

/// A live process as /proc showed it.
#[derive(Clone, Debug)]
pub struct ProcessInfo {
    pub id: ProcessId,
    pub parent: Pid,
    pub name: Text,
    /// What its own cgroup says, if anything.
    pub workload: Option<Workload>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: Pid,
    #[serde(rename = "ppid")]
    pub parent: Pid,
    pub name: Text,
    /// Its cgroup's workload, or else that of the nearest ancestor that had one.
    pub workload: Option<Arc<Workload>>,
    #[serde(skip)]
    started: u64,
}

impl Process {
    pub fn id(&self) -> ProcessId {
        ProcessId { pid: self.pid, started: self.started }
    }
}

/// A request to look a process up in /proc: events do not say where a process was moved to, or
/// who adopted an orphan. Only the latest request about a process counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    pub pid: Pid,
    number: u64,
}

#[derive(Clone, Default)]
pub struct ProcessTree {
    processes: BTreeMap<Pid, Process>,
    /// (parent, child)
    children: BTreeSet<(Pid, Pid)>,
    questions: BTreeMap<Pid, u64>,
    asked: u64,
}

impl ProcessTree {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Process> {
        self.processes.values()
    }

    pub fn get(&self, pid: Pid) -> Option<&Process> {
        self.processes.get(&pid)
    }

    pub fn has(&self, id: ProcessId) -> bool {
        self.get(id.pid).is_some_and(|process| process.id() == id)
    }

    pub fn of_unit<'a>(&'a self, unit: &'a Text) -> impl Iterator<Item = &'a Process> {
        self.iter().filter(move |process| {
            process.workload.as_ref().is_some_and(|workload| workload.is_in(unit))
        })
    }

    /// Replaces the tree with a complete listing, keeping what only ancestry could tell.
    pub fn seed(&mut self, mut listing: Vec<ProcessInfo>) {
        let before = std::mem::take(&mut self.processes);
        self.children.clear();
        self.questions.clear();
        listing.sort_by_key(|info| (info.id.started, info.id.pid));
        for ProcessInfo { id, parent, name, workload } in listing {
            let known = before.get(&id.pid).filter(|process| process.started == id.started);
            let workload = workload.map(Arc::new).or_else(|| match known {
                Some(process) => process.workload.clone(),
                // Being adopted by init says nothing about where a process came from.
                None if parent == Pid(1) => None,
                None => self.get(parent)?.workload.clone(),
            });
            self.insert(Process { pid: id.pid, parent, name, workload, started: id.started });
        }
        // A parent may have exited while the listing was made.
        let orphans = self.iter().filter(|process| !self.knows_parent(process.parent));
        for pid in orphans.map(|process| process.pid).collect::<Vec<Pid>>() {
            self.ask(pid);
        }
    }

    /// Events may be older than the listing, so each is checked against the process's identity.
    pub fn apply(&mut self, id: ProcessId, change: Change) {
        let present = self.get(id.pid).map(|process| process.started);
        match change {
            Change::Forked { parent, creator, name, into_cgroup } => {
                if present.is_some_and(|started| started >= id.started) {
                    return;
                }
                self.remove(id.pid);
                let creator = self.get(creator).filter(|process| process.started <= id.started);
                let workload = creator.and_then(|process| process.workload.clone());
                let sure = creator.is_some_and(|known| !self.questions.contains_key(&known.pid));
                self.insert(Process { pid: id.pid, parent, name, workload, started: id.started });
                if into_cgroup || !sure || !self.knows_parent(parent) {
                    self.ask(id.pid);
                }
            }
            _ if present != Some(id.started) => {}
            Change::Executed { name } => {
                // A helper that the kernel starts is a kernel thread until this moment.
                let helper = self.processes.get_mut(&id.pid).and_then(|process| {
                    process.name = name;
                    process.workload.take_if(|workload| workload.kind == WorkloadKind::Kernel)
                });
                if helper.is_some() {
                    self.ask(id.pid);
                }
            }
            Change::Renamed { name } => {
                self.processes.entry(id.pid).and_modify(|process| process.name = name);
            }
            Change::Moved => self.ask(id.pid),
            Change::Exited => self.remove(id.pid),
        }
    }

    pub fn questions(&self) -> Vec<Question> {
        self.questions.iter().map(|(&pid, &number)| Question { pid, number }).collect()
    }

    pub fn answer(&mut self, question: Question, info: ProcessInfo) {
        let Question { pid, number } = question;
        // The exit event comes just before the kernel re-parents: /proc may still show the dead.
        let settled = self.knows_parent(info.parent);
        let current = self.questions.get(&pid) == Some(&number);
        let Some(process) = self.processes.get_mut(&pid) else { return };
        if !current || process.started != info.id.started {
            return;
        }
        if let Some(workload) = info.workload {
            process.workload = Some(Arc::new(workload));
        } else if pid != Pid(1) {
            // systemd has started it for a mount unit, and it is no part of systemd.
            process.workload.take_if(|it| it.name.as_str() == "init.scope");
        }
        if settled {
            self.children.remove(&(process.parent, pid));
            self.children.insert((info.parent, pid));
            process.parent = info.parent;
            self.questions.remove(&pid);
        }
    }

    fn knows_parent(&self, parent: Pid) -> bool {
        parent == Pid(0) || self.processes.contains_key(&parent)
    }

    fn ask(&mut self, pid: Pid) {
        self.asked += 1;
        self.questions.insert(pid, self.asked);
    }

    fn insert(&mut self, process: Process) {
        self.children.insert((process.parent, process.pid));
        self.processes.insert(process.pid, process);
    }

    fn remove(&mut self, pid: Pid) {
        let Some(process) = self.processes.remove(&pid) else { return };
        self.children.remove(&(process.parent, pid));
        self.questions.remove(&pid);
        let orphans = self.children.range((pid, Pid(0))..=(pid, Pid(u32::MAX)));
        for orphan in orphans.map(|&(_, child)| child).collect::<Vec<Pid>>() {
            self.ask(orphan);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(pid: u32, started: u64) -> ProcessId {
        ProcessId { pid: Pid(pid), started }
    }

    fn seen(id: ProcessId, parent: u32, cgroup: &str) -> ProcessInfo {
        let workload = Workload::of_cgroup(cgroup.as_bytes());
        ProcessInfo { id, parent: Pid(parent), name: "p".into(), workload }
    }

    fn fork(parent: u32) -> Change {
        let parent = Pid(parent);
        Change::Forked { parent, creator: parent, name: "p".into(), into_cgroup: false }
    }

    fn tree() -> ProcessTree {
        let mut tree = ProcessTree::default();
        tree.seed(vec![seen(id(10, 5), 1, "/app.service"), seen(id(1, 0), 0, "/init.scope")]);
        tree
    }

    fn workload(tree: &ProcessTree, pid: u32) -> String {
        tree.get(Pid(pid)).unwrap().workload.as_ref().unwrap().to_string()
    }

    #[test]
    fn an_orphan_that_left_its_cgroup_keeps_its_workload_through_a_resync() {
        let mut tree = tree();
        tree.apply(id(11, 6), fork(10));
        tree.apply(id(12, 6), fork(11));
        tree.apply(id(11, 6), Change::Exited);
        tree.apply(id(12, 6), Change::Moved);
        tree.answer(tree.questions()[0], seen(id(12, 6), 1, "/"));
        assert_eq!(tree.get(Pid(12)).unwrap().parent, Pid(1));
        assert_eq!(workload(&tree, 12), "app.service");

        tree.seed(vec![seen(id(1, 0), 0, "/init.scope"), seen(id(12, 6), 1, "/")]);
        assert_eq!(workload(&tree, 12), "app.service");
    }

    #[test]
    fn the_helper_of_a_mount_unit_is_no_part_of_systemd() {
        let mut tree = tree();
        tree.apply(id(11, 6), fork(1));
        tree.apply(id(11, 6), Change::Moved);
        tree.answer(tree.questions()[0], seen(id(11, 6), 1, "/system.slice/srv.mount"));
        assert_eq!(tree.get(Pid(11)).unwrap().workload, None);
    }

    #[test]
    fn an_orphan_is_asked_about_until_proc_shows_a_living_parent() {
        let mut tree = tree();
        tree.apply(id(11, 6), fork(10));
        tree.apply(id(10, 5), Change::Exited);
        tree.answer(tree.questions()[0], seen(id(11, 6), 10, "/app.service"));
        tree.answer(tree.questions()[0], seen(id(11, 6), 1, "/app.service"));
        assert_eq!(tree.get(Pid(11)).unwrap().parent, Pid(1));
        assert!(tree.questions().is_empty());
    }

    #[test]
    fn events_about_an_earlier_owner_of_a_pid_change_nothing() {
        let mut tree = tree();
        tree.apply(id(10, 2), fork(1));
        tree.apply(id(10, 2), Change::Renamed { name: "old".into() });
        tree.apply(id(10, 2), Change::Exited);
        assert_eq!(tree.get(Pid(10)).unwrap().name, "p".into());
        assert_eq!(workload(&tree, 10), "app.service");
    }

    #[test]
    fn a_reused_pid_inherits_nothing_from_its_earlier_owner() {
        let mut tree = tree();
        tree.apply(id(10, 9), fork(1));
        assert_eq!(workload(&tree, 10), "init.scope");
    }

    #[test]
    fn an_answer_older_than_a_move_is_dropped() {
        let mut tree = tree();
        tree.apply(id(10, 5), Change::Moved);
        let early = tree.questions()[0];
        tree.apply(id(10, 5), Change::Moved);
        tree.answer(early, seen(id(10, 5), 1, "/first.service"));
        tree.answer(tree.questions()[0], seen(id(10, 5), 1, "/second.service"));
        assert_eq!(workload(&tree, 10), "second.service");
    }
}
