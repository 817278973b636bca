//! What follows the final fact of a drain that went well: leaving the cluster, and the hook.

use serde::{Deserialize, Serialize};

use super::gates::{failed, passed, waiting};
use super::{Drain, Gate, GateState, Outcome, Phase};
use crate::model::task::{Key, Task};
use crate::model::word::words;
use crate::model::world::World;

const ATTEMPTS: u32 = 5;

words! {
    Errand {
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
    pub errands: Vec<Errand>,
}

impl Drain {
    pub(super) fn plan_errands(&mut self, outcome: Outcome, world: &World) {
        // A node that is purged too soon takes its detaches and disk copies with it.
        let leave = self.epilogue.leave && self.migration.takeover.is_none();
        let errands = [(Errand::Leave, leave), (Errand::OnDrained, world.settings.has_on_drained)];
        let due = errands.into_iter().filter(|(_, due)| *due && outcome == Outcome::Drained);
        self.epilogue.errands = due.map(|(errand, _)| errand).collect();
        if self.epilogue.leave
            && !self.epilogue.errands.contains(&Errand::Leave)
            && !self.migration.has_left
        {
            self.set_errand_gate(
                Errand::Leave,
                failed("the node stays listed: only a whole drain may remove it"),
            );
        }
    }

    /// Returns whether any is left.
    pub(super) fn run_errands(&mut self, world: &mut World) -> bool {
        if world.now >= self.budget.release {
            world.abandon(|key| *key == Key::Errand);
            for errand in std::mem::take(&mut self.epilogue.errands) {
                self.set_errand_gate(errand, failed("there was no time left for it"));
            }
        }
        let Some(&errand) = self.epilogue.errands.first() else { return false };
        let agent = match errand {
            Errand::Leave => self.note_agent(world),
            Errand::OnDrained => Default::default(),
        };
        world.start(Task::Errand { errand, agent });
        let detail = match (world.tasks.error(&Key::Errand), errand) {
            (Some(error), _) => format!("trying again: {error}"),
            (None, Errand::Leave) => "stopping the agent, and removing the node".to_owned(),
            (None, Errand::OnDrained) => "running the hook".to_owned(),
        };
        self.set_errand_gate(errand, waiting(detail));
        true
    }

    pub fn errand_run(&mut self, errand: Errand, error: Option<String>, world: &mut World) {
        if !matches!(self.phase, Phase::Publishing { .. }) {
            return;
        }
        if error.is_some() && world.tasks.setbacks(&Key::Errand) + 1 < ATTEMPTS {
            return world.tasks.set_back(Key::Errand, error, world.now);
        }
        world.tasks.clear(&Key::Errand);
        self.epilogue.errands.retain(|it| *it != errand);
        let state = match (error, errand) {
            (Some(error), Errand::Leave) => {
                failed(format!("{error}; `resume` before trying again"))
            }
            (Some(error), Errand::OnDrained) => failed(error),
            (None, Errand::Leave) => {
                self.agent_stopped(world);
                self.migration.has_left = true;
                passed("the agent is stopped, and the node is removed from the cluster")
            }
            (None, Errand::OnDrained) => passed("the hook has run"),
        };
        self.set_errand_gate(errand, state);
    }

    fn set_errand_gate(&mut self, errand: Errand, state: (GateState, String)) {
        self.gates.retain(|gate| gate.name != errand.word());
        self.gates.push(Gate::new(errand.word(), state));
    }
}
