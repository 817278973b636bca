//! What an operator can ask of the model.

use std::time::Duration;

use facts::drain::{DrainMode, Outcome, ShutdownKind, Trigger};
use facts::text::{Text, listed};
use facts::volume::{Role, VolumeId};
use serde::{Deserialize, Serialize};

use crate::drain::{Drain, Phase, Schedule};
use crate::event::{Event, EventKind};
use crate::settings::{Mode, OrchestratorKind};
use crate::storage::unmount_order::MountTree;
use crate::task::{Key, Task};
use crate::time::{BootTime, spoken};
use crate::{Model, Observation};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    Drain(Request),
    /// The machine will be taken away after this long. It may be said again and again.
    Notice(Duration),
    /// The stop unit is holding this shutdown, or with None, has found it called off.
    StopPhase(Option<ShutdownKind>),
    Resume,
    Confirm,
    Hurry,
    Bypass {
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub deadline: Option<Duration>,
    pub force: bool,
    pub kill_holders: bool,
    #[serde(rename = "manner")]
    pub drain_mode: Option<DrainMode>,
    /// Quit the cluster afterwards.
    pub leave: bool,
    /// A service that its job cannot spare is left running, even at the deadline.
    pub gentle: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the daemon only observes, so it changes nothing; try `drain --dry-run`")]
    Observing,
    #[error("no drain is under way")]
    NoDrain,
    #[error("a shutdown is under way, and logind offers no way to call it off")]
    ShuttingDown,
    #[error("only the external orchestrator confirms; this node's is {0}")]
    NotExternal(OrchestratorKind),
    #[error("this node's orchestrator is {0}, so there is no cluster to leave")]
    NoCluster(OrchestratorKind),
    #[error("the last drain is just ending; try again in a moment")]
    Ending,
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
            Command::Drain(request) => self.start_drain(request),
            Command::Notice(left) => {
                let heeded =
                    |it: &Drain| it.is_in_force() && it.drain_mode == Some(DrainMode::Terminating);
                if self.drain.as_ref().is_some_and(|it| heeded(it) && !it.is_draining()) {
                    return Ok("The node is drained for its termination already".to_owned());
                }
                let drain_mode = Some(DrainMode::Terminating);
                self.start_drain(Request { deadline: Some(left), drain_mode, ..Request::default() })
            }
            Command::StopPhase(None) => {
                self.observe(Observation::NoShutdown, now);
                Ok("The shutdown is off".to_owned())
            }
            Command::StopPhase(Some(kind)) => {
                self.has_stop_unit = true;
                self.shutdown_job(kind);
                Ok(format!("Holding the {kind}"))
            }
            Command::Resume => self.resume(),
            Command::Confirm => {
                if self.world.settings.orchestrator != OrchestratorKind::External {
                    return Err(Refusal::NotExternal(self.world.settings.orchestrator));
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
        let mut plan = MountTree::new(&world.volumes, |volume| volume.role).unmount_order(volume);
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

    /// Has the stack beneath a volume read afresh, for `close_for_release`.
    pub fn begin_release(&mut self, id: &VolumeId) -> Result<(), Refusal> {
        let world = &mut self.world;
        if world.settings.mode == Mode::Observe {
            return Err(Refusal::Observing);
        }
        world.forget_stack(id);
        world.tasks.clear(&Key::Stack);
        Ok(())
    }

    fn start_drain(&mut self, request: Request) -> Result<String, Refusal> {
        let world = &mut self.world;
        let kind = world.settings.orchestrator;
        if world.settings.mode == Mode::Observe {
            return Err(Refusal::Observing);
        } else if request.leave && !kind.is_cluster() {
            return Err(Refusal::NoCluster(kind));
        }
        let under_way = |drain: &&mut Drain| {
            drain.is_shutdown() || matches!(drain.phase, Phase::Draining | Phase::Publishing { .. })
        };
        let message = if let Some(drain) = self.drain.as_mut().filter(under_way) {
            if !drain.is_draining() && (request.leave || request.drain_mode.is_some()) {
                return Err(if drain.is_shutdown() {
                    Refusal::ShuttingDown
                } else {
                    Refusal::Ending
                });
            }
            drain.heed(request, world);
            format!("Joined the {} that is under way", drain.trigger)
        } else {
            let wanted = request.deadline.unwrap_or(world.settings.deadline);
            let budget = Schedule::commanded(world.now, wanted, &world.settings);
            let mut drain = Drain::begin(Trigger::Command, budget, self.drain.take(), world);
            drain.heed(request, world);
            self.drain = Some(drain);
            let why = match request.drain_mode {
                Some(DrainMode::Terminating) => "for its termination",
                Some(DrainMode::InPlace) => "in place",
                None => "on request",
            };
            let message = format!("Draining this node {why}, for up to {}", spoken(wanted));
            world.report(Event::new(EventKind::DrainStarted, &message));
            message
        };
        // In a cluster, `--force` means what it does to the cluster's own drain.
        let hurries =
            request.force && (!kind.is_cluster() || request.drain_mode == Some(DrainMode::InPlace));
        if hurries && self.drain.as_ref().is_some_and(Drain::is_draining) {
            self.hurry()?;
        }
        Ok(message)
    }

    fn resume(&mut self) -> Result<String, Refusal> {
        if self.drain.as_ref().is_some_and(Drain::is_shutdown) {
            return Err(Refusal::ShuttingDown);
        }
        let bypassed = self.bypass.take().is_some();
        let fenced = self.world.volumes.ids(|it| it.fence.is_some() || !it.closed.is_empty());
        fenced.iter().for_each(|id| self.world.put_back(id));
        let message = match &mut self.drain {
            Some(drain) => {
                drain.resume(&mut self.world);
                "Undoing the drain"
            }
            None if self.world.cluster.view.mark.is_some() => {
                self.world.cluster.resuming = true;
                "Lifting our cordon"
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
