//! The event loop: wait, sense, take the input, act.

use std::time::Duration;

use anyhow::Result;
use facts::text::one_line;
use futures_util::future::OptionFuture;
use host::disks::watch::{DiskWatch, WriteWatch};
use host::mounts::Detail;
use host::network::NetworkWatch;
use host::worker::Job;
use host::{clock, memory};
use model::drain::{Drain, Phase};
use model::event::{Event, EventKind};
use model::time::BootTime;
use model::{Action, Observation};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use super::input::{Input, Topic};
use super::protocol::Question;
use super::state::Daemon;

/// Process events gather for this long, so that a storm is handled in batches: while an exit
/// matters, and otherwise.
const GATHER: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(100));
/// How often to look where nothing would wake us: without probes, or after a torn read.
const LOOK_AGAIN: Duration = Duration::from_millis(250);
/// With more tasks under way than this, their results are gathered and taken in together: a turn
/// costs in proportion to all the volumes, however few of them have changed.
const MANY_TASKS: usize = 8;
/// Results gather for this many times as long as the last turn took, and for this long at most.
const GATHER_RESULTS: (u32, Duration) = (4, Duration::from_millis(500));
/// Memory is given back once nothing has been asked of the daemon for this long.
const QUIET: Duration = Duration::from_secs(3);
/// How long a daemon that is told to stop waits to record a shutdown that it could not hold.
const FINAL_FACT_TIMEOUT: Duration = Duration::from_secs(3);

impl Input {
    /// Whether it may have run code, or taken memory, that an idle daemon has no use for.
    fn is_work(&self) -> bool {
        matches!(self, Self::Question(..) | Self::Finished(..))
    }

    /// How much of the mount table it is judged against.
    fn detail(&self) -> Detail {
        match self {
            Self::Question(
                Question::Unmount { .. }
                | Question::Holders(_)
                | Question::Examine
                | Question::Command(_),
                _,
            )
            | Self::DryRunSurveyed(..) => Detail::Everything,
            Self::Question(..) => Detail::Volumes,
            _ => Detail::Verdicts,
        }
    }
}

