//! What a drain consists of, and how one begins.

use facts::drain::{DrainMode, Trigger};
use facts::forced::Forced;
use facts::gate::{Gate, GateId};
use facts::text::Text;
use facts::volume::VolumeId;

use super::phase::Phase;
use crate::gates::status::{GateStatus, Reason};
use crate::plan::rules::{Request, Rules};
use crate::plan::schedule::Schedule;
use crate::steps::context::{Context, Execution};
use crate::steps::state::AgentState;
use crate::task::{Key, PostDrainAction};
use crate::time::BootTime;
use crate::world::state::World;

#[derive(Clone, Debug)]
pub struct Drain {
    /// Its trigger, its options and its deadline.
    pub(crate) rules: Rules,
    pub(crate) phase: Phase,
    /// How far its plan has been run.
    pub(crate) execution: Execution,
    /// What the steps said on the last pass.
    pub(crate) gates: Vec<GateStatus>,
    pub(crate) authorisation: Authorisation,
    pub(crate) post_drain: PostDrainState,
    pub(crate) resume: ResumeState,
}

/// What the fact log may say about a detach.
#[derive(Clone, Debug, Default)]
pub(crate) struct Authorisation {
    /// A final fact that authorises a detach may be in the log, and not retracted.
    pub stands: bool,
    /// Why the last final fact has to be retracted.
    pub retraction: Option<String>,
}

/// Leaving the cluster and running the hook, which follow the final fact.
#[derive(Clone, Debug)]
pub(crate) enum PostDrainState {
    AwaitingFact(Vec<PostDrainAction>),
    Running(Vec<PostDrainAction>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ResumeState {
    #[default]
    NotBegun,
    /// A shutdown was called off then, and its fences are being dropped.
    Unfencing { since: BootTime },
    /// All is put back but the cordon.
    Restored,
}

impl Drain {
    /// Begins at the first step. What an `earlier` drain took away stays on the list to undo.
    pub(crate) fn begin(
        trigger: Trigger,
        schedule: Schedule,
        earlier: Option<Self>,
        world: &mut World,
    ) -> Self {
        world.abandon(|key| {
            matches!(key, Key::Survey | Key::Announce | Key::NodeFact(_) | Key::Restore)
                || matches!(key, Key::Evict(_) | Key::PostDrainAction)
                || key.is_traffic()
        });
        world.stacks.clear();
        world.cluster.resuming = false;
        world.cluster.read_afresh();
        let in_force = earlier.as_ref().filter(|it| it.is_in_force());
        let rules =
            Rules::new(trigger, schedule, in_force.map(|it| (&it.rules, it.is_draining())), world);
        let mut drain = Self::new(rules);
        let Some(earlier) = earlier else { return drain };
        let (is_in_force, was_draining) = (earlier.is_in_force(), earlier.is_draining());
        let Execution { scope, states, undo } = earlier.execution;
        let next = &mut drain.execution;
        if is_in_force {
            next.states = states.carried_on(was_draining);
        }
        // A copy or a replacement that the earlier drain began is still to be waited for.
        if was_draining {
            (next.scope.workloads, next.scope.claims) = (scope.workloads, scope.claims);
        }
        // A unit that is slow to stop, or about to start, may have no file open.
        next.scope.users = scope.users;
        (next.scope.units, next.scope.providers) = (scope.units, scope.providers);
        next.undo = undo;
        drain.authorisation = earlier.authorisation;
        drain
    }

    pub(crate) fn new(rules: Rules) -> Self {
        Self {
            rules,
            phase: Phase::Draining,
            execution: Execution::default(),
            gates: Vec::new(),
            authorisation: Authorisation::default(),
            post_drain: PostDrainState::AwaitingFact(Vec::new()),
            resume: ResumeState::default(),
        }
    }

    pub(crate) fn apply(&mut self, request: Request, world: &World) {
        if request.drain_mode > self.rules.drain_mode {
            // A termination closes stacks that a plain drain has to leave open.
            self.execution.scope.left_in_use.clear();
        }
        if request.evacuate && !self.rules.evacuates {
            // An agent that an earlier step has stopped is not yet kept from starting.
            self.execution.states.agent = AgentState::Running;
        }
        self.rules.apply(request, world);
    }

    pub(crate) fn context<'a>(&'a mut self, world: &'a mut World) -> Context<'a> {
        self.execution.context(&self.rules, world)
    }

    /// Replaces a gate that no step owns, or adds it.
    pub(crate) fn set_gate(&mut self, id: GateId, reason: impl Into<Reason>) {
        self.gates.retain(|gate| gate.id != id);
        self.gates.push(GateStatus::new(id, reason));
    }

    pub(crate) fn next_moment(&self, now: BootTime) -> Option<BootTime> {
        let states = &self.execution.states;
        let timeouts = states.terminated.iter().map(|(_, end)| *end).chain(states.wake);
        timeouts.filter(|end| *end > now).chain(self.rules.schedule.next_moment(now)).min()
    }

    /// Whether it has not been undone, and is not being undone.
    pub(crate) fn is_in_force(&self) -> bool {
        !matches!(self.phase, Phase::Resuming | Phase::ResumeFailed { .. })
    }

    /// What the operator has named, if it takes out only some volumes.
    pub fn target(&self) -> Option<&Text> {
        self.execution.scope.only.as_ref().map(|it| &it.target)
    }

    pub fn chosen_volumes(&self) -> Vec<VolumeId> {
        self.execution.scope.only.iter().flat_map(|it| &it.volumes).cloned().collect()
    }

    pub fn forced(&self) -> Vec<Forced> {
        self.execution.states.forced.iter().cloned().collect()
    }

    /// The units that `resume` cannot start again.
    pub fn lost_units(&self) -> Vec<Text> {
        self.execution.undo.lost_units()
    }

    pub fn is_shutdown(&self) -> bool {
        self.rules.is_shutdown()
    }

    pub fn is_draining(&self) -> bool {
        self.phase == Phase::Draining
    }

    pub fn trigger(&self) -> Trigger {
        self.rules.trigger
    }

    pub fn drain_mode(&self) -> Option<DrainMode> {
        self.rules.drain_mode
    }

    pub fn is_evacuation(&self) -> bool {
        self.rules.evacuates
    }

    pub fn schedule(&self) -> Schedule {
        self.rules.schedule
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn statuses(&self) -> &[GateStatus] {
        &self.gates
    }

    pub fn gates(&self) -> Vec<Gate> {
        self.gates.iter().map(GateStatus::to_gate).collect()
    }
}

impl PostDrainState {
    pub fn pending(&self) -> &[PostDrainAction] {
        let (Self::AwaitingFact(actions) | Self::Running(actions)) = self;
        actions
    }
}
