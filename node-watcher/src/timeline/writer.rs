//! Writes timelines on a thread of its own. No drain waits for it, and no fact depends on it.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use facts::forced::Forced;
use facts::gate::Gate;
use facts::gate::GateId;
use facts::text::{Text, one_line};
use model::Model;
use model::drain::GateStatus;
use model::drain::{Phase, Schedule};
use model::time::{BootTime, seconds};
use tokio::sync::watch;

use super::archive;
use super::record::{Reading, Timeline};

/// While a drain runs, so that its syncs seldom meet a fact's.
const PACE: Duration = Duration::from_secs(2);

struct Snapshot {
    started: BootTime,
    at: f64,
    deadline_seconds: f64,
    trigger: String,
    is_draining: bool,
    outcome: Option<&'static str>,
    forced: Vec<Forced>,
    gates: Vec<Reading>,
}

pub struct TimelineWriter {
    snapshots: Option<SyncSender<Snapshot>>,
    failure: watch::Receiver<Option<String>>,
    /// What was last sent.
    sent: Option<(Schedule, Phase, Vec<Gate>)>,
}

struct WriterThread {
    dir: PathBuf,
    node: Text,
    boot_id: String,
    open: Option<Timeline>,
    failure: watch::Sender<Option<String>>,
}

impl TimelineWriter {
    pub fn start(state_dir: &Path, node: Text, boot_id: String) -> Self {
        let ((snapshots, queue), (failure, failed)) = (sync_channel(64), watch::channel(None));
        let writer = WriterThread { dir: state_dir.to_owned(), node, boot_id, open: None, failure };
        std::thread::spawn(move || writer.run(&queue));
        Self { snapshots: Some(snapshots), failure: failed, sent: None }
    }

    pub fn note(&mut self, model: &Model, now: BootTime) {
        let latest = model.drains().max_by_key(|it| it.schedule().started);
        let (Some(drain), Some(snapshots)) = (latest, &self.snapshots) else { return };
        let (schedule, phase, gates) = (drain.schedule(), drain.phase(), drain.gates());
        // When one drain of a volume is undone, an earlier one becomes the latest again.
        let is_old =
            self.sent.as_ref().map_or(drain.target().is_some() && !drain.is_draining(), |it| {
                schedule.started < it.0.started
            });
        if is_old
            || self
                .sent
                .as_ref()
                .is_some_and(|it| (it.0, &it.1, &it.2) == (schedule, phase, &gates))
        {
            return;
        }
        let snapshot = Snapshot {
            started: schedule.started,
            at: seconds(now.since(schedule.started)),
            deadline_seconds: seconds(schedule.deadline.since(schedule.started)),
            trigger: drain
                .target()
                .map_or_else(|| drain.trigger().to_string(), |it| format!("drain of {it}")),
            forced: drain.forced(),
            is_draining: drain.is_draining(),
            outcome: match phase {
                Phase::Draining | Phase::Publishing { .. } => None,
                Phase::Ended { outcome } => Some(outcome.word()),
                Phase::Resuming | Phase::ResumeFailed { .. } => Some("cancelled"),
            },
            gates: drain.statuses().iter().map(|status| reading(status, model)).collect(),
        };
        if snapshots.try_send(snapshot).is_ok() {
            self.sent = Some((schedule, phase.clone(), gates));
        }
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    /// Returns when all is on disk.
    pub async fn finish(&mut self) {
        self.snapshots = None;
        while self.failure.changed().await.is_ok() {}
    }
}

fn reading(status: &GateStatus, model: &Model) -> Reading {
    let gate = status.to_gate();
    let volume = match &gate.name {
        GateId::Volume(id) => model.volume_title(id),
        _ => None,
    };
    let title = volume.map_or_else(|| gate.name.to_string(), |name| format!("volume:{name}"));
    Reading { gate, title, is_queued: status.is_queued() }
}

impl WriterThread {
    fn run(mut self, queue: &Receiver<Snapshot>) {
        let mut due: Option<Instant> = None;
        loop {
            let next = match due {
                Some(due) => queue.recv_timeout(due.saturating_duration_since(Instant::now())),
                None => queue.recv().map_err(RecvTimeoutError::from),
            };
            let is_last = matches!(next, Err(RecvTimeoutError::Disconnected));
            if let Ok(snapshot) = next {
                let has_ended = snapshot.outcome.is_some();
                if self.take(snapshot) {
                    due = if has_ended {
                        Some(Instant::now())
                    } else {
                        due.or(Some(Instant::now() + PACE))
                    };
                }
            }
            if due.take_if(|due| is_last || *due <= Instant::now()).is_some() {
                self.store();
            }
            if is_last {
                return;
            }
        }
    }

    /// Returns whether it has changed the open timeline.
    fn take(&mut self, snapshot: Snapshot) -> bool {
        if self.open.as_ref().is_none_or(|open| open.started != snapshot.started) {
            self.open = self.turn_to(&snapshot).inspect_err(|error| self.fail(error)).ok();
        }
        let Some(open) = self.open.as_mut().filter(|it| it.outcome.is_none()) else { return false };
        open.outcome = snapshot.outcome.map(str::to_owned);
        // Its end shortens a drain's deadline, and its undoing counts as a command.
        if snapshot.is_draining || open.trigger.is_empty() {
            (open.trigger, open.deadline_seconds) = (snapshot.trigger, snapshot.deadline_seconds);
        }
        open.forced = snapshot.forced;
        open.note(snapshot.at, snapshot.gates);
        true
    }

    /// The timeline that an earlier daemon began for this drain, or else a new one.
    fn turn_to(&mut self, snapshot: &Snapshot) -> Result<Timeline> {
        let stored = archive::numbers(&self.dir)?.last().copied();
        let last = self.open.take().or_else(|| archive::load(&self.dir, stored?).ok());
        let number = 1 + stored.max(last.as_ref().map(|it| it.number)).unwrap_or(0);
        match last.filter(|it| it.boot_id == self.boot_id) {
            Some(last) if last.started == snapshot.started => return Ok(last),
            Some(last) if last.outcome.is_none() => {
                let seconds = seconds(snapshot.started.since(last.started));
                self.open =
                    Some(Timeline { outcome: Some("superseded".to_owned()), seconds, ..last });
                self.store();
            }
            _ => {}
        }
        let began = SystemTime::now().checked_sub(Duration::from_secs_f64(snapshot.at));
        let began =
            began.filter(|it| *it >= SystemTime::UNIX_EPOCH).unwrap_or(SystemTime::UNIX_EPOCH);
        Ok(Timeline {
            number,
            node: self.node.clone(),
            boot_id: self.boot_id.clone(),
            started: snapshot.started,
            began: humantime::format_rfc3339_seconds(began).to_string(),
            ..Timeline::default()
        })
    }

    fn store(&self) {
        let stored = self.open.as_ref().map_or(Ok(()), |open| archive::store(&self.dir, open));
        self.failure.send_replace(stored.err().map(one_line));
    }

    fn fail(&self, error: &anyhow::Error) {
        self.failure.send_replace(Some(one_line(error)));
    }
}
