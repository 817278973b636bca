//! Work that the model asks for, what comes back, and the record of what is under way.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use facts::claim::Claim;
use facts::disk::Disk;
use facts::drain::{DrainMode, Trigger};
use facts::process::{Pid, ProcessId};
use facts::statement::{Statement, StatementKind};
use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::{VolumeId, VolumeReport};

use crate::cluster::Eviction;
use crate::event::Event;
use crate::storage::inspection::{Closing, Judgement, Subject, Unmounted};
use crate::storage::mounts::{Mount, MountCopy, Storage};
use crate::storage::stack::{AttachedDisk, Mapping, Stack};
use crate::storage::stall::Stall;
use crate::storage::unmount_order::UnmountStep;
pub use crate::storage::volume::Epoch;
use crate::surge::Surge;
use crate::survey::Survey;
use crate::time::BootTime;
use crate::traffic::{Sample, Target, Withdrawal, WithdrawalOptions};
use crate::undo::Undo;
use crate::unit::{Owner, Unit};

#[derive(Debug)]
pub enum Action {
    Start(Ticket, Box<Task>),
    /// Its result is no longer wanted.
    Cancel(Ticket),
    Report(Event),
    /// Survey the volumes, and report what a drain would do.
    DryRun(Trigger),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PostDrainAction {
    Leave,
    OnDrained,
}

/// What is done for a workload that someone else stops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TerminationStep {
    /// Find which containers are the tasks of allocations.
    FindContainers,
    Withdraw {
        spare_last: bool,
    },
    Sample,
    /// Tell the orchestrator that it may be signalled, or that it is still being watched.
    Report {
        is_done: bool,
    },
    HandBack,
}

#[derive(Clone, Debug)]
pub enum Task {
    /// Find who uses these volumes, and what else is in use without being mounted here.
    Survey(Vec<Subject>),
    /// Tell the outside orchestrator that a drain has begun.
    Announce {
        trigger: Trigger,
        drain_mode: Option<DrainMode>,
        left: Duration,
        volumes: Vec<VolumeReport>,
    },
    Cordon,
    Uncordon {
        /// Drop our mark, and leave the node as it is.
        only_forget: bool,
    },
    /// Have the orchestrator stop a workload.
    Evict {
        workload: Text,
        name: Text,
        /// Whatever its job can spare.
        force: bool,
        /// Only if there is a node for its replacement.
        needs_room: bool,
    },
    /// Look at a workload's surge. With `time_left`, begin one that lasts no longer, if there is none.
    Surge {
        workload: Text,
        name: Text,
        time_left: Option<Duration>,
    },
    Termination {
        target: Box<Target>,
        step: TerminationStep,
    },
    /// Take a workload out of its load balancers.
    Withdraw {
        target: Box<Target>,
        options: WithdrawalOptions,
    },
    /// Watch its connections for a moment.
    Sample(Box<Target>),
    /// A workload has moved, and needs its place at the balancers no more.
    HandBack(Text),
    /// End an allocation's `shutdown_delay`.
    SkipDelay {
        workload: Text,
        /// The name of this wait among the drain's traffic.
        key: Text,
    },
    /// Open a pod's readiness gate.
    Serve {
        workload: Text,
        name: Text,
    },
    /// Label the node as excluded from load balancers.
    Exclude {
        /// Whatever its pods' budgets can spare.
        force: bool,
    },
    /// Take our label off again.
    Include,
    /// Stop a workload without the orchestrator.
    SignalWorkload {
        workload: Text,
        processes: Vec<ProcessId>,
        kill: bool,
    },
    /// Stop the agent, and kill it after `timeout`.
    StopAgent {
        unit: Text,
        timeout: Duration,
        /// Nobody may start it again before `resume` or the next boot.
        keep_stopped: bool,
    },
    /// Look for a volume's holders without opening its device.
    Audit {
        subject: Subject,
        epoch: Epoch,
    },
    ReadClaims {
        volume: VolumeId,
        csi_metadata: BTreeSet<Text>,
    },
    /// kubelet keeps a loop device on each raw volume.
    DetachLoop {
        device: Text,
        on: Storage,
    },
    PostDrainAction {
        action: PostDrainAction,
        agent: Text,
    },
    /// With what a survey has found of it, only whether it runs is read again.
    InspectUnit(Text, Option<Box<Unit>>),
    /// Have its owner stop the unit and its sockets; done when it is inactive.
    StopUnit {
        unit: Text,
        owner: Owner,
        sockets: Vec<Text>,
    },
    KillUnit(Text, Owner),
    /// Find the copies of an unmounted volume in other namespaces.
    FindCopies(Subject),
    UnmountCopies(VolumeId, Vec<MountCopy>),
    /// Find which of these volumes have stopped taking requests, and why.
    Diagnose {
        subjects: Vec<Subject>,
        /// The mounts that the drain has taken down, whose options may name a server.
        unmounted: Vec<Mount>,
    },
    Unmount {
        volume: VolumeId,
        steps: Vec<UnmountStep>,
    },
    SignalProcess {
        process: ProcessId,
        name: Text,
        kill: bool,
    },
    /// Find a newly mounted volume's identity, and its servers.
    Identify {
        subject: Subject,
        epoch: Epoch,
    },
    /// Find which of these storage servers cannot be reached.
    Reach(Vec<IpAddr>),
    Prove {
        subject: Subject,
        epoch: Epoch,
        began: BootTime,
        fence: bool,
    },
    Unfence {
        volume: VolumeId,
        fence: ProcessId,
    },
    /// List the disks that are attached now.
    ListDisks,
    /// Which of these unmounted volumes have no device and no filesystem left.
    FindRemoved(Vec<(Subject, Epoch)>),
    /// Find all that lies on the disks beneath a volume.
    InspectStack(Storage),
    /// Close a stack's mappings, if nothing uses any of it. `volume` stands for its disks.
    CloseMappings {
        volume: VolumeId,
        stack: Stack,
    },
    OpenMappings {
        volume: VolumeId,
        mappings: Vec<Mapping>,
        disks: Vec<Disk>,
    },
    /// Append to the fact log. `epoch` is that of the volume, for a fact about one.
    Record {
        statement: Statement,
        epoch: Epoch,
    },
    /// Put back what a drain took away.
    Restore(Box<Undo>),
}

