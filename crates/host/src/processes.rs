//! Keeps the process tree current: from the probes where they run, else from /proc.

use std::io;

use facts::workload::WorkloadKind;
use model::Observation;
use model::process::{Change, Process, ProcessTree};
use model::storage::history::MountEvent;
use model::system_units::AGENTS;

use crate::ebpf::{Probes, Ring, Signal};
use crate::procfs;

pub struct ProcessFeed {
    pub probes: Probes,
    pub counts: Counts,
    /// The tree has missed something, and has not been seeded since.
    pub stale: bool,
    /// A cluster's agent may have come or gone since this was last cleared.
    pub agent_hint: bool,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    /// Process events taken from the probes.
    pub events: u64,
    pub lost: u64,
    /// Readings of all of /proc, the first included.
    pub resyncs: u64,
}

impl ProcessFeed {
    /// The probes are attached already, so nothing falls between the listing and the events.
    pub fn new(probes: Probes) -> Self {
        Self { probes, counts: Counts::default(), stale: true, agent_hint: false }
    }

    pub fn is_live(&self) -> bool {
        self.probes.processes.is_ok()
    }

    pub async fn readable(&mut self) {
        match &mut self.probes.ring {
            Some(ring) => ring.readable().await,
            None => std::future::pending().await,
        }
    }

    /// Brings the tree up to now. What else the probes had to say goes to `others`.
    pub fn catch_up(
        &mut self,
        tree: &mut ProcessTree,
        others: &mut Vec<Observation>,
    ) -> io::Result<()> {
        let mut caught_up = self.drain(tree, others);
        let lost = self.probes.ring.as_ref().map_or(0, Ring::lost);
        self.stale |= lost != self.counts.lost;
        self.counts.lost = lost;
        if self.stale {
            // A fork that is still in the ring may be one whose exit was lost.
            if !caught_up {
                return Ok(());
            }
            tree.seed(procfs::list()?);
            self.counts.resyncs += 1;
            self.stale = false;
            self.agent_hint = true;
            caught_up = self.drain(tree, others);
        }
        let mut answers = Vec::new();
        for question in tree.questions().into_iter().filter(|_| caught_up) {
            answers.extend(procfs::sight(question.pid)?.map(|info| (question, info)));
        }
        // Events from before an answer was read must not be applied on top of it.
        if !answers.is_empty() && self.drain(tree, others) {
            answers.into_iter().for_each(|(question, info)| tree.answer(question, info));
        }
        Ok(())
    }

    fn drain(&mut self, tree: &mut ProcessTree, others: &mut Vec<Observation>) -> bool {
        let live = self.is_live();
        let Some(ring) = &mut self.probes.ring else { return true };
        ring.drain(|signal| match signal {
            Signal::Process(id, change) if live => {
                self.counts.events += 1;
                let name = match &change {
                    Change::Renamed { name } => Some(name),
                    Change::Exited => tree.get(id.pid).map(|process| &process.name),
                    _ => None,
                };
                self.agent_hint |= name.is_some_and(|name| AGENTS.contains(&name.as_str()));
                tree.apply(id, change);
            }
            Signal::Process(..) => {}
            // Now, while the tree is as it was at that moment: `mount` exits at once.
            Signal::MountEvent { filesystem, at, by, lazy_unmount } => {
                others.push(Observation::MountEvent {
                    filesystem,
                    lazy_unmount,
                    mount_event: MountEvent::of(by, at, tree),
                });
            }
            Signal::SuperblockEnded(filesystem, at) => {
                others.push(Observation::SuperblockEnded { filesystem, at });
            }
        })
    }
}

/// A Kubernetes or Nomad agent that root runs on this node, if there is one.
pub fn orchestrator_agent(tree: &ProcessTree) -> Option<&Process> {
    let is_agent = |process: &&Process| {
        // Not someone's `nomad job status`. Reading a command line could block for ever.
        let in_session =
            process.workload.as_ref().is_some_and(|it| it.kind == WorkloadKind::Session);
        AGENTS.contains(&process.name.as_str())
            && !(in_session && process.name.as_str() == "nomad")
            && is_roots(process)
    };
    tree.iter().find(is_agent)
}

/// By its real uid: anyone can give a setuid program any name.
fn is_roots(process: &Process) -> bool {
    let status = std::fs::read(procfs::dir(process.pid).join("status")).unwrap_or_default();
    status.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"Uid:\t0\t"))
}
