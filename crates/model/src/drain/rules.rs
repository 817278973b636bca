//! Which rules a drain follows: an operator's, or a shutdown's.

use facts::drain::{DrainMode, ShutdownKind, Trigger};

use super::budget::HURRIED_DEADLINE;
use super::{Drain, Schedule};
use crate::Request;
use crate::settings::OnReboot;
use crate::world::World;

impl Drain {
    /// Whether it goes on to the end whatever happens, as a shutdown does.
    pub(super) fn goes_on(&self) -> bool {
        self.is_shutdown() || self.drain_mode.is_some()
    }

    pub(super) fn is_in_place(&self) -> bool {
        self.drain_mode == Some(DrainMode::InPlace) || self.keeps
    }

    /// Whether it stops short when a move goes wrong.
    pub(super) fn may_abort(&self) -> bool {
        !self.goes_on() && !self.migration.forced && !self.budget.is_hurried()
    }

    /// Takes in a request, which may make a drain shorter or firmer and never the reverse.
    pub fn heed(&mut self, request: Request, world: &World) {
        let Request { deadline, force, kill_holders, drain_mode, leave, gentle } = request;
        let (now, settings) = (world.now, &world.settings);
        self.kill_holders |= kill_holders;
        self.migration.forced |= force;
        self.migration.gentle |= gentle;
        self.epilogue.leave |= leave;
        if drain_mode > self.drain_mode {
            // A termination closes stacks that a plain drain has to leave open.
            self.disks.left_in_use.clear();
        }
        // Once work is being stopped in place, there is nothing left to move.
        self.drain_mode = self.drain_mode.max(drain_mode);
        let left = deadline.unwrap_or(settings.deadline);
        if drain_mode == Some(DrainMode::Terminating) {
            self.terminates = self.terminates.into_iter().chain([now + left]).min();
        }
        let before = self.budget.deadline;
        if drain_mode.is_some() || deadline.is_some() && self.goes_on() {
            self.budget.shorten(now, left);
        } else if deadline.is_some() {
            self.budget.tighten(Schedule::commanded(now, left, settings));
        }
        // A notice that is repeated must not move the reserve on each time.
        if self.goes_on() && (self.budget.deadline < before || self.budget.last_resort.is_none()) {
            self.budget.reserve(now, settings.reserve);
        }
    }

    /// A shutdown goes on in the manner of the drain before it, and under its deadline.
    pub(super) fn take_shutdown_rules(&mut self, earlier: Option<&Self>, world: &World) {
        let Trigger::Shutdown(kind) = self.trigger else { return };
        let (now, settings) = (world.now, &world.settings);
        let earlier = earlier.filter(|it| it.is_in_force());
        if let Some(earlier) = earlier {
            (self.drain_mode, self.terminates) = (earlier.drain_mode, earlier.terminates);
            if earlier.is_draining() {
                self.migration.forced = earlier.migration.forced;
                self.epilogue.leave = earlier.epilogue.leave;
                self.budget.force_at = earlier.budget.force_at;
                self.budget.last_resort = earlier.budget.last_resort;
            }
        }
        if let Some(end) = self.terminates {
            // The machine is still here, so there is time at least to prove the volumes again.
            self.budget.shorten(now, end.since(now).max(HURRIED_DEADLINE));
        }
        let returns =
            matches!(kind, ShutdownKind::Reboot | ShutdownKind::Kexec | ShutdownKind::SoftReboot);
        self.keeps = returns && settings.on_reboot == OnReboot::Keep && earlier.is_none();
        self.epilogue.leave |= settings.leave_on_poweroff
            && matches!(kind, ShutdownKind::Poweroff | ShutdownKind::Halt);
        self.budget.reserve(now, settings.reserve);
    }
}