#[derive(Clone, Debug)]
pub enum Done {
    Surveyed(Box<Survey>),
    Inspected(Box<Unit>),
    /// It has stopped, but only by SIGKILL.
    Killed,
    Copies(Vec<MountCopy>),
    /// The namespaces in which a copy would not unmount.
    CopiesLeft(Vec<u64>),
    Diagnosed(BTreeMap<VolumeId, Stall>),
    Judged(Box<Judgement>),
    Identified(Box<Storage>),
    Disks(Vec<AttachedDisk>),
    Removed(Vec<(VolumeId, Epoch)>),
    Stacks(Vec<Stack>),
    Closed(Closing),
    Reached(BTreeMap<IpAddr, String>),
    Unmounted(Unmounted),
    Evicted(Eviction),
    Surged(Surge),
    /// The allocation of each container that is a task.
    Containers(BTreeMap<Text, Text>),
    Withdrawn(Withdrawal),
    Sampled(Sample),
    Claims(Vec<Claim>),
    /// None if nothing was found to use the volume.
    Audited(Option<Vec<Holder>>),
    /// The fact's sequence number.
    Recorded(u64),
    Finished,
}

/// At most one task runs under each key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Survey,
    Announce,
    /// Lifting it too, so that the two cannot cross.
    Cordon,
    Evict(Text),
    Surge(Text),
    Termination(Text),
    TerminationReport(Text),
    Traffic(Text),
    Serve(Text),
    Connections(Text),
    Exclusion,
    Workload(Text, bool),
    Agent,
    Audit(VolumeId),
    Claims(VolumeId),
    Loop(Text),
    PostDrainAction,
    Unit(Text),
    Kill(Text),
    Unmount(VolumeId),
    Copies(VolumeId),
    Diagnose,
    Process(Pid, bool),
    Identify(VolumeId),
    Reach,
    Prove(VolumeId),
    Unfence(VolumeId),
    Disks,
    Removed,
    Stack,
    /// Opening them too, so that the two cannot cross.
    Mappings(VolumeId),
    VolumeFact(VolumeId),
    NodeFact(StatementKind),
    Restore,
}

impl Key {
    pub fn is_traffic(&self) -> bool {
        matches!(self, Self::Surge(_) | Self::Traffic(_) | Self::Connections(_) | Self::Exclusion)
    }
}

impl TerminationStep {
    /// Reports have a key of their own, so that a slow balancer does not silence them.
    pub(crate) fn key(self, workload: &Text) -> Key {
        match self {
            Self::Report { .. } => Key::TerminationReport(workload.clone()),
            _ => Key::Termination(workload.clone()),
        }
    }
}

