//! The hold on a shutdown: when it begins a drain, and when it lets go.

use std::time::Duration;

use facts::drain::{Outcome, ShutdownKind, Trigger};

use crate::drain::Phase;
use crate::drain::state::Drain;
use crate::event::{Event, EventKind};
use crate::model::{Model, STOP_PHASE};
use crate::plan::schedule::Schedule;
use crate::settings::Mode;
use crate::task::{Action, Key};
use crate::time::{BootTime, spoken};

impl Model {
    /// Whether the inhibitor lock should be held.
    pub fn wants_lock(&self) -> bool {
        match self.drain.as_ref().filter(|drain| drain.is_shutdown()) {
            // A shutdown is let go only once its final fact has had its chance.
            Some(drain) => !matches!(drain.phase, Phase::Ended { .. }),
            None => self.world.settings.mode == Mode::Enforce && self.bypass.is_none(),
        }
    }

    /// Whether a shutdown would wait for a drain. Once systemd has begun it, only the stop unit can.
    pub(crate) fn can_hold(&self) -> bool {
        self.bypass.is_none() && (!self.has_shutdown_job || self.has_stop_unit)
    }

    /// How long logind and the stop unit together can hold a shutdown, given how long logind will.
    pub fn limit(&self, loginds: Option<Duration>) -> Option<Duration> {
        match self.has_stop_unit {
            true => Some(loginds.unwrap_or_default().saturating_add(STOP_PHASE)),
            false => loginds,
        }
    }

    /// `limit` is None if logind will not wait for us.
    pub(crate) fn shutdown_began(&mut self, kind: ShutdownKind, limit: Option<Duration>) {
        if self.drain.as_ref().is_some_and(Drain::is_shutdown) {
            return;
        }
        let (trigger, limit, world) = (Trigger::Shutdown(kind), self.limit(limit), &mut self.world);
        let schedule = Schedule::new(world.now, world.settings.deadline, limit);
        let mut drain = Drain::begin(trigger, schedule, self.drain.take(), world);
        if world.settings.mode == Mode::Observe {
            world.actions.push(Action::DryRun(trigger));
            drain.conclude(Outcome::Observed, world);
        } else if self.bypass.is_some() {
            drain.conclude(Outcome::Bypassed, world);
        } else if limit.is_none() {
            drain.conclude(Outcome::Unheld, world);
        } else {
            let left = spoken(drain.schedule().deadline.since(world.now));
            let message = format!("Holding the {trigger} for up to {left} to drain this node");
            world.report(Event::new(EventKind::DrainStarted, message));
        }
        self.drain = Some(drain);
    }

    pub(crate) fn shutdown_job(&mut self, kind: ShutdownKind) {
        if !std::mem::replace(&mut self.has_shutdown_job, true) {
            self.world.report(Event::new(
                EventKind::ShutdownJob,
                format!("systemd has begun the {kind}"),
            ));
            // Their jobs may now be queued behind the stop unit's.
            self.world.abandon(|key| matches!(key, Key::Unit(_) | Key::Agent));
        }
        self.shutdown_began(kind, None);
        let can_hold = self.can_hold();
        if let Some(drain) = &mut self.drain {
            drain.rules.trigger = Trigger::Shutdown(kind);
            if drain.is_draining() && !can_hold {
                drain.conclude(Outcome::Unheld, &mut self.world);
            }
        }
    }

    /// A soft-reboot keeps the boot id and /run, so the next daemon finds the shutdown's drain.
    pub(crate) fn userspace_started(&mut self, at: BootTime) {
        let is_over = |drain: &mut Drain| {
            use ShutdownKind::{SoftReboot, Unknown};
            matches!(drain.trigger(), Trigger::Shutdown(SoftReboot | Unknown))
                && drain.schedule().started < at
        };
        if let Some(drain) = self.drain.take_if(is_over) {
            let message = "The soft-reboot has ended, and systemd has started again";
            self.world.report(Event::new(EventKind::PreviousShutdown, message));
            self.drain = Some(drain.end_after_soft_reboot(&mut self.world));
        }
    }

    pub(crate) fn no_shutdown(&mut self) {
        self.has_shutdown_job = false;
        if let Some(drain) = self.drain.take_if(|drain| drain.is_shutdown()) {
            let message = format!("The {} was cancelled", drain.trigger());
            self.world.report(Event::new(EventKind::ShutdownCancelled, message));
            self.drain = Some(drain.cancel(&mut self.world));
        }
    }
}
