//! What the daemon tells the model about the machine.

use std::time::Duration;

use facts::device::{BlockDevice, DeviceNumber};
use facts::drain::ShutdownKind;
use facts::volume::VolumeId;

use crate::cluster::ClusterEvent;
use crate::storage::history::MountEvent;
use crate::storage::mounts::MountTable;
use crate::task::{Done, Ticket};
use crate::time::BootTime;

#[derive(Debug)]
pub enum Observation {
    Mounts(MountTable),
    MountTableUnreadable,
    /// The superblock probe runs, so the end of each filesystem will be observed.
    SuperblocksWatched,
    SuperblockEnded {
        filesystem: DeviceNumber,
        at: BootTime,
    },
    /// The probes have lost events, so the end of a filesystem may have been missed.
    EventsLost,
    MountEvent {
        filesystem: DeviceNumber,
        lazy_unmount: bool,
        mount_event: MountEvent,
    },
    /// The processes that were found to hold a volume have all exited.
    HoldersGone(VolumeId),
    NetworkChanged,
    /// A block device has been added or changed.
    DisksChanged,
    /// Someone has written to a fenced device, or has had it open for writing.
    DeviceWritten(BlockDevice),
    Cluster(ClusterEvent),
    /// Whether a cluster's agent runs on a node whose configuration names no orchestrator.
    UnconfiguredAgent(bool),
    /// Whether kubelet has a delay lock of its own.
    KubeletLock(bool),
    /// systemd can be reached over D-Bus, for the first time or again.
    SystemdReached,
    /// Whether the stop unit will hold a shutdown that logind does not, or does no longer.
    StopUnit(bool),
    /// logind is waiting for the delay locks, for `limit` at most. `held` says if ours is one.
    ShutdownBegan {
        kind: ShutdownKind,
        held: bool,
        limit: Duration,
    },
    /// systemd has queued the job that takes the machine down.
    ShutdownJob(ShutdownKind),
    /// When systemd last finished its early boot. It does so again after a soft-reboot.
    UserspaceStarted(BootTime),
    /// Neither logind nor systemd has a shutdown under way.
    NoShutdown,
    /// The machine is about to sleep, or with false, has woken.
    Sleep(bool),
    Finished(Ticket, Result<Done, String>),
}
