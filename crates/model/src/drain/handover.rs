//! The `data` and `replacement` gates: what has to happen elsewhere before a workload has moved.

use std::time::Duration;

use facts::gate::{Gate, GateState};

use super::Drain;
use super::gates::{failed, passed, waiting};
use super::takeover::Takeover;
use super::workloads::Departure;
use crate::cluster::{Data, Life, Replacement, StopStage};
use crate::time::spoken;
use crate::world::World;

/// A replacement whose task fails is called unhealthy a moment before it is rescheduled.
const SETTLE: Duration = Duration::from_secs(5);

impl Drain {
    pub(super) fn handover_gates(
        &mut self,
        chosen: impl Fn(StopStage) -> bool,
        world: &World,
    ) -> Vec<Gate> {
        let mut gates = Vec::new();
        let mut workloads = std::mem::take(&mut self.migration.workloads);
        for departure in workloads.values_mut().filter(|it| chosen(it.workload.stage)) {
            // One that is stopped in place has handed nothing over.
            if departure.workload.life == Life::Running
                && self.migration.takeover == Some(Takeover::Chosen)
            {
                continue;
            }
            let states = [
                ("data", self.data(departure)),
                ("replacement", self.replacement(departure, world)),
            ];
            for (step, state) in states {
                let Some(state) = state else { continue };
                self.migration.aborted |= state.0 == GateState::Failed && self.may_abort();
                gates.push(Gate::new(format!("{step}:{}", departure.workload.name), state));
            }
        }
        self.migration.workloads = workloads;
        gates
    }

    fn data(&self, departure: &Departure) -> Option<(GateState, String)> {
        let taken_over = self.migration.takeover.is_some();
        let cut_off = self.migration.agent_stopped.is_some() || self.budget.is_hurried();
        Some(match &departure.workload.data {
            Data::None => return None,
            Data::Awaited if taken_over => failed("is not copied: it stays on this node's disk"),
            Data::Awaited => waiting("is copied once it has stopped"),
            Data::Copying(to) if cut_off => failed(format!("the copy to {to} is cut off")),
            Data::Copying(to) => waiting(format!("the agent stays up for the copy to {to}")),
            Data::Ended(to) => {
                passed(format!("the copy to {to} has ended; whether it succeeded is not reported"))
            }
            Data::Lost(reason) => failed(format!("is not copied: {reason}")),
        })
    }

    fn replacement(
        &mut self,
        departure: &mut Departure,
        world: &World,
    ) -> Option<(GateState, String)> {
        let Departure { workload, troubled, .. } = departure;
        let unhealthy = matches!(workload.replacement, Replacement::Unhealthy(_));
        let before = troubled.take().filter(|(_, was)| *was == unhealthy);
        let mut has_lasted = |timeout: Duration| {
            let (since, _) = *troubled.insert(before.unwrap_or((world.now, unhealthy)));
            self.migration.is_past(since + timeout, world.now)
        };
        let timeout = world.settings.placement_timeout;
        let state = match &workload.replacement {
            Replacement::None => return None,
            Replacement::Healthy(state) => passed(state),
            Replacement::Starting(state) => waiting(state),
            Replacement::Awaited(state) if workload.life != Life::Ended => waiting(state),
            Replacement::Unhealthy(state) if has_lasted(SETTLE) => failed(state),
            Replacement::Unhealthy(state) => waiting(state),
            Replacement::Awaited(state) | Replacement::Unplaceable(state) => {
                match has_lasted(timeout) {
                    true => failed(format!("{state}, after {}", spoken(timeout))),
                    false => waiting(state),
                }
            }
        };
        Some(match &workload.replacement {
            Replacement::Unplaceable(state) if !self.may_abort() => {
                passed(format!("{state}, and this drain does not wait for that"))
            }
            _ if state.0 != GateState::Waiting => state,
            _ => match self.migration.takeover {
                Some(Takeover::Chosen) => passed("is not waited for"),
                Some(Takeover::Forced(_)) => failed("cannot be followed"),
                None => state,
            },
        })
    }
}
