//! How long a drain may take.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::time::BootTime;

/// Time for the final fact, after the gates' deadline.
const PUBLISH: Duration = Duration::from_secs(2);
/// Time between our release and logind's own limit.
const SLACK: Duration = Duration::from_secs(1);
/// In a hurry: time for workloads to stop before SIGKILL, and time for the whole drain.
const HURRIED_GRACE: Duration = Duration::from_secs(3);
const HURRIED_DEADLINE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    pub started: BootTime,
    /// When the gates are given up on.
    pub deadline: BootTime,
    /// When the hold ends, whether or not the final fact has been written.
    pub release: BootTime,
    /// Set by `hurry`: when workloads that have not stopped are killed.
    pub kill: Option<BootTime>,
}

impl Budget {
    /// `limit` is logind's, for a shutdown: it ends the delay then, whatever we want.
    pub fn new(now: BootTime, wanted: Duration, limit: Option<Duration>) -> Self {
        let gates = Self::fitted(wanted, limit);
        let publish = limit.map_or(PUBLISH, |limit| PUBLISH.min(limit / 4));
        Self { started: now, deadline: now + gates, release: now + gates + publish, kill: None }
    }

    /// The longest deadline up to `wanted` that leaves time to publish within `limit`.
    pub fn fitted(wanted: Duration, limit: Option<Duration>) -> Duration {
        limit.map_or(wanted, |limit| wanted.min(limit - (PUBLISH + SLACK).min(limit * 2 / 5)))
    }

    /// Never lengthens anything.
    pub fn shorten(&mut self, now: BootTime, left: Duration) {
        self.deadline = self.deadline.min(now + left);
        self.release = self.release.min(now + left + PUBLISH);
    }

    pub fn hurry(&mut self, now: BootTime) {
        self.kill.get_or_insert(now + HURRIED_GRACE);
        self.shorten(now, HURRIED_DEADLINE);
    }

    pub fn is_hurried(&self) -> bool {
        self.kill.is_some()
    }

    pub fn next_moment(&self, now: BootTime) -> Option<BootTime> {
        [self.deadline, self.release].into_iter().chain(self.kill).filter(|at| *at > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn the_hold_ends_inside_loginds_limit(wanted: u32, limit in 1..u32::MAX) {
            let [wanted, limit] = [wanted, limit].map(|ms| Duration::from_millis(ms.into()));
            let budget = Budget::new(BootTime(0), wanted, Some(limit));
            assert!(budget.deadline <= BootTime(0) + wanted);
            assert!(budget.deadline < budget.release);
            assert!(budget.release < BootTime(0) + limit);
        }
    }

    #[test]
    fn loginds_default_of_five_seconds_leaves_three_for_the_gates() {
        let fitted = Budget::fitted(Duration::from_secs(300), Some(Duration::from_secs(5)));
        assert_eq!(fitted, Duration::from_secs(3));
    }
}
