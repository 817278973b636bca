//! What an operator can ask of the model.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Model;
use super::drain::{Budget, Drain, Outcome, Phase, Trigger};
use super::event::{Event, EventKind};
use super::settings::{Mode, OrchestratorKind};
use super::time::{BootTime, spoken};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    Drain { deadline: Option<Duration>, force: bool },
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
}

impl Model {
    /// Returns a sentence for the operator.
    pub fn command(&mut self, command: Command, now: BootTime) -> Result<String, Refusal> {
        self.world.now = now;
        self.touched = true;
        match command {
            Command::Drain { deadline, force } => self.start_drain(deadline, force),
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
        let message = match &mut self.drain {
            Some(drain) => {
                drain.resume(&mut self.world);
                "Undoing the drain"
            }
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
