//! What an operator can ask of the model.

use std::time::Duration;

use facts::drain::{DrainMode, Outcome, ShutdownKind, Trigger};
use facts::text::Text;
use serde::{Deserialize, Serialize};

use crate::drain::Phase;
use crate::drain::state::Drain;
use crate::event::{Event, EventKind};
use crate::model::Model;
use crate::plan::rules::Request;
use crate::plan::schedule::Schedule;
use crate::refusal::Refusal;
use crate::settings::{Mode, OrchestratorKind};
use crate::steps::state::ConfirmState;
use crate::time::{BootTime, spoken};
use crate::volume_drains::{self, VolumeRequest};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    Drain(Request),
    DrainVolumes(VolumeRequest),
    /// With the target of the drain to undo.
    ResumeVolumes(Text),
    /// The machine will be taken away after this long. It may be said again and again.
    Notice(Duration),
    /// The same from a cloud, which can also say that no notice stands.
    CloudNotice(Option<Duration>),
    /// The stop unit is holding this shutdown, or with None, has found it called off.
    StopPhase(Option<ShutdownKind>),
    Resume,
    Confirm,
    Hurry,
    Bypass {
        reason: String,
    },
}

impl Model {
    /// Returns a sentence for the operator.
    pub fn command(&mut self, command: Command, now: BootTime) -> Result<String, Refusal> {
        self.begin_change(now);
        match command {
            Command::Drain(request) => {
                self.drain.iter_mut().for_each(|it| it.rules.is_for_notice = false);
                self.start_drain(request)
            }
            Command::DrainVolumes(request) => self.drain_volumes(request),
            Command::ResumeVolumes(target) => self.resume_volumes(&target),
            Command::Notice(left) => self.take_notice(left, false),
            Command::CloudNotice(Some(left)) => self.take_notice(left, true),
            Command::CloudNotice(None) => Ok(self.withdraw_notice()),
            Command::StopPhase(None) => {
                self.no_shutdown();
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
                drain.ok_or(Refusal::NoDrain)?.execution.states.confirm = ConfirmState::Given;
                Ok("Confirmed. The drain ends once the volumes are gone".to_owned())
            }
            Command::Hurry => self.hurry(),
            Command::Bypass { reason } => Ok(self.disarm(reason)),
        }
    }

    pub(crate) fn ensure_enforcing(&self) -> Result<(), Refusal> {
        if self.world.settings.mode == Mode::Observe { Err(Refusal::Observing) } else { Ok(()) }
    }

    fn take_notice(&mut self, left: Duration, is_clouds: bool) -> Result<String, Refusal> {
        let standing = self.drain.as_ref().filter(|it| it.is_in_force());
        let is_its_own = is_clouds && standing.is_none_or(|it| it.rules.is_for_notice);
        let message = match standing {
            Some(it) if it.drain_mode() >= Some(DrainMode::Terminating) && !it.is_draining() => {
                "The node is drained for its termination already".to_owned()
            }
            _ => {
                let drain_mode = Some(DrainMode::Terminating);
                self.start_drain(Request {
                    deadline: Some(left),
                    drain_mode,
                    ..Request::default()
                })?
            }
        };
        if let Some(Drain { rules, .. }) = &mut self.drain {
            (rules.is_for_notice, rules.kills_units) = (is_its_own, rules.kills_units || is_clouds);
        }
        Ok(message)
    }

    /// A drain that someone else wants too stays in force, and so does a shutdown. The power stays
    /// on, so neither kills a slow unit any longer.
    fn withdraw_notice(&mut self) -> String {
        let is_its =
            |it: &&mut Drain| it.rules.is_for_notice && it.is_in_force() && !it.is_shutdown();
        self.drain.iter_mut().for_each(|it| it.rules.kills_units = false);
        let Some(drain) = self.drain.as_mut().filter(is_its) else {
            return "Nothing to undo".to_owned();
        };
        let message = "The cloud has withdrawn its notice, so the drain is undone";
        self.world.report(Event::new(EventKind::CloudNotice, message));
        drain.begin_resume(&mut self.world);
        message.to_owned()
    }

    fn start_drain(&mut self, request: Request) -> Result<String, Refusal> {
        self.ensure_enforcing()?;
        let world = &mut self.world;
        let kind = world.settings.orchestrator;
        if request.leave && !kind.is_cluster() {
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
            drain.apply(request, world);
            format!("Joined the {} that is under way", drain.trigger())
        } else {
            let wanted = request.deadline.unwrap_or(world.settings.deadline);
            let schedule = Schedule::commanded(world.now, wanted, &world.settings);
            let mut drain = Drain::begin(Trigger::Command, schedule, self.drain.take(), world);
            drain.apply(request, world);
            self.drain = Some(drain);
            let why = match request.drain_mode {
                Some(DrainMode::Terminating) => "for its termination",
                Some(DrainMode::InPlace) if request.evacuate => {
                    "for the controller, which no longer hears from its agent"
                }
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
        self.resume_all_volumes();
        let message = match &mut self.drain {
            Some(drain) => {
                drain.begin_resume(&mut self.world);
                "Undoing the drain"
            }
            None if self.world.cluster.view.mark.is_some() => {
                self.world.cluster.resuming = true;
                "Lifting our cordon"
            }
            None if self.volume_drains.iter().any(|it| !it.is_in_force()) => {
                "Putting the volumes back"
            }
            None if !fenced.is_empty() => "The fences are dropped",
            None if bypassed => "The bypass is lifted",
            None => "Nothing to undo",
        };
        Ok(message.to_owned())
    }

    fn hurry(&mut self) -> Result<String, Refusal> {
        let drain = volume_drains::current(&mut self.drain, &mut self.volume_drains);
        let drain = drain.filter(|it| it.is_draining()).ok_or(Refusal::NoDrain)?;
        drain.rules.schedule.hurry(self.world.now);
        let left = spoken(drain.rules.schedule.deadline.since(self.world.now));
        let message = format!(
            "Hurrying: workloads that do not stop at once are killed, and the {} ends within {left}",
            drain.trigger()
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
