//! How long a drain may take.

use std::time::Duration;

use crate::settings::Settings;
use crate::time::BootTime;

/// Time for the final fact, after the gates' deadline.
const PUBLISH: Duration = Duration::from_secs(2);
/// Time between our release and logind's own limit.
const SLACK: Duration = Duration::from_secs(1);
/// In a hurry: time for workloads to stop before SIGKILL, and time for the whole drain.
const HURRIED_GRACE: Duration = Duration::from_secs(3);
pub const HURRIED_DEADLINE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub started: BootTime,
    /// When the gates are given up on.
    pub deadline: BootTime,
    /// When the hold ends, whether or not the final fact has been written.
    pub release: BootTime,
    /// Set by `hurry`: when workloads that have not stopped are killed.
    pub kill: Option<BootTime>,
    /// When a cluster's workloads stop, whatever their jobs can spare.
    pub force_at: Option<BootTime>,
    /// When the daemon kills the workloads that are left, and unmounts for their plugins.
    pub last_resort: Option<BootTime>,
}

impl Schedule {
    /// `limit` is logind's, for a shutdown: it ends the delay then, whatever we want.
    pub(crate) fn new(now: BootTime, wanted: Duration, limit: Option<Duration>) -> Self {
        let gates = Self::fitted(wanted, limit);
        let publish = limit.map_or(PUBLISH, |limit| PUBLISH.min(limit / 4));
        let (deadline, release) = (now + gates, now + gates + publish);
        Self { started: now, deadline, release, kill: None, force_at: None, last_resort: None }
    }

    /// Where the deadline means "stop what is left", the reserve comes after it.
    pub(crate) fn commanded(now: BootTime, wanted: Duration, settings: &Settings) -> Self {
        if !settings.orchestrator.forces_at_deadline() {
            return Self::new(now, wanted, None);
        }
        Self { force_at: Some(now + wanted), ..Self::new(now, wanted + settings.reserve, None) }
    }

    /// Takes the earlier of each moment.
    pub(crate) fn tighten(&mut self, other: Self) {
        self.deadline = self.deadline.min(other.deadline);
        self.release = self.release.min(other.release);
        self.force_at = self.force_at.into_iter().chain(other.force_at).min();
        self.last_resort = self.last_resort.into_iter().chain(other.last_resort).min();
    }

    /// Keeps the end of the time that is left for the later gates: half of it at most.
    pub(crate) fn reserve(&mut self, now: BootTime, most: Duration) {
        let left = self.deadline.since(now);
        let reserve = most.min(left / 2);
        let (force_at, last_resort) = (now + (left - reserve), now + (left - reserve / 3));
        self.tighten(Self { force_at: Some(force_at), last_resort: Some(last_resort), ..*self });
    }

    /// The longest deadline up to `wanted` that leaves time to publish within `limit`.
    pub fn fitted(wanted: Duration, limit: Option<Duration>) -> Duration {
        limit.map_or(wanted, |limit| wanted.min(limit - (PUBLISH + SLACK).min(limit * 2 / 5)))
    }

    /// Never lengthens anything.
    pub(crate) fn shorten(&mut self, now: BootTime, left: Duration) {
        self.deadline = self.deadline.min(now + left);
        self.release = self.release.min(now + left + PUBLISH);
    }

    pub(crate) fn hurry(&mut self, now: BootTime) {
        self.kill.get_or_insert(now + HURRIED_GRACE);
        self.shorten(now, HURRIED_DEADLINE);
        self.tighten(Self { last_resort: self.kill, ..*self });
    }

    /// When workloads have to stop, whoever is left to serve.
    pub(crate) fn must_stop_at(&self) -> BootTime {
        self.force_at.unwrap_or(self.started + self.deadline.since(self.started) / 2)
    }

    /// The end of a wait for traffic. Whatever a workload's policy allows, most of the time that is
    /// left is kept for stopping it.
    pub(crate) fn traffic_ends(&self, began: BootTime) -> BootTime {
        let late = self.must_stop_at().max(began);
        late + self.deadline.since(late) / 4
    }

    pub fn is_hurried(&self) -> bool {
        self.kill.is_some()
    }

    pub(crate) fn next_moment(&self, now: BootTime) -> Option<BootTime> {
        let optional = [self.kill, self.force_at, self.last_resort].into_iter().flatten();
        optional.chain([self.deadline, self.release]).filter(|at| *at > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn the_hold_ends_inside_loginds_limit(wanted: u32, limit in 1..u32::MAX) {
            let [wanted, limit] = [wanted, limit].map(|ms| Duration::from_millis(ms.into()));
            let budget = Schedule::new(BootTime(0), wanted, Some(limit));
            assert!(budget.deadline <= BootTime(0) + wanted);
            assert!(budget.deadline < budget.release);
            assert!(budget.release < BootTime(0) + limit);
        }
    }

    #[test]
    fn loginds_default_of_five_seconds_leaves_three_for_the_gates() {
        let fitted = Schedule::fitted(Duration::from_secs(300), Some(Duration::from_secs(5)));
        assert_eq!(fitted, Duration::from_secs(3));
    }
}
