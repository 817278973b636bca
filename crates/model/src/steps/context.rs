//! What a step is given when it runs.

use std::collections::BTreeSet;

use facts::forced::{Forced, How};
use facts::text::Text;

use super::process_index::ProcessIndex;
use super::state::{AgentState, StepStates};
use crate::cluster::{ClusterWorkload, Life};
use crate::event::{Event, EventKind};
use crate::plan::graph::HostGraph;
use crate::plan::rules::Rules;
use crate::plan::scope::Scope;
use crate::plan::step::{Dependency, StepId};
use crate::settings::OrchestratorKind;
use crate::storage::volume::Volume;
use crate::task::Key;
use crate::time::BootTime;
use crate::undo::Undo;
use crate::world::state::World;

/// A plan's execution, apart from the plan itself, which is made again on each pass.
#[derive(Clone, Debug, Default)]
pub struct Execution {
    pub scope: Scope,
    pub states: StepStates,
    pub undo: Undo,
}

pub struct Context<'a> {
    pub world: &'a mut World,
    pub rules: &'a Rules,
    pub scope: &'a mut Scope,
    pub states: &'a mut StepStates,
    /// A step adds to this before it starts a task that takes something away.
    pub undo: &'a mut Undo,
    /// It is filled in only for a pass in a cluster.
    pub processes: ProcessIndex,
}

/// Those of a step's dependencies that are not met yet.
pub struct Waits<'a>(pub Vec<&'a Dependency>);

impl Execution {
    /// Takes over what an earlier drain of single volumes has found and has taken away.
    pub fn absorb(&mut self, earlier: Self) {
        let (scope, undo) = (&mut self.scope, &mut self.undo);
        scope.users.extend(earlier.scope.users);
        scope.units.extend(earlier.scope.units);
        scope.providers.extend(earlier.scope.providers);
        self.states.traffic.extend(earlier.states.traffic);
        let Undo { mounts, units, providers, copies, needs, fenced, closed, .. } = earlier.undo;
        units.into_iter().for_each(|(name, unit)| undo.take_unit(name, unit));
        undo.mounts.extend(mounts);
        undo.providers.extend(providers);
        undo.copies.extend(copies);
        undo.needs.extend(needs);
        undo.fenced.extend(fenced);
        undo.closed.extend(closed);
    }

    pub fn context<'a>(&'a mut self, rules: &'a Rules, world: &'a mut World) -> Context<'a> {
        let Self { scope, states, undo } = self;
        Context { world, rules, scope, states, undo, processes: ProcessIndex::default() }
    }
}

impl Context<'_> {
    pub fn host(&self) -> HostGraph<'_> {
        HostGraph { world: self.world, rules: self.rules, scope: self.scope }
    }

    pub fn orchestrator(&self) -> OrchestratorKind {
        self.world.settings.orchestrator
    }

    pub fn is_last_resort(&self) -> bool {
        self.rules.is_last_resort(self.world.now)
    }

    /// Whether `moment` has come. If not, the drain is woken then.
    pub fn is_past(&mut self, moment: BootTime) -> bool {
        if self.world.now < moment {
            self.states.wake = self.states.wake.into_iter().chain([moment]).min();
        }
        self.world.now >= moment
    }

    /// Aborts the drain, if its rules allow that. Returns whether they do.
    pub fn abort(&mut self) -> bool {
        self.states.is_aborted |= self.rules.may_abort();
        self.rules.may_abort()
    }

    /// Notes, for the final fact, that something has had to be forced.
    pub fn force(&mut self, subject: &Text, how: How) {
        let forced = Forced { subject: subject.clone(), how };
        if self.states.forced.insert(forced.clone()) {
            self.world.report(Event::new(EventKind::Forced, format!("Forced: {forced}")));
        }
    }

    /// The error of a task's last run.
    pub fn error(&self, key: &Key) -> Option<String> {
        self.world.tasks.error(key).map(str::to_owned)
    }

    /// An agent that will not stop can cost time, but cannot make a proof false.
    pub fn is_agent_out_of_the_way(&self) -> bool {
        self.states.agent != AgentState::Running || self.world.tasks.failures(&Key::Agent) >= 2
    }

    /// With the agent stopped, nobody is left to tell the orchestrator, or to start it again.
    pub fn has_stopped(&self, workload: &ClusterWorkload) -> bool {
        (workload.life == Life::Ended || self.is_agent_out_of_the_way())
            && !self.processes.has(&workload.id)
    }

    /// Whether a volume's verdict comes from a proof that was begun in this drain.
    pub fn is_current(&self, volume: &Volume) -> bool {
        volume.judged_at >= self.rules.schedule.started
    }
}

impl Waits<'_> {
    pub fn any(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn for_stage(&self) -> bool {
        self.0.iter().any(|it| matches!(it, Dependency::Stage(_)))
    }

    /// The units, workloads and volumes that are waited for, as operators know them.
    pub fn names(&self, cx: &Context<'_>) -> Vec<Text> {
        let name = |dependency: &&Dependency| match dependency {
            Dependency::Step(StepId::StopUnit(unit))
            | Dependency::Inactive(unit)
            | Dependency::Inspected(unit) => Some(unit.clone()),
            Dependency::Step(StepId::Evict(id)) | Dependency::Exited(id) => {
                Some(cx.scope.workloads.get(id)?.name.clone())
            }
            Dependency::Step(StepId::FreeVolume(id))
            | Dependency::Unmounted(id)
            | Dependency::Settled(id)
            | Dependency::ServerExited(id, _) => Some(cx.world.volumes.get(id)?.name().clone()),
            Dependency::Step(_) | Dependency::Stage(_) => None,
        };
        let mut seen = BTreeSet::new();
        self.0.iter().filter_map(name).filter(|it| seen.insert(it.clone())).collect()
    }
}
