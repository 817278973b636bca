//! What an operator can ask of the model.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Model;
use super::drain::{Budget, Drain, Outcome, Phase, Trigger};
use super::event::{Event, EventKind};
use super::role::Role;
use super::settings::{Mode, OrchestratorKind};
use super::storage::VolumeId;
use super::task::{Key, Task};
use super::teardown::MountTree;
use super::time::{BootTime, spoken};
use crate::text::{Text, listed};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    Drain { deadline: Option<Duration>, force: bool, kill_holders: bool },
    Resume,
    Confirm,
    Hurry,
    Bypass { reason: String },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the daemon only observes, so it changes nothing; try `drain --dry-run`")]
    Observing,
    #[error("no drain is under way")]
    NoDrain,
    #[error("a shutdown is under way, and logind offers no way to call it off")]
    ShuttingDown,
    #[error("only the external orchestrator confirms; this node's is standalone")]
    NotExternal,
    #[error("{0} is not a volume that the daemon manages")]
    NotManaged(VolumeId),
    #[error("other volumes are mounted inside it: {0}")]
    Nested(String),
}

impl Model {
    /// Returns a sentence for the operator.
    pub fn command(&mut self, command: Command, now: BootTime) -> Result<String, Refusal> {
        self.world.now = now;
        self.touched = true;
        match command {
            Command::Drain { deadline, force, kill_holders } => {
                let message = self.start_drain(deadline, force)?;
                self.drain.iter_mut().for_each(|drain| drain.kill_holders |= kill_holders);
                Ok(message)
            }
            Command::Resume => self.resume(),
            Command::Confirm => {
                if self.world.settings.orchestrator != OrchestratorKind::External {
                    return Err(Refusal::NotExternal);
                }
                let drain = self.drain.as_mut().filter(|drain| drain.is_in_force());
                drain.ok_or(Refusal::NoDrain)?.confirmed = true;
                Ok("Confirmed. The drain ends once the volumes are gone".to_owned())
            }
            Command::Hurry => self.hurry(),
            Command::Bypass { reason } => Ok(self.disarm(reason)),
        }
    }

    /// Begins to unmount a volume: everywhere, or only at and below `point`.
    pub fn unmount(&mut self, id: &VolumeId, point: Option<&Text>) -> Result<(), Refusal> {
        let world = &mut self.world;
        if world.settings.mode == Mode::Observe {
            return Err(Refusal::Observing);
        }
        let volume = world.volumes.get(id).filter(|volume| volume.role == Role::Managed);
        let volume = volume.ok_or_else(|| Refusal::NotManaged(id.clone()))?;
        let mut plan = MountTree::new(&world.volumes, |volume| volume.role).teardown(volume);
        let chosen =
            |path: &Text| point.is_none_or(|point| path.as_path().starts_with(point.as_path()));
        let nested: Vec<&Text> =
            plan.inner.iter().chain(&plan.staying).filter(|it| chosen(it)).collect();
        if !nested.is_empty() {
            return Err(Refusal::Nested(listed(nested)));
        }
        plan.steps.retain(|step| chosen(&step.mount.point));
        world.tasks.clear(&Key::Unmount(id.clone()));
        world.start(Task::Unmount { volume: id.clone(), steps: plan.steps });
        Ok(())
    }

    fn start_drain(&mut self, deadline: Option<Duration>, force: bool) -> Result<String, Refusal> {
        let world = &mut self.world;
        if world.settings.mode == Mode::Observe {
            return Err(Refusal::Observing);
        }
        let under_way = |drain: &&mut Drain| {
            drain.is_shutdown() || matches!(drain.phase, Phase::Draining | Phase::Publishing { .. })
        };
        let message = if let Some(drain) = self.drain.as_mut().filter(under_way) {
            if let Some(left) = deadline {
                drain.budget.shorten(world.now, left);
            }
            format!("Joined the {} that is under way", drain.trigger)
        } else {
            let wanted = deadline.unwrap_or(world.settings.deadline);
            let budget = Budget::new(world.now, wanted, None);
            self.drain = Some(Drain::begin(Trigger::Command, budget, self.drain.take(), world));
            let message = format!("Draining this node on request, for up to {}", spoken(wanted));
            world.report(Event::new(EventKind::DrainStarted, &message));
            message
        };
        if force && self.drain.as_ref().is_some_and(Drain::is_draining) {
            self.hurry()?;
        }
        Ok(message)
    }

    fn resume(&mut self) -> Result<String, Refusal> {
        if self.drain.as_ref().is_some_and(Drain::is_shutdown) {
            return Err(Refusal::ShuttingDown);
        }
        let bypassed = self.bypass.take().is_some();
        let fenced = self.world.volumes.iter().filter(|it| it.fence.is_some());
        let fenced: Vec<VolumeId> = fenced.map(|it| it.storage.id.clone()).collect();
        fenced.iter().for_each(|id| self.world.unfence(id));
        let message = match &mut self.drain {
            Some(drain) => {
                drain.resume(&mut self.world);
                "Undoing the drain"
            }
            None if !fenced.is_empty() => "The fences are dropped",
            None if bypassed => "The bypass is lifted",
            None => "Nothing to undo",
        };
        Ok(message.to_owned())
    }

    fn hurry(&mut self) -> Result<String, Refusal> {
        let drain = self.drain.as_mut().filter(|it| it.is_draining()).ok_or(Refusal::NoDrain)?;
        drain.budget.hurry(self.world.now);
        let left = spoken(drain.budget.deadline.since(self.world.now));
        let message = format!(
            "Hurrying: workloads that do not stop at once are killed, and the {} ends within {left}",
            drain.trigger
        );
        self.world.report(Event::new(EventKind::Hurried, &message));
        Ok(message)
    }

    fn disarm(&mut self, reason: String) -> String {
        let message = format!("The hold is disarmed for this boot: {reason}");
        self.world.report(Event::new(EventKind::Bypassed, &message));
        self.bypass = Some(reason);
        if let Some(drain) = self.drain.as_mut().filter(|it| it.is_shutdown() && it.is_draining()) {
            drain.conclude(Outcome::Bypassed, &mut self.world);
        }
        message
    }
}