impl Daemon {
    pub(super) async fn run(
        mut self,
        mut inputs: mpsc::Receiver<Input>,
        mut hangup: Signal,
    ) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let watchdog = sd_notify::watchdog_enabled().map(|limit| limit / 3);
        let mut feed_at = watchdog.map(|_| clock::now());
        let mut gather_until = clock::now();
        let mut told = String::new();
        let network =
            self.note_failure(Topic::Network, "storage paths are not watched", NetworkWatch::new());
        let disks = DiskWatch::new().and_then(|disks| Ok((disks, WriteWatch::new()?)));
        let what = "a disk that comes back, or is written under its fence, is noticed late";
        let (disks, writes) = self.note_failure(Topic::Disks, what, disks).unzip();
        self.writes = writes;
        self.turn(Vec::new());
        memory::give_back();
        let (mut last_turn, mut quiet_at) = (Duration::ZERO, None);
        loop {
            let wake = [self.next_wake(), feed_at, quiet_at].into_iter().flatten().min();
            let processes = async {
                clock::sleep_until(Some(gather_until)).await;
                self.processes.readable().await;
            };
            let input = tokio::select! {
                input = inputs.recv() => input,
                () = self.mounts.changed() => None,
                Some(()) = OptionFuture::from(network.as_ref().map(NetworkWatch::changed)) => Some(Input::Network),
                Some(()) = OptionFuture::from(disks.as_ref().map(DiskWatch::changed)) => Some(Input::Disks),
                Some(written) = OptionFuture::from(self.writes.as_ref().map(WriteWatch::written)) => Some(Input::Written(written)),
                () = clock::sleep_until(wake) => None,
                () = processes => {
                    gather_until = clock::now() + if self.needs_processes() { GATHER.0 } else { GATHER.1 };
                    None
                }
                _ = hangup.recv() => {
                    let _ = self.reload();
                    None
                }
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            };
            let batch = self.gather(input, &mut inputs, last_turn).await;
            let (began, is_work) = (clock::now(), batch.iter().any(Input::is_work));
            self.turn(batch);
            last_turn = clock::now().since(began);
            if is_work {
                quiet_at = Some(clock::now() + QUIET);
            } else if quiet_at.take_if(|at| *at <= began).is_some() && !self.model.is_draining() {
                memory::give_back();
            }
            if self.is_reloading {
                tokio::select! {
                    failed = self.begin_again() => return failed,
                    _ = terminate.recv() => break,
                }
            }

            // Fed from here, the watchdog starves when this loop does.
            if feed_at.is_some_and(|at| at <= clock::now()) {
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                feed_at = watchdog.map(|period| clock::now() + period);
            }
            // Not ready until the lock has been tried for, so that `systemctl start` means armed.
            let line = self.status_line();
            if self.ready && line != told {
                let _ = sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&line)]);
                told = line;
            }
        }
        // The lock stays in the fd store: this may be a restart, and drains nothing.
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        self.end_notice().await;
        let _ = tokio::time::timeout(FINAL_FACT_TIMEOUT, self.record_unheld_shutdown(&mut inputs))
            .await;
        Ok(())
    }

    /// The input, with the results that follow it. Any other kind of input ends the wait.
    async fn gather(
        &self,
        first: Option<Input>,
        inputs: &mut mpsc::Receiver<Input>,
        last_turn: Duration,
    ) -> Vec<Input> {
        let (mut batch, running) = (Vec::from_iter(first), self.performer.running.len());
        let end = tokio::time::Instant::now() + GATHER_RESULTS.1.min(last_turn * GATHER_RESULTS.0);
        while running > MANY_TASKS
            && batch.len() < running
            && batch.last().is_none_or(|it| matches!(it, Input::Finished(..)))
            && let Ok(Some(input)) = tokio::time::timeout_at(end, inputs.recv()).await
        {
            batch.push(input);
        }
        batch
    }

    fn turn(&mut self, batch: Vec<Input>) {
        // Whatever the input, it is judged against the mount table as it is now.
        self.observe_mounts(batch.last().map_or(Detail::Verdicts, Input::detail));
        self.observe_processes(!batch.is_empty() || self.needs_processes());
        let was_draining = self.model.is_draining();
        batch.into_iter().for_each(|input| self.take(input));
        if !was_draining && self.model.is_draining() {
            self.observe_mounts(Detail::Everything);
        }
        // Once to start what they need, and once for what acting has settled at no cost.
        self.serve_waiters();
        self.act();
        self.serve_waiters();
        if !self.waiters.is_empty() {
            self.act();
        }
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Question(question, answer) => {
                if matches!(question, Question::Status) {
                    // logind says nothing when a reload changes its limit.
                    self.prompt_bus.notify_one();
                }
                self.answer(question, answer);
            }
            Input::Bus(event) => self.hear(event),
            Input::Finished(ticket, result) => {
                self.performer.running.remove(&ticket);
                self.observe(Observation::Finished(ticket, result));
            }
            Input::DryRunSurveyed(request, survey, answer) => {
                self.dry_run_surveyed(request, survey, answer)
            }
            Input::Problem(topic, problem) => self.note(topic, problem),
            Input::Event(event) => self.report(event),
            Input::Cluster(cluster_event) => self.hear_cluster(cluster_event),
            Input::Sleep(sleeping) => self.observe(Observation::Sleep(sleeping)),
            Input::Network => self.observe(Observation::NetworkChanged),
            Input::Disks => self.observe(Observation::DisksChanged),
            Input::Written(devices) => {
                for device in devices {
                    self.observe(Observation::DeviceWritten(device));
                }
            }
            Input::HoldersGone(id) => self.observe(Observation::HoldersGone(id)),
        }
    }

    fn act(&mut self) {
        // A drain that is taken over needs systemd, and may have been cancelled meanwhile.
        let actions = if self.ready { self.model.actions(clock::now()) } else { Vec::new() };
        // Stored before it is done, so that the next daemon knows what there is to undo.
        let state = self.model.state_if_changed();
        if let Some(state) = &state {
            let stored = self.runtime.remember(state);
            self.note_failure(Topic::Remember, "a restart would forget the drain", stored);
        }
        self.performer.stop_phase = self.model.has_shutdown_job();
        self.performer.agent_stopped =
            self.model.drain().is_some_and(Drain::may_have_stopped_agent);
        for action in actions {
            match action {
                Action::Start(ticket, task) => self.performer.start(ticket, *task),
                Action::Cancel(ticket) => self.performer.cancel(ticket),
                Action::Report(event) => self.report(event),
                Action::DryRun(trigger) => self.dry_run(trigger.into(), None),
            }
        }
        // After the facts, which would otherwise wait for its syncs.
        if state.is_some() && self.model.is_mount_table_current() {
            self.performer.recorder.note_in_use(self.model.volumes_in_use());
        }
        super::cluster::update(&self.withdrawn, self.model.withdrawn());
        super::cluster::update(&self.surging, self.model.surging());
        self.tell_cluster();
        self.watch_holder_exits();
        if let Some(writes) = &mut self.writes {
            writes.keep(self.model.fenced_devices());
        }
        self.timeline_writer.note(&self.model, clock::now());
        let unwritten = self.timeline_writer.failure();
        self.note(
            Topic::Timeline,
            unwritten.map(|it| format!("`report` will lack this drain: {it}")),
        );
        let (failure, damage, fresh_start) = {
            let cache = self.handle.facts.borrow();
            (cache.failure.clone(), cache.damage.clone(), cache.fresh_start.clone())
        };
        self.note(
            Topic::FactLog,
            failure.map(|it| format!("no volume can be declared gone: {it}")),
        );
        self.note(Topic::FactDamage, damage);
        self.note(Topic::NewKey, fresh_start);
        let undelivered = self.performer.outbox.progress().and_then(|progress| progress.failure);
        self.note(Topic::Delivery, undelivered.map(|it| format!("facts are waiting: {it}")));

        match self.hold.want(self.model.wants_lock()) {
            Ok(true) => self.report(Event::new(EventKind::Released, "Released the hold")),
            Ok(false) => {}
            Err(error) => {
                self.note(Topic::FdStore, Some(format!("cannot release the lock: {error}")))
            }
        }
        if let Some(notice) = self.wall_notifier.notice_due(self.model.drain(), clock::now()) {
            let workers = self.performer.workers.clone();
            self.performer.spawn(async move {
                let failure = workers.run::<()>(Job::Wall(notice)).await.err().map(one_line);
                Input::Problem(Topic::Wall, failure.map(|it| format!("cannot write to wall: {it}")))
            });
        }
    }

    /// Whether a process's end would matter at once.
    fn needs_processes(&self) -> bool {
        self.model.is_draining() || self.model.has_fence()
    }

    fn next_wake(&self) -> Option<BootTime> {
        let must_poll = !self.model.is_mount_table_current()
            || self.needs_processes() && !self.processes.is_live();
        let again = must_poll.then(|| clock::now() + LOOK_AGAIN);
        let notice = self.wall_notifier.next(self.model.drain());
        [self.model.next_wake().filter(|_| self.ready), notice, again].into_iter().flatten().min()
    }

    fn status_line(&self) -> String {
        let state = self.hold_state();
        match self.model.drain() {
            Some(drain) => format!("{state}; {}: {}", drain.trigger(), drain.phase().word()),
            None => state.to_string(),
        }
    }

    /// A shutdown that skips logind may stop the daemon before it has heard of the job.
    async fn record_unheld_shutdown(&mut self, inputs: &mut mpsc::Receiver<Input>) {
        if let Some(systemd) = &self.performer.systemd
            && let Ok(Some(kind)) = systemd.shutdown_job().await
        {
            self.observe(Observation::StopUnit(false));
            self.observe(Observation::ShutdownJob(kind));
            self.act();
        }
        let publishing = |drain: &Drain| matches!(drain.phase(), Phase::Publishing { .. });
        while self.model.drain().is_some_and(publishing) {
            self.turn(Vec::from_iter(inputs.recv().await));
        }
        self.timeline_writer.finish().await;
    }
}
