//! The rules that a drain follows, which come from its trigger and from the operator's requests.

use std::time::Duration;

use facts::drain::{DrainMode, ShutdownKind, Trigger};
use serde::{Deserialize, Serialize};

use super::schedule::{HURRIED_DEADLINE, Schedule};
use crate::settings::{OnReboot, OrchestratorKind, Settings};
use crate::time::BootTime;
use crate::world::state::World;

/// The options of `node-watcher drain`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub deadline: Option<Duration>,
    pub force: bool,
    pub kill_holders: bool,
    #[serde(rename = "manner")]
    pub drain_mode: Option<DrainMode>,
    /// Remove the node from the cluster afterwards.
    pub leave: bool,
    /// It is a roll's drain. A service that its job cannot spare is left running, even at the
    /// deadline, and the loss of scratch data is accepted.
    pub gentle: bool,
    /// It is the controller's drain in place, of a node whose agent has fallen silent. The agent is
    /// kept stopped, the volumes are fenced, and the final fact authorises their detach.
    pub evacuate: bool,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub trigger: Trigger,
    pub schedule: Schedule,
    pub drain_mode: Option<DrainMode>,
    /// When the machine is taken away, as a termination notice has said.
    pub terminates_at: Option<BootTime>,
    /// It is a reboot, and `on_reboot` is "keep".
    pub keeps_workloads: bool,
    /// An operator asked for this drain, so it outlasts a cancelled shutdown.
    pub is_commanded: bool,
    /// A cloud's notice has begun this drain, and nobody else has asked for it.
    pub is_for_notice: bool,
    /// A cloud has given notice, so nothing will stop the units after us.
    pub kills_units: bool,
    /// As [`Request::evacuate`]. It lasts until the drain is undone.
    pub evacuates: bool,
    /// These four are as in [`Request`].
    pub force: bool,
    pub kill_holders: bool,
    pub leave: bool,
    pub gentle: bool,
}

impl Rules {
    /// `earlier` are the rules of a drain that is still in force, and whether it is still draining.
    pub fn new(
        trigger: Trigger,
        schedule: Schedule,
        earlier: Option<(&Self, bool)>,
        world: &World,
    ) -> Self {
        let evacuates = earlier.is_some_and(|(it, _)| it.evacuates);
        let mut rules = Self {
            trigger,
            schedule,
            evacuates,
            drain_mode: evacuates.then_some(DrainMode::InPlace),
            terminates_at: None,
            keeps_workloads: false,
            is_commanded: trigger == Trigger::Command
                || earlier.is_some_and(|(it, _)| it.is_commanded),
            is_for_notice: earlier.is_some_and(|(it, _)| it.is_for_notice),
            kills_units: earlier.is_some_and(|(it, _)| it.kills_units),
            force: false,
            kill_holders: false,
            leave: false,
            gentle: false,
        };
        if let Trigger::Shutdown(kind) = trigger {
            rules.adapt_to_shutdown(kind, earlier, world);
        }
        rules
    }

    /// A shutdown keeps the mode of the drain before it, and that drain's earlier deadlines.
    fn adapt_to_shutdown(
        &mut self,
        kind: ShutdownKind,
        earlier: Option<(&Self, bool)>,
        world: &World,
    ) {
        let (now, settings) = (world.now, &world.settings);
        if let Some((earlier, is_draining)) = earlier {
            (self.drain_mode, self.terminates_at) = (earlier.drain_mode, earlier.terminates_at);
            if is_draining {
                (self.force, self.leave) = (earlier.force, earlier.leave);
                self.schedule.force_at = earlier.schedule.force_at;
                self.schedule.last_resort = earlier.schedule.last_resort;
            }
        }
        if let Some(end) = self.terminates_at {
            // The machine is still here, so there is time at least to prove the volumes again.
            self.schedule.shorten(now, end.since(now).max(HURRIED_DEADLINE));
        }
        let is_reboot =
            matches!(kind, ShutdownKind::Reboot | ShutdownKind::Kexec | ShutdownKind::SoftReboot);
        self.keeps_workloads =
            is_reboot && settings.on_reboot == OnReboot::Keep && earlier.is_none();
        self.leave |= settings.leave_on_poweroff
            && matches!(kind, ShutdownKind::Poweroff | ShutdownKind::Halt);
        self.schedule.reserve(now, settings.reserve);
    }

    /// A request can make a drain shorter or more forceful, and never the reverse.
    pub fn apply(&mut self, request: Request, world: &World) {
        let Request { deadline, force, kill_holders, drain_mode, leave, gentle, evacuate } =
            request;
        let (now, settings) = (world.now, &world.settings);
        self.kill_holders |= kill_holders;
        self.force |= force;
        self.gentle |= gentle;
        self.evacuates |= evacuate;
        self.leave |= leave;
        // Once work is being stopped in place, there is nothing left to move.
        self.drain_mode = self.drain_mode.max(drain_mode);
        let left = deadline.unwrap_or(settings.deadline);
        if drain_mode == Some(DrainMode::Terminating) {
            self.terminates_at = self.terminates_at.into_iter().chain([now + left]).min();
        }
        let before = self.schedule.deadline;
        if drain_mode.is_some() || deadline.is_some() && self.must_finish() {
            self.schedule.shorten(now, left);
        } else if deadline.is_some() {
            self.schedule.tighten(Schedule::commanded(now, left, settings));
        }
        // A notice that is repeated must not move the reserve on each time.
        if self.must_finish()
            && (self.schedule.deadline < before || self.schedule.last_resort.is_none())
        {
            self.schedule.reserve(now, settings.reserve);
        }
    }

    pub fn is_shutdown(&self) -> bool {
        self.trigger != Trigger::Command
    }

    /// Whether it goes on to the end whatever happens, as a shutdown does.
    pub fn must_finish(&self) -> bool {
        self.is_shutdown() || self.drain_mode.is_some()
    }

    /// Whether it stops short when a move goes wrong.
    pub fn may_abort(&self) -> bool {
        !self.must_finish() && !self.force && !self.is_hurried()
    }

    pub fn is_hurried(&self) -> bool {
        self.schedule.is_hurried()
    }

    pub fn is_in_place(&self) -> bool {
        self.drain_mode == Some(DrainMode::InPlace) || self.keeps_workloads
    }

    /// Whether a drain in a cluster leaves the machine's own volumes, and their services, alone.
    pub fn spares_host_volumes(&self) -> bool {
        !self.must_finish() || self.evacuates && !self.is_shutdown()
    }

    pub fn is_last_resort(&self, now: BootTime) -> bool {
        self.schedule.last_resort.is_some_and(|at| at <= now)
    }

    /// Whether its final fact may authorise a detach.
    pub fn authorises_detach(&self) -> bool {
        self.evacuates || self.is_shutdown() && !self.is_in_place()
    }

    /// Whether its volumes are not expected to be used on this machine again.
    pub fn is_for_good(&self) -> bool {
        self.authorises_detach() || self.drain_mode == Some(DrainMode::Terminating)
    }

    /// Whether the daemon stops units and unmounts their volumes itself.
    pub fn daemon_acts(&self, settings: &Settings) -> bool {
        settings.orchestrator != OrchestratorKind::External
            || self.is_hurried()
            || self.is_in_place()
    }
}
