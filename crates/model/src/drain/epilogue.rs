//! What follows the final fact of a drain that went well: leaving the cluster, and the hook.

use facts::drain::Outcome;
use facts::gate::{Gate, GateState};
use facts::words;
use serde::{Deserialize, Serialize};

use super::gates::{failed, passed, waiting};
use super::{Drain, Phase};
use crate::task::{Key, Task};
use crate::world::World;

const ATTEMPTS: u32 = 5;

words! {
    PostDrainAction {
        Leave = "leave",
        OnDrained = "on-drained",
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Epilogue {
    pub leave: bool,
    /// The final fact is dealt with.
    pub begun: bool,
    pub errands: Vec<PostDrainAction>,
}

impl Drain {
    pub(super) fn plan_errands(&mut self, outcome: Outcome, world: &World) {
        // A node that is purged too soon takes its detaches and disk copies with it.
        let leave = self.epilogue.leave && self.migration.takeover.is_none();
        let errands = [
            (PostDrainAction::Leave, leave),
            (PostDrainAction::OnDrained, world.settings.has_on_drained),
        ];
        let due = errands.into_iter().filter(|(_, due)| *due && outcome == Outcome::Drained);
        self.epilogue.errands = due.map(|(action, _)| action).collect();
        if self.epilogue.leave
            && !self.epilogue.errands.contains(&PostDrainAction::Leave)
            && !self.migration.has_left
        {
            self.set_errand_gate(
                PostDrainAction::Leave,
                failed("the node stays listed: only a whole drain may remove it"),
            );
        }
    }

    /// Returns whether any is left.
    pub(super) fn run_errands(&mut self, world: &mut World) -> bool {
        if world.now >= self.budget.release {
            world.abandon(|key| *key == Key::PostDrainAction);
            for action in std::mem::take(&mut self.epilogue.errands) {
                self.set_errand_gate(action, failed("there was no time left for it"));
            }
        }
        let Some(&action) = self.epilogue.errands.first() else { return false };
        let agent = match action {
            PostDrainAction::Leave => self.note_agent(world),
            PostDrainAction::OnDrained => Default::default(),
        };
        world.start(Task::PostDrainAction { action, agent });
        let detail = match (world.tasks.error(&Key::PostDrainAction), action) {
            (Some(error), _) => format!("trying again: {error}"),
            (None, PostDrainAction::Leave) => {
                "stopping the agent, and removing the node".to_owned()
            }
            (None, PostDrainAction::OnDrained) => "running the hook".to_owned(),
        };
        self.set_errand_gate(action, waiting(detail));
        true
    }

    pub fn errand_run(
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
        self.epilogue.errands.retain(|it| *it != action);
        let state = match (error, action) {
            (Some(error), PostDrainAction::Leave) => {
                failed(format!("{error}; `resume` before trying again"))
            }
            (Some(error), PostDrainAction::OnDrained) => failed(error),
            (None, PostDrainAction::Leave) => {
                self.agent_stopped(world);
                self.migration.has_left = true;
                passed("the agent is stopped, and the node is removed from the cluster")
            }
            (None, PostDrainAction::OnDrained) => passed("the hook has run"),
        };
        self.set_errand_gate(action, state);
    }

    fn set_errand_gate(&mut self, action: PostDrainAction, state: (GateState, String)) {
        self.gates.retain(|gate| gate.name != action.word());
        self.gates.push(Gate::new(action.word(), state));
    }
}
