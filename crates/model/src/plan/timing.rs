//! When each of a cluster's workloads has to be told to stop, counted back from the deadline.

use std::collections::BTreeMap;
use std::time::Duration;

use super::graph::HostGraph;
use crate::cluster::{ClusterWorkload, Life, StopStage};
use crate::time::BootTime;

/// An error that has gone on for this long is not waited out by a drain that has to finish.
const LASTING: Duration = Duration::from_secs(30);

/// For an eviction to reach kubelet, and for the volumes' plugins to be told of the exit.
const MARGIN: Duration = Duration::from_secs(5);

impl HostGraph<'_> {
    /// When a workload has to be gone. The time after that is for the volumes.
    pub fn stop_by(self, workload: &ClusterWorkload) -> BootTime {
        let schedule = &self.rules.schedule;
        let whole = schedule.deadline.since(schedule.started);
        let for_volumes = (self.world.settings.reserve / 3).min(whole / 6);
        match workload.stage.is_late() {
            true => schedule.deadline,
            false => schedule.last_resort.unwrap_or(schedule.deadline - for_volumes),
        }
    }

    /// The longest grace period that this drain can give the workload.
    pub fn time_for(self, workload: &ClusterWorkload) -> Duration {
        self.stop_by(workload).since(self.rules.schedule.started)
    }

    /// The time that is kept for its stop. A grace period that cannot be honoured anyway gets half
    /// of the drain, so that it does not do away with all order and every budget.
    fn allowance(self, workload: &ClusterWorkload) -> Duration {
        let time = self.time_for(workload);
        match workload.grace + MARGIN {
            // The ordinary workloads need it, so it never goes in the first half.
            needed if workload.stage.is_late() => needed.min(time / 2),
            _ if workload.grace > time => time / 2,
            needed => needed,
        }
    }

    /// From then on it waits for no other workload, so that it and each higher priority after it
    /// have their grace periods.
    pub fn latest_start(self, workload: &ClusterWorkload) -> BootTime {
        let follows = |it: &&ClusterWorkload| {
            it.stage == workload.stage && it.rank > workload.rank && it.life == Life::Running
        };
        let mut by_rank: BTreeMap<i32, Duration> = BTreeMap::new();
        for later in self.scope.workloads.values().filter(follows) {
            let longest = by_rank.entry(later.rank).or_default();
            *longest = self.allowance(later).max(*longest);
        }
        let needed = self.allowance(workload) + by_rank.into_values().sum::<Duration>();
        let most = if workload.stage.is_late() { self.time_for(workload) / 2 } else { needed };
        self.stop_by(workload) - needed.min(most)
    }

    /// When its budget gives way, if it ever does. In a drain that has to finish, that is soon enough
    /// for its grace period, but budgets are honoured for at least half of the time before the reserve.
    pub fn budget_ends(self, workload: &ClusterWorkload) -> Option<BootTime> {
        let schedule = &self.rules.schedule;
        let force_at = schedule.force_at?;
        // All batch work is stopped together, and a plugin waits for its volumes anyway.
        if !self.rules.must_finish()
            || matches!(workload.stage, StopStage::Finish | StopStage::Plugin)
        {
            return Some(force_at);
        }
        let earliest = schedule.started + force_at.since(schedule.started) / 2;
        Some((self.stop_by(workload) - self.allowance(workload)).max(earliest).min(force_at))
    }

    /// How long an error may go on before it counts as lasting.
    pub fn error_timeout(self) -> Duration {
        let timeout = self.world.settings.placement_timeout;
        if self.rules.must_finish() { timeout.min(LASTING) } else { timeout }
    }
}
