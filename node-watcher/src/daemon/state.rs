//! What the event loop owns. The other files of this folder add its methods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use facts::PreviousShutdown;
use facts::process::ProcessId;
use facts::text::Text;
use facts::volume::VolumeId;
use host::disks::watch::WriteWatch;
use host::mounts::MountWatch;
use host::processes::ProcessFeed;
use model::cluster::{NodeConditions, WatchScope};
use model::event::{Event, EventKind};
use model::{Model, Pending};
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::AbortHandle;

use super::handle::Handle;
use super::hold::Hold;
use super::input::Topic;
use super::perform::Performer;
use super::protocol::Reply;
use super::runtime::RuntimeDir;
use crate::config::Config;
use crate::report::journal;
use crate::report::wall::WallNotifier;
use crate::timeline::TimelineWriter;

pub struct Daemon {
    pub config: Config,
    /// As the files had it, before any path was resolved.
    pub loaded: Config,
    pub is_reloading: bool,
    /// The task that runs `hooks.notice`.
    pub notice: Option<AbortHandle>,
    pub timeline_writer: TimelineWriter,
    pub node: Text,
    pub listen: Option<SocketAddr>,
    pub model: Model,
    pub mounts: MountWatch,
    pub processes: ProcessFeed,
    pub hold: Hold,
    pub sleep_lock: watch::Sender<Option<OwnedFd>>,
    /// Has the bus follower look again.
    pub prompt_bus: Arc<Notify>,
    /// Tells the cluster's watch what to follow.
    pub watch_scope: watch::Sender<WatchScope>,
    pub node_conditions: watch::Sender<NodeConditions>,
    pub withdrawn: watch::Sender<BTreeSet<Text>>,
    pub surging: watch::Sender<BTreeSet<Text>>,
    pub roll_objections: watch::Sender<Vec<String>>,
    pub performer: Performer,
    pub runtime: RuntimeDir,
    pub handle: Handle,
    pub problems: BTreeMap<Topic, String>,
    pub waiters: Vec<Waiter>,
    pub exit_watches: BTreeMap<VolumeId, HolderExitWatch>,
    pub writes: Option<WriteWatch>,
    pub wall_notifier: WallNotifier,
    pub event_counts: BTreeMap<EventKind, u64>,
    pub previous_shutdown: Option<PreviousShutdown>,
    /// Whether systemd has been told that start-up is over.
    pub ready: bool,
}

impl Daemon {
    pub fn report(&mut self, event: Event) {
        journal::write(&event);
        *self.event_counts.entry(event.event).or_default() += 1;
        let event = Arc::new(event);
        let _ = self.handle.events.send(event.clone());
        let _ = self.handle.all_events.send(event);
    }
}

pub struct Waiter {
    pub request: Pending,
    pub answer: oneshot::Sender<Reply>,
}

pub struct HolderExitWatch {
    pub holders: Vec<ProcessId>,
    pub task: AbortHandle,
}

impl Drop for HolderExitWatch {
    fn drop(&mut self) {
        self.task.abort();
    }
}
