//! What follows the final fact of a drain that went well: leaving the cluster, and the hook.

use PostDrainAction::{Leave, OnDrained};
use facts::drain::Outcome;
use facts::gate::GateId;
use facts::text::Text;

use super::phase::Phase;
use super::state::{Drain, PostDrainState, ResumeState};
use crate::gates::node::PostDrainReason;
use crate::steps::agent;
use crate::steps::state::AgentState;
use crate::task::{Key, PostDrainAction, Task};
use crate::world::state::World;

const ATTEMPTS: u32 = 5;

impl Drain {
    pub(super) fn plan_post_drain(&mut self, outcome: Outcome, world: &World) {
        let is_drained = outcome == Outcome::Drained;
        // A node that is removed too soon takes its detaches and disk copies with it.
        let leaves = self.rules.leave && is_drained && self.execution.scope.takeover.is_none();
        let has_hook = is_drained && world.settings.has_on_drained;
        let actions = [leaves.then_some(Leave), has_hook.then_some(OnDrained)];
        self.post_drain = PostDrainState::AwaitingFact(actions.into_iter().flatten().collect());
        if self.rules.leave
            && !leaves
            && !matches!(self.execution.states.agent, AgentState::Left { .. })
        {
            self.set_gate(GateId::Leave, PostDrainReason::DrainIncomplete);
        }
    }

    /// Returns whether any action is left.
    pub(super) fn run_post_drain(&mut self, world: &mut World) -> bool {
        if world.now >= self.rules.schedule.release {
            world.abandon(|key| *key == Key::PostDrainAction);
            for action in self.post_drain.pending().to_vec() {
                self.end_action(action, PostDrainReason::OutOfTime);
            }
        }
        let Some(&action) = self.post_drain.pending().first() else { return false };
        let (agent, running) = match action {
            Leave => {
                (agent::unit_to_stop(&mut self.execution.undo, world), PostDrainReason::Leaving)
            }
            OnDrained => (Text::default(), PostDrainReason::RunningHook),
        };
        world.start(Task::PostDrainAction { action, agent });
        let error = world.tasks.error(&Key::PostDrainAction).map(str::to_owned);
        self.set_gate(gate_of(action), error.map_or(running, PostDrainReason::Retrying));
        true
    }

    pub(crate) fn post_drain_action_ran(
        &mut self,
        action: PostDrainAction,
        error: Option<String>,
        world: &mut World,
    ) {
        if !matches!(self.phase, Phase::Publishing { .. }) {
            return;
        }
        if error.is_some() && world.tasks.failures(&Key::PostDrainAction) + 1 < ATTEMPTS {
            return world.tasks.back_off(Key::PostDrainAction, error, world.now);
        }
        world.tasks.clear(&Key::PostDrainAction);
        let reason = match (action, error) {
            (Leave, Some(error)) => PostDrainReason::LeaveFailed(error),
            (Leave, None) => {
                self.execution.states.agent =
                    AgentState::Left { youngest: agent::youngest_process(world) };
                PostDrainReason::Left
            }
            (OnDrained, error) => {
                error.map_or(PostDrainReason::HookRan, PostDrainReason::HookFailed)
            }
        };
        self.end_action(action, reason);
    }

    /// Whether facts may be unable to reach a cluster that takes them through this node's agent.
    pub fn may_have_stopped_agent(&self) -> bool {
        self.execution.undo.agent.is_some()
            && self.resume != ResumeState::Restored
            && !self.post_drain.pending().contains(&Leave)
    }

    fn end_action(&mut self, action: PostDrainAction, reason: PostDrainReason) {
        let (PostDrainState::AwaitingFact(actions) | PostDrainState::Running(actions)) =
            &mut self.post_drain;
        actions.retain(|it| *it != action);
        self.set_gate(gate_of(action), reason);
    }
}

fn gate_of(action: PostDrainAction) -> GateId {
    match action {
        Leave => GateId::Leave,
        OnDrained => GateId::OnDrained,
    }
}