impl Task {
    pub(crate) fn key(&self) -> Key {
        match self {
            Self::Survey(_) => Key::Survey,
            Self::Announce { .. } => Key::Announce,
            Self::Cordon | Self::Uncordon { .. } => Key::Cordon,
            Self::Evict { workload, .. } => Key::Evict(workload.clone()),
            Self::Surge { workload, .. } => Key::Surge(workload.clone()),
            Self::Termination { target, step } => step.key(&target.id),
            Self::Withdraw { target, .. } => Key::Traffic(target.id.clone()),
            Self::Sample(target) => Key::Connections(target.id.clone()),
            Self::HandBack(id) | Self::SkipDelay { key: id, .. } => Key::Traffic(id.clone()),
            Self::Serve { workload, .. } => Key::Serve(workload.clone()),
            Self::Exclude { .. } | Self::Include => Key::Exclusion,
            Self::SignalWorkload { workload, kill, .. } => Key::Workload(workload.clone(), *kill),
            Self::StopAgent { .. } => Key::Agent,
            Self::Audit { subject, .. } => Key::Audit(subject.storage.id.clone()),
            Self::ReadClaims { volume, .. } => Key::Claims(volume.clone()),
            Self::DetachLoop { device, .. } => Key::Loop(device.clone()),
            Self::PostDrainAction { .. } => Key::PostDrainAction,
            Self::InspectUnit(unit, _) | Self::StopUnit { unit, .. } => Key::Unit(unit.clone()),
            Self::KillUnit(unit, _) => Key::Kill(unit.clone()),
            Self::FindCopies(subject) => Key::Copies(subject.storage.id.clone()),
            Self::UnmountCopies(volume, _) => Key::Copies(volume.clone()),
            Self::Diagnose { .. } => Key::Diagnose,
            Self::Unmount { volume, .. } => Key::Unmount(volume.clone()),
            Self::SignalProcess { process, kill, .. } => Key::Process(process.pid, *kill),
            Self::Identify { subject, .. } => Key::Identify(subject.storage.id.clone()),
            Self::Reach(_) => Key::Reach,
            Self::ListDisks => Key::Disks,
            Self::FindRemoved(_) => Key::Removed,
            Self::InspectStack(_) => Key::Stack,
            Self::CloseMappings { volume, .. } | Self::OpenMappings { volume, .. } => {
                Key::Mappings(volume.clone())
            }
            Self::Unfence { volume, .. } => Key::Unfence(volume.clone()),
            Self::Prove { subject, .. } => Key::Prove(subject.storage.id.clone()),
            Self::Record { statement: Statement::Volume { volume }, .. } => {
                Key::VolumeFact(volume.id.clone())
            }
            Self::Record { statement, .. } => Key::NodeFact(statement.kind()),
            Self::Restore(_) => Key::Restore,
        }
    }
}

/// Names one run of a task, so that the result of an abandoned run is recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Debug, Default)]
struct Backoff {
    count: u32,
    retry_at: BootTime,
    error: Option<String>,
}

/// Not persisted: a restarted daemon finds nothing under way, and so asks for it all again.
#[derive(Debug, Default)]
pub(crate) struct Tasks {
    running: BTreeMap<Key, (Ticket, Task)>,
    keys: BTreeMap<Ticket, Key>,
    failures: BTreeMap<Key, Backoff>,
    issued: u64,
}

impl Tasks {
    pub fn is_running(&self, key: &Key) -> bool {
        self.running.contains_key(key)
    }

    pub fn any_running(&self, which: impl Fn(&Key) -> bool) -> bool {
        self.running.keys().any(which)
    }

    /// Whether no task of this key is running, or waiting for its retry.
    pub fn may_start(&self, key: &Key, now: BootTime) -> bool {
        !self.is_running(key) && self.failures.get(key).is_none_or(|it| now >= it.retry_at)
    }

    pub fn start(&mut self, task: &Task, now: BootTime) -> Option<Ticket> {
        let key = task.key();
        if !self.may_start(&key, now) {
            return None;
        }
        self.issued += 1;
        self.keys.insert(Ticket(self.issued), key.clone());
        self.running.insert(key, (Ticket(self.issued), task.clone()));
        Some(Ticket(self.issued))
    }

    pub fn finish(&mut self, ticket: Ticket) -> Option<Task> {
        let key = self.keys.remove(&ticket)?;
        self.running.remove(&key).map(|(_, task)| task)
    }

    /// Forgets a run, if it is the chosen kind. Returns it, to be cancelled.
    pub fn give_up(&mut self, key: &Key, which: impl Fn(&Task) -> bool) -> Option<Ticket> {
        let ticket = self.running.get(key).filter(|(_, task)| which(task))?.0;
        self.finish(ticket).map(|_| ticket)
    }

    /// Notes that a run did not get there. The pause doubles from 100 ms to 3.2 s.
    pub fn back_off(&mut self, key: Key, error: Option<String>, now: BootTime) {
        let backoff = self.failures.entry(key).or_default();
        backoff.retry_at = now + Duration::from_millis(100 << backoff.count.min(5));
        backoff.count += 1;
        backoff.error = error;
    }

    /// Notes that a run went well, and that the next is not to begin before `until`.
    pub fn rest(&mut self, key: Key, until: BootTime) {
        self.failures.insert(key, Backoff { retry_at: until, ..Backoff::default() });
    }

    pub fn clear(&mut self, key: &Key) {
        self.failures.remove(key);
    }

    pub fn error(&self, key: &Key) -> Option<&str> {
        self.failures.get(key)?.error.as_deref()
    }

    pub fn failures(&self, key: &Key) -> u32 {
        self.failures.get(key).map_or(0, |backoff| backoff.count)
    }

    /// Forgets every backoff and the chosen runs. Returns the runs to cancel.
    pub fn abandon(&mut self, which: impl Fn(&Key) -> bool) -> Vec<Ticket> {
        self.failures.clear();
        self.keys.retain(|_, key| !which(key));
        self.running.extract_if(.., |key, _| which(key)).map(|(_, (ticket, _))| ticket).collect()
    }

    pub fn next_retry(&self, now: BootTime) -> Option<BootTime> {
        self.failures.values().map(|backoff| backoff.retry_at).filter(|at| *at > now).min()
    }
}
