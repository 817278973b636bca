//! What the daemon's tasks send to its event loop.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use facts::device::BlockDevice;
use facts::drain::ShutdownKind;
use facts::volume::VolumeId;
use host::systemd::Systemd;
use model::cluster::ClusterEvent;
use model::drain::DryRunRequest;
use model::event::Event;
use model::survey::Survey;
use model::task::{Done, Ticket};
use model::time::BootTime;
use tokio::sync::oneshot;

use super::protocol::{Question, Reply};

pub enum Input {
    Question(Question, oneshot::Sender<Reply>),
    Bus(BusEvent),
    Network,
    Disks,
    Written(Vec<BlockDevice>),
    HoldersGone(VolumeId),
    Cluster(ClusterEvent),
    Sleep(bool),
    Finished(Ticket, Result<Done, String>),
    /// A survey for a plan, which goes to whoever asked, or else to the journal.
    DryRunSurveyed(DryRunRequest, Result<Box<Survey>, String>, Option<oneshot::Sender<Reply>>),
    Problem(Topic, Option<String>),
    Event(Event),
}

pub enum BusEvent {
    Systemd(Option<Systemd>),
    Lock(OwnedFd),
    /// Whether kubelet has a delay lock too.
    KubeletLock(bool),
    /// When systemd last finished its early boot.
    UserspaceStarted(BootTime),
    /// Whether the stop unit is active, if it is installed.
    StopUnit(Option<bool>),
    Looked {
        limit: Option<Duration>,
        shutdown: Shutdown,
        trouble: Option<String>,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shutdown {
    None,
    /// logind is waiting for delay locks.
    Delayed(ShutdownKind),
    /// systemd is taking the machine down.
    Running(ShutdownKind),
    /// logind does not answer.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Agent,
    Bus,
    Cluster,
    Notice,
    Cloud,
    Traffic,
    Surge,
    Roll,
    Limit,
    StopUnit,
    FdStore,
    Namespace,
    FactLog,
    FactDamage,
    NewKey,
    Delivery,
    Network,
    Disks,
    Recall,
    Remember,
    MountTable,
    ProcessTree,
    ProcessProbes,
    SuperblockProbe,
    MountProbe,
    OpenerProbe,
    Http,
    Units,
    Wall,
    Reload,
    Timeline,
}
