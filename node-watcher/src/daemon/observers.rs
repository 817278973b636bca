//! Turns what the kernel, logind and systemd say into the model's observations.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use facts::text::{Text, listed};
use host::mounts::{Change, Detail};
use host::systemd::STOP_UNIT;
use host::{clock, logind, processes};
use model::Observation;
use model::drain::Schedule;
use model::event::{Event, EventKind};
use model::settings::Mode;
use model::storage::mounts::Mount;
use model::time::spoken;

use super::input::{BusEvent, Input, Shutdown, Topic};
use super::state::Daemon;

impl Daemon {
    pub(super) fn observe(&mut self, observation: Observation) {
        self.model.observe(observation, clock::now());
    }

    /// A drain always has the whole table.
    pub(super) fn observe_mounts(&mut self, wanted: Detail) {
        let is_draining = self.model.is_draining();
        let detail = if is_draining { Detail::Everything } else { wanted };
        let look = self.mounts.look(detail, &self.model);
        let Some(look) = self.note_failure(Topic::MountTable, "cannot read the mount table", look)
        else {
            return self.observe(Observation::MountTableUnreadable);
        };
        if self.handle.all_events.receiver_count() > 0 {
            look.changes.iter().for_each(|change| self.stream(change));
        }
        if let Some(table) = look.table {
            self.observe(Observation::Mounts(table));
        }
    }

    /// Without probes this reads all of /proc, and so does nothing unless the tree is `needed`.
    pub(super) fn observe_processes(&mut self, needed: bool) {
        if needed && !self.processes.is_live() {
            self.processes.stale = true;
        }
        let lost_before = self.processes.counts.lost;
        let mut others = Vec::new();
        let result = self.processes.catch_up(self.model.processes_mut(), &mut others);
        self.note_failure(Topic::ProcessTree, "cannot read /proc", result);
        for observation in others {
            self.observe(observation);
        }
        if self.model.drain().is_none() && std::mem::take(&mut self.processes.agent_hint) {
            self.observe_agent();
        }
        let lost = self.processes.counts.lost.saturating_sub(lost_before);
        if lost > 0 {
            self.observe(Observation::EventsLost);
            let message = format!("The probes lost {lost} events, so /proc is read again");
            self.report(Event::new(EventKind::EventsLost, message));
        }
    }

    /// Looks for a cluster's agent, unless the configuration names an orchestrator.
    pub(super) fn observe_agent(&mut self) {
        let chosen =
            self.config.orchestrator.kind.is_some() || self.config.shutdown.mode == Mode::Observe;
        if chosen {
            return;
        }
        let agent = processes::orchestrator_agent(self.model.processes()).map(|it| it.name.clone());
        self.observe(Observation::UnconfiguredAgent(agent.is_some()));
        let problem = agent.map(|agent| {
            format!(
                "{agent} runs here and orchestrator.kind is not set, so THIS NODE IS NOT PROTECTED: \
                 the daemon only observes"
            )
        });
        self.note(Topic::Agent, problem);
    }

    pub(super) fn hear(&mut self, event: BusEvent) {
        match event {
            BusEvent::Systemd(systemd) => {
                if systemd.is_some() {
                    self.observe(Observation::SystemdReached);
                }
                self.performer.systemd = systemd;
                self.check_units();
            }
            BusEvent::KubeletLock(has_lock) => self.observe(Observation::KubeletLock(has_lock)),
            BusEvent::UserspaceStarted(at) => self.observe(Observation::UserspaceStarted(at)),
            BusEvent::StopUnit(state) => {
                self.observe(Observation::StopUnit(state == Some(true)));
                let problem = format!(
                    "{STOP_UNIT} is not installed, so a shutdown that skips logind is not held"
                );
                self.note(Topic::StopUnit, state.is_none().then_some(problem));
            }
            BusEvent::Lock(lock) => {
                let renewed = self.hold.is_locked();
                let stored = self.hold.keep(lock);
                self.note_failure(Topic::FdStore, "the lock would not survive a crash", stored);
                if !renewed && self.model.wants_lock() {
                    self.report(Event::new(
                        EventKind::Armed,
                        "Armed: a shutdown will wait for the drain",
                    ));
                }
            }
            BusEvent::Looked { limit, shutdown, trouble } => {
                self.hold.limit = limit.or(self.hold.limit);
                self.note(Topic::Bus, trouble);
                self.check_limit();
                self.ready = true;
                let observation = match (shutdown, limit) {
                    // logind knows nothing of a shutdown that has skipped it.
                    (Shutdown::None, _)
                        if self.model.has_shutdown_job() && self.performer.systemd.is_none() =>
                    {
                        return;
                    }
                    (Shutdown::None, _) => Observation::NoShutdown,
                    (Shutdown::Running(kind), _) => Observation::ShutdownJob(kind),
                    (Shutdown::Delayed(kind), Some(limit)) => {
                        Observation::ShutdownBegan { kind, held: self.hold.is_locked(), limit }
                    }
                    (Shutdown::Delayed(_) | Shutdown::Unknown, _) => return,
                };
                self.observe(observation);
            }
        }
    }

    pub(super) fn fitted_deadline(&self) -> Duration {
        Schedule::fitted(self.config.shutdown.deadline, self.model.limit(self.hold.limit))
    }

    fn check_limit(&mut self) {
        let (wanted, fitted) = (self.config.shutdown.deadline, self.fitted_deadline());
        let problem = self.hold.limit.filter(|it| Schedule::fitted(wanted, Some(*it)) < wanted).map(|limit| {
            let (origin, remedy) = match logind::limit_file(Path::new("/")).map(Text::from) {
                Some(file) => (format!("as {file} says"), "raise InhibitDelayMaxSec in a later file of /etc/systemd/logind.conf.d"),
                None => ("by default".to_owned(), "install logind.conf.d/zz-node-watcher.conf"),
            };
            let effect = match fitted < wanted {
                true => format!("the deadline is {} and not {}", spoken(fitted), spoken(wanted)),
                false => format!("{STOP_UNIT} has to hold the rest"),
            };
            format!("logind waits only {}, {origin}, so {effect}; {remedy}, then send logind SIGHUP", spoken(limit))
        });
        self.note(Topic::Limit, problem);
    }

    /// A misspelt unit would otherwise pass its gate at once, and leave the real one running.
    fn check_units(&self) {
        let Some(systemd) = self.performer.systemd.clone() else { return };
        let units = self.model.settings().units.clone().unwrap_or_default();
        self.performer.spawn(async move {
            let mut missing: Vec<Text> = Vec::new();
            for unit in units {
                if systemd.exists(&unit).await.is_ok_and(|exists| !exists) {
                    missing.push(unit);
                }
            }
            let problem = format!(
                "standalone.units names {}, which systemd did not know at start-up",
                listed(&missing)
            );
            Input::Problem(Topic::Units, (!missing.is_empty()).then_some(problem))
        });
    }

    fn stream(&self, change: &Change) {
        let (kind, verb) = match change {
            Change::Added(_) => (EventKind::MountAdded, "Mounted"),
            Change::Removed(_) => (EventKind::MountRemoved, "Unmounted"),
        };
        let Mount { point, fstype, source, .. } = change.mount();
        let event = Event::new(kind, format!("{verb} {point} ({fstype} from {source})"));
        let event = Event { path: Some(point.clone()), device: Some(source.to_string()), ..event };
        let _ = self.handle.all_events.send(Arc::new(event));
    }
}
