//! The daemon: one task owns the model, feeds it observations, and performs its actions.

mod answers;
mod bus;
mod cluster;
mod control;
mod event_loop;
mod examination;
mod hold;
mod holder_exits;
mod observers;
mod perform;
mod problems;
pub mod protocol;
mod reload;
mod roll;
pub mod runtime;
mod sleep;
mod start;
mod traffic;
mod waiters;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use facts::PreviousShutdown;
use facts::detach::{self, Decision, NodeState};
use facts::device::BlockDevice;
use facts::drain::{DrainMode, Trigger};
use facts::log::FactCache;
use facts::text::Text;
use facts::volume::VolumeId;
use host::disks::watch::WriteWatch;
use host::mounts::MountWatch;
use host::processes::ProcessFeed;
use model::Model;
use model::cluster::{ClusterEvent, NodeConditions, WatchScope};
use model::event::{Event, EventKind};
use model::survey::Survey;
use model::task::{Done, Ticket};
use tokio::sync::{Notify, broadcast, mpsc, oneshot, watch};
use tokio::task::AbortHandle;

use crate::config::Config;
use crate::report::journal;
use crate::report::status::Status;
use crate::report::wall::WallNotifier;
use crate::timeline::TimelineWriter;
use protocol::{Question, Reply};

pub use start::run;

/// An HTTP connection has 10 s in all.
const REVIEW_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(8);

enum Input {
    Question(Question, oneshot::Sender<Reply>),
    Bus(bus::BusEvent),
    Network,
    Disks,
    Written(Vec<BlockDevice>),
    HoldersGone(VolumeId),
    Cluster(ClusterEvent),
    Sleep(bool),
    Finished(Ticket, Result<Done, String>),
    /// A survey for a plan, which goes to whoever asked, or else to the journal.
    DryRunSurveyed(
        Trigger,
        Option<DrainMode>,
        Result<Survey, String>,
        Option<oneshot::Sender<Reply>>,
    ),
    Problem(problems::Topic, Option<String>),
    Event(Event),
}

struct Daemon {
    config: Config,
    /// As the files had it, before any path was resolved.
    loaded: Config,
    is_reloading: bool,
    /// The task that runs `hooks.notice`.
    notice: Option<AbortHandle>,
    timeline_writer: TimelineWriter,
    node: Text,
    listen: Option<SocketAddr>,
    model: Model,
    mounts: MountWatch,
    processes: ProcessFeed,
    hold: hold::Hold,
    sleep_lock: watch::Sender<Option<OwnedFd>>,
    /// Has the bus follower look again.
    prompt_bus: Arc<Notify>,
    /// Tells the cluster's watch what to follow.
    watch_scope: watch::Sender<WatchScope>,
    node_conditions: watch::Sender<NodeConditions>,
    withdrawn: watch::Sender<BTreeSet<Text>>,
    performer: perform::Performer,
    runtime: runtime::RuntimeDir,
    handle: Handle,
    problems: problems::Problems,
    waiters: Vec<waiters::Waiter>,
    exit_watches: BTreeMap<VolumeId, holder_exits::HolderExitWatch>,
    writes: Option<WriteWatch>,
    wall_notifier: WallNotifier,
    event_counts: BTreeMap<EventKind, u64>,
    previous_shutdown: Option<PreviousShutdown>,
    /// Whether systemd has been told that start-up is over.
    ready: bool,
}

/// What the control socket and HTTP reach the daemon by.
#[derive(Clone)]
pub struct Handle {
    inputs: mpsc::Sender<Input>,
    events: broadcast::Sender<Arc<Event>>,
    /// The same with every mount change, which is worked out only while somebody listens.
    all_events: broadcast::Sender<Arc<Event>>,
    pub facts: watch::Receiver<FactCache>,
}

impl Handle {
    async fn ask(&self, question: Question) -> Result<Reply> {
        let (answer, answered) = oneshot::channel();
        let _ = self.inputs.send(Input::Question(question, answer)).await;
        answered.await.context("the daemon is stopping")
    }

    pub async fn status(&self) -> Result<Status> {
        match self.ask(Question::Status).await? {
            Reply::Status(status) => Ok(*status),
            other => bail!("an unexpected answer: {other:?}"),
        }
    }

    /// The detach rule over this node's log. Before a yes, its volumes are proven once more.
    pub async fn may_detach(&self, subject: &detach::Subject) -> Decision {
        let decide = || {
            let cache = self.facts.borrow();
            match cache.damage.as_ref().or(cache.failure.as_ref()) {
                Some(trouble) => Decision::unknown(trouble),
                None => detach::decide(&cache.facts, subject, NodeState::MayBeRunning),
            }
        };
        let first = decide();
        if !first.may_detach {
            return first;
        }
        let review =
            tokio::time::timeout(REVIEW_TIMEOUT, self.ask(Question::Review(first.volumes)));
        match (review.await, decide()) {
            (Ok(Ok(Reply::Done(_))), second) => second,
            (_, second) if !second.may_detach => second,
            (Ok(Ok(Reply::Refused(reason))), _) => Decision::unknown(reason),
            _ => Decision::unknown("its facts could not be checked against the machine in time"),
        }
    }
}

impl Daemon {
    fn report(&mut self, event: Event) {
        journal::write(&event);
        *self.event_counts.entry(event.event).or_default() += 1;
        let event = Arc::new(event);
        let _ = self.handle.events.send(event.clone());
        let _ = self.handle.all_events.send(event);
    }
}
